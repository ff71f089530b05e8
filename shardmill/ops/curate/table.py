"""A row for each document of the sources, on the disk, and the way from rows to tokens and text."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardmill.jobs.passes import exchange
from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.passes.scratch import Scratch
from shardmill.ops.curate.inputs import Split
from shardmill.shards.documents import BATCH_TOKENS
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.shards.stream import Stream
from shardmill.shards.writer import Vocabulary
from shardmill.storage.checksums import checksum
from shardmill.tokenizer import TokenBatch, Tokenizer

if TYPE_CHECKING:
    from shardmill.ops.curate.matching.testsets import TestSets
    from shardmill.ops.user_filter import PortableFilter

ROW = np.dtype(
    [
        ("head", "u1"),  # 1, as is the tail, for `Scratch.pick`
        ("start", "<i8"),  # in its split, without its delimiters, as is the length
        ("length", "<i8"),
        ("number", "<i8"),  # as `shardmill.open` counts, or -1 for what precedes the first document
        ("origin", ORIGIN),
        ("verdict", "u1"),
        ("match", "<i8"),  # the id of the document that it copies, or a quotation of a test set
        ("similarity", "<f8"),
        ("is_crowded", "?"),  # several documents have a band of its MinHash
        ("tail", "u1"),
    ]
)
# A document's id is its block and then its row, so ids are in the order of the sources.
ROW_BITS = 26
ID_BITS = 56
_BATCH_ROWS = 1 << 14
_GAP_TOKENS = 4096  # between documents: it is quicker to read so many than to skip them


class Verdict(IntEnum):
    KEPT = 0
    FRAGMENT = 1
    TOO_SHORT = 2
    TOO_LONG = 3
    FILTERED = 4
    EXACT_DUPLICATE = 5
    NEAR_DUPLICATE = 6
    CONTAMINATED = 7
    NOT_SAMPLED = 8

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", " ")


class Texts(NamedTuple):
    """Decoded documents. Each is a range of `data`, which is UTF-8 unless the tokens were not."""

    data: memoryview
    starts: np.ndarray
    stops: np.ndarray

    def each(self) -> Iterator[memoryview]:
        return map(self.data.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))


@dataclass(frozen=True)
class Workspace:
    """What every pass needs. Each worker has a copy."""

    splits: Sequence[Split]
    origin_files: Sequence[str]
    block_tokens: int
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    has_mask: bool
    scratch: Scratch
    filter: "PortableFilter | None"
    test_sets: "TestSets | None"

    @cached_property
    def first_blocks(self) -> list[int]:
        """Of each split, and then the number of all blocks."""
        counts = (-(-split.reader.length // self.block_tokens) for split in self.splits)
        return [0, *itertools.accumulate(counts)]

    @property
    def blocks(self) -> range:
        return range(self.first_blocks[-1])

    @cached_property
    def train_blocks(self) -> range:
        return self.blocks[self.first_blocks[sum(s.name == "val" for s in self.splits)] :]

    @property
    def first_train_id(self) -> int:
        return self.train_blocks.start << ROW_BITS

    def train_blocks_of(self, source: int) -> range:
        for number, split in enumerate(self.splits):
            if (split.source, split.name) == (source, "train"):
                return range(*self.first_blocks[number : number + 2])
        return range(0)

    def split_of(self, block: int) -> Split:
        return self.splits[bisect.bisect(self.first_blocks, block) - 1]

    def range_of(self, block: int) -> range:
        """A block has the documents that begin at these positions of its split."""
        number = bisect.bisect(self.first_blocks, block) - 1
        start = (block - self.first_blocks[number]) * self.block_tokens
        return range(start, min(start + self.block_tokens, self.splits[number].reader.length))

    def naming_paths(self, name: str) -> str:
        """The name for a pass that writes paths down. After a move it is another, and runs anew."""
        paths = [*self.origin_files, *(split.reader.shards.location for split in self.splits)]
        paths += [file.path for file in self.test_sets.files] if self.test_sets else []
        return f"{name} #{checksum(ascii(paths).encode())}"

    def exchange(self, name: str, dtype: np.dtype, partitions: int) -> exchange.Exchange:
        return exchange.Exchange(self.scratch, name, dtype, max(partitions, 1), exchange.FAN_OUT)

    def bodies(self, block: int, rows: np.ndarray) -> TokenBatch:
        """The tokens of documents of one split, without delimiters."""
        shards, starts, lengths = self.split_of(block).reader.shards, rows["start"], rows["length"]
        bodies = _read_ranges(shards.tokens, starts, lengths, self.vocabulary.dtype)
        shards.check_unchanged(int(starts.min()), int((starts + lengths).max()))
        return bodies

    def trained(self, block: int, rows: np.ndarray) -> TokenBatch:
        """Return only the tokens of these documents that are trained on."""
        shards, bodies = self.split_of(block).reader.shards, self.bodies(block, rows)
        if not shards.has_mask:
            return bodies
        ranges = zip(rows["start"].tolist(), (rows["start"] + rows["length"]).tolist(), strict=True)
        first, last = int(rows["start"].min()), int((rows["start"] + rows["length"]).max())
        if _are_sparse(rows["length"], last - first):
            masks = [shards.read_mask(start, stop) for start, stop in ranges]
        else:
            mask = shards.read_mask(first, last)
            masks = [mask[start - first : stop - first] for start, stop in ranges]
        chosen = np.flatnonzero(np.concatenate(masks))
        return TokenBatch(bodies.tokens[chosen], chosen.searchsorted(bodies.offsets))

    def by_split(self, ids: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Yield each split's first block, and its part of these sorted ids."""
        edges = ids.searchsorted(np.array(self.first_blocks) << ROW_BITS).tolist()
        ranges = zip(self.first_blocks, edges, edges[1:], strict=False)
        return ((block, slice(start, stop)) for block, start, stop in ranges if start < stop)

    def texts(self, bodies: TokenBatch) -> Texts:
        assert self.tokenizer is not None
        edges = bodies.offsets
        return Texts(*self.tokenizer.decode_compiled(bodies.tokens, edges[:-1], edges[1:]))

    def kept_texts(self, block: int, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Texts]]:
        """A block's documents that are still kept, in batches, each with its indices in `rows`."""
        for indices in kept_batches(rows):
            yield indices, self.texts(self.bodies(block, rows[indices]))


@dataclass(frozen=True)
class Table:
    """The rows of all blocks, as one stage left them."""

    scratch: Scratch
    name: str

    def read(self, block: int) -> np.ndarray:
        return np.frombuffer(bytearray(self.scratch.read(self._file(block))), ROW)

    def pick(self, ids: np.ndarray) -> np.ndarray:
        """The rows of any documents."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        found = []
        for block, own in itertools.groupby(distinct.tolist(), lambda id: id >> ROW_BITS):
            found += self.scratch.pick(self._file(block), ROW.itemsize, list(map(row_of, own)))
        return np.frombuffer(b"".join(found), ROW).take(inverse)

    def write(self, block: int, rows: np.ndarray) -> list[list[int]]:
        """Returns how many documents have each verdict, and how many tokens they would write."""
        rows["head"] = rows["tail"] = 1
        self.scratch.write(self._file(block), [rows])
        sums = (np.bincount(rows["verdict"], of, len(Verdict)) for of in (None, sizes_of(rows)))
        return [each.astype(np.int64).tolist() for each in sums]

    def _file(self, block: int) -> str:
        return f"tables/{self.name}/{block}"


class Stages:
    """The driver's side of the tables: which is the latest, and its counts."""

    def __init__(self, passes: Passes, workspace: Workspace) -> None:
        self.passes, self.workspace = passes, workspace
        self.table = Table(workspace.scratch, "none")
        # (blocks, verdicts), both
        self.documents = self.tokens = np.zeros((len(workspace.blocks), len(Verdict)), np.int64)
        self.counts: dict[str, Any] = {}  # for the manifest

    def advance(self, name: str, judge: Callable[..., Any], tasks: Sequence[tuple]) -> list[Any]:
        """Make the next table. `tasks` has an item for each block.

        `judge(workspace, table, block, *task)` returns the block's new rows, and anything else.
        """
        old, new = self.table, Table(self.workspace.scratch, name)
        calls = [(judge, old, new, block, task) for block, task in enumerate(tasks)]
        counts, others = zip(*self.passes.run(name, _advance, calls), strict=True)
        self.passes.discard(f"tables/{old.name}")
        self.table, (self.documents, self.tokens) = new, np.array(counts).transpose(1, 0, 2)
        return list(others)

    def kept(self, blocks: range) -> tuple[int, int]:
        """How many documents of these blocks are kept, and how many tokens."""
        own = slice(blocks.start, blocks.stop), Verdict.KEPT
        return int(self.documents[own].sum()), int(self.tokens[own].sum())

    def reasons(self, blocks: range) -> str:
        """What became of the other documents of these blocks, for a message."""
        counts = self.documents[blocks.start : blocks.stop].sum(axis=0).tolist()
        gone = [f"{counts[v]:,} {v.reason}" for v in Verdict if v != Verdict.KEPT and counts[v]]
        return ", ".join(gone) or "there was none"

    def for_blocks(self, *arguments: Any) -> list[tuple]:
        return [arguments] * len(self.workspace.blocks)


def _advance(
    workspace: Workspace, judge: Callable[..., Any], old: Table, new: Table, block: int, task: tuple
) -> list[Any]:
    rows, other = judge(workspace, old, block, *task)
    return [new.write(block, rows), other]


def ids_of(block: int, indices: np.ndarray) -> np.ndarray:
    return indices + (block << ROW_BITS)


def row_of(ids: Any) -> Any:
    return ids & ((1 << ROW_BITS) - 1)


def sizes_of(rows: np.ndarray) -> np.ndarray:
    """The tokens of each document in the output, with its delimiter."""
    return rows["length"] + (rows["number"] >= 0)


def kept_batches(rows: np.ndarray) -> Iterator[np.ndarray]:
    """The indices of the rows that are kept, a few at a time."""
    kept = np.flatnonzero(rows["verdict"] == Verdict.KEPT)
    return (kept[part] for part in batches(rows["start"][kept]))


def batches(positions: np.ndarray) -> Iterator[slice]:
    """Cut documents into batches, given the token at which each begins."""
    numbers = positions // BATCH_TOKENS + np.arange(len(positions)) // _BATCH_ROWS
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


def are_new(values: np.ndarray) -> np.ndarray:
    """Tell for each value whether it differs from the one before it."""
    return np.append(np.ones(min(len(values), 1), bool), values[1:] != values[:-1])


def _are_sparse(lengths: np.ndarray, span: int) -> bool:
    return span > 2 * lengths.sum() + _GAP_TOKENS * len(lengths)


def _read_ranges(
    stream: Stream, starts: np.ndarray, lengths: np.ndarray, dtype: np.dtype
) -> TokenBatch:
    first, last = int(starts.min()), int((starts + lengths).max())
    if _are_sparse(lengths, last - first):
        offsets = np.append(0, lengths.cumsum())
        return TokenBatch(stream.gather(starts, lengths).astype(dtype, copy=False), offsets)
    tokens = stream.read(first, last).astype(dtype, copy=False)
    return TokenBatch.of_ranges(tokens, starts - first, starts + lengths - first)
