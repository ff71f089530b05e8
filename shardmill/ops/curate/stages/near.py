"""The stages that remove a train document which is like an earlier one. Val comes before all train.

Two rounds propose pairs, and `similarity` compares each pair in full:

1. Each document sends the bands of its MinHash to an exchange. In a bucket of equal keys, a 128-bit
   sketch picks the candidates.
2. Pages of one template crowd those buckets, and hide each other's copies. So each *crowded*
   document that is left sends all its shingles. Those that few documents have are *rare*, and its
   candidates are the documents with which it shares the most of them.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.jobs.passes.exchange import (
    Exchange,
    Inbox,
    RowChunk,
    in_large_chunks,
    partitions_for,
)
from shardmill.ops.curate.table import (
    ID_BITS,
    ROW_BITS,
    Stages,
    Table,
    Verdict,
    Workspace,
    are_new,
    batches,
    ids_of,
    row_of,
)

_BAND = np.dtype([("partition", "<u4"), ("key", "<u8"), ("id", "<i8"), ("sketch", "<u8", 2)])
# `closest` has its distance above the id's bits, so that the closest sorts first.
_PAIR = np.dtype(
    [("partition", "<u4"), ("id", "<i8"), ("earliest", "<i8"), ("closest", "<i8"), ("crowded", "?")]
)
_SHINGLE = np.dtype([("partition", "<u4"), ("key", "<u8"), ("id", "<i8")])
_VOTE = np.dtype([("partition", "<u4"), ("id", "<i8"), ("other", "<i8"), ("shingles", "<i8")])

_HASHES = 128  # as in kernels/minhash.py, which the driver does not wait to import
_RECALL = 0.98  # of the bands, for a pair just at the threshold
_DEVIATIONS = 3.5  # by which the sketches of such a pair may differ more than expected
_VERIFIED = 4  # candidates of a document in each round, besides the earliest
_UNCROWDED = 5  # the most documents in a bucket
_RARE = 16  # the most documents that have a shingle which is no part of a template
_PASSAGE_WORDS = 12  # so many new words in a row are a document's own, and no date or name
_LEAST_OWN_SHARE = 1 / 30  # beside more text than that, such a passage is only a footer
_ADDED_FOR_EACH_RARE = 4  # shingles that a copy with such a passage may add for each it shares


def remove_near_copies(stages: Stages, threshold: float) -> None:
    workspace, passes, count = stages.workspace, stages.passes, _bands_for(threshold)
    size = stages.kept(workspace.blocks)[0] * count * _BAND.itemsize
    bands = workspace.exchange("near-bands", _BAND, partitions_for(size))
    pairs = workspace.exchange("near-pairs", _PAIR, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, bands, count) for block in workspace.blocks]
    inboxes = bands.deliver(passes, passes.run("near hashes", _send_bands, tasks))
    bits = _most_bits(threshold)
    tasks = [(task, bands, inbox, pairs, bits) for task, inbox in enumerate(inboxes)]
    sent = passes.run("near buckets", _send_pairs, tasks)
    passes.discard(bands.name)
    tasks = [(pairs, inbox, threshold) for inbox in pairs.deliver(passes, sent)]
    crowded_tokens = stages.advance("near duplicates", _judge_pairs, tasks)
    passes.discard(pairs.name)
    if any(crowded_tokens):
        _search_crowds(stages, threshold, crowded_tokens)


def _search_crowds(stages: Stages, threshold: float, tokens: list[int]) -> None:
    """Run the second round. `tokens` has each block's in crowded documents."""
    workspace, passes, size = stages.workspace, stages.passes, sum(tokens) * _SHINGLE.itemsize
    shingles = workspace.exchange("crowd-shingles", _SHINGLE, partitions_for(size))
    votes = workspace.exchange("crowd-votes", _VOTE, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, shingles) for block, n in enumerate(tokens) if n]
    inboxes = shingles.deliver(passes, passes.run("templates", _send_shingles, tasks))
    tasks = [(task, shingles, inbox, votes) for task, inbox in enumerate(inboxes)]
    sent = passes.run("rare shingles", _send_votes, tasks)
    passes.discard(shingles.name)
    tasks = [(votes, inbox, threshold) for inbox in votes.deliver(passes, sent)]
    stages.advance("duplicates in templates", _judge_votes, tasks)
    passes.discard(votes.name)


def _bands_for(similarity: float) -> int:
    """Return as few bands as find a pair of this similarity."""
    counts = sorted({_HASHES // width for width in range(1, _HASHES + 1)})
    enough = (n for n in counts if (1 - similarity ** (_HASHES // n)) ** n <= 1 - _RECALL)
    return next(enough, _HASHES)


def _most_bits(similarity: float) -> int:
    share = (1 - similarity) / 2  # half of the hashes that differ still give the same bit
    return math.ceil(_HASHES * share + _DEVIATIONS * math.sqrt(_HASHES * share * (1 - share)))


def _send_bands(
    workspace: Workspace, table: Table, block: int, bands: Exchange, count: int
) -> list[str]:
    from shardmill.ops.curate.matching import similarity

    def chunks() -> Iterator[RowChunk]:
        for indices, texts in workspace.kept_texts(block, table.read(block)):
            keys, sketches, has_words = similarity.signatures(texts, count)
            rows = np.empty(keys[has_words].shape, _BAND)
            rows["key"], rows["sketch"] = keys[has_words], sketches[has_words, None]
            rows["id"] = ids_of(block, indices[has_words, None])
            rows["partition"] = bands.partition_of(rows["key"])
            yield RowChunk(rows.ravel())

    return bands.send(block, chunks())


def _send_pairs(
    workspace: Workspace, task: int, bands: Exchange, inbox: Inbox, pairs: Exchange, most_bits: int
) -> list[str]:
    """Rows come in the order of their ids. A bucket of any size needs only its two ends at hand."""
    from shardmill.ops.curate.kernels import minhash

    def chunks() -> Iterator[RowChunk]:
        ends = RowChunk(np.zeros(0, _BAND))
        for chunk in in_large_chunks(bands.receive(inbox)):
            rows = _by_key(ends, chunk)
            keys, ids, found = rows["key"].copy(), rows["id"], np.empty((len(rows), 3), np.int64)
            minhash.pair_up(keys, rows["sketch"].copy(), most_bits, found)
            is_new = ids >= max(chunk.rows["id"][0], workspace.first_train_id)
            is_matched, is_crowded = is_new & (found[:, 0] >= 0), _buckets(keys)[1] > _UNCROWDED
            chosen = np.flatnonzero(is_matched | is_crowded)
            earliest, closest, distance = found[chosen].T
            sent = np.empty(len(chosen), _PAIR)
            sent["id"], sent["partition"] = ids[chosen], ids[chosen] >> ROW_BITS
            sent["earliest"], sent["closest"] = ids[earliest], distance << ID_BITS | ids[closest]
            for name in ("earliest", "closest"):
                sent[name][~is_matched[chosen]] = minhash.NO_CANDIDATE
            sent["crowded"] = is_crowded[chosen]
            yield RowChunk(sent)

            reach = minhash.NEIGHBOURS
            inner = np.flatnonzero(keys[: -2 * reach] == keys[2 * reach :]) + reach
            ends = RowChunk(np.delete(rows, inner))

    return pairs.send(task, chunks())


def _judge_pairs(
    workspace: Workspace, table: Table, block: int, pairs: Exchange, inbox: Inbox, threshold: float
) -> tuple[np.ndarray, Any]:
    """Return the new rows, and the tokens of the crowded documents that are left."""
    from shardmill.ops.curate.kernels import minhash

    rows = table.read(block)
    earliest = np.full((len(rows), 1), minhash.NO_CANDIDATE)
    closest = np.full((len(rows), _VERIFIED), minhash.NO_CANDIDATE)
    for found, _ in pairs.receive(inbox):
        own = row_of(found["id"])
        minhash.keep_lowest(earliest, own, found["earliest"].copy())
        minhash.keep_lowest(closest, own, found["closest"].copy())
        rows["is_crowded"][own[found["crowded"]]] = True
    # The earliest goes first, so that a group's documents name the one that is kept.
    ids = closest & ((1 << ID_BITS) - 1)
    for others, is_untried in (
        (earliest, earliest != minhash.NO_CANDIDATE),
        (ids, (closest != minhash.NO_CANDIDATE) & (ids != earliest)),
    ):
        candidates = np.zeros(is_untried.sum(), _VOTE)
        candidates["id"], candidates["other"] = is_untried.nonzero()[0], others[is_untried]
        _verify(workspace, table, block, rows, candidates, threshold)
    return rows, int(rows["length"][_crowded(rows)].sum())


def _send_shingles(workspace: Workspace, table: Table, block: int, shingles: Exchange) -> list[str]:
    from shardmill.ops.curate.matching import similarity

    def chunks() -> Iterator[RowChunk]:
        rows = table.read(block)
        crowded = _crowded(rows)
        for part in batches(rows["length"][crowded].cumsum()):
            texts = workspace.texts(workspace.bodies(block, rows[crowded[part]]))
            keys, edges = similarity.shingles(texts)
            sent = np.empty(len(keys), _SHINGLE)
            sent["key"], sent["id"] = keys, ids_of(block, crowded[part]).repeat(np.diff(edges))
            sent["partition"] = shingles.partition_of(keys)
            yield RowChunk(sent)

    return shingles.send(block, chunks())


def _send_votes(
    workspace: Workspace, task: int, shingles: Exchange, inbox: Inbox, votes: Exchange
) -> list[str]:
    """Each rare shingle of a document is a vote for the first document that has it."""
    rows = np.zeros(0, _SHINGLE)
    for chunk in in_large_chunks(shingles.receive(inbox)):
        rows = _by_key(RowChunk(rows), chunk)
        rows = rows[are_new(rows["key"]) | are_new(rows["id"])]
        # One document past the limit settles it, so memory does not grow with the crowd.
        rows = rows[np.arange(len(rows)) - _buckets(rows["key"])[0] <= _RARE]
    firsts, sizes = _buckets(rows["key"])
    ids, others = rows["id"], rows["id"][firsts]
    counts = (sizes <= _RARE) & (ids != others) & (ids >= workspace.first_train_id)
    sent = np.empty(counts.sum(), _VOTE)
    sent["id"], sent["other"], sent["shingles"] = ids[counts], others[counts], 1
    sent["partition"] = sent["id"] >> ROW_BITS
    return votes.send(task, [RowChunk(_added_up(sent))])


def _judge_votes(
    workspace: Workspace, table: Table, block: int, votes: Exchange, inbox: Inbox, threshold: float
) -> tuple[np.ndarray, Any]:
    rows, found = table.read(block), np.zeros(0, _VOTE)
    for chunk in in_large_chunks(votes.receive(inbox)):
        found = _added_up(RowChunk.join([RowChunk(found), chunk]).rows)
    found = found.take(np.lexsort((-found["shingles"], found["id"])))
    ranks = np.arange(len(found)) - _buckets(found["id"])[0]
    _verify(workspace, table, block, rows, found[ranks < _VERIFIED], threshold)
    return rows, None


def _verify(
    workspace: Workspace,
    table: Table,
    block: int,
    rows: np.ndarray,
    candidates: np.ndarray,
    threshold: float,
) -> None:
    """Remove the rows that copy a candidate. Those are votes, with each document's best first."""
    from shardmill.ops.curate.matching import similarity

    candidates = candidates[rows["verdict"][row_of(candidates["id"])] == Verdict.KEPT]
    own, others = row_of(candidates["id"]), candidates["other"]
    found = similarity.compare(workspace, table, block, rows[own], others)
    # A page with a passage of its own is no copy of one with which it shares only a template.
    has_own_text = rows["is_crowded"][own] & (found["passage"] >= _PASSAGE_WORDS)
    has_own_text &= found["added"] > _LEAST_OWN_SHARE * found["shared"]
    has_own_text &= found["added"] > _ADDED_FOR_EACH_RARE * candidates["shingles"]
    copies = np.flatnonzero((found["similarity"] >= threshold) & ~has_own_text)
    copies = copies[are_new(own[copies])]
    own = own[copies]
    rows["verdict"][own], rows["match"][own] = Verdict.NEAR_DUPLICATE, others[copies]
    rows["similarity"][own] = found["similarity"][copies]


def _crowded(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(rows["is_crowded"] & (rows["verdict"] == Verdict.KEPT))


def _by_key(*chunks: RowChunk) -> np.ndarray:
    rows = RowChunk.join(chunks).rows
    return rows.take(np.argsort(rows["key"], kind="stable"))


def _buckets(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of the sorted keys where its bucket begins, and how large that is."""
    firsts = np.flatnonzero(are_new(keys))
    sizes = np.diff(firsts, append=len(keys))
    return firsts.repeat(sizes), sizes.repeat(sizes)


def _added_up(votes: np.ndarray) -> np.ndarray:
    """Return a row for each pair, sorted, with the sum of its votes."""
    votes = votes.take(np.lexsort((votes["other"], votes["id"])))
    firsts = np.flatnonzero(are_new(votes["id"]) | are_new(votes["other"]))
    totals = votes.take(firsts)
    totals["shingles"] = np.add.reduceat(votes["shingles"], firsts)
    return totals
