"""The stages that remove a train document which copies an earlier one. Val comes before all train.

Each document sends keys to an exchange: the hash of its text, or the bands of its MinHash. Where
keys are equal, a 128-bit sketch picks the candidates. For exact copies that is a hash of the text,
and settles it. Near ones are verified by the Jaccard similarity of their shingles.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from shardmill.jobs.exchange import Exchange, Inbox, Parcel, in_runs, partitions_for
from shardmill.ops.curation.table import (
    ID_BITS,
    ROW_BITS,
    Stages,
    Table,
    Texts,
    Verdict,
    Workspace,
    batches,
    ids_of,
    row_of,
)
from shardmill.tokenizer import TokenBatch

_KEY = np.dtype([("partition", "<u4"), ("key", "<u8"), ("id", "<i8"), ("sketch", "<u8", 2)])
# `closest` has its distance above the id's bits, so that the closest sorts first.
_PAIR = np.dtype([("partition", "<u4"), ("id", "<i8"), ("earliest", "<i8"), ("closest", "<i8")])
_HASHES = 128  # as in kernels.py, which the driver does not wait to import
_RECALL = 0.98  # of the bands, for a pair just at the threshold
_DEVIATIONS = 3.5  # by which the sketches of such a pair may differ more than expected
_CLOSEST_VERIFIED = 4  # candidates of a document, besides the earliest


def remove_duplicates(stages: Stages, similarity: float | None) -> None:
    """Exact ones if there is no `similarity`."""
    workspace, passes, name = stages.workspace, stages.passes, "near" if similarity else "exact"
    bands = _bands_for(similarity) if similarity else 0
    size = stages.kept(workspace.blocks)[0] * max(bands, 1) * _KEY.itemsize
    keys = workspace.exchange(f"{name}-keys", _KEY, partitions_for(size))
    pairs = workspace.exchange(f"{name}-pairs", _PAIR, len(workspace.blocks))

    tasks: list[tuple] = [(stages.table, block, keys, bands) for block in workspace.blocks]
    inboxes = keys.deliver(passes, passes.run(f"{name} hashes", _send_keys, tasks))
    bits = _most_bits(similarity or 1)
    tasks = [(task, keys, inbox, pairs, bits) for task, inbox in enumerate(inboxes)]
    sent = passes.run(f"{name} buckets", _send_pairs, tasks)
    passes.discard(keys.name)
    tasks = [(pairs, inbox, similarity) for inbox in pairs.deliver(passes, sent)]
    stages.advance(f"{name} duplicates", _judge, tasks)
    passes.discard(pairs.name)


def _bands_for(similarity: float) -> int:
    """As few as find a pair of this similarity."""
    counts = sorted({_HASHES // width for width in range(1, _HASHES + 1)})
    enough = (n for n in counts if (1 - similarity ** (_HASHES // n)) ** n <= 1 - _RECALL)
    return next(enough, _HASHES)


def _most_bits(similarity: float) -> int:
    share = (1 - similarity) / 2  # half of the hashes that differ still give the same bit
    return math.ceil(_HASHES * share + _DEVIATIONS * math.sqrt(_HASHES * share * (1 - share)))


def _send_keys(
    workspace: Workspace, table: Table, block: int, keys: Exchange, bands: int
) -> list[str]:
    def parcels() -> Iterator[Parcel]:
        for indices, texts in workspace.kept_texts(block, table.read(block)):
            found, sketches, has_keys = _signatures(texts, bands) if bands else _digests(texts)
            rows = np.empty(found[has_keys].shape, _KEY)
            rows["key"], rows["sketch"] = found[has_keys], sketches[has_keys, None]
            rows["id"] = ids_of(block, indices[has_keys, None])
            rows["partition"] = keys.partition_of(rows["key"])
            yield Parcel(rows.ravel())

    return keys.send(block, parcels())


def _digests(texts: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    joined = b"".join(map(xxhash.xxh3_128_digest, texts.each()))
    digests = np.frombuffer(joined, "<u8").reshape(-1, 2)
    return digests[:, :1], digests, np.ones(len(digests), bool)


def _signatures(texts: Texts, bands: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from shardmill.ops.curation import kernels, words

    found, count = words.words_of(texts), len(texts.starts)
    keys, sketches = np.empty((count, bands), np.uint64), np.empty((count, 2), np.uint64)
    kernels.sign(found.hashes, found.edges, keys, sketches)
    return keys, sketches, np.diff(found.edges) > 0


def _send_pairs(
    workspace: Workspace, task: int, keys: Exchange, inbox: Inbox, pairs: Exchange, most_bits: int
) -> list[str]:
    """Rows come in the order of their ids. A bucket of any size needs only its two ends at hand."""
    from shardmill.ops.curation import kernels

    def parcels() -> Iterator[Parcel]:
        ends = Parcel(np.zeros(0, _KEY))
        for parcel in in_runs(keys.receive(inbox)):
            rows = Parcel.join([ends, parcel]).rows
            rows = rows.take(np.argsort(rows["key"], kind="stable"))
            key, ids, found = rows["key"].copy(), rows["id"], np.empty((len(rows), 3), np.int64)
            kernels.pair_up(key, rows["sketch"].copy(), most_bits, found)
            first = max(parcel.rows["id"][0], workspace.train_blocks.start << ROW_BITS)
            matched = (found[:, 0] >= 0) & (ids >= first)
            earliest, closest, distance = found[matched].T
            sent = np.empty(len(earliest), _PAIR)
            sent["id"], sent["partition"] = ids[matched], ids[matched] >> ROW_BITS
            sent["earliest"], sent["closest"] = ids[earliest], distance << ID_BITS | ids[closest]
            yield Parcel(sent)

            reach = kernels.NEIGHBOURS
            inner = np.flatnonzero(key[: -2 * reach] == key[2 * reach :]) + reach
            ends = Parcel(np.delete(rows, inner))

    return pairs.send(task, parcels())


def _judge(
    workspace: Workspace,
    table: Table,
    block: int,
    pairs: Exchange,
    inbox: Inbox,
    threshold: float | None,
) -> tuple[np.ndarray, Any]:
    from shardmill.ops.curation import kernels

    rows = table.read(block)
    earliest = np.full((len(rows), 1), kernels.NO_CANDIDATE)
    closest = np.full((len(rows), _CLOSEST_VERIFIED), kernels.NO_CANDIDATE)
    for found, _ in pairs.receive(inbox):
        kernels.keep_lowest(earliest, row_of(found["id"]), found["earliest"].copy())
        kernels.keep_lowest(closest, row_of(found["id"]), found["closest"].copy())
    # The earliest goes first, so that a group's documents name the one that is kept.
    for column, candidates in enumerate([earliest[:, 0], *closest.T]):
        others = candidates & ((1 << ID_BITS) - 1)
        is_open = (candidates != kernels.NO_CANDIDATE) & (rows["verdict"] == Verdict.KEPT)
        own = np.flatnonzero(is_open & ((column == 0) | (others != earliest[:, 0])))
        own = own[np.argsort(others[own], kind="stable")]
        similarities = np.ones(len(own))
        if threshold:
            similarities = _similarities(workspace, table, block, rows[own], others[own])
        passed = similarities >= (threshold or 1)
        own, verdict = own[passed], Verdict.NEAR_DUPLICATE if threshold else Verdict.EXACT_DUPLICATE
        rows["verdict"][own], rows["match"][own] = verdict, others[own]
        rows["similarity"][own] = similarities[passed]
    return rows, None


def _similarities(
    workspace: Workspace, table: Table, block: int, rows: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """Of each document of a block to another one. `others` has their ids, sorted."""
    from shardmill.ops.curation import kernels

    their_rows, found = table.pick(others), list[float]()
    sizes = rows["length"] + their_rows["length"] * (np.diff(others, prepend=-1) > 0)
    for part in batches(sizes.cumsum() - sizes):
        ids, firsts, inverse = np.unique(others[part], return_index=True, return_inverse=True)
        theirs = _shingle_sets(workspace, workspace.bodies_of(ids, their_rows[part].take(firsts)))
        ours = _shingle_sets(workspace, workspace.bodies(block, rows[part]))
        found += map(kernels.jaccard, ours, map(theirs.__getitem__, inverse.tolist()))
    return np.array(found)


def _shingle_sets(workspace: Workspace, bodies: TokenBatch) -> list[np.ndarray]:
    from shardmill.ops.curation import kernels, words

    found = words.words_of(workspace.texts(bodies))
    shingles = kernels.shingle_sets(found.hashes, found.edges)
    sets = [shingles[start:stop] for start, stop in itertools.pairwise(found.edges.tolist())]
    for own in sets:
        own.sort()
    return sets
