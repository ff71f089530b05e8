"""The tasks that write the kept documents, in their own order or shuffled.

Without a shuffle, each block is a task that copies its documents. A shuffle first sends every train
document to an exchange, under a random key. Each partition is a range of those keys, and becomes a
task that sorts its documents. That gives one uniform permutation, for any number of partitions.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.jobs.passes.exchange import Exchange, Inbox, RowChunk, partitions_for
from shardmill.jobs.tasks import EncodedBatch, Task
from shardmill.ops.curate.corpus import Split
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.sampling import random_keys
from shardmill.ops.curate.table import Table, batch_slices, kept_batches, output_lengths
from shardmill.ops.curate.workspace import Workspace
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.tokenizer import TokenBatch

# A document as it will be written. Its data is `size` bytes of `_token_type`. `begins` is False
# only for a fragment, which gets no delimiter.
_DOCUMENT = np.dtype(
    [("partition", "<u4"), ("size", "<i8"), ("key", "<u8"), ("origin", ORIGIN), ("begins", "?")]
)


class _CopyBlock(NamedTuple):
    table: Table
    block: int
    input_size: int  # its bytes of the sources, for the progress bar


class _SortPartition(NamedTuple):
    shuffle: Exchange
    inbox: Inbox
    input_size: int


class _Batch(NamedTuple):
    documents: RowChunk
    is_val: bool
    input_size: int


def plan_tasks(pipeline: Pipeline, shuffle_seed: int | None) -> list[Task]:
    """Return the job's tasks. With a seed, this first runs the pass that shuffles train."""
    workspace = pipeline.workspace
    work: list[_CopyBlock | _SortPartition] = [
        _CopyBlock(pipeline.table, block, _input_size(workspace, block))
        for block in workspace.blocks
    ]
    if shuffle_seed is not None:
        work[workspace.train_blocks.start :] = _shuffle(pipeline, shuffle_seed)
    return [
        Task(input=0, piece=number, size=each.input_size, work=each)
        for number, each in enumerate(work)
    ]


def _shuffle(pipeline: Pipeline, seed: int) -> list[_SortPartition]:
    workspace, passes, blocks = pipeline.workspace, pipeline.passes, pipeline.workspace.train_blocks
    size = pipeline.kept_documents(blocks) * _DOCUMENT.itemsize
    size += pipeline.kept_tokens(blocks) * _token_type(workspace).itemsize
    shuffle = workspace.exchange("shuffle", _DOCUMENT, partitions_for(size))
    tasks = [(pipeline.table, block, shuffle, seed) for block in blocks]
    inboxes = shuffle.deliver(passes, passes.run("shuffle", _send_documents, tasks))
    input_size = sum(_input_size(workspace, block) for block in blocks) // len(inboxes)
    return [_SortPartition(shuffle, inbox, input_size) for inbox in inboxes]


@dataclass(frozen=True)
class Copier:
    """The job's `Encoder`. It leaves the tokens as they are."""

    workspace: Workspace

    def start(self) -> str | None:
        return None

    def read(self, work: _CopyBlock | _SortPartition) -> Iterator[_Batch]:
        batches: Iterator[RowChunk]
        if isinstance(work, _CopyBlock):
            is_val = work.block not in self.workspace.train_blocks
            batches = (each for each, _ in _kept_documents(self.workspace, work.table, work.block))
        else:
            is_val, batches = False, self._sorted_batches(work)
        input_size = work.input_size
        for documents in batches:
            yield _Batch(documents, is_val, input_size)
            input_size = 0  # the first batch counts for all of the task

    def encode(self, batch: _Batch) -> EncodedBatch:
        rows, token_type = batch.documents.rows, _token_type(self.workspace)
        data = batch.documents.data.view(token_type)
        offsets = batch.documents.offsets // token_type.itemsize
        mask = data["mask"].copy() if self.workspace.has_mask else None
        tokens = TokenBatch(np.ascontiguousarray(data["token"]), offsets, mask)
        return EncodedBatch(
            tokens,
            is_val=np.full(len(rows), batch.is_val),
            origins=rows["origin"].copy(),
            text_bytes=self._text_bytes(tokens, rows["begins"]),
            begins=rows["begins"].copy(),
            input_size=batch.input_size,
            tally=Counter(fragments=int(np.sum(~rows["begins"]))),
        )

    def _sorted_batches(self, work: _SortPartition) -> Iterator[RowChunk]:
        chunks = list(work.shuffle.receive(work.inbox))
        if not chunks:
            return
        documents = RowChunk.join(chunks)
        del chunks  # so that at most two copies of the partition are in memory
        documents = documents.take(documents.rows["key"].argsort())
        offsets = documents.offsets
        for batch in batch_slices(offsets[:-1] // _token_type(self.workspace).itemsize):
            data = documents.data[offsets[batch.start] : offsets[batch.stop]]
            yield RowChunk(documents.rows[batch], data)

    def _text_bytes(self, batch: TokenBatch, begins: np.ndarray) -> np.ndarray:
        """Return the size of each document's text, from its tokens' sizes, without decoding it."""
        if (tokenizer := self.workspace.tokenizer) is None:
            return np.zeros(len(batch), np.int64)
        sizes, starts = tokenizer.byte_lengths.take(batch.tokens), batch.offsets[:-1]
        sizes[starts[begins]] = 0  # the delimiters
        # Some tokenizers drop the space with which a text's first token begins.
        firsts = starts[begins & (np.diff(batch.offsets) > 1)] + 1
        sizes[firsts] = tokenizer.first_byte_lengths[batch.tokens[firsts]]
        return np.add.reduceat(sizes, starts)


def _send_documents(
    workspace: Workspace, table: Table, block: int, shuffle: Exchange, seed: int
) -> list[str]:
    def chunks() -> Iterator[RowChunk]:
        for documents, numbers in _kept_documents(workspace, table, block):
            keys = random_keys("shuffle", seed, workspace.split_of(block).source, numbers)
            documents.rows["key"], documents.rows["partition"] = keys, shuffle.partition_of(keys)
            yield documents

    return shuffle.send(block, chunks())


def _kept_documents(
    workspace: Workspace, table: Table, block: int
) -> Iterator[tuple[RowChunk, np.ndarray]]:
    """Yield a block's kept documents in batches, each with their numbers in their split."""
    all_rows, token_type = table.read(block), _token_type(workspace)
    vocabulary = workspace.vocabulary
    assert vocabulary.delimiter is not None
    for indices in kept_batches(all_rows):
        rows = all_rows[indices]
        batch = workspace.read_tokens(block, rows).delimited(vocabulary.delimiter, vocabulary.dtype)
        data = batch.tokens
        if workspace.has_mask:
            data = np.empty(len(data), token_type)
            data["token"], data["mask"] = batch.tokens, _mask_of(workspace.split_of(block), rows)
        documents = np.zeros(len(rows), _DOCUMENT)
        documents["origin"], documents["begins"] = rows["origin"], rows["number"] >= 0
        documents["size"] = output_lengths(rows) * token_type.itemsize
        if not documents["begins"][0]:  # only the first can be a fragment
            data = data[1:]
        yield RowChunk(documents, data.view(np.uint8)), rows["number"]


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


def _token_type(workspace: Workspace) -> np.dtype:
    """Return the type of one token, with its flag of the loss mask if the output has a mask."""
    token = ("token", workspace.vocabulary.dtype)
    return np.dtype([token, ("mask", "u1")] if workspace.has_mask else [token])


def _input_size(workspace: Workspace, block: int) -> int:
    width = workspace.split_of(block).reader.shards.dtype.itemsize
    return len(workspace.positions_of(block)) * width
