"""The tasks that write the kept documents, in their own order or shuffled.

Without a shuffle, each block is a task that copies its documents. A shuffle first sends every train
document to an exchange, under a random key. Each partition is a range of those keys, and becomes a
task that sorts its documents. That gives one uniform permutation, for any number of partitions.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardmill.jobs.passes.exchange import Exchange, Inbox, RowChunk, partitions_for
from shardmill.jobs.tasks import EncodedBatch, Task
from shardmill.ops.curate.corpus import Corpus, Split
from shardmill.ops.curate.cutoff import random_keys
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.table import Table, batch_slices, output_lengths, unedited
from shardmill.ops.curate.workspace import Block, Workspace
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.tokenizer import TokenBatch

# A document as it will be written. Its data is `size` bytes of `_token_type`. `begins` is False
# only for a fragment, which gets no delimiter. In a shuffle, a row that `has_columns` is no
# document: its data is the columns of the documents that its batch sent to the same partition.
_DOCUMENT = np.dtype(
    [
        ("partition", "<u4"),
        ("size", "<i8"),
        ("key", "<u8"),
        ("origin", ORIGIN),
        ("begins", "?"),
        ("has_columns", "?"),
    ]
)
_COLUMN_EXPANSION = 4  # about how much larger columns are in memory than in Parquet


class _Batch(NamedTuple):
    documents: RowChunk
    columns: Any  # a pyarrow.Table, or None if the output has no columns


class _Work(NamedTuple):
    read: Callable[[Workspace], Iterator[_Batch]]
    is_val: bool
    input_size: int  # its bytes of the sources, for the progress bar


def plan_tasks(pipeline: Pipeline, shuffle_seed: int | None) -> list[Task]:
    """Return the job's tasks. With a seed, this first runs the pass that shuffles train."""
    workspace, train, work = pipeline.workspace, pipeline.workspace.train_blocks, []
    for block in workspace.blocks:
        width = workspace.split_of(block).reader.shards.dtype.itemsize
        copy = partial(_copy_block, pipeline.table, block)
        work.append(_Work(copy, block not in train, width * len(workspace.positions_of(block))))
    if shuffle_seed is not None:
        size = pipeline.kept_documents(train) * _DOCUMENT.itemsize
        size += pipeline.kept_tokens(train) * _token_type(workspace.corpus).itemsize
        size += _COLUMN_EXPANSION * _column_bytes(workspace.corpus)
        send = partial(_send_documents, shuffle_seed)
        inboxes = pipeline.partition_by_key("shuffle", send, _DOCUMENT, partitions_for(size), train)
        share = sum(work[block].input_size for block in train) // len(inboxes)
        work[train.start :] = [_Work(partial(_sort, inbox), False, share) for inbox in inboxes]
    return [
        Task(input=0, piece=number, size=each.input_size, work=each)
        for number, each in enumerate(work)
    ]


@dataclass(frozen=True)
class Copier:
    """The job's `Encoder`. It leaves the tokens as they are."""

    workspace: Workspace

    def start(self) -> str | None:
        return None

    def read(self, work: _Work) -> Iterator[tuple[_Batch, bool, int]]:
        for number, batch in enumerate(work.read(self.workspace)):
            yield batch, work.is_val, 0 if number else work.input_size

    def encode(self, batch: tuple[_Batch, bool, int]) -> EncodedBatch:
        (documents, columns), is_val, input_size = batch
        rows, token_type = documents.rows, _token_type(self.workspace.corpus)
        data, offsets = documents.data.view(token_type), documents.offsets // token_type.itemsize
        mask = data["mask"].copy() if self.workspace.corpus.has_mask else None
        tokens = TokenBatch(np.ascontiguousarray(data["token"]), offsets, mask)
        return EncodedBatch(
            tokens,
            is_val=np.full(len(rows), is_val),
            origins=rows["origin"].copy(),
            text_bytes=self._text_bytes(tokens, rows["begins"]),
            begins=rows["begins"].copy(),
            input_size=input_size,
            tally=Counter(fragments=int(np.sum(~rows["begins"]))),
            columns=columns,
        )

    def _text_bytes(self, batch: TokenBatch, begins: np.ndarray) -> np.ndarray:
        """Return the size of each document's text, from its tokens' sizes, without decoding it."""
        if (tokenizer := self.workspace.corpus.tokenizer) is None:
            return np.zeros(len(batch), np.int64)
        sizes, starts = tokenizer.byte_lengths.take(batch.tokens), batch.offsets[:-1]
        sizes[starts[begins]] = 0  # the delimiters
        # Some tokenizers drop the space with which a text's first token begins.
        firsts = starts[begins & (np.diff(batch.offsets) > 1)] + 1
        sizes[firsts] = tokenizer.first_byte_lengths[batch.tokens[firsts]]
        return np.add.reduceat(sizes, starts)


def _copy_block(table: Table, number: int, workspace: Workspace) -> Iterator[_Batch]:
    block = Block(workspace, table, number)
    for indices in block.kept_batches():
        rows = block.rows[indices]
        documents = _documents(block, unedited(rows) if block.split.name == "val" else rows)
        yield _Batch(documents, block.columns(indices) if workspace.corpus.columns else None)


def _send_documents(seed: int, block: Block, shuffle: Exchange) -> Iterator[RowChunk]:
    for indices in block.kept_batches():
        documents = _documents(block, block.rows[indices])
        keys = random_keys("shuffle", seed, block.split.source, block.rows["number"][indices])
        documents.rows["key"], documents.rows["partition"] = keys, shuffle.partition_of(keys)
        yield documents
        if block.workspace.corpus.columns:
            yield _by_partition(block.columns(indices), documents.rows["partition"])


def _by_partition(columns: Any, partitions: np.ndarray) -> RowChunk:
    """Return a row for each partition, which carries the columns of its documents."""
    (ordered,) = columns.take(partitions.argsort(kind="stable")).combine_chunks().to_batches()
    distinct, counts = np.unique(partitions, return_counts=True)
    edges = itertools.pairwise([0, *counts.cumsum().tolist()])
    pieces = [ordered[start:stop].serialize() for start, stop in edges]
    rows = np.zeros(len(pieces), _DOCUMENT)
    rows["partition"], rows["size"], rows["has_columns"] = distinct, list(map(len, pieces)), True
    return RowChunk(rows, np.frombuffer(b"".join(pieces), np.uint8))


def _sort(inbox: Inbox, workspace: Workspace) -> Iterator[_Batch]:
    """Yield a partition's documents in the order of their keys."""
    chunks = list(inbox.receive())
    if not chunks:
        return
    documents = RowChunk.join(chunks)
    del chunks  # so that at most two copies of the partition are in memory
    indices = np.flatnonzero(~documents.rows["has_columns"])
    order = documents.rows["key"][indices].argsort()
    columns = _columns_in(documents, workspace.corpus) if workspace.corpus.columns else None
    documents = documents.take(indices[order])
    offsets = documents.offsets
    for batch in batch_slices(offsets[:-1] // _token_type(workspace.corpus).itemsize):
        data = documents.data[offsets[batch.start] : offsets[batch.stop]]
        own_columns = None if columns is None else columns.take(order[batch])
        yield _Batch(RowChunk(documents.rows[batch], data), own_columns)


def _columns_in(received: RowChunk, corpus: Corpus) -> Any:
    """Return the columns that `_by_partition` sent. They arrive in the order of their documents."""
    import pyarrow as pa

    carried = received.take(np.flatnonzero(received.rows["has_columns"]))
    pieces = (carried.data[a:b] for a, b in itertools.pairwise(carried.offsets.tolist()))
    batches = [pa.ipc.read_record_batch(pa.py_buffer(each), corpus.schema) for each in pieces]
    return pa.Table.from_batches(batches).combine_chunks()


def _column_bytes(corpus: Corpus) -> int:
    entries = (each.record.entry for s in corpus.sources for each in s.shards if each.record)
    return sum(entry.columns["bytes"] for entry in entries if entry.columns)


def _documents(block: Block, rows: np.ndarray) -> RowChunk:
    """Return some of a block's documents as they will be written."""
    corpus = block.workspace.corpus
    vocabulary, token_type = corpus.vocabulary, _token_type(corpus)
    assert vocabulary.delimiter is not None
    batch = block.workspace.read_tokens(block.split, rows)
    data = tokens = batch.delimited(vocabulary.delimiter, vocabulary.dtype).tokens
    if corpus.has_mask:
        data = np.empty(len(tokens), token_type)
        data["token"], data["mask"] = tokens, _mask_of(block.split, rows)
    documents = np.zeros(len(rows), _DOCUMENT)
    documents["origin"], documents["begins"] = rows["origin"], rows["number"] >= 0
    documents["size"] = output_lengths(rows) * token_type.itemsize
    if not documents["begins"][0]:  # only the first can be a fragment
        data = data[1:]
    return RowChunk(documents, data.view(np.uint8))


def _mask_of(split: Split, rows: np.ndarray) -> np.ndarray | int:
    """Return these documents' loss mask, with a flag for the new delimiter before each.

    The new delimiter is trained on if the old one was. A split with no mask is all trained on.
    """
    shards, delimiters = split.reader.shards, split.reader.delimiters
    if not shards.has_mask:
        return 1
    starts, stops = rows["start"], rows["start"] + rows["length"]
    first = max(int(starts[0]) - 1, 0)
    mask = shards.read_mask(first, min(int(stops[-1]) + 1, split.reader.length))
    batch = TokenBatch.of_ranges(mask, starts - first, stops - first).delimited(0, mask.dtype)
    if delimiters.side != "none":
        old_delimiters = starts - 1 if delimiters.eos_id is None else stops
        batch.tokens[batch.offsets[:-1]] = mask.take(old_delimiters - first, mode="clip")
    return batch.tokens != 0


def _token_type(corpus: Corpus) -> np.dtype:
    """Return the type of one token, with its flag of the loss mask if the output has a mask."""
    token = ("token", corpus.vocabulary.dtype)
    return np.dtype([token, ("mask", "u1")] if corpus.has_mask else [token])
