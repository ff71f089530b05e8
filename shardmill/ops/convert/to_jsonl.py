"""Writes shards back to text, as JSON lines. The files appear only once all are complete."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shardmill.console import plural, report, say
from shardmill.errors import ShardmillError, named
from shardmill.ops.convert.options import ConvertOptions
from shardmill.ops.from_shards import check_whole, spans_of_split
from shardmill.readers.fields.kept import as_text
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.documents import DocumentReader
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.atomic import sync_folder
from shardmill.storage.folder import Folder, is_remote, parent_and_name, shown
from shardmill.storage.links import refuse_links_below
from shardmill.storage.lock import locked
from shardmill.tokenizer import Tokenizer

_UNFINISHED = "UNFINISHED"  # a marker file, beside files of which only some have appeared
_UNFINISHED_TEXT = b"`shardmill convert --to jsonl` was stopped. Run it again.\n"


def write_jsonl(
    reader: DocumentReader, tokenizer: Tokenizer, options: ConvertOptions
) -> tuple[str, int]:
    """Write one file, or a folder with a file for each split. Return its path and its documents."""
    if options.workers and options.workers > 1:
        workers = named("workers", options.workers)
        say(f"jsonl is written by one process, so of {workers} only one is used")
    shards = reader.shards
    if reader.is_undivided:
        raise ShardmillError(f"{shards.path} has no documents to make lines of")
    check_whole(shards)
    folder, name = parent_and_name(options.dst)
    path = shown(folder.path(name))
    splits_by_file = {name: shards.splits}
    if not shards.is_single_file and not name.lower().endswith((".jsonl", ".json")):
        folder = folder / name
        splits_by_file = {f"{split}.jsonl": (split,) for split in shards.splits}
    _check_may_write(folder, list(splits_by_file), shards, options)

    lines, repaired = dict.fromkeys(splits_by_file, 0), 0
    with _created_together(folder, list(splits_by_file)) as files:
        for name, file in files.items():
            for split in splits_by_file[name]:
                written, invalid = _write_split(file, reader, tokenizer, split, options)
                lines[name] += written
                repaired += invalid
    for name, count in lines.items():
        report(f"{shown(folder.path(name))}: {plural(count, 'document')}")
    if repaired:
        say(f"in {repaired:,} of them, bytes that are no whole character became U+FFFD")
    return path, sum(lines.values())


def _check_may_write(
    folder: Folder, names: list[str], shards: ShardSet, options: ConvertOptions
) -> None:
    was_stopped = len(names) > 1 and folder.read_if_present(_UNFINISHED) == _UNFINISHED_TEXT
    sources = set(map(os.path.realpath, shards.paths()))
    for name in filter(folder.stat, names):
        path = folder.path(name)
        if os.path.realpath(path) in sources:
            raise ShardmillError(f"{options.dst} is the source itself: write somewhere else")
        if not (options.overwrite or was_stopped):
            raise ShardmillError(f"{shown(path)} exists. Add {named('overwrite', True)}")


def _write_split(
    file: BinaryIO,
    reader: DocumentReader,
    tokenizer: Tokenizer,
    split: str,
    options: ConvertOptions,
) -> tuple[int, int]:
    """Write a line for each document. Return their number, and how many were not valid UTF-8."""
    import orjson

    shards = reader.shards
    # A single file always opens as train. If its name says val, its text must stay held out.
    is_val_file = shards.is_single_file and split_by_name(shards.shards[0].name) == "val"
    label = "val" if is_val_file else split
    written = invalid = 0
    for utf8, fields in _documents(reader, tokenizer, split):
        text = str(utf8, "utf-8", "replace")
        if "\ufffd" in text and text.encode() != utf8:
            if options.invalid_utf8 == "fail":
                raise ShardmillError(
                    f"document {written:,} in the {split} split of {shards.path} has bytes that "
                    "are no whole character. If the vocabulary is right, add "
                    f"{named('invalid_utf8', 'replace')}"
                )
            invalid += 1
        file.write(orjson.dumps({"text": text, "split": label, **fields}, default=as_text) + b"\n")
        written += 1
    return written, invalid


def _documents(
    reader: DocumentReader, tokenizer: Tokenizer, split: str
) -> Iterator[tuple[bytes | memoryview, dict[str, Any]]]:
    """Yield each document's UTF-8, and its columns as fields. A fragment has none."""
    shards = reader.shards
    keys = [_field_name(name, shards) for name in shards.columns]
    for span in spans_of_split(reader, tokenizer, split):
        rows: list[dict[str, Any]] = []
        if keys:
            first = shards.documents_before(span.position)
            table = shards.column_reader.read(first, first + int(span.begins.sum()))
            rows = table.rename_columns(keys).to_pylist()
        fields = map(_without_infinities, rows)
        texts = tokenizer.decode_ranges(span.tokens, span.starts, span.stops, span.has_start)
        for utf8, begins in zip(texts, span.begins.tolist(), strict=True):
            yield utf8, next(fields) if keys and begins else {}


def _field_name(column: str, shards: ShardSet) -> str:
    """Keep a column from taking the place of a line's own `text` or `split`."""
    name = column
    while name.lower() in ("text", "split") or (name != column and name in shards.columns):
        name = f"column_{name}"
    return name


def _without_infinities(row: dict[str, Any]) -> dict[str, Any]:
    """Spell an infinite number as text, since JSON has none."""
    return {name: str(it) if it in (math.inf, -math.inf) else it for name, it in row.items()}


@contextmanager
def _created_together(folder: Folder, names: list[str]) -> Iterator[dict[str, BinaryIO]]:
    """Open files to write, which get their names only when all of them are complete.

    One file is simply renamed. For several, there are three cases:
    - A new folder on a disk is written elsewhere, and renamed whole.
    - Otherwise they appear one by one, and a marker file stands beside them until the last has.
    - If they replace old files, those go only once all the new ones are complete.
    """
    path, are_several = Path(folder.location), len(names) > 1
    is_new_folder = are_several and not is_remote(folder.location) and not os.path.lexists(path)
    needs_marker = are_several and not is_new_folder
    is_replacing = needs_marker and any(map(folder.stat, names))
    # The work folder lies beside what appears last: the new folder, or the last file.
    parent, last = parent_and_name(path) if is_new_folder else (folder, names[-1])
    refuse_links_below(parent, f".{last}.converting")
    work = parent / f".{last}.converting"
    drafts = work / "files"
    target = drafts / last if is_new_folder or is_replacing else folder
    with locked(work, shown(parent.path(last))):
        try:
            drafts.remove_tree()  # a kill may have left some
            drafts.write(_UNFINISHED, _UNFINISHED_TEXT)
            with ExitStack() as stack:
                yield {name: stack.enter_context(target.create(name, drafts)) for name in names}
                if needs_marker and not is_replacing:
                    folder.write(_UNFINISHED, _UNFINISHED_TEXT, drafts)
            if is_replacing:
                drafts.move(_UNFINISHED, folder)
                folder.remove(names)  # all first, so that no new file stands beside an old one
                for name in names:
                    target.move(name, folder)
            if needs_marker:
                folder.remove([_UNFINISHED])
            elif is_new_folder:
                os.rename(target.location, path)
                sync_folder(path.parent)
        finally:
            work.remove_tree()
