"""Where documents begin, in shards that have no index of ours."""

from collections.abc import Iterator

import numpy as np

from shardmill.console import Progress, byte_size, say
from shardmill.shards.documents import SCAN_TOKENS, DocumentReader
from shardmill.shards.stream import Stream, in_temporary_file
from shardmill.storage.threads import map_in_threads

_SCANS_AT_ONCE = 8
_UNANNOUNCED_BYTES = 4 << 20


def scan_starts(reader: DocumentReader, span: range, split: str) -> Stream:
    """From another program's index, or else from the delimiters. They count from `span.start`."""
    found = reader.all_starts(span.start, span.stop)
    if reader.shards.tokens.is_remote and not reader.uses_index and not reader.is_undivided:
        found = _from_afar(reader, span, split)
    return in_temporary_file((starts - span.start for starts in found), "<i8")


def _from_afar(reader: DocumentReader, span: range, split: str) -> Iterator[np.ndarray]:
    width = reader.shards.dtype.itemsize
    if len(span) * width > _UNANNOUNCED_BYTES:
        say(
            f"{reader.shards.path} has no index of its documents: reading its {split} split once "
            f"({byte_size(len(span) * width)}) to find them"
        )
    parts = [span[at : at + SCAN_TOKENS] for at in range(0, len(span), SCAN_TOKENS)]
    found = map_in_threads(lambda part: reader.starts(part.start, part.stop), parts, _SCANS_AT_ONCE)
    with Progress("scan", len(span) * width, "B") as progress:
        for part, starts in zip(parts, found, strict=True):
            progress.advance(len(part) * width)
            yield starts
