"""Cut from train every run of many words that occurred earlier, and keep its first occurrence.

A window (see matching/windows.py) is *repeated* if it first occurs in an earlier document, or ends
before it begins in its own. Sending every window to an exchange would take several times the
corpus, so two rounds find the same ones with far less:

1. Segments meet by their anchor. One that is alone there holds no repeated window. One that equals
   the first with its anchor is repeated whole. Any other is *unsure*, and makes that first one so.
2. The unsure segments send their windows, which meet by their hash. These lie mostly at the two
   ends of repeated spans.

The workers import the kernels as they need them, so that the driver does not wait for numba.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardmill.console import plural
from shardmill.jobs.passes.exchange import (
    Exchange,
    Inbox,
    RowChunk,
    in_large_chunks,
    partitions_for,
)
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.pipeline import Pipeline
from shardmill.ops.curate.stages.base import Stage
from shardmill.ops.curate.stages.duplicates import match_places
from shardmill.ops.curate.stages.options import SpanOptions
from shardmill.ops.curate.stages.rule import Documents
from shardmill.ops.curate.table import batch_slices, begins_group, row_of, unedited
from shardmill.ops.curate.workspace import Block, Texts, Workspace

_REASON, _EDIT_REASON = "mostly repeated", "repeated spans"
_FEWEST_WORDS = 20  # that must be left of a document that was cut
_UNSURE = -1  # in place of a match
_OFFSET_BITS = 37  # with a row's number above them, they give a place in a block

# `start` and `stop` are offsets in the UTF-8 of document `id`.
_PLACE = [("partition", "<u4"), ("id", "<i8"), ("start", "<i8"), ("stop", "<i8")]
# A segment with its anchor and its hash, or a window with the two halves of its hash.
_HASHED = np.dtype([*_PLACE, ("key", "<u8"), ("digest", "<u8")])
# A span that first occurred in the document `match`, or an unsure segment.
_SPAN = np.dtype([*_PLACE, ("match", "<i8")])


class RepeatedSpans(Stage):
    """A row's `match` is the id of the document in which the first run cut from it first occurs."""

    reasons = (_REASON,)
    edit_reason = _EDIT_REASON
    kernel_file = "windows"

    def __init__(self, options: SpanOptions, corpus: Corpus) -> None:
        self.size = options.dedup_spans or 0
        self.is_on = bool(self.size)
        self.settings = {"dedup_spans": self.size} if self.is_on else {}

    def run(self, pipeline: Pipeline) -> None:
        blocks, windows_in_segment = pipeline.workspace.blocks, self.size // 4 + 1
        size = pipeline.kept_tokens(blocks) // windows_in_segment * _HASHED.itemsize
        segments = pipeline.partition_by_key(
            "span anchors", _send_segments, _HASHED, partitions_for(size), blocks
        )
        coarse = pipeline.route_to_blocks("span segments", _find_segments, _SPAN, segments)

        unsure = sum(pipeline.passes.run("span ends", _count_unsure, [(each,) for each in coarse]))
        size = unsure * windows_in_segment * _HASHED.itemsize
        windows = pipeline.partition_by_key(
            "span hashes", _send_windows, _HASHED, partitions_for(size), blocks, coarse
        )
        fine = pipeline.route_to_blocks("span windows", _find_windows, _SPAN, windows)

        if left_alone := sum(pipeline.apply_matches("repeated spans", _judge, coarse, fine)):
            pipeline.counts["spans_left_alone"] = left_alone

    def details(self, block: Block, rows: np.ndarray) -> list[dict[str, Any]]:
        return [{"match": place} for place in match_places(block, rows)]

    edit_details = details

    def summary_lines(self, counts: dict[str, Any]) -> list[str]:
        if not (count := counts.get("spans_left_alone")):
            return []
        why = "a loss mask, a special token or bytes that are not UTF-8"
        return [f"left repeated spans in {plural(count, 'document')} with {why}"]


def _written_texts(block: Block, indices: np.ndarray) -> Texts:
    """Return the texts as the output would have them, which for val is without any edit."""
    rows = block.rows[indices]
    rows = unedited(rows) if block.split.name == "val" else rows
    return block.workspace.read_texts(block.split, rows)


def _send_segments(block: Block, exchange: Exchange) -> Iterator[RowChunk]:
    from shardmill.ops.curate.matching.windows import segments_of

    size = block.workspace.stage(RepeatedSpans).size
    for indices in block.kept_batches():
        for found in segments_of(_written_texts(block, indices), block.ids(indices), size):
            yield _addressed(found, exchange)


def _find_segments(workspace: Workspace, segments: Inbox) -> Iterator[np.ndarray]:
    """Yield one partition's repeated segments, and its unsure ones."""
    for later, firsts in _with_firsts(segments, by_digest=False):
        is_repeated = _repeats(later, firsts)
        yield _spans(later, np.where(is_repeated, firsts["id"], _UNSURE))
        _, distinct = np.unique(firsts["key"][~is_repeated], return_index=True)
        yield _spans(firsts[~is_repeated][distinct], _UNSURE)


def _count_unsure(workspace: Workspace, spans: Inbox) -> int:
    return sum(int(np.sum(found["match"] == _UNSURE)) for found, _ in spans.receive())


def _send_windows(block: Block, exchange: Exchange, spans: Inbox) -> Iterator[RowChunk]:
    from shardmill.ops.curate.matching.windows import windows_of

    size = block.workspace.stage(RepeatedSpans).size
    unsure = [found[found["match"] == _UNSURE] for found, _ in spans.receive()]
    for indices, segments in _in_batches(block, _in_order([np.zeros(0, _SPAN), *unsure])):
        for found in windows_of(_written_texts(block, indices), block.ids(indices), segments, size):
            yield _addressed(found, exchange)


def _find_windows(workspace: Workspace, windows: Inbox) -> Iterator[np.ndarray]:
    """Yield one partition's repeated windows."""
    for later, firsts in _with_firsts(windows, by_digest=True):
        yield _spans(later, firsts["id"])[_repeats(later, firsts)]


def _judge(block: Block, *inboxes: Inbox) -> int:
    """Cut a block's repeated spans. Return how many documents have some, but cannot be edited."""
    from shardmill.ops.curate.matching.windows import count_words

    if block.split.name == "val":
        return 0
    # A document with a whole window left never goes, since that may be the window's only copy.
    fewest = min(_FEWEST_WORDS, block.workspace.stage(RepeatedSpans).size)
    left_alone = 0
    for indices, cuts in _in_batches(block, _cuts(inboxes)):
        batch, edited = Documents(block, indices), {}
        can_edit = batch.can_edit
        left_alone += int(np.sum(~can_edit))
        edges = itertools.pairwise([*cuts["id"].searchsorted(block.ids(indices)), len(cuts)])
        documents = zip(indices, batch.utf8.each(), edges, strict=True)
        for index, utf8, (first, stop) in itertools.compress(documents, can_edit):
            text = _without(utf8, cuts[first:stop])
            if text and count_words(text.encode()) >= fewest:
                edited[index] = text
        block.edit(np.array(list(edited), int), _EDIT_REASON, list(edited.values()))
        block.remove(np.setdiff1d(indices[can_edit], list(edited)), _REASON)
        block.rows["match"][indices] = cuts["match"][begins_group(cuts["id"])]
    return left_alone


def _cuts(inboxes: Iterable[Inbox]) -> np.ndarray:
    """Merge a block's repeated spans where they overlap. Each cut has its first span's match."""
    cuts = np.zeros(0, _SPAN)
    for chunk in in_large_chunks(chunk for inbox in inboxes for chunk in inbox.receive()):
        spans = _in_order([cuts, chunk.rows[chunk.rows["match"] != _UNSURE]])
        document = row_of(spans["id"]) << _OFFSET_BITS
        reached = np.maximum.accumulate(document + spans["stop"])
        firsts = np.flatnonzero(document + spans["start"] > np.append(-1, reached[:-1]))
        cuts = spans.take(firsts)
        cuts["stop"] = np.maximum.reduceat(spans["stop"], firsts)
    return cuts


def _without(utf8: memoryview, cuts: np.ndarray) -> str:
    """Return a text without its cuts.

    Of the white space on a cut's two sides, that with more line breaks stays, or else that after
    it. With none on either side, a space keeps the words apart. None stays at an end of the text.
    """
    kept = zip([0, *cuts["stop"].tolist()], [*cuts["start"].tolist(), len(utf8)], strict=True)
    pieces = [str(utf8[start:stop], "utf-8") for start, stop in kept]
    bodies = [pieces[0].rstrip(), *map(str.strip, pieces[1:-1]), pieces[-1].lstrip()]
    parts: list[str] = []
    before = ""
    for piece, body in zip(pieces, bodies, strict=True):
        if body:
            if parts:
                after = piece.removesuffix(piece.lstrip())
                parts.append(max(after or before or " ", before, key=lambda gap: gap.count("\n")))
            parts.append(body)
            before = piece.removeprefix(piece.rstrip())
    return "".join(parts)


def _with_firsts(inbox: Inbox, *, by_digest: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows whose key came before, each beside the first row with that key.

    Rows arrive in the order of the text, so only the first of each key has to stay in memory.
    """
    from shardmill.ops.curate.kernels.windows import first_equal

    seen = np.zeros(0, _HASHED)
    for chunk in in_large_chunks(inbox.receive()):
        rows = RowChunk.join([RowChunk(seen), chunk]).rows
        keys = rows["key"].copy()
        firsts = first_equal(keys, rows["digest"].copy() if by_digest else keys)
        is_first = firsts == np.arange(len(rows))
        seen = rows.compress(is_first)
        yield rows.compress(~is_first), rows.take(firsts[~is_first])


def _repeats(later: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Tell which rows have the same words as their firsts, and do not overlap them."""
    is_apart = (firsts["id"] != later["id"]) | (firsts["stop"] <= later["start"])
    return is_apart & (firsts["digest"] == later["digest"])


def _addressed(found: np.ndarray, exchange: Exchange) -> RowChunk:
    """Turn the rows that matching/windows.py gives into those of an exchange."""
    rows = np.empty(len(found), _HASHED)
    rows["id"], rows["start"], rows["stop"], rows["key"], rows["digest"] = found.T
    rows["partition"] = exchange.partition_of(rows["key"])
    return RowChunk(rows)


def _spans(rows: np.ndarray, matches: np.ndarray | int) -> np.ndarray:
    spans = np.empty(len(rows), _SPAN)
    spans["id"], spans["start"], spans["stop"] = rows["id"], rows["start"], rows["stop"]
    spans["match"] = matches
    return spans


def _in_order(parts: list[np.ndarray]) -> np.ndarray:
    """Join some of a block's spans, in the order of the text, and then of their matches."""
    spans = RowChunk.join(list(map(RowChunk, parts))).rows
    places = row_of(spans["id"]) << _OFFSET_BITS | spans["start"]
    return spans.take(np.lexsort((spans["match"], places)))


def _in_batches(block: Block, spans: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of the documents that have these sorted spans, with their spans."""
    firsts = np.flatnonzero(begins_group(spans["id"]))
    indices, edges = row_of(spans["id"][firsts]), np.append(firsts, len(spans))
    for batch in batch_slices(block.rows["start"][indices]):
        yield indices[batch], spans[edges[batch.start] : edges[batch.stop]]
