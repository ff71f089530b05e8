"""How alike two documents are: the Jaccard index of their shingles, and of what is trained on."""

import itertools
from collections.abc import Callable

import numpy as np

from shardmill.ops.curate.kernels import minhash
from shardmill.ops.curate.table import Table, Texts, Workspace, batches
from shardmill.ops.curate.words import words_of
from shardmill.tokenizer import TokenBatch

# `shared` and `added` count a document's shingles, and `passage` the words of its longest new run.
_COMPARISON = np.dtype(
    [("similarity", "<f8"), ("shared", "<i8"), ("added", "<i8"), ("passage", "<i8")]
)

_Reader = Callable[[int, np.ndarray], TokenBatch]  # gets a block and some rows of its split


def shingles(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the texts' shingles, and where each text's begin."""
    words = words_of(texts, with_symbols=True)
    return minhash.shingles_of(words.hashes, words.edges)


def signatures(texts: Texts, bands: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each text's keys, its sketch, and whether it has any words."""
    (hashes, edges), count = shingles(texts), len(texts.starts)
    keys, sketches = np.empty((count, bands), np.uint64), np.empty((count, 2), np.uint64)
    minhash.sign(hashes, edges, keys, sketches)
    return keys, sketches, np.diff(edges) > 0


def compare(
    workspace: Workspace, table: Table, block: int, rows: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """Compare each of a block's `rows` with the document whose id is in `others`."""
    order = np.argsort(others, kind="stable")  # so that a batch reads each of those once
    rows, others = rows[order], others[order]
    their_rows, found = table.pick(others), np.empty(len(rows), _COMPARISON)
    sizes = rows["length"] + their_rows["length"] * (np.diff(others, prepend=-1) > 0)
    for part in batches(sizes.cumsum() - sizes):
        pairs = block, rows[part], others[part], their_rows[part]
        shared, added, dropped, passage = _overlaps(workspace, workspace.bodies, *pairs)
        similarity = _jaccard(shared, added + dropped)
        if workspace.has_mask:
            trained, new, lost, _ = _overlaps(workspace, workspace.trained, *pairs)
            # A shared prompt counts for no more than the shared replies do. So two questions
            # differ, however long their system prompt is, if all they have besides is "Yes".
            counted = np.minimum(shared, 2 * trained)
            both = _jaccard(trained, new + lost), _jaccard(counted, added + dropped)
            similarity = np.minimum(*both)
        columns = {"similarity": similarity, "shared": shared, "added": added, "passage": passage}
        for name, values in columns.items():
            found[name][order[part]] = values
    return found


def _overlaps(
    workspace: Workspace,
    read: _Reader,
    block: int,
    rows: np.ndarray,
    others: np.ndarray,
    their_rows: np.ndarray,
) -> np.ndarray:
    """Return the four results of `minhash.compare`, each for all pairs."""
    ids, firsts, inverse = np.unique(others, return_index=True, return_inverse=True)
    distinct = their_rows.take(firsts)
    theirs = [
        each
        for its_block, part in workspace.by_split(ids)
        for each in _each(workspace.texts(read(its_block, distinct[part])))
    ]
    ours = _each(workspace.texts(read(block, rows)))
    return np.array(list(map(minhash.compare, ours, map(theirs.__getitem__, inverse.tolist())))).T


def _each(texts: Texts) -> list[np.ndarray]:
    hashes, edges = shingles(texts)
    return [hashes[start:stop] for start, stop in itertools.pairwise(edges.tolist())]


def _jaccard(shared: np.ndarray, differing: np.ndarray) -> np.ndarray:
    return np.where(differing, shared / np.maximum(shared + differing, 1), 1)
