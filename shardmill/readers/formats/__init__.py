"""The table of input formats, and the detection of a file's format.

A file's content decides where it is unambiguous, and otherwise its name does.

To add a format, write a module here and give it a row in FORMATS. The module must have

    read(content, options) -> Iterator[RowBatch]

which yields the rows of `content.range`, as a `Selector` takes them. It may have

    split(content, options, range_bytes) -> list[FileRange]    so that workers can share a file
    rows_before(file_range) -> int                             a quick count, for error messages
"""

import importlib
import re
from types import ModuleType
from typing import NamedTuple

from shardmill.errors import StoredMessage, missing_extra
from shardmill.readers.content import HEAD_BYTES, suffix_of
from shardmill.readers.values import ENCODING_ADVICE


class InputFormat(NamedTuple):
    """One row of FORMATS."""

    module: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()  # the first bytes of a binary format
    # What such a file is in a folder. A "dataset" is surely data. A "table" may be a config file
    # among source code, and "prose" is read along with either.
    role: str = "dataset"
    ranges_in_rows: bool = False  # a FileRange counts rows, and not bytes
    extra: str | None = None  # the extra that installs the module's libraries


_WARC_MAGIC = tuple(
    b"WARC/" + version + line_end
    for version in (b"1.0", b"1.1", b"0.17", b"0.18")
    for line_end in (b"\r\n", b"\n")
)
FORMATS = {
    "parquet": InputFormat(
        "parquet", (".parquet", ".parq", ".pq"), (b"PAR1\x15", b"PAR1\0"), ranges_in_rows=True
    ),
    "arrow": InputFormat(
        "arrow", (".arrow", ".arrows", ".feather", ".ipc"), (b"ARROW1\0\0", b"\xff\xff\xff\xff")
    ),
    "warc": InputFormat("warc", (".warc", ".wet"), _WARC_MAGIC, extra="web"),
    "jsonl": InputFormat("json", (".jsonl", ".ndjson", ".jsonlines")),
    "json": InputFormat("json", (".json",), role="table"),
    "csv": InputFormat("csv", (".csv", ".tsv", ".tab"), role="table"),
    "text": InputFormat(
        "text", (".txt", ".text", ".md", ".markdown", ".mdx", ".rst"), role="prose"
    ),
}
# Kinds of file that we recognize but cannot read, each with the problem to report.
UNREADABLE = {
    "archive": "this is an archive; unpack it and give the folder",
    "binary": "this is not text, Parquet, Arrow, JSON, CSV or WARC; convert it to one of them",
    "wide": StoredMessage("this is not UTF-8 text, and may be UTF-16; ", ENCODING_ADVICE),
    "pointer": "this is a Git LFS pointer, not the data; run `git lfs pull` in its repository",
    "wat": "this is a WAT file, which has no text of pages; give the crawl's WARC or WET files",
}
POINTER_SIZES = range(125, 145)  # in bytes, of a file that Git LFS leaves in place of the data
_NOT_DATA = {
    "archive": re.compile(
        rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|.{257}ustar {0,2}\0", re.S
    ),
    "pointer": re.compile(
        rb"version https://git-lfs\.github\.com/spec/v1\r?\n"
        rb"oid sha256:[0-9a-f]{64}\r?\nsize \d+\s*\Z"
    ),
    # A WAT file is a web archive whose records hold only metadata, as JSON.
    "wat": re.compile(
        rb"WARC/1.{,4096}?\nWARC-Type: metadata\r\n([^\r\n]+\r\n){,20}\r\n"
        rb'\{"(Container|Envelope)"',
        re.S,
    ),
}
_NOT_TEXT = re.compile(rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a")
_OPENS_RECORDS = re.compile(rb'\s*(\[\s*)?\{\s*"')


def module_of(name: str) -> ModuleType:
    """Import a format's module on first use, since pyarrow and orjson load slowly or are absent."""
    try:
        return importlib.import_module(f"{__name__}.{FORMATS[name].module}")
    except ModuleNotFoundError:
        if not (extra := FORMATS[name].extra):
            raise
        raise missing_extra(f"reading {name.upper()} files", extra) from None


def format_by_name(path: str) -> str | None:
    suffix = suffix_of(path)
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def is_binary(head: bytes) -> bool:
    """Whether the first bytes identify the file, so that no text encoding applies to it."""
    return bool(_format_by_magic(head) or _NOT_TEXT.match(head))


def detect_format(path: str, head: bytes, expect_fields: bool = False) -> str:
    """Return a key of FORMATS or of UNREADABLE. `head` is the file's start, decompressed.

    With `expect_fields`, the options name fields, so a text file that looks like JSON is JSON.
    """
    if certain := _format_by_magic(head):
        return certain
    by_name = format_by_name(path)
    if by_name and not FORMATS[by_name].magic and head.count(0) > len(head) / 4:
        return "wide"  # probably UTF-16. Zero bytes are valid UTF-8, so decoding would not fail
    if by_name in ("json", "jsonl"):
        return _json_layout(head)
    if by_name and FORMATS[by_name].magic:  # it is named as a binary format, but is not one
        return _json_layout(head) if _OPENS_RECORDS.match(head) else by_name
    if _NOT_TEXT.match(head) or (by_name is None and b"\0" in head[:8192]):
        return "binary"
    if _OPENS_RECORDS.match(head):
        has_no_extension = suffix_of(path).lstrip(".0123456789") in ("", "dat", "data")
        if expect_fields or (by_name is None and (has_no_extension or holds_json_lines(head))):
            return _json_layout(head)
    return by_name or "text"


def holds_json_lines(head: bytes) -> bool:
    lines = _first_lines(head) if _OPENS_RECORDS.match(head) else []
    return len(lines) > 1 and all(map(_is_json, lines))


def is_pointer(head: bytes) -> bool:
    return bool(_NOT_DATA["pointer"].match(head))


def _format_by_magic(head: bytes) -> str | None:
    found = (name for name, format in FORMATS.items() if head.startswith(format.magic))
    others = (name for name, magic in _NOT_DATA.items() if magic.match(head))
    return next(others, None) or next(found, None)


def _json_layout(head: bytes) -> str:
    """Return "jsonl" for one value on each line, or "json" for an array or multi-line values."""
    lines = _first_lines(head)
    if head.lstrip().startswith(b"["):
        return "jsonl" if len(lines) > 1 and _is_json(lines[0]) else "json"
    if b"\n" not in head and b"\r" in head:
        return "json"
    if len(lines) > 1 and lines[0].startswith(b"{") and not any(map(_is_json, lines)):
        return "jsonl" if all(line.startswith(b'{"') for line in lines) else "json"
    return "json" if lines[:1] == [b"{"] else "jsonl"


def _first_lines(head: bytes) -> list[bytes]:
    """Return the first two complete lines that are not blank."""
    lines = head.split(b"\n", 50)
    if len(lines) > 50 or len(head) >= HEAD_BYTES:
        lines.pop()
    return [line.strip() for line in lines if line.strip()][:2]


def _is_json(line: bytes) -> bool:
    import orjson

    try:
        return isinstance(orjson.loads(line), dict | list)
    except orjson.JSONDecodeError:
        return False
