"""How alike two documents are: the Jaccard index of their sets of shingles.

With a loss mask, the text that is trained on must be alike too.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import minhash
from shardmill.ops.curate.matching.words import words_of
from shardmill.ops.curate.table import Table, batch_slices
from shardmill.ops.curate.workspace import Texts, Workspace
from shardmill.tokenizer import TokenBatch

_COMPARISON = np.dtype(
    [("similarity", "<f8"), ("shared", "<i8"), ("added", "<i8"), ("passage", "<i8")]
)


class _Pairs(NamedTuple):
    """Documents of one block, each with another document to compare it with."""

    block: int
    rows: np.ndarray
    other_ids: np.ndarray
    other_rows: np.ndarray


class _Overlaps(NamedTuple):
    """What `minhash.compare` counts, for each pair."""

    shared: np.ndarray  # shingles that both have
    added: np.ndarray  # shingles that only our document has
    dropped: np.ndarray  # shingles that only the other has
    passage: np.ndarray  # words in the longest passage that only our document has


def shingles(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the texts' shingles, and where each text's shingles begin."""
    words = words_of(texts, with_symbols=True)
    return minhash.shingles_of(words.hashes, words.edges)


def signatures(texts: Texts, band_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each text the keys of its MinHash bands, its sketch, and whether it has words."""
    hashes, edges = shingles(texts)
    keys = np.empty((len(texts.starts), band_count), np.uint64)
    sketches = np.empty((len(texts.starts), 2), np.uint64)
    minhash.sign(hashes, edges, keys, sketches)
    return keys, sketches, np.diff(edges) > 0


def compare(
    workspace: Workspace, table: Table, block: int, rows: np.ndarray, other_ids: np.ndarray
) -> np.ndarray:
    """Compare each of a block's `rows` with another document. Return a `_COMPARISON` for each."""
    order = np.argsort(other_ids, kind="stable")  # so that a batch reads each other document once
    rows, other_ids = rows[order], other_ids[order]
    other_rows, found = table.pick(other_ids), np.empty(len(rows), _COMPARISON)
    tokens_to_read = rows["length"] + other_rows["length"] * (np.diff(other_ids, prepend=-1) > 0)
    for batch in batch_slices(tokens_to_read.cumsum() - tokens_to_read):
        pairs = _Pairs(block, rows[batch], other_ids[batch], other_rows[batch])
        whole = _overlaps(workspace, workspace.read_tokens, pairs)
        if workspace.has_mask:
            trained = _overlaps(workspace, workspace.read_trained_tokens, pairs)
            # A shared prompt counts for no more than the shared replies do. So two questions with
            # the reply "Yes" are no copies, however long their system prompt is.
            counted = whole._replace(shared=np.minimum(whole.shared, 2 * trained.shared))
            similarity = np.minimum(_jaccard(trained), _jaccard(counted))
        else:
            similarity = _jaccard(whole)
        indices = order[batch]
        found["similarity"][indices] = similarity
        found["shared"][indices] = whole.shared
        found["added"][indices] = whole.added
        found["passage"][indices] = whole.passage
    return found


def _overlaps(
    workspace: Workspace, read: Callable[[int, np.ndarray], TokenBatch], pairs: _Pairs
) -> _Overlaps:
    """Compare the shingles of each pair, in the tokens that `read` gives."""

    def shingles_of_each(block: int, rows: np.ndarray) -> list[np.ndarray]:
        hashes, edges = shingles(workspace.decode(read(block, rows)))
        return [hashes[start:stop] for start, stop in itertools.pairwise(edges.tolist())]

    ids, firsts, inverse = np.unique(pairs.other_ids, return_index=True, return_inverse=True)
    distinct_rows, others = pairs.other_rows.take(firsts), []
    for block, in_split in workspace.group_by_split(ids):
        others += shingles_of_each(block, distinct_rows[in_split])
    ours = shingles_of_each(pairs.block, pairs.rows)
    theirs = [others[index] for index in inverse.tolist()]
    return _Overlaps(*np.array(list(map(minhash.compare, ours, theirs))).T)


def _jaccard(overlaps: _Overlaps) -> np.ndarray:
    """Return the Jaccard index of each pair. Two texts with no shingles count as the same."""
    differing = overlaps.added + overlaps.dropped
    return np.where(differing, overlaps.shared / np.maximum(overlaps.shared + differing, 1), 1)
