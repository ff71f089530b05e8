"""What the operations on shards share: opening them, and a job that has them as its input."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.console import Progress
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import Inputs, Job, Plan, ShardLimits
from shardmill.jobs.tasks import EncodedBatch, Task, task_bytes_for
from shardmill.shards.detect.discover import SHARD_ENDINGS
from shardmill.shards.documents import DocumentReader, DocumentSpan
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Shard
from shardmill.shards.identity import Identity
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer, tokenizer_files
from shardmill.storage.checksums import file_checksum
from shardmill.storage.folder import folder_at, is_remote, parent_and_name
from shardmill.tokenizer import TokenBatch, Tokenizer
from shardmill.tokenizer.loading.delimiter import usual_delimiter
from shardmill.tokenizer.tokenizer import first_invalid_id

READ_TOKENS = 1 << 22


def vocabulary_of(reader: DocumentReader, identity: Identity, format: str) -> Vocabulary:
    """What the same tokens are to be written as, in a format."""
    delimiters, size = reader.delimiters, identity.vocab_size
    delimiter = delimiters.delimiter
    if delimiters.side == "both" and FORMATS[format].delimiter_side == "after":
        delimiter = delimiters.eos_id
    has_own_index = bool(FORMATS[format].companion_suffixes)
    if delimiter is None and identity.source and not (has_own_index or reader.is_undivided):
        # This format has nothing else to part documents.
        delimiter = usual_delimiter(identity.tokenizer)
    is_narrow = size <= 1 << 16 if size else reader.shards.dtype.itemsize <= 2
    dtype = np.dtype("<u2" if is_narrow else "<u4")
    return Vocabulary(dtype, delimiter, identity.name, identity.fingerprint, size)


def decoded_documents(
    reader: DocumentReader, tokenizer: Tokenizer, split: str
) -> Iterator[bytes | memoryview]:
    """The text of each document that begins in a split."""
    shards = reader.shards
    with Progress(split, shards.only(split).edges[-1], "tokens") as progress:
        for shard, edge in zip(shards.shards, shards.edges, strict=False):
            if shard.split != split or not shard.tokens:
                continue
            for start in range(edge, edge + shard.tokens, READ_TOKENS):
                for span in reader.spans(start, min(start + READ_TOKENS, edge + shard.tokens)):
                    check_ids(shards, span.position, span.tokens, tokenizer)
                    yield from tokenizer.decode_ranges(
                        span.tokens, span.starts, span.stops, span.has_start
                    )
                    progress.advance(len(span.tokens))


def writer_for(
    shards: ShardSet, destination: str, vocabulary: Vocabulary, format: str, has_mask: bool = False
) -> Writer:
    """A file for a file, and a folder for a folder."""
    if not destination:
        raise ShardmillError("DST is empty: name a file or a folder")
    location = folder_at(destination).location
    if shards.lies_at(location):
        raise ShardmillError(f"{destination} is the source itself: write somewhere else")
    check_whole(shards)
    parent, name = parent_and_name(destination)
    if shards.is_single_file:
        if destination.endswith("/") or not name or os.path.isdir(location):
            raise ShardmillError(f"{shards.path} is a file, so {destination} must name a file too")
        if format == "megatron" and not name.endswith(".bin"):
            raise ShardmillError(f"Megatron reads X.bin beside X.idx: write {destination}.bin")
        return Writer.to_file(destination, vocabulary, format, has_mask)
    if (name and parent.stat(name)) or name.endswith(SHARD_ENDINGS):
        raise ShardmillError(f"{shards.path} is a folder, so {destination} must be a folder too")
    return Writer.to_folder(destination, name_of(shards), vocabulary, format, has_mask)


def job_from_shards(
    command: str,
    encoder: "ShardEncoder",
    tokenizer: Tokenizer | None,
    settings: dict[str, Any],
    shard_size: int | None,
    engine: str = "auto",
) -> Job:
    """Return the job that runs `encoder` over all of its shards."""
    shards, writer = encoder.reader.shards, encoder.writer
    if writer.is_single_file and shard_size:
        raise ShardmillError(f"{named('shard_size')} is for folders: a file gives one file")
    if not writer.is_single_file:
        shard_size = shard_size or shard_size_of(shards, writer)
        writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    inputs = [
        {
            "path": shards.folder.path(shard.name),
            "size": shard.tokens * shard.dtype.itemsize,
            "version": _version(shard, writer.has_mask),
        }
        for shard in shards.shards
    ]
    side_inputs, is_local = _side_inputs(shards, writer.has_mask), not is_remote(shards.location)
    task_bytes = task_bytes_for(shards.edges[-1] * shards.dtype.itemsize)
    return Job(
        command=command,
        settings={"to": writer.format, **settings, "shard_size": shard_size},
        inputs=Inputs(
            inputs + side_inputs,
            hashed={n for n, shard in enumerate(shards.shards) if is_local and not shard.record},
            also_reads=shards.paths(),
            origin_files=shards.manifest.origin_paths() if shards.manifest else None,
        ),
        # A token stands for about twice its own size in text.
        plan=Plan(functools.partial(_tasks, shards, task_bytes // 2)),
        task_bytes=task_bytes,
        encoder=encoder,
        engine=engine,
        writer=writer,
        limits=ShardLimits(shard_size),
        extra_files=functools.partial(tokenizer_files, tokenizer),
    )


def _version(shard: Shard, with_mask: bool) -> str:
    if shard.record is None:
        return shard.stat.version
    entry = shard.record.entry
    return entry.xxh3 + entry.sidecars["mask"] if with_mask else entry.xxh3


def _side_inputs(shards: ShardSet, with_masks: bool) -> list[dict[str, Any]]:
    """Return the indexes and masks beside the shards, which are hashed at once."""
    stats = {
        shards.folder.path(name): stat
        for shard in shards.shards
        for name, stat in shard.side_files.items()
        if with_masks or name != shard.mask_file
    }

    def version(path: str) -> str:
        return stats[path].version if is_remote(path) else file_checksum(path)

    return [{"path": path, "size": 0, "version": version(path)} for path in stats]


def check_whole(shards: ShardSet) -> None:
    if shards.gap:
        raise ShardmillError(
            f"{shards.path} lacks {shards.gap}, so documents would be joined wrongly. "
            "Copy it again, or give the shards one by one"
        )


def check_ids(
    shards: ShardSet, position: int, tokens: np.ndarray, vocab: Tokenizer | Identity | Vocabulary
) -> None:
    """Refuse tokens, which were read at `position`, that are not in a vocabulary."""
    if (offset := first_invalid_id(tokens, vocab.vocab_size or 1 << 32)) is not None:
        whose = f"{vocab.name}'s" if vocab.name else "the"
        raise ShardmillError(
            f"{shards.describe(position + offset)}: id {tokens[offset]:,} is not in {whose} "
            f"vocabulary. The file is damaged, or {named('tokenizer')} (or "
            f"{named('src_tokenizer')}) is wrong"
        )


@dataclass(frozen=True)
class ShardEncoder:
    """The encoder of a job whose tasks are ranges of shards. This one keeps the ids as they are."""

    reader: DocumentReader
    writer: Writer

    def start(self) -> str | None:
        return None

    def read(self, work: tuple[int, int]) -> Iterator[DocumentSpan]:
        yield from self._stretches(*work) if self.reader.is_undivided else self.reader.spans(*work)

    def encode(self, span: DocumentSpan) -> EncodedBatch:
        vocabulary = self.writer.vocabulary
        check_ids(self.reader.shards, span.position, span.tokens, vocabulary)
        bounds = zip(span.starts.tolist(), span.stops.tolist(), strict=True)
        bodies = TokenBatch.join([span.tokens[a:b] for a, b in bounds], vocabulary.dtype)
        return self._delimited(span, bodies, np.zeros(len(bodies), np.int64))

    def _stretches(self, start: int, stop: int) -> Iterator[DocumentSpan]:
        """The parts of a range of a stream that has no documents."""
        yield self.reader.read_range(start, stop)

    def _delimited(
        self, span: DocumentSpan, bodies: TokenBatch, text_bytes: np.ndarray
    ) -> EncodedBatch:
        """Give a span's documents, in their new tokens, the delimiter where the output wants it."""
        shards, vocabulary = self.reader.shards, self.writer.vocabulary
        begins, tally = span.begins, Counter(source_tokens=len(span.tokens))
        if vocabulary.delimiter is None:
            tokens, offsets = bodies.tokens.astype(vocabulary.dtype), bodies.offsets
            kept = slice(None)
            begins &= span.has_end  # an undivided stream has no documents
        else:
            after = self.writer.delimiter_side == "after"
            batch = bodies.delimited(vocabulary.delimiter, vocabulary.dtype, after=after)
            first, cut = int(not (after or span.has_start)), int(after and not span.has_end)
            kept = slice(first, len(batch.tokens) - cut)
            tokens = batch.tokens[kept]
            offsets = (batch.offsets - first).clip(0, len(tokens))
            tally["fragments"] = min((not span.has_start) + (not span.has_end), len(begins))
        mask = self._mask(span)[kept] if self.writer.has_mask else None
        is_val = np.full(len(begins), shards.locate(span.position)[0].split == "val")
        about = (shards.origins_at(span.edges), text_bytes, begins & (np.diff(offsets) > 0))
        return EncodedBatch(
            TokenBatch(tokens, offsets, mask), is_val, *about, span.tokens.nbytes, tally=tally
        )

    def _mask(self, span: DocumentSpan) -> np.ndarray:
        """Return the loss mask of a span's documents, with a flag for each new delimiter.

        A delimiter that changes sides still lies between the same two documents, and so it keeps
        the flag that it had there.
        """
        start, stop, length = span.position, int(span.edges[-1]), self.reader.length
        around = self.reader.shards.read_mask(max(start - 1, 0), min(stop + 1, length)) != 0
        around = np.pad(around, (int(start == 0), int(stop == length))).astype(np.uint8)
        bodies = TokenBatch.of_ranges(around, span.starts + 1, span.stops + 1)
        between = around[span.edges - start + (self.reader.delimiters.side == "before")]
        if self.writer.delimiter_side == "none":
            return bodies.tokens
        own = slice(1, None) if self.writer.delimiter_side == "after" else slice(-1)
        return np.insert(bodies.tokens, bodies.offsets[own], between[own])


def _tasks(shards: ShardSet, task_bytes: int, first: int) -> Iterator[Task]:
    """Each is a range of one shard, and takes the documents that begin there."""
    width = shards.dtype.itemsize
    for number in range(first, len(shards.shards)):
        stop = shards.edges[number + 1]
        for index, start in enumerate(range(shards.edges[number], stop, task_bytes // width)):
            end = min(start + task_bytes // width, stop)
            yield Task(number, index, (end - start) * width, (start, end))


def name_of(shards: ShardSet) -> str:
    first = shards.shards[0]
    if first.record and first.record.meta_dir == shards.folder:
        return os.path.basename(first.record.manifest.name)
    match = re.match(r"(.+)_(val|train)[_.]", first.name)
    return match[1] if match else os.path.basename(shards.location).lstrip(".") or "data"


def shard_size_of(shards: ShardSet, writer: Writer) -> int:
    size = shards.manifest.settings.get("shard_size") if shards.manifest else None
    full = {shard.tokens for shard in shards.only("train").shards[:-1]}
    if size is None and len(full) == 1 and shards.format in ("llmc", "npy"):
        size = full.pop()
    return size if size and size <= writer.largest_shard else DEFAULT_SHARD_SIZE
