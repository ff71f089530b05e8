"""Helpers for the operations that read shards: checks, decoding, and defaults for the output."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from shardmill.console import Progress
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import COLUMNS_IN_VERSION
from shardmill.shards.documents import DocumentReader, DocumentSpan
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Identity
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer
from shardmill.storage.checksums import checksum, file_checksum
from shardmill.storage.folder import is_remote
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.loading.delimiter import usual_delimiter
from shardmill.tokenizer.tokenizer import first_invalid_id

READ_TOKENS = 1 << 22

_HASHING_THREADS = 8


def check_whole(shards: ShardSet) -> None:
    """Refuse numbered shards of which one is missing."""
    if shards.gap:
        raise ShardmillError(
            f"{shards.path} lacks {shards.gap}, so documents would be joined wrongly. "
            "Copy it again, or give the shards one by one"
        )


def check_ids(
    shards: ShardSet,
    position: int,
    tokens: np.ndarray,
    vocab: Tokenizer | Identity | Vocabulary,
    setting: str = "tokenizer",
) -> None:
    """Refuse tokens that are not in the vocabulary. They were read from `position` on.

    The error suggests correcting `setting`, the option that names the vocabulary.
    """
    if (offset := first_invalid_id(tokens, vocab.vocab_size or 1 << 32)) is not None:
        whose = f"{vocab.name}'s" if vocab.name else "the"
        raise ShardmillError(
            f"{shards.describe(position + offset)}: id {tokens[offset]:,} is not in {whose} "
            f"vocabulary. The file is damaged, or {named(setting)} is wrong"
        )


def decoded_documents(
    reader: DocumentReader, tokenizer: Tokenizer, split: str, setting: str = "tokenizer"
) -> Iterator[bytes | memoryview]:
    """Yield the UTF-8 of each document that begins in a split, and show the progress."""
    for span in spans_of_split(reader, tokenizer, split, setting):
        yield from tokenizer.decode_ranges(span.tokens, span.starts, span.stops, span.has_start)


def spans_of_split(
    reader: DocumentReader, tokenizer: Tokenizer, split: str, setting: str = "tokenizer"
) -> Iterator[DocumentSpan]:
    """Yield the same documents in batches of tokens, whose ids are in the vocabulary."""
    shards = reader.shards
    with Progress(split, shards.only(split).edges[-1], "tokens") as progress:
        for number, shard in enumerate(shards.shards):
            if shard.split != split:
                continue
            for start, stop in ranges_of_shard(shards, number, READ_TOKENS):
                for span in reader.spans(start, stop):
                    check_ids(shards, span.position, span.tokens, tokenizer, setting)
                    yield span
                    progress.advance(len(span.tokens))


def ranges_of_shard(shards: ShardSet, number: int, tokens: int) -> Iterator[tuple[int, int]]:
    """Cut one shard into ranges of so many tokens. Positions count through all the shards."""
    start, stop = shards.edges[number], shards.edges[number + 1]
    return itertools.pairwise([*range(start, stop, tokens), stop])


def vocabulary_of(reader: DocumentReader, identity: Identity, format: str) -> Vocabulary:
    """Return the dtype, delimiter and vocabulary for writing the same ids in a format."""
    delimiters, size = reader.delimiters, identity.vocab_size
    delimiter = delimiters.delimiter
    if delimiters.side == "both" and FORMATS[format].delimiter_side == "after":
        delimiter = delimiters.eos_id
    has_own_index = bool(FORMATS[format].companion_suffixes)
    if delimiter is None and identity.source and not (has_own_index or reader.is_undivided):
        # The source's index separated its documents. This format has none, so it needs a delimiter.
        delimiter = usual_delimiter(identity.tokenizer)
    fits_16_bits = size <= 1 << 16 if size else reader.shards.dtype.itemsize <= 2
    dtype = np.dtype("<u2" if fits_16_bits else "<u4")
    return Vocabulary(dtype, delimiter, identity.name, identity.fingerprint, size)


def name_of(shards: ShardSet) -> str:
    """Return what the names of new shards begin with: as the source's do, or else its folder's."""
    first = shards.shards[0]
    if first.record and first.record.meta_dir == shards.folder:
        return os.path.basename(first.record.manifest.name)
    if match := re.match(r"(.+)_(val|train)[_.]", first.name):
        return match[1]
    return os.path.basename(shards.location).lstrip(".") or "data"


def shard_size_of(shards: ShardSet, writer: Writer) -> int:
    """Return the source's shard size if it has one that `writer` can write, or the default."""
    size = shards.manifest.settings.get("shard_size") if shards.manifest else None
    sizes_but_last = {shard.tokens for shard in shards.only("train").shards[:-1]}
    if size is None and len(sizes_but_last) == 1 and shards.format in ("llmc", "npy"):
        size = sizes_but_last.pop()
    return size if size and size <= writer.largest_shard else DEFAULT_SHARD_SIZE


def input_entries(sources: Sequence[ShardSet]) -> list[dict[str, Any]]:
    """List a job's input files. Each is known by a checksum, so it may move between runs."""
    entries, unhashed = [], []
    for shards in sources:
        for shard in shards.shards:
            for name, stat in {shard.name: shard.stat, **shard.side_files}.items():
                path = shards.folder.path(name)
                size = shard.tokens * shard.dtype.itemsize if name == shard.name else 0
                entry: dict[str, Any] = {"path": path, "size": size, "version": stat.version}
                if shard.record:
                    entry["version"] = _recorded_checksum(shard.record.entry)
                elif not is_remote(path):
                    unhashed.append(entry)
                entries.append(entry)
    if unhashed:
        _add_checksums(unhashed)
    return entries


def _recorded_checksum(entry: ShardEntry) -> str:
    """Combine the checksums that a manifest has of one shard, its index and its columns."""
    # `verify --upgrade` adds block checksums to the same data, so those do not count.
    sidecars = [value for kind, value in entry.sidecars.items() if kind != "blocks"]
    return with_columns(checksum("".join([entry.xxh3, *sidecars]).encode()), entry)


def with_columns(version: str, entry: ShardEntry) -> str:
    """Add the checksum of a shard's columns, if it has any, to its version as a job's input."""
    return f"{version}{COLUMNS_IN_VERSION}{entry.columns['xxh3']}" if entry.columns else version


def _add_checksums(entries: list[dict[str, Any]]) -> None:
    """Hash local files that no manifest lists, and make that each one's version."""
    progress = Progress("checksums", sum(entry["size"] for entry in entries), "B")
    with progress, ThreadPoolExecutor(_HASHING_THREADS) as threads:
        versions = threads.map(file_checksum, [entry["path"] for entry in entries])
        for entry, version in zip(entries, versions, strict=True):
            entry["version"] = version
            progress.advance(entry["size"])
