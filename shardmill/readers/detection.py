"""Which format a file is in: by content where that is certain, else by name."""

import posixpath
import re

from shardmill.readers import compression
from shardmill.readers.content import HEAD_BYTES

_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".mdx", ".rst"), "text"),
}
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|.{257}ustar {0,2}\0", re.S)
_NOT_TEXT = re.compile(rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a")
_OPENS_RECORDS = re.compile(rb'\s*(\[\s*)?\{\s*"')


def suffix_of(path: str) -> str:
    """The extension that tells the format: `.json` for `C4.JSON.GZ`."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def format_by_name(path: str) -> str | None:
    return _BY_SUFFIX.get(suffix_of(path))


def detect_format(path: str, head: bytes, expect_fields: bool = False) -> str:
    """One of parquet, arrow, jsonl, json, csv and text, or else archive or binary."""
    named = format_by_name(path)
    if head.startswith((b"PAR1\x15", b"PAR1\0")):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if _ARCHIVE.match(head):
        return "archive"
    if named in ("json", "jsonl"):
        return _json_layout(head)
    if named in ("parquet", "arrow"):
        return _json_layout(head) if _OPENS_RECORDS.match(head) else named
    if _NOT_TEXT.match(head) or (named is None and b"\0" in head[:8192]):
        return "binary"
    if _OPENS_RECORDS.match(head):
        nameless = suffix_of(path).lstrip(".0123456789") in ("", "dat", "data")
        lines = _first_lines(head)
        if expect_fields or nameless or (len(lines) > 1 and all(map(_is_json, lines))):
            return _json_layout(head) if expect_fields or named is None else named
    return named or "text"


def _json_layout(head: bytes) -> str:
    """Tell a value on each line (jsonl) from an array, or values spread over lines (json)."""
    lines = _first_lines(head)
    if head.lstrip().startswith(b"["):
        return "jsonl" if len(lines) > 1 and _is_json(lines[0]) else "json"
    if b"\n" not in head and b"\r" in head:
        return "json"
    if len(lines) > 1 and lines[0].startswith(b"{") and not any(map(_is_json, lines)):
        return "jsonl" if all(line.startswith(b'{"') for line in lines) else "json"
    return "json" if lines[:1] == [b"{"] else "jsonl"


def _first_lines(head: bytes) -> list[bytes]:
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
