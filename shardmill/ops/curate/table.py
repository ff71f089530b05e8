"""The table: a row for each document of the sources, in one scratch file for each block."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.jobs.passes.scratch import Scratch
from shardmill.shards.documents import BATCH_TOKENS
from shardmill.shards.manifest.manifest import ORIGIN

KEPT = 0  # any other verdict is the number of a reason, in `Workspace.reasons`
MOST_EDITS = 4  # stages that edit documents
# Where an edited document's tokens are: the parts of a scratch file's name, and an offset in it.
_EDITED = np.dtype([("edit", "u1"), ("block", "<u4"), ("batch", "<u4"), ("start", "<i8")])
ROW = np.dtype(
    [
        ("head", "u1"),  # always 1, like `tail`, so that `Scratch.pick` can detect a damaged row
        ("start", "<i8"),  # the position in its split of its first token after the delimiter
        ("length", "<i8"),  # in tokens, without delimiters, after any edits
        ("source_length", "<i8"),
        ("edits", "u1"),  # bit n says that it was edited for the nth of `Workspace.edit_reasons`
        ("cut", "<i4", MOST_EDITS),  # the tokens that each of those edits took away
        ("edited", _EDITED),
        ("number", "<i8"),  # in its split, as `shardmill.open` counts, or -1 for a fragment
        ("origin", ORIGIN),  # the file and row that prep read it from
        ("verdict", "u1"),
        ("match", "<i8"),  # the id of the document that it copies, or the quotation that it holds
        ("value", "<f8"),  # what its stage measured, such as its similarity to `match`; or NaN
        ("is_crowded", "?"),  # see stages/near.py
        ("tail", "u1"),
    ]
)
# A document's id has its block in the high bits and its row in the low ones. So ids follow the
# order of the blocks: all of val, and then all of train.
ROW_BITS = 26
ID_BITS = 56

_BATCH_ROWS = 1 << 14


@dataclass(frozen=True)
class Table:
    """The rows of all blocks, as one pass left them."""

    scratch: Scratch
    folder: str  # in `scratch`

    def read(self, block: int) -> np.ndarray:
        """Return a copy of a block's rows, which the caller may change."""
        return np.frombuffer(bytearray(self.scratch.read(f"{self.folder}/{block}")), ROW)

    def pick(self, ids: np.ndarray) -> np.ndarray:
        """Return the rows of the documents with these ids, which may be in any blocks."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        found = []
        for block, own_ids in itertools.groupby(distinct.tolist(), block_of):
            indices = list(map(row_of, own_ids))
            found += self.scratch.pick(f"{self.folder}/{block}", ROW.itemsize, indices)
        return np.frombuffer(b"".join(found), ROW).take(inverse)

    def write(self, block: int, rows: np.ndarray) -> None:
        rows["head"] = rows["tail"] = 1
        self.scratch.write(f"{self.folder}/{block}", [rows])


def block_of(ids: Any) -> Any:
    return ids >> ROW_BITS


def row_of(ids: Any) -> Any:
    return ids & ((1 << ROW_BITS) - 1)


def output_lengths(rows: np.ndarray) -> np.ndarray:
    """Return how many tokens each document takes in the output, where it has one delimiter."""
    return rows["length"] + (rows["number"] >= 0)


def unedited(rows: np.ndarray) -> np.ndarray:
    """Return a copy of these rows that stands for the documents as their source has them."""
    rows = rows.copy()
    rows["length"], rows["edits"], rows["cut"] = rows["source_length"], 0, 0
    return rows


def batch_slices(positions: np.ndarray) -> Iterator[slice]:
    """Cut documents into batches of about BATCH_TOKENS, given the token at which each begins."""
    numbers = positions // BATCH_TOKENS + np.arange(len(positions)) // _BATCH_ROWS
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


def begins_group(values: np.ndarray) -> np.ndarray:
    """Tell for each value whether it begins a run of equal values."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return is_first
