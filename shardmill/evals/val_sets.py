"""Reads the held-out sets of `--val-set` as text, so that any model is scored on the same."""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import xxhash

from shardmill.checks import as_bytes
from shardmill.console import Progress, byte_size, plural
from shardmill.errors import ShardmillError, named
from shardmill.readers import ReadOptions, list_inputs, plan_ranges, read_documents
from shardmill.shards.detect.text_or_shards import holds_shards
from shardmill.shards.documents import SCAN_TOKENS
from shardmill.shards.open import open_shards
from shardmill.storage.folder import shown

_LONGEST_PASSAGE = 1 << 14  # in characters
_FEWEST_PASSAGES = 16  # in a sample
_SAMPLE_SEED = 0x5E75  # it keeps the sample independent of the hash that chose a val split


@dataclass(frozen=True)
class ValSet:
    """Some held-out documents. `origin` says where they are from, for people to read."""

    texts: list[str]
    origin: str

    @cached_property
    def size(self) -> int:
        """The text's length in UTF-8 bytes."""
        return sum(len(text.encode()) for text in self.texts)

    @cached_property
    def checksum(self) -> str:
        """Identifies the text, whatever the order of its documents."""
        return xxhash.xxh3_64_hexdigest(json.dumps(sorted(self.texts)).encode())

    def first(self, count: int | None) -> "ValSet":
        """Return the first `count` documents, or all of them for None."""
        if count is None or count >= len(self.texts):
            return self
        return ValSet(self.texts[:count], f"the first of {len(self.texts):,}")

    def describe(self) -> str:
        return f"{plural(len(self.texts), 'document')}, {byte_size(self.size)}, {self.origin}"


def read_val_sets(
    locations: Mapping[str, str], size: str | int, reading: ReadOptions
) -> dict[str, ValSet]:
    """Read each set whole, or a sample of `size` if it is larger. `reading` is for files."""
    limit, reading = as_bytes("val_set_size", size), replace(reading, chat=False)
    return {name: _read(location, limit, reading) for name, location in locations.items()}


def passages(text: str, longest: int = _LONGEST_PASSAGE) -> Iterator[str]:
    """Cut a long text into pieces, each after a line or a word where it has one."""
    start = 0
    while len(text) - start > longest:
        middle, stop = start + longest // 2, start + longest
        stop = text.rfind("\n", middle, stop) + 1 or text.rfind(" ", middle, stop) + 1 or stop
        yield text[start:stop]
        start = stop
    yield text[start:]


def _read(location: str, limit: int, reading: ReadOptions) -> ValSet:
    split, texts = _open_shards(location) if holds_shards(location) else _open(location, reading)
    origin = f"the {split} split of {shown(location)}" if split else shown(location)
    head, size = [], 0
    for text in texts:
        head.append(text)
        if (size := size + len(text.encode())) > limit:
            return ValSet(_sample(itertools.chain(head, texts), limit), f"sampled from {origin}")
    if not head:
        raise ShardmillError(f"{origin} has no text: give {named('val_set')} other data")
    return ValSet(head, f"all of {origin}")


def _sample(texts: Iterable[str], limit: int) -> list[str]:
    """Return the passages of lowest hash that fit in `limit` bytes, in their own order."""
    longest = max(min(_LONGEST_PASSAGE, limit // _FEWEST_PASSAGES), 1)
    kept: list[tuple[int, int, str]] = []  # a heap, whose top is the highest hash
    size, cutoff = 0, 2**64
    for number, text in enumerate(piece for whole in texts for piece in passages(whole, longest)):
        if (key := xxhash.xxh3_64_intdigest(utf8 := text.encode(), _SAMPLE_SEED)) >= cutoff:
            continue
        heapq.heappush(kept, (-key, number, text))
        size += len(utf8)
        while size > limit and len(kept) > 1:
            negated, _, dropped = heapq.heappop(kept)
            size, cutoff = size - len(dropped.encode()), -negated
    return [text for _, _, text in sorted(kept, key=lambda each: each[1])]


def _open_shards(location: str) -> tuple[str | None, Iterator[str]]:
    """Return the split to read, or None for all, and its texts."""
    opened = open_shards(location)
    if not opened.identity.is_certain or opened.identity.doubt or opened.identity.lacks_delimiter:
        raise ShardmillError(
            f"cannot tell the vocabulary or the documents of {shown(location)}: run `shardmill "
            f"convert` on it first, and give {named('val_set')} the result"
        )
    if opened.shards.has_mask:
        raise ShardmillError(
            f"{shown(location)} holds conversations, and {named('val_set')} takes plain text. "
            "To score replies, use `shardmill evaluate --shards`"
        )
    has_val = "val" in opened.shards.splits and opened.shards.only("val").edges[-1] > 1
    shards = opened.shards.only("val") if has_val else opened.shards
    reader, tokenizer = replace(opened.reader, shards=shards), opened.identity.tokenizer

    def texts() -> Iterator[str]:
        with Progress("val set", reader.length, "tokens") as progress:
            for start in range(0, reader.length, SCAN_TOKENS):
                for span in reader.spans(start, min(start + SCAN_TOKENS, reader.length)):
                    utf8 = tokenizer.decode_ranges(
                        span.tokens, span.starts, span.stops, span.has_start
                    )
                    yield from (str(each, "utf-8", "replace") for each in utf8 if len(each))
                    progress.advance(len(span.tokens))

    return "val" if has_val else None, texts()


def _open(location: str, reading: ReadOptions) -> tuple[str | None, Iterator[str]]:
    """Do the same for files of text. The names of files, or else rows' fields, give the splits."""
    listing = list_inputs([location], reading)
    split = next(filter(listing.held_out, ("val", "test")), None)
    files = listing.held_out(split) if split else listing.files

    def rows() -> Iterator[tuple[str, str | None]]:
        with Progress("val set", sum(file.size for file in files), "B") as progress:
            for file_range in plan_ranges(files, reading):
                for batch in read_documents(file_range, reading):
                    yield from itertools.zip_longest(batch.texts, batch.splits or ())
                    progress.advance(batch.input_bytes)

    if split is None and len(stated := {stated for _, stated in rows()}) > 1:
        split = "val" if "val" in stated else "test" if "test" in stated else None
        return split, (text for text, own in rows() if split in (None, own))
    return split, (text for text, _ in rows())
