"""Remove a train document that is nearly the same as a val document, or as an earlier one.

Documents are compared by their *shingles*, which are runs of five words. Two rounds propose
candidates for each document, and matching/similarity.py then compares each pair in full.

1. MinHash. Each document sends the *bands* of its signature to an exchange, where equal bands
   meet in a *bucket*. Within a bucket, a 128-bit *sketch* of each signature picks the candidates.
2. Templates. The pages of one template fill large buckets, which hide the real copies among them.
   A document in such a bucket is *crowded*, and sends all its shingles. A shingle that few
   documents have is *rare*. The candidates are the documents that share the most rare shingles.

An edit may cut other lines from a copy than from its val document. So train is also compared with
val as the source has them.

The workers import the kernels as they need them, so that the driver does not wait for numba.
"""

import math
from collections.abc import Iterator

import numpy as np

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
from shardmill.ops.curate.stages.options import DEFAULT_SIMILARITY, DedupOptions
from shardmill.ops.curate.table import ID_BITS, KEPT, batch_slices, begins_group, row_of, unedited
from shardmill.ops.curate.workspace import Block, Workspace

_REASON = "near duplicate"

_HASHES = 128  # in a signature; it equals `HASHES` in kernels/minhash.py
_RECALL = 0.98  # the chance that a pair right at the threshold shares a band
_DEVIATIONS = 3.5  # standard deviations by which such a pair's sketches may differ beyond the mean
_MOST_CANDIDATES = 4  # of a document in each round, besides the earliest one in its buckets
_MOST_IN_BUCKET = 5  # the documents of a larger bucket are crowded
_MOST_WITH_RARE_SHINGLE = 16  # a shingle that more documents have is part of a template
# A crowded document is no copy if it has text of its own. That takes all three of these:
_OWN_PASSAGE_WORDS = 12  # this many new words in a row, which is more than a date or a name
_OWN_SHARE = 1 / 30  # more new shingles than this for each shared one, or it is only a footer
_NEW_FOR_EACH_RARE = 4  # more new shingles than this for each rare one that it shares

_BAND = np.dtype([("partition", "<u4"), ("key", "<u8"), ("id", "<i8"), ("sketch", "<u8", 2)])
# A document's two candidates from one bucket. `closest` holds the distance between their sketches
# above the bits of the id, so that the closest candidates sort first.
_PAIR = np.dtype(
    [("partition", "<u4"), ("id", "<i8"), ("earliest", "<i8"), ("closest", "<i8"), ("crowded", "?")]
)
_SHINGLE = np.dtype([("partition", "<u4"), ("key", "<u8"), ("id", "<i8")])
# Document `id` may copy document `other`, with which it shares `rare` rare shingles.
_CANDIDATE = np.dtype([("partition", "<u4"), ("id", "<i8"), ("other", "<i8"), ("rare", "<i8")])


class NearCopies(DuplicateStage):
    reasons = (_REASON,)
    is_versioned = True
    kernel_file = "minhash"

    def __init__(self, options: DedupOptions, corpus: Corpus) -> None:
        self.threshold = options.similarity or DEFAULT_SIMILARITY
        self.is_on = options.dedup == "near"
        self.settings = {"similarity": self.threshold} if self.is_on else {}

    def run(self, pipeline: Pipeline) -> None:
        blocks = pipeline.workspace.blocks
        size = pipeline.kept_documents(blocks) * _band_count(self.threshold) * _BAND.itemsize
        bands = pipeline.partition_by_key(
            "near hashes", _send_bands, _BAND, partitions_for(size), blocks
        )
        pairs = pipeline.route_to_blocks("near buckets", _find_pairs, _PAIR, bands)
        crowded_tokens = pipeline.apply_matches("near duplicates", _judge_pairs, pairs)

        if crowded := [block for block in blocks if crowded_tokens[block]]:
            partitions = partitions_for(sum(crowded_tokens) * _SHINGLE.itemsize)
            shingles = pipeline.partition_by_key(
                "templates", _send_shingles, _SHINGLE, partitions, crowded
            )
            candidates = pipeline.route_to_blocks(
                "rare shingles", _find_candidates, _CANDIDATE, shingles
            )
            pipeline.apply_matches("duplicates in templates", _judge_candidates, candidates)


def _band_count(similarity: float) -> int:
    """Return the fewest bands that find a pair of this similarity with a chance of `_RECALL`."""
    for count in sorted({_HASHES // width for width in range(1, _HASHES + 1)}):
        band_matches = similarity ** (_HASHES // count)
        if (1 - band_matches) ** count <= 1 - _RECALL:
            return count
    return _HASHES


def _most_differing_bits(similarity: float) -> int:
    """Return in how many bits the sketches of a pair of this similarity may differ."""
    share = (1 - similarity) / 2  # half of the hashes that differ still give the same bit
    return math.ceil(_HASHES * share + _DEVIATIONS * math.sqrt(_HASHES * share * (1 - share)))


def _send_bands(block: Block, exchange: Exchange) -> Iterator[RowChunk]:
    has_val = block.workspace.first_train_id > 0
    for indices in block.kept_batches():
        rows = block.rows[indices]
        bands, is_sent = _bands_of(block, indices, rows)
        if has_val and len(edited := np.flatnonzero(rows["edits"])):
            before, is_new = np.zeros_like(bands), np.zeros_like(is_sent)
            before[edited], is_new[edited] = _bands_of(
                block, indices[edited], unedited(rows[edited])
            )
            is_new &= before["key"] != bands["key"]
            bands, is_sent = np.hstack([bands, before]), np.hstack([is_sent, is_new])
        sent = bands.ravel().compress(is_sent.ravel())
        sent["partition"] = exchange.partition_of(sent["key"])
        yield RowChunk(sent)


def _bands_of(block: Block, indices: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of bands for each document, and for each band whether its text has words."""
    from shardmill.ops.curate.matching import similarity

    count = _band_count(block.workspace.stage(NearCopies).threshold)
    texts = block.workspace.read_texts(block.split, rows)
    keys, sketches, has_words = similarity.signatures(texts, count)
    bands = np.empty(keys.shape, _BAND)
    bands["key"], bands["sketch"] = keys, sketches[:, None]
    bands["id"] = block.ids(indices[:, None])
    return bands, has_words[:, None].repeat(count, axis=1)


def _find_pairs(workspace: Workspace, bands: Inbox) -> Iterator[np.ndarray]:
    """Find the candidates in one partition's buckets.

    Bands arrive in the order of their ids. Each is compared only with the first few of its bucket
    and the few just before it. So only both ends of a bucket stay in memory, however large it is.
    """
    from shardmill.ops.curate.kernels import minhash

    most_bits = _most_differing_bits(workspace.stage(NearCopies).threshold)
    bucket_ends = np.zeros(0, _BAND)
    for chunk in in_large_chunks(bands.receive()):
        rows = _join_by_key(bucket_ends, chunk)
        keys, ids = rows["key"].copy(), rows["id"]
        found = np.empty((len(rows), 3), np.int64)
        minhash.find_candidates(keys, rows["sketch"].copy(), most_bits, found)
        earliest_index, closest_index, distance = found.T  # an index is -1 if there is none
        is_new_in_train = ids >= max(chunk.rows["id"][0], workspace.first_train_id)
        has_candidate = is_new_in_train & (earliest_index >= 0)
        _, bucket_sizes = _buckets(keys)
        is_crowded = bucket_sizes > _MOST_IN_BUCKET

        chosen = np.flatnonzero(has_candidate | is_crowded)
        pairs = np.empty(len(chosen), _PAIR)
        pairs["id"], pairs["crowded"] = ids[chosen], is_crowded[chosen]
        pairs["earliest"] = ids[earliest_index[chosen]]
        pairs["closest"] = distance[chosen] << ID_BITS | ids[closest_index[chosen]]  # see `_PAIR`
        for name in ("earliest", "closest"):
            pairs[name][~has_candidate[chosen]] = minhash.NO_CANDIDATE
        yield pairs
        bucket_ends = _without_bucket_middles(rows, keep=minhash.NEIGHBOURS)


def _without_bucket_middles(rows: np.ndarray, keep: int) -> np.ndarray:
    """Keep only the first and the last `keep` rows of each bucket. The rows are sorted by key."""
    keys = rows["key"]
    # A row is in the middle if the rows `keep` before it and `keep` after it have the same key.
    middles = np.flatnonzero(keys[: -2 * keep] == keys[2 * keep :]) + keep
    return np.delete(rows, middles)


def _judge_pairs(block: Block, pairs: Inbox) -> int:
    """Remove a block's copies. Return the tokens of its crowded documents that are left."""
    from shardmill.ops.curate.kernels import minhash

    earliest = np.full((len(block.rows), 1), minhash.NO_CANDIDATE)
    closest = np.full((len(block.rows), _MOST_CANDIDATES), minhash.NO_CANDIDATE)
    for found, _ in pairs.receive():
        indices = row_of(found["id"])
        minhash.keep_lowest(earliest, indices, found["earliest"].copy())
        minhash.keep_lowest(closest, indices, found["closest"].copy())
        block.rows["is_crowded"][indices[found["crowded"]]] = True

    def remove_copies_of(others: np.ndarray, is_candidate: np.ndarray) -> None:
        candidates = np.zeros(is_candidate.sum(), _CANDIDATE)
        candidates["id"] = block.ids(is_candidate.nonzero()[0])
        candidates["other"] = others[is_candidate]
        _remove_copies(block, candidates)

    # The earliest candidate is tried first, so that a group's copies all name the one that stays.
    remove_copies_of(earliest, earliest != minhash.NO_CANDIDATE)
    closest_ids = closest & ((1 << ID_BITS) - 1)
    remove_copies_of(closest_ids, (closest != minhash.NO_CANDIDATE) & (closest_ids != earliest))
    return int(block.rows["length"][_kept_and_crowded(block.rows)].sum())


def _send_shingles(block: Block, exchange: Exchange) -> Iterator[RowChunk]:
    from shardmill.ops.curate.matching import similarity

    crowded = _kept_and_crowded(block.rows)
    for batch in batch_slices(block.rows["length"][crowded].cumsum()):
        keys, edges = similarity.shingles(block.texts(crowded[batch]))
        sent = np.empty(len(keys), _SHINGLE)
        sent["key"], sent["id"] = keys, block.ids(crowded[batch]).repeat(np.diff(edges))
        sent["partition"] = exchange.partition_of(keys)
        yield RowChunk(sent)


def _find_candidates(workspace: Workspace, shingles: Inbox) -> Iterator[np.ndarray]:
    """For each rare shingle of a document, propose the first document that has that shingle."""
    rows = np.zeros(0, _SHINGLE)
    for chunk in in_large_chunks(shingles.receive()):
        rows = _join_by_key(rows, chunk)
        rows = rows[begins_group(rows["key"]) | begins_group(rows["id"])]  # once for each document
        # One document over the limit shows that a shingle is not rare, so memory stays bounded.
        firsts, _ = _buckets(rows["key"])
        rows = rows[np.arange(len(rows)) - firsts <= _MOST_WITH_RARE_SHINGLE]
    firsts, sizes = _buckets(rows["key"])
    ids, others = rows["id"], rows["id"][firsts]
    is_rare = sizes <= _MOST_WITH_RARE_SHINGLE
    is_proposed = is_rare & (ids != others) & (ids >= workspace.first_train_id)
    found = np.empty(is_proposed.sum(), _CANDIDATE)
    found["id"], found["other"], found["rare"] = ids[is_proposed], others[is_proposed], 1
    yield _sum_by_pair(found)


def _judge_candidates(block: Block, candidates: Inbox) -> None:
    """Compare each of a block's documents with those that share the most rare shingles with it."""
    found = np.zeros(0, _CANDIDATE)
    for chunk in in_large_chunks(candidates.receive()):
        found = _sum_by_pair(RowChunk.join([RowChunk(found), chunk]).rows)
    found = found.take(np.lexsort((-found["rare"], found["id"])))
    firsts, _ = _buckets(found["id"])
    ranks = np.arange(len(found)) - firsts
    _remove_copies(block, found[ranks < _MOST_CANDIDATES])


def _remove_copies(block: Block, candidates: np.ndarray) -> None:
    """Compare documents with their candidates in full, and remove the copies.

    `candidates` are sorted by document, with each document's best one first.
    """
    candidates = candidates[block.rows["verdict"][row_of(candidates["id"])] == KEPT]
    ours, theirs = block.rows[row_of(candidates["id"])], block.table.pick(candidates["other"])
    _remove_similar(block, candidates, ours, theirs)

    is_edited = (ours["edits"] | theirs["edits"]) != 0
    again = is_edited & (candidates["other"] < block.workspace.first_train_id)
    if again.any():
        for rows in (ours[again], unedited(ours[again])):
            _remove_similar(block, candidates[again], rows, unedited(theirs[again]))


def _remove_similar(
    block: Block, candidates: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> None:
    """Remove the kept documents that copy their candidate, given the rows of both to compare."""
    from shardmill.ops.curate.matching import similarity

    indices, others = row_of(candidates["id"]), candidates["other"]
    scores, overlaps = similarity.compare(block, ours, others, theirs)
    has_own_text = ours["is_crowded"] & _has_own_text(overlaps, candidates["rare"])
    is_similar = scores >= block.workspace.stage(NearCopies).threshold
    copies = np.flatnonzero(is_similar & ~has_own_text & (block.rows["verdict"][indices] == KEPT))
    copies = copies[begins_group(indices[copies])]  # each document's first match
    block.remove(indices[copies], _REASON, match=others[copies], value=scores[copies])


def _has_own_text(overlaps: np.ndarray, rare_shared: np.ndarray) -> np.ndarray:
    """Tell which pages share only a template with their candidate, and so are no copies of it."""
    new_shingles = overlaps["added"]  # `_OVERLAP`, in matching/similarity.py, has these fields
    has_new_passage = overlaps["passage"] >= _OWN_PASSAGE_WORDS
    is_more_than_a_footer = new_shingles > _OWN_SHARE * overlaps["shared"]
    outweighs_rare_text = new_shingles > _NEW_FOR_EACH_RARE * rare_shared
    return has_new_passage & is_more_than_a_footer & outweighs_rare_text


def _kept_and_crowded(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(rows["is_crowded"] & (rows["verdict"] == KEPT))


def _join_by_key(earlier: np.ndarray, chunk: RowChunk) -> np.ndarray:
    """Join rows and sort them by key. Rows with the same key stay in the order of their ids."""
    rows = RowChunk.join([RowChunk(earlier), chunk]).rows
    return rows.take(np.argsort(rows["key"], kind="stable"))


def _buckets(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of these sorted keys, return where its bucket begins, and how large that is."""
    firsts = np.flatnonzero(begins_group(keys))
    sizes = np.diff(firsts, append=len(keys))
    return firsts.repeat(sizes), sizes.repeat(sizes)


def _sum_by_pair(candidates: np.ndarray) -> np.ndarray:
    """Merge the rows of each pair of documents into one, which counts all their rare shingles."""
    candidates = candidates.take(np.lexsort((candidates["other"], candidates["id"])))
    firsts = np.flatnonzero(begins_group(candidates["id"]) | begins_group(candidates["other"]))
    totals = candidates.take(firsts)
    totals["rare"] = np.add.reduceat(candidates["rare"], firsts)
    return totals
