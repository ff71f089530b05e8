"""The command that prints a document."""

import codecs
import itertools
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, printable, say
from shardmill.ops.from_shards import open_shards
from shardmill.shards.dataset import Dataset
from shardmill.tokenizer import Tokenizer

_BOUNDARY = "│"


def show(doc: int, split: str, tokens: bool, **source: Any) -> None:
    reader, identity = open_shards(**source)
    data, tokenizer = Dataset(reader.shards, identity, split), identity.tokenizer
    if identity.basis == "guess":
        say(f"{reader.shards.path} does not name its vocabulary: showing it as {identity.name}")
    if not -len(data) <= doc < len(data):
        raise ShardmillError(
            f"there is no document {doc}: {split} has {len(data):,}, counted from 0"
        )
    ids, text = data[doc], data.text(doc)
    if data.mask is not None:
        start = int(data.starts.read(doc % len(data), doc % len(data) + 1)[0])
        text = _marked(tokenizer, ids, data.mask.read(start, start + len(ids)), tokens)
    elif tokens:
        text = _marked(tokenizer, ids, np.zeros(len(ids), np.uint8), tokens)
    heading = f"document {doc % len(data)} of {split}, {plural(len(ids), 'token')}"
    print(printable(f"{heading}, from {data.origin(doc)}\n\n{text}"))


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
