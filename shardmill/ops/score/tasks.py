"""What the workers do: they score blocks of documents, and write each shard's file of columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.jobs.passes.scratch import LostScratch, Scratch
from shardmill.jobs.tasks import task_bytes_for
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.from_shards import ranges_of_shard
from shardmill.ops.score.scorers.base import BatchFailed, Scorer
from shardmill.shards.columns import (
    from_bytes,
    side_by_side,
    stored_tables,
    to_bytes,
    write_columns,
)
from shardmill.shards.documents import DocumentReader
from shardmill.shards.manifest.manifest import ColumnsFile
from shardmill.storage.folder import Folder
from shardmill.tokenizer import Tokenizer


@dataclass(frozen=True)
class Scoring:
    """Every task gets this as its first argument. Each worker has a copy.

    A *block* is a range of a shard's tokens, and has the documents that begin there.
    """

    reader: DocumentReader
    tokenizer: Tokenizer
    scorers: dict[str, Scorer]  # these two are by the name of each new column
    scratch: dict[str, Scratch]
    new_files: Folder

    def block_tokens(self, column: str) -> int:
        """Return the size of a column's blocks. A small dataset still has several."""
        width = self.reader.shards.dtype.itemsize
        usual = task_bytes_for(self.reader.length * width) // width
        return min(usual, self.scorers[column].task_tokens)

    def blocks(self, column: str, shard: int) -> Iterator[tuple[str, str, int, int]]:
        """Yield the arguments of `score_block` for each of a shard's blocks."""
        shards = self.reader.shards
        split = shards.shards[shard].split
        before = self.split_readers["val"].length if split == "train" else 0
        for start, stop in ranges_of_shard(shards, shard, self.block_tokens(column)):
            yield column, split, start - before, stop - before

    @cached_property
    def split_readers(self) -> dict[str, DocumentReader]:
        """A reader for each split, since no document runs from one into the next."""
        only = self.reader.shards.only
        return {split: replace(self.reader, shards=only(split)) for split in ("val", "train")}


def score_block(scoring: Scoring, column: str, split: str, start: int, stop: int) -> str:
    """Write a block's values to a scratch file, and return the name of their type."""
    reader, batches = scoring.split_readers[split], []
    for span in reader.spans(start, stop):
        starts, stops = span.starts[span.begins], span.stops[span.begins]
        if not len(starts):
            continue
        texts = Texts(*scoring.tokenizer.decode_compiled(span.tokens, starts, stops))
        try:
            batches.append(scoring.scorers[column].score(texts))
        except BatchFailed as error:
            first = reader.shards.documents_before(span.position)
            documents = f"{split} documents {first:,} to {first + len(starts) - 1:,}"
            raise ShardmillError(f"cannot score {column} for {documents}: {error}") from None
    kind = common_type(column, (values.type for values in batches))
    values = pa.chunked_array([values.cast(kind, safe=False) for values in batches], kind)
    scoring.scratch[column].write(f"{split}-{start}", [to_bytes(pa.table({column: values}))])
    return str(kind)


def common_type(column: str, types: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that holds all of a column's batches. Only numbers may be mixed."""
    found = set(types) - {pa.null()}
    if found == {pa.int64(), pa.float64()}:
        return pa.float64()
    if len(found) > 1:
        raise ShardmillError(
            f"cannot score {column}: its function returned {' and '.join(sorted(map(str, found)))} "
            "values. A column holds one kind of value"
        )
    return found.pop() if found else pa.null()


def write_shard_columns(scoring: Scoring, shard: int, schema: pa.Schema) -> ColumnsFile:
    """Write one shard's new file, which has its new columns and the others that it had."""
    record = scoring.reader.shards.shards[shard].record
    assert record is not None
    sources = [_values(scoring, schema.field(name), shard) for name in scoring.scorers]
    if record.entry.columns:  # it goes first, so that a new column replaces one of its name
        sources.insert(0, stored_tables(record.meta_dir, record.entry))
    return write_columns(scoring.new_files, record.entry.file, side_by_side(sources), schema)


def _values(scoring: Scoring, field: pa.Field, shard: int) -> Iterator[pa.Table]:
    """Yield a new column of one shard. A block whose scratch file was lost is scored again."""
    scratch = scoring.scratch[field.name]
    for column, split, start, stop in scoring.blocks(field.name, shard):
        try:
            data = scratch.read(f"{split}-{start}")
        except LostScratch:
            score_block(scoring, column, split, start, stop)
            data = scratch.read(f"{split}-{start}")
        yield from_bytes(data).cast(pa.schema([field]), safe=False)
