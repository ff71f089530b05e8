"""Lists the files of a user's sources in a fixed order, each with its split."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from shardmill.console import plural, say, say_once
from shardmill.errors import ShardmillError, named
from shardmill.readers.compression import uncompressed
from shardmill.readers.content import FileRange, suffix_of
from shardmill.readers.fields.sample import TEXT_NAME
from shardmill.readers.finding.data_files import Found, listed, relative
from shardmill.readers.finding.locations import files_of
from shardmill.readers.formats import format_by_name, module_of
from shardmill.readers.options import ReadOptions
from shardmill.readers.reading import read_records, read_rows
from shardmill.readers.splits import (
    FileName,
    ignore_splits_advice,
    may_name_split,
    split_named,
    split_of_record,
    splits_by_name,
    splits_of_sources,
)
from shardmill.storage.files import InputFile
from shardmill.urls import is_url, without_secrets

Sources = Sequence[str | os.PathLike[str]]

# The names of programs never give a split: test.py beside train.py is not a test set.
_PROGRAM = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?js|[jt]sx?|[ch](pp|xx)?|cc|cuh?|cs|java|kt|scala|go|rs|rb|php|swift|lua"
    r"|jl|r|m|hs|ml|exs?|dart|zig|sql|(ba|z)?sh|bat|ps1|ya?ml|toml|ini|cfg|conf|gin|mk|cmake|s?css)"
)
_PAGES = (".md", ".markdown", ".mdx", ".rst", ".html", ".htm", ".tex", ".adoc")
_COLUMNS_OF_SHARDS = re.compile(
    r"(\.shardmill/columns/[^/]+|/columns/[^/]+_(val|train)_\d{6,}\.\w+)\.[0-9a-f]{8}\.parquet$"
)
_FILES_COMPARED = 8  # the text fields of this many small and this many large files are compared


@dataclass
class Listing:
    """The data files of some sources, held-out ones included."""

    files: list[InputFile] = field(default_factory=list)
    splits: dict[InputFile, str] = field(default_factory=dict)  # "val" or "test", by their names
    # Files whose rows' `split` field is ignored, because the user asked for exactly that split:
    # val.jsonl is a source by itself, and all its rows say "val".
    asked_for: set[InputFile] = field(default_factory=set)

    def held_out(self, split: str) -> list[InputFile]:
        return [file for file in self.files if self.splits.get(file) == split]

    @property
    def for_training(self) -> list[InputFile]:
        return [file for file in self.files if file not in self.splits]

    def names(self, *splits: str) -> str:
        """Name the files of these splits, for a message."""
        shared = posixpath.commonprefix([file.path for file in self.files])
        root = shared.rpartition("/")[0]
        return listed([relative(it.path, root) for split in splits for it in self.held_out(split)])

    def say_left_out(self, *splits: str) -> None:
        if names := self.names(*splits):
            say_once(f"held out, and not trained on: {names}")


def find_inputs(sources: Sources) -> list[InputFile]:
    """List all data files of the sources, whatever their names say and their fields are."""
    return _without_repeats([file for it in sources for file in _find(os.fspath(it)).files])


def list_inputs(sources: Sources, options: ReadOptions) -> Listing:
    """List the files to train on and those to hold out. Stop if it is unclear which are meant."""
    listing, paths = Listing(), [os.fspath(source) for source in sources]
    asked_by_name: set[InputFile] = set()  # held-out files that the user named as a source
    for source, source_split in zip(paths, check_sources(paths, options), strict=True):
        found, shown = _find(source), without_secrets(source)
        listing.files += found.files
        if found.root:
            _refuse_two_formats(found, shown)
            _refuse_stray_fields(found, shown, options)
        if options.ignore_splits:
            continue
        splits = _splits_below(found, shown) if found.root else [None] * len(found.files)
        last_name = re.split("[/:]", shown.rstrip("/"))[-1]  # also of hf:org/name:config:split
        if source_split:  # val.jsonl, named beside train.jsonl
            listing.splits |= dict.fromkeys(found.files, source_split)
        elif None in splits and any(splits):  # a folder with training and held-out files
            listing.splits |= {f: s for f, s in zip(found.files, splits, strict=True) if s}
        elif len(set(splits)) > 1:
            raise ShardmillError(f"{shown} has only held-out data. {ignore_splits_advice()}")
        elif (split := splits[0] or split_named(last_name)) in ("val", "test"):
            # The whole source is one held-out split, so that is what the user wants to read.
            asked_by_name.update(found.files)
            if _holds_rows(found.files[0]) and _row_splits(found.files[0], options) == {split}:
                listing.asked_for.update(found.files)
    for file in asked_by_name:
        listing.splits.pop(file, None)
    listing.files = _without_repeats(listing.files)
    _check_web_archives(listing.files)
    return listing


def check_sources(sources: Sequence[str], options: ReadOptions) -> list[str | None]:
    """Return each source's split: "val" for val.jsonl beside train.jsonl. Refuse a test set."""
    names = [without_secrets(source) for source in sources]
    if options.ignore_splits or len(names) < 2:
        return [None] * len(names)
    paths = [
        name if is_url(name) or name.startswith("hf:") else os.path.abspath(name) for name in names
    ]
    data = [path for path in paths if not _is_program(path)]
    found = dict(zip(data, splits_of_sources(list(map(_file_name, data))), strict=True))
    splits = list(map(found.get, paths))
    if "test" in splits:
        raise ShardmillError(
            f"{names[splits.index('test')]} is a test set, by its name. Leave it out, or name its "
            f"folder. {ignore_splits_advice()}"
        )
    return splits


def _find(source: str) -> Found:
    """List one source, and say which of its files were left out."""
    found, shown = _without_columns(files_of(source)), without_secrets(source)
    names = listed([relative(path, found.root) for path in sorted(found.passed_over)])
    if not found.files:
        if names:
            advice = f"It has only {names}. To read one, name it as a source, or give a glob"
        else:
            advice = "Give text, JSON, JSONL, CSV, Parquet, Arrow or WARC files, or their folder"
        raise ShardmillError(f"{shown} has no files to read. {advice}")
    if names:
        say(f"{shown}: passed over {names}. To read one, name it as a source")
    return found


def _without_columns(found: Found) -> Found:
    """Pass over the columns of token shards, which a glob such as **/*.parquet matches too."""
    if not found.root:
        return found
    columns = {file.path for file in found.files if _COLUMNS_OF_SHARDS.search(file.path)}
    files = [file for file in found.files if file.path not in columns]
    return found._replace(files=files, passed_over=[*found.passed_over, *columns])


def _splits_below(found: Found, source: str) -> list[str | None]:
    """Return "val", "test" or None for each file of a folder or glob."""
    if not any(may_name_split(relative(file.path, found.root)) for file in found.files):
        return [None] * len(found.files)
    data = [file for file in found.files if not _is_program(file.path)]
    names = [_file_name(relative(file.path, found.root)) for file in data]
    # In a folder that is mostly code, test/ is a split only beside train/. That is pages' rule.
    if 2 * len(data) <= len(found.files):
        names = [name._replace(kind="page") for name in names]
    splits = dict(zip(data, splits_by_name(names, source), strict=True))
    return [splits.get(file) for file in found.files]


def _refuse_two_formats(found: Found, source: str) -> None:
    """Refuse x.jsonl beside x.jsonl.gz or x.parquet, whose documents would be read twice."""
    by_name = defaultdict(list)
    for file in found.files:
        name = _without_format(file.path) if _holds_rows(file) else uncompressed(file.path)
        by_name[name].append(file)
    for files in by_name.values():
        if len(files) > 1 and len(set(map(_identity, files))) > 1:  # not just links to one file
            first, second = (relative(file.path, found.root) for file in files[:2])
            raise ShardmillError(
                f"{source}: {first} and {second} may hold the same documents. Name the files to "
                "read, or give a glob with one extension"
            )


def _check_web_archives(files: Sequence[InputFile]) -> None:
    """Stop before any work if the web extra is missing, or a WET file repeats a WARC file.

    Common Crawl gives the two the same name in different folders, so only names are compared.
    """
    archives = [file.path for file in files if format_by_name(file.path) == "warc"]
    if archives:
        module_of("warc")
    first_by_name: dict[str, str] = {}
    for path in archives:
        first = first_by_name.setdefault(posixpath.basename(_without_format(path)), path)
        if suffix_of(first) != suffix_of(path):
            raise ShardmillError(
                f"{first} and {path} may hold the same pages. Give only the WARC files, for each "
                "page's main text, or only the WET files, for all of its text"
            )


def _refuse_stray_fields(found: Found, source: str, options: ReadOptions) -> None:
    """Refuse a table of labels beside the data, whose only string field would be taken for text.

    Of files whose names differ only in their numbers, just one is opened.
    """
    if options.needs_fields or not any(map(_holds_rows, found.files)):
        return
    kinds = {re.sub(r"[0-9a-f]{16,}|\d+", "", file.path): file for file in found.files}
    by_size = sorted(kinds.values(), key=lambda file: file.size)
    if len(by_size) == 1:
        return
    tables = list(filter(_holds_rows, by_size))
    sample = tables[:_FILES_COMPARED] + tables[-_FILES_COMPARED:]
    sample += [file for file in by_size if not _holds_rows(file)][:1]
    fields = {file: name for file in dict.fromkeys(sample) if (name := _text_field(file, options))}
    for file, name in fields.items():
        if len(set(fields.values())) > 1 and not TEXT_NAME.fullmatch(name):
            raise ShardmillError(
                f"{source}: {relative(file.path, found.root)} is unlike the other files: its only "
                f"string field is {name!r}. Name the files to read, or if that is text too, give "
                f"{named('text_field', ','.join(sorted(set(fields.values()))))}"
            )


def _text_field(file: InputFile, options: ReadOptions) -> str | None:
    """Return the field that a file's text would come from. The job reports any error later."""
    if not _holds_rows(file):
        return "text"
    batches = read_rows(FileRange(0, file, file.size), options)
    with closing(batches), suppress(ShardmillError, StopIteration):
        return next(batches).text_field
    return None


def _row_splits(file: InputFile, options: ReadOptions) -> set[str | None]:
    """Return the splits that a file's first rows name. The job reports any error later."""
    with suppress(ShardmillError):
        for batch in read_records(FileRange(0, file, file.size), options):
            return set(map(split_of_record, batch.values))
    return set()


def _without_repeats(files: Sequence[InputFile]) -> list[InputFile]:
    """Keep each file once, at its first position, however often it is named or linked to."""
    unique: dict[Hashable, InputFile] = {}
    for file in files:
        key = _identity(file)
        first = unique.setdefault(key, file)
        if first is not file and format_by_name(file.path) and not format_by_name(first.path):
            unique[key] = file  # prefer the name that shows the format
    if repeats := len(files) - len(unique):
        say(f"left out {plural(repeats, 'repeat')} of files named or linked to more than once")
    return list(unique.values())


def _identity(file: InputFile) -> Hashable:
    """Return a key that is the same for all links to one file."""
    if file.is_remote:
        return file.address
    status = os.stat(file.path)
    if not status.st_ino:  # some mounted file systems have no inode numbers
        return os.path.realpath(file.path)
    return status.st_dev, status.st_ino, file.size, file.version


def _file_name(path: str) -> FileName:
    if format_by_name(path) not in (None, "text"):
        return FileName(_without_format(path), "rows")
    return FileName(_without_format(path), "page" if suffix_of(path) in _PAGES else "text")


def _holds_rows(file: InputFile) -> bool:
    return format_by_name(file.path) not in (None, "text")


def _is_program(path: str) -> bool:
    return bool(_PROGRAM.fullmatch(suffix_of(path)))


def _without_format(path: str) -> str:
    """Strip the extensions, so that x.jsonl, x.parquet and x.warc.wet.gz all give x."""
    if not format_by_name(path):
        return path
    return re.sub(r"(?i)\.warc$", "", posixpath.splitext(uncompressed(path))[0])
