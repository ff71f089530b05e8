"""Fits a vocabulary to text, or to the text of some shards."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from shardmill.console import byte_size, plural, report, say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.output.changes import file_id
from shardmill.ops.from_shards import decoded_documents
from shardmill.ops.summary import Count, checks_settings
from shardmill.readers import ReadOptions, list_inputs, plan_ranges, read_documents
from shardmill.shards.detect.discover import SHARD_ENDINGS
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_shards
from shardmill.storage.folder import parent_and_name
from shardmill.tokenizer.engines import cut_long_runs
from shardmill.tokenizer.fitting.bpe import fit_bpe, fit_superbpe

_BYTES = 256


@checks_settings
def fit_tokenizer(
    sources: Sequence[str],
    vocab_size: Count,
    out: str,
    *,
    superword_from: Count | None = None,
    src_tokenizer: str | None = None,
    max_bytes: Count = 500_000_000,
    text_field: str | None = None,
    template: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: int | Literal["none"] | None = None,
    quoting: Literal["csv", "none", None] = None,
    on_error: Literal["fail", "skip"] = "fail",
    ignore_splits: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a tokenizer.json of `vocab_size` ids to `out`, as `shardmill fit-tokenizer` does."""
    options = ReadOptions(
        text_field=text_field,
        template=template,
        separator=separator,
        on_error=on_error,
        encoding=encoding,
        header=header,
        quoting=quoting,
        ignore_splits=ignore_splits,
    )
    if vocab_size <= _BYTES:
        raise SettingError(
            f"{named('vocab_size')} must be at least {_BYTES + 1}: the bytes and a delimiter",
            "vocab_size",
        )
    if superword_from is not None and not _BYTES <= superword_from < vocab_size - 1:
        raise SettingError(
            f"{named('superword_from')} must be from {_BYTES} to two below {named('vocab_size')}, "
            f"not {superword_from:,}: the bytes come first, and the delimiter last",
            "superword_from",
        )
    folder, name = parent_and_name(out)
    if Path(out).is_dir():
        raise ShardmillError(f"{named('out')} {out} is a folder: name a file, such as tok.json")
    if file_id(folder.path(name)) in map(file_id, sources):
        raise ShardmillError(f"{named('out')} {out} is also a source: write somewhere else")
    tally: Counter[str] = Counter()
    texts = _sample(_texts(sources, src_tokenizer, options, tally), max_bytes, tally)
    if superword_from is None:
        tokenizer = fit_bpe(texts, vocab_size)
    else:
        tokenizer = fit_superbpe(texts, vocab_size, superword_from)
    if not tally["documents"]:
        raise ShardmillError(f"no documents in {', '.join(sources)}")

    fitted, size = tokenizer.to_str().encode(), tokenizer.get_vocab_size()
    if folder.read_if_present(name) not in (None, fitted) and not overwrite:
        raise ShardmillError(
            f"{out} holds something else. To replace it, add {named('overwrite', True)}"
        )
    folder.write(name, fitted)
    text = f"{plural(tally['documents'], 'document')}, {byte_size(tally['bytes'])}"
    report(f"{out}: {size:,} ids, fitted to {text}")
    if tally["skipped"]:
        say(f"skipped {plural(tally['skipped'], 'row')}")
    if size < vocab_size:
        say(f"that is fewer than {vocab_size:,}: the text has no more pairs to merge")


def _texts(
    sources: Sequence[str], src_tokenizer: str | None, options: ReadOptions, tally: Counter[str]
) -> Iterator[str]:
    """Datasets and the text take turns, so that --max-bytes leaves none of them out."""
    datasets = [source for source in sources if _holds_shards(Path(source))]
    streams = [_from_shards(source, src_tokenizer) for source in datasets]
    if others := [source for source in sources if source not in datasets]:
        streams.append(_from_files(others, options, tally))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return (text for text in turns if text is not None)


def _from_shards(source: str, src_tokenizer: str | None) -> Iterator[str]:
    reader, identity = open_shards(source, Hints(tokenizer=src_tokenizer, prefix="src_"))
    if not identity.is_certain:
        raise ShardmillError(identity.why_unknown)
    documents = decoded_documents(reader, identity.tokenizer, "train")
    return (str(utf8, "utf-8", "replace") for utf8 in documents)


def _from_files(sources: list[str], options: ReadOptions, tally: Counter[str]) -> Iterator[str]:
    listing = list_inputs(sources, options)
    listing.say_left_out("val", "test")
    files = listing.for_training
    random.Random(0).shuffle(files)  # so that --max-bytes does not take only the first folder
    for file_range in plan_ranges(files, options):
        for batch in read_documents(file_range, options):
            if file_range.file not in listing.asked_for:
                batch = batch.without_splits("val", "test")
            tally["skipped"] += sum(batch.skipped.values())
            yield from batch.texts


def _holds_shards(path: Path) -> bool:
    if path.is_dir():
        names = [entry.name for entry in path.iterdir() if "train" in entry.name]
        return any(name.endswith(SHARD_ENDINGS) for name in names)
    return path.name.endswith(SHARD_ENDINGS)


def _sample(texts: Iterator[str], max_bytes: int, tally: Counter[str]) -> Iterator[str]:
    for text in texts:
        tally.update(documents=1, bytes=len(text.encode()))
        yield from cut_long_runs(text)
        if tally["bytes"] >= max_bytes:
            return
