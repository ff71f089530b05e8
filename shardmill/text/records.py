"""`shardmill.stream.read`: the rows of any input that prep takes, as dicts."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from shardmill.calls import public_call, public_generator
from shardmill.checks import as_count
from shardmill.console import say_once
from shardmill.errors import SettingError, ShardmillError
from shardmill.readers import Listing, ReadOptions, list_inputs, plan_ranges, read_records
from shardmill.readers.splits import split_of_record

Record = dict[str, Any]

# A reader's error may advise a setting that `read` lacks. These point to `prepare` instead.
_PREPARE_ONLY = {
    "on_error": "shardmill.prepare with on_error",
    "text_field": "shardmill.prepare's text_field",
}


@public_call()
def read(
    source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    epochs: int | None = 1,
    separator: str | None = None,
    encoding: str | None = None,
    header: int | Literal["none"] | None = None,
    quoting: Literal["csv", "none", None] = None,
    ignore_splits: bool = False,
) -> Iterator[Record]:
    """Read the rows of `source` in order, as dicts. A text file gives {"text": ...}.

    Args:
        source: A file, folder, glob, URL or Hub dataset, as `shardmill prep` takes, or a list
            of them. A file that is named twice is read once.
        epochs: Passes over it, or `None` to go on for ever.
        separator: Cuts text files into documents. Without it, each file is one document.
        encoding: The encoding of text, JSON and CSV files, if it is not UTF-8.
        header: The line of a table's header, from 1, or `"none"`, where that is in doubt.
        quoting: `"csv"` if a table's quotes enclose cells, or `"none"` if they are text.
        ignore_splits: Also read val and test files, and rows whose `split` field says so.

    >>> "text" in next(read("corpus"))
    True
    """
    options = ReadOptions(
        separator=separator,
        encoding=encoding,
        header=header,
        quoting=quoting,
        ignore_splits=ignore_splits,
    )
    paths = _paths(source)
    listing = list_inputs(paths, options)
    listing.say_left_out("val", "test")
    passes = itertools.count() if epochs is None else range(as_count("epochs", epochs))

    batches = _batches(listing, options, passes, paths)
    return public_generator(batches, **_PREPARE_ONLY)


def _batches(
    listing: Listing, options: ReadOptions, passes: Iterable[int], paths: list[str]
) -> Iterator[list[Record]]:
    for _ in passes:
        has_rows = False
        for part in plan_ranges(listing.for_training, options):
            follows_splits = not options.ignore_splits and part.file not in listing.asked_for
            for batch in read_records(part, options):
                records = batch.values
                if follows_splits:
                    records = [row for row in records if split_of_record(row) in (None, "train")]
                if len(records) < len(batch.values):
                    say_once(f"{part.file.path}: left out the rows whose split is val or test")
                has_rows = has_rows or bool(records)
                yield records
        if not has_rows:  # or endless passes would spin
            which = paths[0] if len(paths) == 1 else "that list of files"
            raise ShardmillError(f"{which} has no rows to read")


def _paths(source: Any) -> list[str]:
    if isinstance(source, set | frozenset):  # each process would read it in another order
        raise SettingError("source is a set, which has no order: give sorted(source)", "source")
    is_many = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    paths = []
    for path in source if is_many else [source]:
        if not isinstance(path, str | os.PathLike):
            kind = type(path).__name__
            raise SettingError(f"read takes a path or a list of paths, not {kind}", "source")
        paths.append(os.fspath(path))
    if not paths:
        raise SettingError("source is empty: give at least one file", "source")
    return paths
