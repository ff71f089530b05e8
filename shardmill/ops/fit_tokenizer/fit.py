"""Fits a vocabulary to text, or to the text of some shards."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardmill.calls import Facts, operation
from shardmill.console import byte_size, plural, report, say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.output.changes import file_id
from shardmill.ops.fit_tokenizer.options import FitTokenizerOptions
from shardmill.ops.from_shards import decoded_documents
from shardmill.readers import ReadOptions, list_inputs, plan_ranges, read_documents
from shardmill.shards.dataset import Dataset
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_shards
from shardmill.storage.folder import parent_and_name
from shardmill.tokenizer import TokenizerLike
from shardmill.tokenizer.engines import cut_long_runs
from shardmill.tokenizer.fitting.bpe import fit_bpe, fit_superbpe
from shardmill.urls import without_secrets


@dataclass(frozen=True)
class FittedTokenizer(Facts):
    """What `fit_tokenizer` wrote. It also works as the path of that file."""

    path: str
    vocab_size: int  # less than was asked for, if the text ran out of pairs to merge
    documents: int  # in the sample that it was fitted to
    text_bytes: int
    skipped_rows: int

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@operation(FitTokenizerOptions)
def fit_tokenizer(options: FitTokenizerOptions) -> FittedTokenizer:
    """Fit a byte-level BPE or SuperBPE to text, and write it as a tokenizer.json.

    `sources` is a path, a `Dataset`, or a list of them. A `Dataset` stands for the train split at
    its path. The result describes the tokenizer, and can be passed on as its path.

    >>> import shardmill
    >>> fitted = shardmill.fit_tokenizer("corpus", vocab_size=300, out="small.json")
    >>> fitted.vocab_size, shardmill.load_tokenizer(fitted).vocab_size
    (300, 300)
    """
    out, reading = options.out, ReadOptions.from_options(options)
    folder, name = parent_and_name(out)
    paths = [each.address if isinstance(each, Dataset) else each for each in options.sources]
    if Path(out).is_dir():
        raise ShardmillError(f"{named('out', out)} is a folder: name a file, such as tok.json")
    if file_id(folder.path(name)) in map(file_id, paths):
        raise ShardmillError(f"{named('out', out)} is also a source: write somewhere else")

    tally: Counter[str] = Counter()
    texts = _sample(_texts(options, reading, tally), options.max_bytes, tally)
    if options.superword_from is None:
        tokenizer = fit_bpe(texts, options.vocab_size)
    else:
        tokenizer = fit_superbpe(texts, options.vocab_size, options.superword_from)
    if not tally["documents"]:
        raise ShardmillError(f"no documents in {', '.join(paths)}")

    contents = tokenizer.to_str().encode()
    if folder.read_if_present(name) not in (None, contents) and not options.overwrite:
        raise ShardmillError(
            f"{out} holds something else. To replace it, add {named('overwrite', True)}"
        )
    folder.write(name, contents)
    fitted = FittedTokenizer(
        path=without_secrets(out),
        vocab_size=tokenizer.get_vocab_size(),
        documents=tally["documents"],
        text_bytes=tally["bytes"],
        skipped_rows=tally["skipped"],
    )
    _summarize(fitted, options.vocab_size)
    return fitted


def _summarize(fitted: FittedTokenizer, wanted_size: int) -> None:
    sample = f"{plural(fitted.documents, 'document')}, {byte_size(fitted.text_bytes)}"
    report(f"{fitted.path}: {fitted.vocab_size:,} ids, fitted to {sample}")
    if fitted.skipped_rows:
        say(f"skipped {plural(fitted.skipped_rows, 'row')}")
    if fitted.vocab_size < wanted_size:
        say(f"that is fewer than {wanted_size:,}: the text has no more pairs to merge")


def _texts(
    options: FitTokenizerOptions, reading: ReadOptions, tally: Counter[str]
) -> Iterator[str]:
    """Yield from each dataset and from the files in turn, so that a sample has some of each."""
    datasets = [source for source in options.sources if _is_shards(source)]
    streams = [_from_shards(source, options.src_tokenizer) for source in datasets]
    if files := [source for source in options.sources if source not in datasets]:
        streams.append(_from_files(files, reading, tally))
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return (text for text in in_turns if text is not None)


def _is_shards(source: str | Dataset) -> bool:
    if isinstance(source, Dataset):
        return True
    path = Path(source)
    if path.is_dir():
        names = [entry.name for entry in path.iterdir() if "train" in entry.name]
        return any(name.endswith(SHARD_ENDINGS) for name in names)
    return path.name.endswith(SHARD_ENDINGS)


def _from_shards(source: str | Dataset, tokenizer: TokenizerLike | None) -> Iterator[str]:
    reader, identity = open_shards(source, Hints(tokenizer=tokenizer, prefix="src_"))
    if not identity.is_certain:
        raise ShardmillError(identity.why_unknown)
    documents = decoded_documents(reader, identity.tokenizer, "train", setting="src_tokenizer")
    return (str(utf8, "utf-8", "replace") for utf8 in documents)


def _from_files(sources: list[str], reading: ReadOptions, tally: Counter[str]) -> Iterator[str]:
    listing = list_inputs(sources, reading)
    listing.say_left_out("val", "test")
    files = listing.for_training
    random.Random(0).shuffle(files)  # so that --max-bytes does not take only the first folder
    for file_range in plan_ranges(files, reading):
        for batch in read_documents(file_range, reading):
            if file_range.file not in listing.asked_for:
                batch = batch.without_splits("val", "test")
            tally["skipped"] += sum(batch.skipped.values())
            yield from batch.texts


def _sample(texts: Iterator[str], max_bytes: int, tally: Counter[str]) -> Iterator[str]:
    """Yield texts until they come to `max_bytes`, and count them in `tally`."""
    for text in texts:
        tally.update(documents=1, bytes=len(text.encode()))
        yield from cut_long_runs(text)
        if tally["bytes"] >= max_bytes:
            return
