"""Remove a train document that is the same as a val document, or as an earlier train document.

Each document sends a 128-bit digest to an exchange, where equal digests meet. The first document
with a digest stays, and the others are told which one they copy. Val comes before all of train.
"""

from collections.abc import Iterator
from functools import partial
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
from shardmill.ops.curate.stages.duplicates import DuplicateStage
from shardmill.ops.curate.stages.options import DedupOptions
from shardmill.ops.curate.table import row_of
from shardmill.ops.curate.workspace import Block, Texts, Workspace

_REASON = "exact duplicate"
_DIGEST = np.dtype([("partition", "<u4"), ("digest", "<u8", 2), ("id", "<i8")])
_COPY = np.dtype([("partition", "<u4"), ("id", "<i8"), ("match", "<i8")])


class ExactCopies(DuplicateStage):
    """Copies of val are always removed, and with `dedup` those of earlier train documents too."""

    reasons = (_REASON,)
    runs_after_edits = True

    def __init__(self, options: DedupOptions, corpus: Corpus) -> None:
        self._dedups = self.needs_text = options.dedup is not None
        has_val = any(split.name == "val" for split in corpus.splits)
        # Dedup removes the copies of val too, except where a copy has another loss mask.
        self._checks_val = has_val and (corpus.has_mask or not self._dedups)
        # A document with a mask is never edited, so it would no longer equal a copy that was.
        self.runs_before_edits = has_val and corpus.has_mask
        self.is_on = self._dedups or self._checks_val
        self.settings = {"dedup": options.dedup} if self._dedups else {}
        self.is_versioned = has_val or corpus.has_mask

    def run(self, pipeline: Pipeline) -> None:
        copies_of_val = pipeline.counts.get("copies_of_val", 0)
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
    name, blocks = "val" if only_of_val else "exact", pipeline.workspace.blocks
    partitions = partitions_for(pipeline.kept_documents(blocks) * _DIGEST.itemsize)
    send, find = partial(_send_digests, only_of_val), partial(_find_copies, only_of_val)
    digests = pipeline.partition_by_key(f"{name} hashes", send, _DIGEST, partitions, blocks)
    copies = pipeline.route_to_blocks(f"{name} buckets", find, _COPY, digests)
    return sum(pipeline.apply_matches(f"{name} duplicates", _judge, copies))


def _send_digests(only_of_val: bool, block: Block, exchange: Exchange) -> Iterator[RowChunk]:
    """Hash each document's text, together with the part of it that is trained on.

    To find only the copies of val, hash its tokens instead, which needs no tokenizer.
    """
    for indices in block.kept_batches():
        sent = np.empty(len(indices), _DIGEST)
        if only_of_val:
            batch = block.workspace.read_tokens(block.split, block.rows[indices])
            sent["digest"] = _digests(
                Texts(batch.tokens.data, batch.offsets[:-1], batch.offsets[1:])
            )
        else:
            sent["digest"] = _digests(block.texts(indices))
            if block.workspace.corpus.has_mask:
                sent["digest"] += 2 * _digests(block.texts(indices, only_trained=True))
        sent["id"] = block.ids(indices)
        sent["partition"] = exchange.partition_of(sent["digest"][:, 0])
        yield RowChunk(sent)


def _digests(texts: Texts) -> np.ndarray:
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts.each())), "<u8").reshape(-1, 2)


def _find_copies(only_of_val: bool, workspace: Workspace, digests: Inbox) -> Iterator[np.ndarray]:
    """Find the copies among one partition's digests.

    Digests arrive in the order of their ids, so only the first of each has to stay in memory.
    """
    firsts = np.zeros(0, _DIGEST)
    for chunk in in_large_chunks(digests.receive()):
        rows = RowChunk.join([RowChunk(firsts), chunk]).rows
        rows = rows.take(np.lexsort(rows["digest"].T))
        is_first = np.append(True, (rows["digest"][1:] != rows["digest"][:-1]).any(axis=1))
        firsts = rows[is_first]
        ids, matches = rows["id"], firsts["id"][is_first.cumsum() - 1]
        is_copy = ~is_first & (ids >= workspace.first_train_id)
        if only_of_val:
            is_copy &= matches < workspace.first_train_id
        found = np.empty(is_copy.sum(), _COPY)
        found["id"], found["match"] = ids[is_copy], matches[is_copy]
        yield found


def _judge(block: Block, copies: Inbox) -> int:
    """Remove a block's copies. Return how many of them copy a val document."""
    copies_of_val = 0
    for found, _ in copies.receive():
        block.remove(row_of(found["id"]), _REASON, match=found["match"], value=1)
        copies_of_val += int(np.sum(found["match"] < block.workspace.first_train_id))
    return copies_of_val
