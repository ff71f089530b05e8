"""Reads the pages of a web archive: WARC, which holds HTTP responses, or WET, which holds text.

Every record takes a number, but those that only describe the crawl are not rows. A page that gives
no text is counted and never stops a job, since every crawl has some. Damage to the file does.

A file is not cut into ranges. A page may itself hold an archive, so only reading from the start
shows where the records begin.
"""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastwarc.stream_io import BrotliReader, ChunkedReader, GzipReader, WarcReader, ZstdReader
from fastwarc.warc import ArchiveIterator, WarcRecord

from shardmill.readers.content import FileContent
from shardmill.readers.fields.selector import choose_selector
from shardmill.readers.formats.web_page import NOT_TEXT, may_be_text, page_text
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import DamagedFileError, ParsedRow, RowBatch, in_batches
from shardmill.readers.values import BLANK, Skip, gather

MAX_PAGE_BYTES = 16_000_000  # both as stored and decompressed
_READ_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 20
_FIELDS = ("text", "url", "date", "id")

_TOO_LARGE = Skip("page too large")
_BROKEN_RESPONSE = Skip("broken HTTP response")

_NOT_ROWS = ("warcinfo", "request", "metadata")
_CRAWLER_SCHEMES = ("metadata:", "urn:")  # crawlers store their logs and screenshots under these
_ROBOTS_URL = re.compile(r"\w+://[^/]*/robots\.txt")
_CREDENTIALS = re.compile(r"^(\w+://)[^/?#]*@")

# For each HTTP coding: how a body in that coding begins, and its reader. The beginning is checked
# because some crawlers decode a body and keep the header that names its coding.
_NOT_MARKUP = rb"(?!(\xef\xbb\xbf)?\s*<[!?a-zA-Z])"
_CODINGS: dict[str, tuple[bytes, Callable[[io.BytesIO], WarcReader]]] = {
    "chunked": (rb"[0-9a-fA-F]+ *(;.*)?\r\n", ChunkedReader),
    "gzip": (rb"\x1f\x8b", GzipReader),
    "x-gzip": (rb"\x1f\x8b", GzipReader),
    "zstd": (rb"\x28\xb5\x2f\xfd", ZstdReader),
    "deflate": (_NOT_MARKUP, partial(GzipReader, zlib=True)),
    "br": (_NOT_MARKUP, BrotliReader),
}


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    select = choose_selector([dict.fromkeys(_FIELDS, "")], options, content.file.path)
    select = replace(select, example=dict.fromkeys(_FIELDS, 0))  # none has fields inside it
    return in_batches(_rows(content), content.position, "record", select)


def _rows(content: FileContent) -> Iterator[ParsedRow]:
    # With no buffer in between, damage is raised at the record that has it, and not earlier.
    stream = content.as_file().detach()
    records = ArchiveIterator(
        stream, parse_http=False, stream_detect=False, max_header_len=_MAX_HEADER_BYTES
    )
    try:
        for number, record in enumerate(records):
            block = _read_block(record)
            yield number, _row(record, block), len(block or b"")
    except OSError as error:
        if error.errno:  # the disk failed, and the file may be fine
            raise
        raise DamagedFileError(f"the web archive is damaged from here on ({error})") from None


def _read_block(record: WarcRecord) -> bytes | None:
    """Return a record's content, or None if it is too large.

    This checks the length, because fastwarc ends without an error where a file is cut short.
    """
    length = record.content_length
    block = record.reader.read(length) if length <= MAX_PAGE_BYTES else None
    found = record.consume() if block is None else len(block)
    if found < length or not record.headers.get("Content-Length"):
        raise DamagedFileError("this record is incomplete; copy or download the file again")
    return block


def _row(record: WarcRecord, block: bytes | None) -> dict[str, Any] | Skip:
    """Return a page's fields, or the reason why the record gives no page."""
    headers = record.headers
    kind = (headers.get("WARC-Type") or "").lower()
    url = (headers.get("WARC-Target-URI") or "").removeprefix("<").removesuffix(">")
    if kind in _NOT_ROWS or (kind == "resource" and url.startswith(_CRAWLER_SCHEMES)):
        return BLANK
    if kind not in ("response", "resource", "conversion"):
        return Skip("revisit" if kind == "revisit" else "other kind of record")
    if _ROBOTS_URL.fullmatch(url):
        return Skip("robots.txt")
    if block is None:
        return _TOO_LARGE
    content_type = headers.get("Content-Type") or ""
    if kind == "response" and block.startswith(b"HTTP/"):
        text = _response_text(record, block)
    elif kind == "conversion" and content_type == "text/plain":  # WET, which is always UTF-8
        text = block.decode(errors="replace")
    else:
        text = page_text(block, content_type)
    if isinstance(text, Skip):
        return text
    return {
        "text": text,
        "url": _CREDENTIALS.sub(r"\1", url) or None,
        "date": headers.get("WARC-Date"),
        "id": headers.get("WARC-Record-ID"),
    }


def _response_text(record: WarcRecord, block: bytes) -> str | Skip:
    """Return the text of an HTTP response. It is parsed in memory, so any error is the page's."""
    record.set_bytes_content(block)
    record.is_http = True
    try:
        record.parse_http("none", max_header_len=_MAX_HEADER_BYTES, quirks_mode=True)
        if record.http_headers.status_code != 200:
            return Skip("HTTP status not 200")
        content_type = record.http_headers.get("Content-Type") or ""
        if not may_be_text(content_type):
            return NOT_TEXT
        body = _decoded_body(record)
    except OSError:
        return _BROKEN_RESPONSE
    return _TOO_LARGE if body is None else page_text(body, content_type)


def _decoded_body(record: WarcRecord) -> bytes | None:
    """Undo a response's chunking and compression. Return None if the result is too large.

    Common Crawl stores bodies decoded, and renames these two headers, so nothing is undone there.
    """
    body: bytes | None = record.reader.read()
    get = record.http_headers.get
    codings = f"{get('Content-Encoding', '')} {get('Transfer-Encoding', '')}".lower()
    for coding in reversed(codings.replace(",", " ").split()):
        if body and coding in _CODINGS:
            beginning, reader = _CODINGS[coding]
            if re.match(beginning, body):
                parts = iter(partial(reader(io.BytesIO(body)).read, _READ_BYTES), b"")
                body = gather(parts, MAX_PAGE_BYTES)
    return body
