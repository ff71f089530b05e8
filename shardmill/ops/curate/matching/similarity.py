"""How alike two documents are: the Jaccard index of their sets of shingles.

With a loss mask, the text that is trained on must be alike too.
"""

import itertools

import numpy as np

from shardmill.ops.curate.corpus import Split
from shardmill.ops.curate.kernels import minhash
from shardmill.ops.curate.matching.words import words_of
from shardmill.ops.curate.table import batch_slices, begins_group
from shardmill.ops.curate.workspace import Block, Texts

# What `minhash.compare` counts for a pair of documents.
_OVERLAP = np.dtype(
    [
        ("shared", "<i8"),  # shingles that both have
        ("added", "<i8"),  # shingles that only our document has
        ("dropped", "<i8"),  # shingles that only the other has
        ("passage", "<i8"),  # words in the longest passage that only our document has
    ]
)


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
    block: Block, rows: np.ndarray, other_ids: np.ndarray, other_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compare each of a block's `rows` with another document. Return similarities and overlaps."""
    whole = _overlaps(block, rows, other_ids, other_rows, only_trained=False)
    if not block.workspace.corpus.has_mask:
        return _jaccard(whole["shared"], whole), whole
    trained = _overlaps(block, rows, other_ids, other_rows, only_trained=True)
    # A shared prompt counts for no more than the shared replies do. So two questions with the
    # reply "Yes" are no copies, however long their system prompt is.
    counted = np.minimum(whole["shared"], 2 * trained["shared"])
    return np.minimum(_jaccard(trained["shared"], trained), _jaccard(counted, whole)), whole


def _overlaps(
    block: Block, rows: np.ndarray, ids: np.ndarray, other_rows: np.ndarray, *, only_trained: bool
) -> np.ndarray:
    """Return the `_OVERLAP` of each of `rows` with the document of `ids` and `other_rows`."""

    def shingles_of_each(split: Split, rows: np.ndarray) -> list[np.ndarray]:
        hashes, edges = shingles(block.workspace.read_texts(split, rows, only_trained=only_trained))
        return [hashes[start:stop] for start, stop in itertools.pairwise(edges.tolist())]

    order = np.argsort(ids, kind="stable")  # so that a batch reads each other document once
    to_read = rows["length"][order] + other_rows["length"][order] * begins_group(ids[order])
    found = np.empty(len(rows), _OVERLAP)
    for batch in batch_slices(to_read.cumsum() - to_read):
        pairs = order[batch]
        distinct, firsts, inverse = np.unique(ids[pairs], return_index=True, return_inverse=True)
        others = []
        for split, in_split in block.workspace.group_by_split(distinct):
            others += shingles_of_each(split, other_rows.take(pairs[firsts[in_split]]))
        ours = shingles_of_each(block.split, rows.take(pairs))
        theirs = [others[index] for index in inverse.tolist()]
        found[pairs] = np.array(list(map(minhash.compare, ours, theirs)), _OVERLAP)
    return found


def _jaccard(shared: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    """Return the Jaccard index of each pair. Two texts with no shingles count as the same."""
    differing = overlaps["added"] + overlaps["dropped"]
    return np.where(differing, shared / np.maximum(shared + differing, 1), 1)
