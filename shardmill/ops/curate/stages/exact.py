"""The stages that remove a train document which is the same as an earlier one.

Each document sends a 128-bit digest to an exchange. Val comes before all train.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from shardmill.jobs.passes.exchange import (
    Exchange,
    Inbox,
    RowChunk,
    in_large_chunks,
    partitions_for,
)
from shardmill.ops.curate.table import (
    ROW_BITS,
    Stages,
    Table,
    Texts,
    Verdict,
    Workspace,
    ids_of,
    kept_batches,
    row_of,
)

_DIGEST = np.dtype([("partition", "<u4"), ("digest", "<u8", 2), ("id", "<i8")])
_COPY = np.dtype([("partition", "<u4"), ("id", "<i8"), ("match", "<i8")])


def remove_copies(stages: Stages, *, only_of_val: bool) -> None:
    """A copy of val has the same tokens. Any other has the same text, and is trained on alike."""
    workspace, passes = stages.workspace, stages.passes
    name = "val" if only_of_val else "exact"
    size = stages.kept(workspace.blocks)[0] * _DIGEST.itemsize
    digests = workspace.exchange(f"{name}-digests", _DIGEST, partitions_for(size))
    copies = workspace.exchange(f"{name}-copies", _COPY, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, digests, only_of_val) for block in workspace.blocks]
    inboxes = digests.deliver(passes, passes.run(f"{name} hashes", _send_digests, tasks))
    tasks = [(task, digests, inbox, copies, only_of_val) for task, inbox in enumerate(inboxes)]
    sent = passes.run(f"{name} buckets", _send_copies, tasks)
    passes.discard(digests.name)
    tasks = [(copies, inbox) for inbox in copies.deliver(passes, sent)]
    if count := sum(stages.advance(f"{name} duplicates", _judge, tasks)):
        stages.counts["copies_of_val"] = stages.counts.get("copies_of_val", 0) + count
    passes.discard(copies.name)


def _send_digests(
    workspace: Workspace, table: Table, block: int, digests: Exchange, by_tokens: bool
) -> list[str]:
    rows = table.read(block)

    def chunks() -> Iterator[RowChunk]:
        for indices in kept_batches(rows):
            sent, bodies = np.empty(len(indices), _DIGEST), workspace.bodies(block, rows[indices])
            if by_tokens:  # this needs no tokenizer
                edges = bodies.offsets
                sent["digest"] = _digests(Texts(bodies.tokens.data, edges[:-1], edges[1:]))
            else:
                sent["digest"] = _digests(workspace.texts(bodies))
            if workspace.has_mask and not by_tokens:
                trained = workspace.texts(workspace.trained(block, rows[indices]))
                sent["digest"] += 2 * _digests(trained)
            sent["id"] = ids_of(block, indices)
            sent["partition"] = digests.partition_of(sent["digest"][:, 0])
            yield RowChunk(sent)

    return digests.send(block, chunks())


def _digests(texts: Texts) -> np.ndarray:
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts.each())), "<u8").reshape(-1, 2)


def _send_copies(
    workspace: Workspace,
    task: int,
    digests: Exchange,
    inbox: Inbox,
    copies: Exchange,
    only_of_val: bool,
) -> list[str]:
    """Rows come in the order of their ids, so only the first with each digest stays at hand."""

    def chunks() -> Iterator[RowChunk]:
        firsts = RowChunk(np.zeros(0, _DIGEST))
        for chunk in in_large_chunks(digests.receive(inbox)):
            rows = RowChunk.join([firsts, chunk]).rows
            rows = rows.take(np.lexsort(rows["digest"].T))
            is_first = np.append(True, (rows["digest"][1:] != rows["digest"][:-1]).any(axis=1))
            firsts = RowChunk(rows[is_first])
            ids, matches = rows["id"], firsts.rows["id"][is_first.cumsum() - 1]
            goes = ~is_first & (ids >= workspace.first_train_id)
            if only_of_val:
                goes &= matches < workspace.first_train_id
            sent = np.empty(goes.sum(), _COPY)
            sent["id"], sent["match"] = ids[goes], matches[goes]
            sent["partition"] = sent["id"] >> ROW_BITS
            yield RowChunk(sent)

    return copies.send(task, chunks())


def _judge(
    workspace: Workspace, table: Table, block: int, copies: Exchange, inbox: Inbox
) -> tuple[np.ndarray, Any]:
    """Return the new rows, and how many of them copy val."""
    rows, of_val = table.read(block), 0
    for found, _ in copies.receive(inbox):
        own = row_of(found["id"])
        rows["verdict"][own], rows["match"][own] = Verdict.EXACT_DUPLICATE, found["match"]
        rows["similarity"][own] = 1
        of_val += int(np.sum(found["match"] < workspace.first_train_id))
    return rows, of_val
