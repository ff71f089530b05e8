"""What each worker knows of a curation: where the blocks are, and how to read their documents."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardmill.jobs.passes import exchange
from shardmill.jobs.passes.scratch import Scratch
from shardmill.ops.curate.corpus import Split
from shardmill.ops.curate.table import ROW_BITS, kept_batches
from shardmill.shards.writer import Vocabulary
from shardmill.storage.checksums import checksum
from shardmill.tokenizer import TokenBatch, Tokenizer

T = TypeVar("T")

_GAP_TOKENS = 4096  # reading this many tokens between two documents is quicker than skipping them


class Texts(NamedTuple):
    """Decoded documents. Each is a range of `data`, and is UTF-8 unless its tokens were not."""

    data: memoryview
    starts: np.ndarray
    stops: np.ndarray

    def each(self) -> Iterator[memoryview]:
        return map(self.data.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))

    def strings(self) -> list[str]:
        return [str(utf8, "utf-8", "replace") for utf8 in self.each()]


@dataclass(frozen=True)
class Workspace:
    """Every task gets this as its first argument. Each worker has a copy.

    Each split is cut into blocks of `block_tokens`, and a document belongs to the block in which it
    begins. The blocks of all splits are numbered in one sequence, with val's before train's.
    """

    splits: Sequence[Split]
    origin_files: Sequence[str]
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    has_mask: bool  # whether any source has a loss mask
    block_tokens: int
    scratch: Scratch
    stages: Sequence[Any]  # each `Stage` that is on, in order
    reasons: Sequence[str]  # by verdict: "kept", and then the reasons of all stages

    def stage(self, kind: type[T]) -> T:
        """Return this worker's copy of a stage."""
        return next(stage for stage in self.stages if type(stage) is kind)

    def verdict_of(self, reason: str) -> int:
        return self.reasons.index(reason)

    # Blocks.

    @cached_property
    def _first_blocks(self) -> list[int]:
        """Return each split's first block, and then the number of all blocks."""
        counts = (-(-split.reader.length // self.block_tokens) for split in self.splits)
        return [0, *itertools.accumulate(counts)]

    @property
    def blocks(self) -> range:
        return range(self._first_blocks[-1])

    @cached_property
    def train_blocks(self) -> range:
        val_splits = sum(split.name == "val" for split in self.splits)
        return self.blocks[self._first_blocks[val_splits] :]

    @property
    def first_train_id(self) -> int:
        return self.train_blocks.start << ROW_BITS

    def train_blocks_of(self, source: int) -> range:
        for number, split in enumerate(self.splits):
            if split.source == source and split.name == "train":
                return range(self._first_blocks[number], self._first_blocks[number + 1])
        return range(0)

    def split_of(self, block: int) -> Split:
        return self.splits[bisect.bisect(self._first_blocks, block) - 1]

    def positions_of(self, block: int) -> range:
        """Return the positions in its split at which a block's documents may begin."""
        number = bisect.bisect(self._first_blocks, block) - 1
        start = (block - self._first_blocks[number]) * self.block_tokens
        return range(start, min(start + self.block_tokens, self.splits[number].reader.length))

    def group_by_split(self, ids: np.ndarray) -> Iterator[tuple[int, slice]]:
        """For each split with some of these sorted ids, yield its first block and their range."""
        edges = ids.searchsorted(np.array(self._first_blocks) << ROW_BITS).tolist()
        for block, start, stop in zip(self._first_blocks, edges, edges[1:], strict=False):
            if start < stop:
                yield block, slice(start, stop)

    # Documents. `rows` may come from any blocks of the split that `block` is in.

    def read_tokens(self, block: int, rows: np.ndarray) -> TokenBatch:
        """Return these documents' tokens, without delimiters."""
        shards, dtype = self.split_of(block).reader.shards, self.vocabulary.dtype
        starts, lengths = rows["start"], rows["length"]
        first, end = int(starts.min()), int((starts + lengths).max())
        if _are_sparse(lengths, end - first):
            tokens = shards.tokens.gather(starts, lengths).astype(dtype, copy=False)
            batch = TokenBatch(tokens, np.append(0, lengths.cumsum()))
        else:
            tokens = shards.tokens.read(first, end).astype(dtype, copy=False)
            batch = TokenBatch.of_ranges(tokens, starts - first, starts + lengths - first)
        shards.check_unchanged(first, end)
        return batch

    def read_trained_tokens(self, block: int, rows: np.ndarray) -> TokenBatch:
        """Return only those of these documents' tokens that the loss mask trains on."""
        shards, batch = self.split_of(block).reader.shards, self.read_tokens(block, rows)
        if not shards.has_mask:
            return batch
        starts, stops = rows["start"], rows["start"] + rows["length"]
        ranges = zip(starts.tolist(), stops.tolist(), strict=True)
        first, end = int(starts.min()), int(stops.max())
        if _are_sparse(rows["length"], end - first):
            masks = [shards.read_mask(start, stop) for start, stop in ranges]
        else:
            mask = shards.read_mask(first, end)
            masks = [mask[start - first : stop - first] for start, stop in ranges]
        trained = np.flatnonzero(np.concatenate(masks))
        return TokenBatch(batch.tokens[trained], trained.searchsorted(batch.offsets))

    def decode(self, batch: TokenBatch) -> Texts:
        assert self.tokenizer is not None  # curate refuses a stage that `needs_text` without one
        edges = batch.offsets
        return Texts(*self.tokenizer.decode_compiled(batch.tokens, edges[:-1], edges[1:]))

    def read_texts(self, block: int, rows: np.ndarray) -> Texts:
        return self.decode(self.read_tokens(block, rows))

    def kept_texts(self, block: int, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Texts]]:
        """Yield the kept documents in batches: their indices in `rows`, and their texts."""
        for indices in kept_batches(rows):
            yield indices, self.read_texts(block, rows[indices])

    # Passes.

    def exchange(self, name: str, dtype: np.dtype, partitions: int) -> exchange.Exchange:
        return exchange.Exchange(self.scratch, name, dtype, max(partitions, 1), exchange.FAN_OUT)

    def name_with_paths(self, name: str) -> str:
        """Name a pass whose output holds paths. If an input moves, a resumed job runs it again."""
        paths = [*self.origin_files, *(split.reader.shards.location for split in self.splits)]
        paths += [path for stage in self.stages for path in stage.input_paths]
        return f"{name} #{checksum(ascii(paths).encode())}"


def _are_sparse(lengths: np.ndarray, span: int) -> bool:
    """Tell whether reading documents one by one is quicker than reading their whole span."""
    return span > 2 * lengths.sum() + _GAP_TOKENS * len(lengths)
