"""The job that writes the documents that were kept, in their order or shuffled.

A shuffle sends each train document to an exchange by a random key, and each partition is then a
task that sorts its own. That is one uniform permutation, however many partitions there are.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.jobs.passes.exchange import Exchange, Inbox, RowChunk, partitions_for
from shardmill.jobs.tasks import EncodedBatch, Task
from shardmill.ops.curate.inputs import Split
from shardmill.ops.curate.stages.sampling import random_keys
from shardmill.ops.curate.table import Stages, Table, Workspace, batches, kept_batches
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.tokenizer import TokenBatch

# A document as it will be written. Its data is its tokens, and then its mask if there is one.
_DOCUMENT = np.dtype(
    [("partition", "<u4"), ("size", "<i8"), ("key", "<u8"), ("origin", ORIGIN), ("begins", "?")]
)


class _Copy(NamedTuple):
    table: Table
    block: int


class _Sort(NamedTuple):
    shuffle: Exchange
    inbox: Inbox
    input_size: int  # its share of the sources, for the progress bar


class _Batch(NamedTuple):
    documents: RowChunk
    is_val: bool
    input_size: int


def plan_tasks(stages: Stages, seed: int | None) -> list[Task]:
    """With a `seed`, train is shuffled."""
    workspace, table = stages.workspace, stages.table
    copied = workspace.blocks[: None if seed is None else workspace.train_blocks.start]
    work: list[Any] = [_Copy(table, block) for block in copied]
    sizes = [_input_size(workspace, block) for block in workspace.blocks]
    if seed is not None:
        documents, tokens = stages.kept(workspace.train_blocks)
        size = documents * _DOCUMENT.itemsize + tokens * _token_type(workspace).itemsize
        shuffle = workspace.exchange("shuffle", _DOCUMENT, partitions_for(size))
        tasks = [(table, block, shuffle, seed) for block in workspace.train_blocks]
        inboxes = shuffle.deliver(stages.passes, stages.passes.run("shuffle", _scatter, tasks))
        share = sum(sizes[len(copied) :]) // len(inboxes)
        work += [_Sort(shuffle, inbox, share) for inbox in inboxes]
        sizes[len(copied) :] = [share] * len(inboxes)
    return [Task(0, number, sizes[number], each) for number, each in enumerate(work)]


@dataclass(frozen=True)
class Copier:
    """The job's encoder. Tokens stay as they are."""

    workspace: Workspace

    def start(self) -> str | None:
        return None

    def read(self, work: _Copy | _Sort) -> Iterator[_Batch]:
        if isinstance(work, _Copy):
            is_val = self.workspace.split_of(work.block).name == "val"
            size = _input_size(self.workspace, work.block)
            for documents, _ in _kept_documents(self.workspace, *work):
                yield _Batch(documents, is_val, size)
                size = 0
        elif chunks := list(work.shuffle.receive(work.inbox)):
            documents, size = RowChunk.join(chunks), work.input_size
            del chunks
            documents = documents.take(documents.rows["key"].argsort())
            offsets = documents.offsets
            for part in batches(offsets[:-1] // _token_type(self.workspace).itemsize):
                data = documents.data[offsets[part.start] : offsets[part.stop]]
                yield _Batch(RowChunk(documents.rows[part], data), False, size)
                size = 0

    def encode(self, batch: _Batch) -> EncodedBatch:
        rows, kind = batch.documents.rows, _token_type(self.workspace)
        data, offsets = batch.documents.data.view(kind), batch.documents.offsets // kind.itemsize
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

    def _text_bytes(self, batch: TokenBatch, begins: np.ndarray) -> np.ndarray:
        if (tokenizer := self.workspace.tokenizer) is None:
            return np.zeros(len(batch), np.int64)
        sizes, starts = tokenizer.byte_lengths.take(batch.tokens), batch.offsets[:-1]
        sizes[starts[begins]] = 0
        firsts = starts[begins & (np.diff(batch.offsets) > 1)] + 1
        sizes[firsts] = tokenizer.first_byte_lengths[batch.tokens[firsts]]
        return np.add.reduceat(sizes, starts)


def _scatter(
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
    """In batches, each with the documents' numbers in their split."""
    split, all_rows, kind = workspace.split_of(block), table.read(block), _token_type(workspace)
    delimiter = workspace.vocabulary.delimiter
    assert delimiter is not None
    for indices in kept_batches(all_rows):
        rows = all_rows[indices]
        batch = workspace.bodies(block, rows).delimited(delimiter, workspace.vocabulary.dtype)
        data = batch.tokens
        if workspace.has_mask:
            data = np.empty(len(data), kind)
            data["token"], data["mask"] = batch.tokens, _mask_of(split, rows)
        documents = np.zeros(len(rows), _DOCUMENT)
        documents["origin"], documents["begins"] = rows["origin"], rows["number"] >= 0
        documents["size"] = (rows["length"] + documents["begins"]) * kind.itemsize
        # Only the first can be a fragment, which gets no delimiter.
        data = data[int(not documents["begins"][0]) :]
        yield RowChunk(documents, data.view(np.uint8)), rows["number"]


def _mask_of(split: Split, rows: np.ndarray) -> np.ndarray | int:
    """Of documents with a delimiter before each. That is trained on if their old one was."""
    shards, delimiters = split.reader.shards, split.reader.delimiters
    if not shards.has_mask:
        return 1
    starts, stops = rows["start"], rows["start"] + rows["length"]
    first = max(int(starts[0]) - 1, 0)
    mask = shards.read_mask(first, min(int(stops[-1]) + 1, split.reader.length))
    batch = TokenBatch.of_ranges(mask, starts - first, stops - first).delimited(0, mask.dtype)
    if delimiters.side != "none":
        places = starts - 1 if delimiters.eos_id is None else stops
        batch.tokens[batch.offsets[:-1]] = mask.take(places - first, mode="clip")
    return batch.tokens != 0


def _token_type(workspace: Workspace) -> np.dtype:
    return np.dtype([("token", workspace.vocabulary.dtype), *[("mask", "u1")] * workspace.has_mask])


def _input_size(workspace: Workspace, block: int) -> int:
    return len(workspace.range_of(block)) * workspace.split_of(block).reader.shards.dtype.itemsize
