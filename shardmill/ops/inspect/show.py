"""The command that prints documents."""

import codecs
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.checks import as_count
from shardmill.console import plural, printable, say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.shards.dataset import Dataset
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_inspect, without_large_downloads
from shardmill.tokenizer import Tokenizer

_BOUNDARY = "│"


def show(
    split: str,
    tokens: bool,
    doc: str | None = None,
    sample: str | None = None,
    seed: str | None = None,
    **source: Any,
) -> None:
    reader, identity = open_to_inspect(source.pop("path"), Hints(**source))
    data = Dataset(without_large_downloads(reader.shards), identity, split)
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: showing it as {identity.name}")
    for index, number in enumerate(_chosen(data, doc, sample, seed)):
        print("\n" * bool(index) + _document(data, number, tokens))


def _chosen(data: Dataset, doc: str | None, sample: str | None, seed: str | None) -> Sequence[int]:
    numbers, spec = range(len(data)), doc or "0"
    if seed is not None and sample is None:
        raise SettingError(f"{named('seed')} goes with {named('sample')}", "seed")
    if sample is not None:
        count, spec = as_count("sample", sample), doc or ":"
    if not (match := re.fullmatch(r"\s*([-+]?\d+)\s*|(-?\d+)?:(-?\d+)?", spec)):
        raise SettingError(
            f"{named('doc')}: {doc!r} is neither a number nor a range such as 10:20", "doc"
        )
    one, start, stop = (None if group is None else int(group) for group in match.groups())
    numbers = numbers[start:stop] if one is None else numbers[one:][: int(one >= -len(data))]
    if not numbers:
        raise ShardmillError(
            f"there is no document {spec}: {data.split} has {len(data):,}, counted from 0"
        )
    if sample is None:
        return numbers
    chance = random.Random(None if seed is None else as_count("seed", seed, least=0))
    return sorted(chance.sample(numbers, min(count, len(numbers))))


def _document(data: Dataset, doc: int, tokens: bool) -> str:
    tokenizer = data.tokenizer
    ids, text = data[doc], data.text(doc)
    if data.mask is not None:
        start = int(data.starts.read(doc, doc + 1)[0])
        text = _marked(tokenizer, ids, data.mask.read(start, start + len(ids)), tokens)
    elif tokens:
        text = _marked(tokenizer, ids, np.zeros(len(ids), np.uint8), tokens)
    heading = f"document {doc} of {data.split}, {plural(len(ids), 'token')}"
    return printable(f"{heading}, from {data.origin(doc)}\n\n{text}")


def _marked(tokenizer: Tokenizer, ids: np.ndarray, mask: np.ndarray, boundaries: bool) -> str:
    """Every token's text, with [[ ]] around those that are trained on."""
    # A character that takes several tokens is shown at its last.
    decoder, end = codecs.getincrementaldecoder("utf-8")("replace"), _BOUNDARY * boundaries
    texts = [decoder.decode(tokenizer.token_bytes(token)) + end for token in ids]
    runs = itertools.groupby(zip(mask.tolist(), texts, strict=True), key=lambda pair: pair[0])
    return "".join(
        ("[[{}]]" if is_trained else "{}").format("".join(text for _, text in run))
        for is_trained, run in runs
    )
