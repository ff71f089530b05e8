"""Shards to the same documents in another format, or back to text."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError, as_choice, as_count
from shardmill.io.console import plural, report, say
from shardmill.io.folder import parent_and_name, shown
from shardmill.jobs.job import Encoded
from shardmill.ops.from_shards import (
    check_shard_at,
    decoded_documents,
    encoded_span,
    job_from_shards,
    open_shards,
    writer_for,
)
from shardmill.ops.running import Runner, summarize
from shardmill.shards.documents import DocumentReader, DocumentSpan
from shardmill.shards.identity import Identity
from shardmill.shards.writer import Vocabulary, Writer
from shardmill.tokenizer import TokenBatch, Tokenizer, TokenizerLike


def convert(
    src: str,
    dst: str,
    to: str,
    *,
    tokenizer: TokenizerLike | None = None,
    dtype: str | None = None,
    delimiter: str | int | None = None,
    shard_size: int | str | None = None,
    workers: int | str | None = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the documents of `src` to `dst` in the format `to`, as `shardmill convert` does."""
    as_choice("to", to, ("llmc", "raw", "npy", "megatron", "datatrove", "jsonl"))
    shard_size = None if shard_size is None else as_count("shard_size", shard_size)
    runner = Runner(workers, ray, overwrite)
    reader, identity = open_shards(src, tokenizer, dtype, delimiter, descend=False)
    shards = reader.shards
    if identity.lacks_delimiter:
        raise ShardmillError(
            f"it is not clear what parts the documents of {shards.path}. "
            "Give --delimiter an id, or none, or name the vocabulary with --tokenizer"
        )
    if identity.basis == "guess":
        say(f"{shards.path} does not name its vocabulary: it is taken to be {identity.name}")
    if shards.mask is not None:
        say(f"warning: the loss mask of {shards.path} is not carried over")
    if to == "jsonl":
        _write_jsonl(reader, identity.tokenizer, dst, overwrite)
        return

    tokenizer = identity.tokenizer if identity.source else None
    writer = writer_for(shards, dst, _vocabulary(reader, identity, to), to)
    if reader.delimiters.side == "both":
        side = writer.delimiter_side
        say(f"of the two delimiters around each document, only the one {side} is kept")
    settings = {
        "tokenizer": tokenizer and tokenizer.setting,
        "dtype": shards.dtype.name,
        "delimiter": writer.vocabulary.delimiter,
    }
    copier = _Copier(reader, writer)
    job = job_from_shards("convert", shards, writer, tokenizer, copier, settings, shard_size)
    summarize(job, runner.run(job))


def _vocabulary(reader: DocumentReader, identity: Identity, format: str) -> Vocabulary:
    delimiters, size = reader.delimiters, identity.vocab_size
    delimiter = delimiters.delimiter
    if delimiters.side == "both" and format not in ("llmc", "npy"):
        delimiter = delimiters.eos_id
    has_own_index = format in ("megatron", "datatrove")
    if delimiter is None and identity.source and not (has_own_index or reader.is_undivided):
        delimiter = identity.tokenizer.delimiter  # this format has nothing else to part documents
    is_narrow = size <= 1 << 16 if size else reader.shards.dtype.itemsize <= 2
    dtype = np.dtype("<u2" if is_narrow else "<u4")
    return Vocabulary(dtype, delimiter, identity.name, identity.fingerprint, size)


@dataclass(frozen=True)
class _Copier:
    reader: DocumentReader
    writer: Writer

    def start(self) -> None:
        """There is nothing to load."""

    def read(self, work: tuple[int, int]) -> Iterator[DocumentSpan]:
        if self.reader.shards.locate(work[0])[1] == 0:
            check_shard_at(self.reader.shards, work[0])
        if self.reader.is_undivided:
            yield self.reader.stretch(*work)
        else:
            yield from self.reader.spans(*work)

    def encode(self, span: DocumentSpan) -> Encoded:
        shards, vocabulary = self.reader.shards, self.writer.vocabulary
        size = vocabulary.vocab_size or 1 << 8 * vocabulary.dtype.itemsize
        if (offset := span.first_outside(size)) is not None:
            raise ShardmillError(
                f"{shards.describe(span.position + offset)}: id {span.tokens[offset]:,} is not "
                f"among {size:,} ids. The file is damaged, or --tokenizer is wrong"
            )
        bounds = zip(span.starts.tolist(), span.stops.tolist(), strict=True)
        bodies = TokenBatch.join([span.tokens[a:b] for a, b in bounds], vocabulary.dtype)
        return encoded_span(shards, span, bodies, self.writer, np.zeros(len(bodies), np.int64))


def _write_jsonl(reader: DocumentReader, tokenizer: Tokenizer, dst: str, overwrite: bool) -> None:
    import orjson

    shards, (folder, name) = reader.shards, parent_and_name(dst)
    if reader.is_undivided:
        raise ShardmillError(f"{shards.path} has no documents to make lines of")
    if shards.gap:
        raise ShardmillError(f"{shards.path} lacks {shards.gap}. Copy it again")
    files = {name: shards.splits}
    if not shards.is_single_file and not name.lower().endswith((".jsonl", ".json")):
        folder, files = folder / name, {f"{split}.jsonl": (split,) for split in shards.splits}
    sources = set(map(os.path.realpath, shards.paths()))
    for name in filter(folder.stat, files):
        if os.path.realpath(folder.path(name)) in sources:
            raise ShardmillError(f"{dst} is the source itself: write somewhere else")
        if not overwrite:
            raise ShardmillError(f"{shown(folder.path(name))} exists. Add --overwrite")

    for name, splits in files.items():
        lines = repaired = 0
        with folder.create(name) as file:
            for split in splits:
                for utf8 in decoded_documents(reader, tokenizer, split):
                    text = str(utf8, "utf-8", "replace")
                    lines, repaired = (
                        lines + 1,
                        repaired + ("\ufffd" in text and text.encode() != utf8),
                    )
                    file.write(orjson.dumps({"text": text, "split": split}) + b"\n")
        report(f"{shown(folder.path(name))}: {plural(lines, 'document')}")
        if repaired:
            say(f"in {repaired:,} of them, bytes that are no whole character became U+FFFD")
