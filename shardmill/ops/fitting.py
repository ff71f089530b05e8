"""What fit-tokenizer and fit-classifier share: reading texts in one process, and writing a file."""

import itertools
import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shardmill.console import Progress
from shardmill.errors import ShardmillError, named
from shardmill.jobs.output.changes import file_id
from shardmill.ops.from_shards import decoded_documents
from shardmill.option_groups import FittingOptions
from shardmill.readers import ReadOptions, list_inputs, plan_ranges, read_documents
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.text_or_shards import holds_shards
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_shards
from shardmill.storage.folder import parent_and_name


def check_out(out: str, inputs: Iterable[str] = ()) -> None:
    """Refuse an output that is a folder, or one of these input files."""
    folder, name = parent_and_name(out)
    if Path(out).is_dir():
        raise ShardmillError(f"{named('out', out)} is a folder: name a file")
    if file_id(folder.path(name)) in map(file_id, inputs):
        raise ShardmillError(f"{named('out', out)} is also a source: write somewhere else")


def write_out(out: str, contents: bytes, overwrite: bool) -> None:
    """Write the output atomically. Only --overwrite replaces a file that holds something else."""
    folder, name = parent_and_name(out)
    if folder.read_if_present(name) not in (None, contents) and not overwrite:
        raise ShardmillError(
            f"{out} holds something else. To replace it, add {named('overwrite', True)}"
        )
    folder.write(name, contents)


def read_texts(
    sources: Sequence[str | Dataset], options: FittingOptions, out: str, tally: Counter[str]
) -> Iterator[str]:
    """Yield from each dataset and from the files in turn, so that a sample has some of each.

    Val and test data are left out. Rows that give no text are counted in `tally["skipped"]`.
    No file that is read may be `out`.
    """
    streams, files = [], []
    for source in sources:
        if isinstance(source, Dataset) or _has_train_shards(source):
            streams.append(_from_shards(source, options, out))
        else:
            files.append(source)
    if files:
        streams.append(_from_files(files, options, out, tally))
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return (text for text in in_turns if text is not None)


def _has_train_shards(source: str) -> bool:
    """Tell whether to read a source as shards. A stray model.bin among texts is not one."""
    if not holds_shards(source):
        return False
    if not os.path.isdir(source):
        return True
    return any("train" in name and name.endswith(SHARD_ENDINGS) for name in os.listdir(source))


def _from_shards(source: str | Dataset, options: FittingOptions, out: str) -> Iterator[str]:
    reader, identity = open_shards(source, Hints(tokenizer=options.src_tokenizer, prefix="src_"))
    if not identity.is_certain:
        raise ShardmillError(identity.why_unknown)
    check_out(out, reader.shards.paths())
    documents = decoded_documents(reader, identity.tokenizer, "train", setting="src_tokenizer")
    return (str(utf8, "utf-8", "replace") for utf8 in documents)


def _from_files(
    sources: list[str], options: FittingOptions, out: str, tally: Counter[str]
) -> Iterator[str]:
    reading = ReadOptions.from_options(options)
    listing = list_inputs(sources, reading)
    check_out(out, [file.path for file in listing.files])
    listing.say_left_out("val", "test")
    files = listing.for_training
    random.Random(0).shuffle(files)  # so that --max-bytes does not take only the first folder
    with Progress("reading", sum(file.size for file in files), "B") as progress:
        for file_range in plan_ranges(files, reading):
            for batch in read_documents(file_range, reading):
                if file_range.file not in listing.asked_for:
                    batch = batch.without_splits("val", "test")
                tally["skipped"] += sum(batch.skipped.values())
                yield from batch.texts
                progress.advance(batch.input_bytes)
