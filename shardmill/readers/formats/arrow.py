"""Arrow's stream and file formats, in which `datasets.save_to_disk` and Feather write."""

import contextlib
import itertools
import os
from collections.abc import Iterator

import pyarrow as pa

from shardmill.io.files import FileRange
from shardmill.readers.content import Content, as_file
from shardmill.readers.formats.columns import (
    first_line,
    lost_rows,
    raise_if_not_damage,
    selector_for,
    to_rows,
)
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import DamagedFile, Rows

_FILE_MAGIC = b"ARROW1\0\0"
_MESSAGES_PER_MAP = 8


def cut(whole: FileRange, head: bytes, piece_bytes: int) -> list[FileRange]:
    """Cut a local file between record batches, unless they depend on a dictionary."""
    edges = [0]
    # What cannot be followed falls to the last piece, whose reader reports it.
    with contextlib.suppress(pa.ArrowException, OSError):
        for kind, start in _messages(whole.file.path, _stream_start(head)):
            if kind == "dictionary":
                return []
            if start - edges[-1] >= piece_bytes and kind == "record batch":
                edges.append(start)
    return [
        FileRange(whole.input, whole.file, stop - start, "arrow", start, stop)
        for start, stop in itertools.pairwise([*edges, whole.size])
    ]


def read(content: Content, piece: FileRange, options: ReadOptions | None) -> Iterator[Rows]:
    stream, done = as_file(_own_bytes(content, piece)), 0
    try:
        stream.read(_stream_start(content.head))
        reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        select = None
        for batch in reader:
            _validate(batch)
            select = select or selector_for(reader.schema, options, content.file.path)
            yield from to_rows(batch, select, done, content.position())
            done += len(batch)
    except Exception as error:  # a builtin, since this may be closed while Python shuts down
        if not isinstance(error, DamagedFile):
            raise_if_not_damage(error)
            problem = f"the Arrow data is truncated or damaged from here on ({first_line(error)})"
            error = DamagedFile(problem)
        yield lost_rows(error.as_skip(), done, content.file.size)


def _validate(batch: pa.RecordBatch) -> None:
    """Arrow files have no checksums, and a damaged offset would crash the process."""
    batch.validate()
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # checked last, and reported row by row
                raise


def _own_bytes(content: Content, piece: FileRange) -> Iterator[bytes]:
    """With the schema before them, the batches of a piece are a stream of their own."""
    if piece.stop is None:
        yield from content.chunks
        return
    if piece.start:
        with Content(piece.file) as beginning:
            stream = beginning.as_file()
            stream.read(_stream_start(beginning.head))
            yield pa.ipc.read_message(stream).serialize().to_pybytes()
    left = piece.stop - piece.start
    while left > 0 and (chunk := next(content.chunks, None)) is not None:
        yield chunk[:left]
        left -= len(chunk)


def _stream_start(head: bytes) -> int:
    """The file format is a stream between a magic and a footer."""
    if not head.startswith(_FILE_MAGIC):
        return 0
    return max(head.find(b"\xff\xff\xff\xff"), len(_FILE_MAGIC))


def _messages(path: str, start: int) -> Iterator[tuple[str, int]]:
    """The kind and offset of each message. Only their headers are touched."""
    while True:
        # Mapped anew now and then, because the pages around each header stay resident.
        with pa.memory_map(os.fsencode(path)) as source:
            source.seek(start)
            for _ in range(_MESSAGES_PER_MAP):
                try:
                    kind = pa.ipc.read_message(source).type
                except EOFError:
                    return
                yield kind, start
                start = source.tell()
