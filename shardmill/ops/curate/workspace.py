"""What each worker knows of a curation: where the blocks are, and what documents they hold."""

import bisect
import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from shardmill.jobs.passes.scratch import Scratch
from shardmill.jobs.tasks import task_bytes_for
from shardmill.ops.curate.corpus import Corpus, Split
from shardmill.ops.curate.table import KEPT, ROW_BITS, Table, batch_slices
from shardmill.shards.manifest.manifest import UNITS
from shardmill.storage.checksums import checksum
from shardmill.tokenizer import TokenBatch

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

_LARGEST_BLOCK = 1 << 22  # tokens
_GAP_TOKENS = 4096  # reading this many tokens between two documents is quicker than skipping them

_as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Texts(NamedTuple):
    """Decoded documents. Each is a range of `data`, and is UTF-8 unless its tokens were not."""

    data: memoryview
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def join(cls, documents: Collection[bytes]) -> Self:
        """Put documents of UTF-8 end to end."""
        edges = np.cumsum([0, *map(len, documents)])
        return cls(memoryview(b"".join(documents)), edges[:-1], edges[1:])

    def array(self) -> np.ndarray:
        """Return `data` for a kernel. It is always read-only, so that numba compiles just once."""
        return np.frombuffer(self.data.toreadonly(), np.uint8)

    def each(self) -> Iterator[memoryview]:
        return map(self.data.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))

    def strings(self) -> list[str]:
        return [str(utf8, "utf-8", "replace") for utf8 in self.each()]


class Workspace:
    """Every task gets this as its first argument. Each worker has a copy.

    Each split is cut into blocks of equal length, and a document belongs to the block in which it
    begins. The blocks of all splits are numbered in one sequence, with val's before train's.
    """

    def __init__(self, corpus: Corpus, stages: Sequence[Any], scratch: Scratch) -> None:
        self.corpus, self.scratch = corpus, scratch
        self.active_stages = [stage for stage in stages if stage.is_on]
        self.reasons = ["kept", *(reason for stage in stages for reason in stage.reasons)]
        self.edit_reasons = [stage.edit_reason for stage in self.active_stages if stage.edit_reason]

        task_tokens = task_bytes_for(corpus.size) // corpus.vocabulary.dtype.itemsize
        self._block_tokens = min(task_tokens, _LARGEST_BLOCK)
        counts = (-(-split.reader.length // self._block_tokens) for split in corpus.splits)
        self._first_blocks = [0, *itertools.accumulate(counts)]  # of each split, and then the end
        self.blocks = range(self._first_blocks[-1])
        val_splits = sum(split.name == "val" for split in corpus.splits)
        self.train_blocks = self.blocks[self._first_blocks[val_splits] :]
        self.first_train_id = self.train_blocks.start << ROW_BITS

    def stage(self, kind: type[T]) -> T:
        """Return this worker's copy of a stage."""
        return next(stage for stage in self.active_stages if type(stage) is kind)

    def train_blocks_of(self, source: int) -> range:
        for number, split in enumerate(self.corpus.splits):
            if split.source == source and split.name == "train":
                return range(self._first_blocks[number], self._first_blocks[number + 1])
        return range(0)

    def split_of(self, block: int) -> Split:
        return self.corpus.splits[bisect.bisect(self._first_blocks, block) - 1]

    def positions_of(self, block: int) -> range:
        """Return the positions in its split at which a block's documents may begin."""
        first_block = self._first_blocks[bisect.bisect(self._first_blocks, block) - 1]
        start = (block - first_block) * self._block_tokens
        return range(start, min(start + self._block_tokens, self.split_of(block).reader.length))

    def group_by_split(self, ids: np.ndarray) -> Iterator[tuple[Split, slice]]:
        """Yield each split that has some of these sorted ids, with their range."""
        edges = ids.searchsorted(np.array(self._first_blocks) << ROW_BITS).tolist()
        for split, start, stop in zip(self.corpus.splits, edges, edges[1:], strict=False):
            if start < stop:
                yield split, slice(start, stop)

    def read_tokens(self, split: Split, rows: np.ndarray) -> TokenBatch:
        """Return these documents' tokens, with any edits and without delimiters."""
        is_edited = rows["edits"] != 0
        if not is_edited.any():
            return self._read_source(split, rows)
        dtype, parts = self.corpus.vocabulary.dtype, [np.zeros(0)] * len(rows)
        if len(plain := np.flatnonzero(~is_edited)):
            batch = self._read_source(split, rows[plain])
            for nth, index in enumerate(plain.tolist()):
                parts[index] = batch[nth]
        in_file = defaultdict(list)
        for index, (*file, start) in enumerate(rows["edited"].tolist()):
            if is_edited[index]:
                in_file[_edits_file(*file)].append((index, start))
        for name, places in in_file.items():
            tokens = np.frombuffer(self.scratch.read(name), dtype)
            for index, start in places:
                parts[index] = tokens[start : start + rows["length"][index]].copy()
        return TokenBatch.join(parts, dtype)

    def _read_source(self, split: Split, rows: np.ndarray) -> TokenBatch:
        shards, dtype = split.reader.shards, self.corpus.vocabulary.dtype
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

    def read_texts(self, split: Split, rows: np.ndarray, *, only_trained: bool = False) -> Texts:
        """Decode these documents, or only the tokens in them that the loss mask trains on."""
        batch = self.read_tokens(split, rows)
        if only_trained and split.reader.shards.has_mask:
            trained = np.flatnonzero(_read_masks(split, rows))
            batch = TokenBatch(batch.tokens[trained], trained.searchsorted(batch.offsets))
        return self.decode(batch)

    def decode(self, batch: TokenBatch) -> Texts:
        tokenizer, edges = self.corpus.tokenizer, batch.offsets
        assert tokenizer is not None  # curate refuses a stage that `needs_text` without one
        return Texts(*tokenizer.decode_compiled(batch.tokens, edges[:-1], edges[1:]))

    def places(self, blocks: np.ndarray, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield each document's source, split, number, origin and length, for removed.jsonl."""
        columns = blocks, rows["number"], rows["source_length"], rows["origin"]
        for block, number, length, origin in zip(*(each.tolist() for each in columns), strict=True):
            split = self.split_of(block)
            place: dict[str, Any] = {"source": split.reader.shards.location, "split": split.name}
            if number < 0:  # a fragment has no number, origin or delimiter
                yield place | {"document": None, "tokens": length}
            else:
                file, unit, position = origin
                origin = {"file": self.corpus.origin_files[file], UNITS[unit]: position}
                yield {**place, "document": number, **origin, "tokens": length + 1}

    def write_lines(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        """Write part of a report to a scratch file, as lines of JSON."""
        text = "".join(f"{_as_json(record)}\n" for record in records)
        self.scratch.write(name, [text.encode(errors="backslashreplace")])

    def name_with_paths(self, name: str) -> str:
        """Name a pass whose output holds paths. If an input moves, a resumed job runs it again."""
        paths = [*self.corpus.origin_files, *(shards.location for shards in self.corpus.sources)]
        paths += [path for stage in self.active_stages for path in stage.input_paths]
        return f"{name} #{checksum(ascii(paths).encode())}"


class Block:
    """One block of documents, as a worker's task sees it."""

    def __init__(self, workspace: Workspace, table: Table, number: int) -> None:
        self.workspace, self.table, self.number = workspace, table, number
        self.split = workspace.split_of(number)
        self._edited_batches = itertools.count()

    @cached_property
    def rows(self) -> np.ndarray:
        """The block's rows of the table. Only `Pipeline.update_table` saves changes to them."""
        return self.table.read(self.number)

    def ids(self, indices: np.ndarray) -> np.ndarray:
        return indices + (self.number << ROW_BITS)

    def kept_batches(self) -> Iterator[np.ndarray]:
        """Yield the indices of the rows that are still kept, a batch at a time."""
        kept = np.flatnonzero(self.rows["verdict"] == KEPT)
        return (kept[batch] for batch in batch_slices(self.rows["start"][kept]))

    def texts(self, indices: np.ndarray, *, only_trained: bool = False) -> Texts:
        return self.workspace.read_texts(self.split, self.rows[indices], only_trained=only_trained)

    def columns(self, indices: np.ndarray, names: Sequence[str] | None = None) -> "pa.Table":
        """Return the columns of some rows, in the output's types. A fragment has no row there."""
        numbers = self.rows["number"][indices]
        return self.workspace.corpus.read_columns(self.split, numbers[numbers >= 0], names)

    def remove(self, indices: np.ndarray, reason: str, **fields: Any) -> None:
        """Give some rows the verdict of a reason, and set any other `fields` of theirs."""
        self.rows["verdict"][indices] = self.workspace.reasons.index(reason)
        for name, values in fields.items():
            self.rows[name][indices] = values

    def can_edit(self, indices: np.ndarray, batch: TokenBatch, texts: Texts) -> np.ndarray:
        """Tell which documents may be edited, since their text is all that there is to them.

        Encoding a text again would lose a loss mask, a special token, or bytes that are not UTF-8.
        """
        if self.split.reader.shards.has_mask:
            return np.zeros(len(indices), bool)
        tokenizer = self.workspace.corpus.tokenizer
        assert tokenizer is not None
        special = np.flatnonzero((tokenizer.byte_lengths == 0).take(batch.tokens))
        has_special = np.diff(special.searchsorted(batch.offsets)) > 0
        is_utf8 = list(map(_is_utf8, texts.each()))
        return ~has_special & is_utf8 & (self.rows["number"][indices] >= 0)

    def edit(self, indices: np.ndarray, reason: str, texts: Sequence[str]) -> None:
        """Give a batch of documents new texts. Each must pass `can_edit`.

        Later stages see the new texts. Val is written as its source has it, so editing it only
        keeps its copies in train recognizable.
        """
        if not len(indices):
            return
        corpus, rows = self.workspace.corpus, self.rows
        assert corpus.tokenizer is not None
        batch = corpus.tokenizer.encode_batch(texts)
        edit, batch_number = self.workspace.edit_reasons.index(reason), next(self._edited_batches)
        tokens = batch.tokens.astype(corpus.vocabulary.dtype)
        self.workspace.scratch.write(_edits_file(edit, self.number, batch_number), [tokens])
        rows["edited"][indices] = (edit, self.number, batch_number, 0)
        rows["edited"]["start"][indices] = batch.offsets[:-1]
        rows["edits"][indices] |= 1 << edit
        rows["cut"][indices, edit] = rows["length"][indices] - np.diff(batch.offsets)
        rows["length"][indices] = np.diff(batch.offsets)


def _edits_file(edit: int, block: int, batch: int) -> str:
    return f"edits/{edit}/{block}-{batch}"


def _is_utf8(data: memoryview) -> bool:
    try:
        str(data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _read_masks(split: Split, rows: np.ndarray) -> np.ndarray:
    """Return these documents' loss masks, end to end."""
    shards, starts, stops = split.reader.shards, rows["start"], rows["start"] + rows["length"]
    first, end = int(starts.min()), int(stops.max())
    if _are_sparse(rows["length"], end - first):
        return np.concatenate(list(map(shards.read_mask, starts.tolist(), stops.tolist())))
    return TokenBatch.of_ranges(shards.read_mask(first, end), starts - first, stops - first).tokens


def _are_sparse(lengths: np.ndarray, span: int) -> bool:
    """Tell whether reading documents one by one is quicker than reading their whole span."""
    return span > 2 * lengths.sum() + _GAP_TOKENS * len(lengths)
