"""`python -m shardmill convert`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.cli.opening import open_shards
from shardmill.cli.summary import run_and_report
from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.jobs.job import Encoded, tokenizer_setting
from shardmill.ops.from_shards import check_shard_at, encoded_span, job_from_shards, writer_for
from shardmill.ops.jsonl import write_jsonl
from shardmill.shards.documents import DocumentReader, DocumentSpan
from shardmill.shards.identity import Identity
from shardmill.shards.writer import Vocabulary, Writer
from shardmill.tokenizer import TokenBatch


def run(flags: Namespace) -> None:
    reader, identity = open_shards(flags, descend=False)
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
    if flags.to == "jsonl":
        write_jsonl(reader, identity.tokenizer, flags.dst, flags.overwrite)
        return

    tokenizer = identity.tokenizer if identity.source else None
    writer = writer_for(shards, flags.dst, _vocabulary(reader, identity, flags.to), flags.to)
    if reader.delimiters.side == "both":
        say(
            f"of the two delimiters around each document, only the one {writer.delimiter_side} is kept"
        )
    settings = {
        "tokenizer": tokenizer and tokenizer_setting(tokenizer),
        "dtype": shards.dtype.name,
        "delimiter": writer.vocabulary.delimiter,
    }
    copier = _Copier(reader, writer)
    job = job_from_shards("convert", shards, writer, tokenizer, copier, settings, flags.shard_size)
    run_and_report(job, flags)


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
