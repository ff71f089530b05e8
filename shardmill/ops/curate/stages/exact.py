"""Remove a train document that is the same as a val document, or as an earlier train document.

Each document sends a 128-bit digest to an exchange, where equal digests meet. The first document
with a digest stays, and the others are told which one they copy. Val comes before all of train.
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
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.places import place_name, places_of
from shardmill.ops.curate.stages.base import Match, Stage
from shardmill.ops.curate.stages.options import DedupOptions
from shardmill.ops.curate.table import Table, block_of, ids_of, kept_batches, row_of
from shardmill.ops.curate.workspace import Texts, Workspace

_REASON = "exact duplicate"
_DIGEST = np.dtype([("partition", "<u4"), ("digest", "<u8", 2), ("id", "<i8")])
_COPY = np.dtype([("partition", "<u4"), ("id", "<i8"), ("match", "<i8")])


class CopyStage(Stage):
    """A stage that removes copies. A removed row's `match` is the id of the document it copies."""

    def details(self, workspace: Workspace, table: Table, rows: np.ndarray) -> list[dict[str, Any]]:
        ids, inverse = np.unique(rows["match"], return_inverse=True)
        places = list(places_of(workspace, block_of(ids), table.pick(ids)))
        return [
            {"similarity": round(similarity, 4), "match": places[index]}
            for similarity, index in zip(rows["similarity"].tolist(), inverse.tolist(), strict=True)
        ]

    def match(
        self, workspace: Workspace, table: Table, row: np.void, line: dict[str, Any], text: str
    ) -> Match:
        id = int(row["match"])
        (original,) = workspace.read_texts(block_of(id), table.pick(np.array([id]))).strings()
        return Match(place_name(line["match"]), original)


class ExactCopies(CopyStage):
    """Copies of val are always removed, and with `dedup` those of earlier train documents too."""

    reasons = (_REASON,)

    def __init__(self, options: DedupOptions, corpus: Corpus) -> None:
        self._dedups = options.dedup is not None
        # Dedup removes the copies of val too, except where a copy has another loss mask.
        self._checks_val = corpus.has_val and (corpus.has_mask or not self._dedups)
        self.is_on = self._dedups or self._checks_val
        self.settings = {"dedup": options.dedup} if self._dedups else {}
        self.needs_text = self._dedups
        self.is_versioned = corpus.has_val or corpus.has_mask

    def run(self, pipeline: Pipeline) -> None:
        copies_of_val = 0
        if self._checks_val:
            copies_of_val += _remove_copies(pipeline, only_of_val=True)
        if self._dedups:
            copies_of_val += _remove_copies(pipeline, only_of_val=False)
        if copies_of_val:
            pipeline.counts["copies_of_val"] = copies_of_val

    def summary_lines(self, counts: dict[str, Any]) -> list[str]:
        copies = counts.get("copies_of_val")
        return [f"exact duplicates of val documents: {copies:,}"] if copies else []


def _remove_copies(pipeline: Pipeline, *, only_of_val: bool) -> int:
    """Run the three passes. Return how many of the removed documents copy a val document."""
    workspace, passes = pipeline.workspace, pipeline.passes
    name = "val" if only_of_val else "exact"
    size = pipeline.kept_documents(workspace.blocks) * _DIGEST.itemsize
    digests = workspace.exchange(f"{name}-digests", _DIGEST, partitions_for(size))
    copies = workspace.exchange(f"{name}-copies", _COPY, len(workspace.blocks))

    tasks: list[tuple] = [(pipeline.table, n, digests, only_of_val) for n in workspace.blocks]
    inboxes = digests.deliver(passes, passes.run(f"{name} hashes", _send_digests, tasks))

    tasks = [(task, digests, inbox, copies, only_of_val) for task, inbox in enumerate(inboxes)]
    sent = passes.run(f"{name} buckets", _send_copies, tasks)
    passes.discard(digests.name)

    tasks = [(copies, inbox) for inbox in copies.deliver(passes, sent)]
    copies_of_val = sum(pipeline.judge(f"{name} duplicates", _judge, tasks))
    passes.discard(copies.name)
    return copies_of_val


def _send_digests(
    workspace: Workspace, table: Table, block: int, digests: Exchange, only_of_val: bool
) -> list[str]:
    rows = table.read(block)
    digests_of = _token_digests if only_of_val else _text_digests

    def chunks() -> Iterator[RowChunk]:
        for indices in kept_batches(rows):
            sent = np.empty(len(indices), _DIGEST)
            sent["digest"] = digests_of(workspace, block, rows[indices])
            sent["id"] = ids_of(block, indices)
            sent["partition"] = digests.partition_of(sent["digest"][:, 0])
            yield RowChunk(sent)

    return digests.send(block, chunks())


def _token_digests(workspace: Workspace, block: int, rows: np.ndarray) -> np.ndarray:
    """Hash the documents' tokens, so that finding the copies of val needs no tokenizer."""
    batch = workspace.read_tokens(block, rows)
    return _digests(Texts(batch.tokens.data, batch.offsets[:-1], batch.offsets[1:]))


def _text_digests(workspace: Workspace, block: int, rows: np.ndarray) -> np.ndarray:
    """Hash the documents' text, together with the part of it that is trained on."""
    digests = _digests(workspace.read_texts(block, rows))
    if not workspace.has_mask:
        return digests
    return digests + 2 * _digests(workspace.decode(workspace.read_trained_tokens(block, rows)))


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
    """Find the copies among one partition's digests, and send each to its document's block.

    Digests arrive in the order of their ids, so only the first of each has to stay in memory.
    """

    def chunks() -> Iterator[RowChunk]:
        firsts = np.zeros(0, _DIGEST)
        for chunk in in_large_chunks(digests.receive(inbox)):
            rows = RowChunk.join([RowChunk(firsts), chunk]).rows
            rows = rows.take(np.lexsort(rows["digest"].T))
            is_first = np.append(True, (rows["digest"][1:] != rows["digest"][:-1]).any(axis=1))
            firsts = rows[is_first]
            ids, matches = rows["id"], firsts["id"][is_first.cumsum() - 1]
            is_copy = ~is_first & (ids >= workspace.first_train_id)
            if only_of_val:
                is_copy &= matches < workspace.first_train_id
            sent = np.empty(is_copy.sum(), _COPY)
            sent["id"], sent["match"] = ids[is_copy], matches[is_copy]
            sent["partition"] = block_of(sent["id"])
            yield RowChunk(sent)

    return copies.send(task, chunks())


def _judge(
    workspace: Workspace, table: Table, block: int, copies: Exchange, inbox: Inbox
) -> tuple[np.ndarray, int]:
    """Remove a block's copies. Also return how many of them copy a val document."""
    rows, copies_of_val = table.read(block), 0
    for found, _ in copies.receive(inbox):
        removed = row_of(found["id"])
        rows["verdict"][removed] = workspace.verdict_of(_REASON)
        rows["match"][removed] = found["match"]
        rows["similarity"][removed] = 1
        copies_of_val += int(np.sum(found["match"] < workspace.first_train_id))
    return rows, copies_of_val
