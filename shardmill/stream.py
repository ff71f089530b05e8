"""Batches from text with no shards, as stages to put together with your own.

    rows = stream.read("code.parquet")
    texts = stream.format(rows, lambda row: row["code"])
    examples = stream.shift(stream.tokenize(texts, "gpt2"))
    for batch in stream.prefetch(stream.collate(stream.pack(examples, 1024), 32)): ...

Each stage takes any iterable, is lazy, and holds a bounded number of items.
"""

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, say
from shardmill.io.prefetch import Prefetcher
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment
from shardmill.loader.encoding import encode_items, in_groups
from shardmill.loader.examples import Encoded, Example, best_fit_rows, concat_rows, padded, shifted
from shardmill.loader.mix import Mixer, normalise
from shardmill.loader.plan import check_packing, whole_number
from shardmill.readers import ReadOptions, find_inputs, plan_pieces, read_records, without_secrets
from shardmill.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Encoded",
    "Example",
    "Row",
    "collate",
    "format",
    "mask",
    "pack",
    "prefetch",
    "read",
    "sample",
    "shift",
    "shuffle",
    "tokenize",
]

T = TypeVar("T")
U = TypeVar("U")

_ROWS_PACKED_AT_ONCE = 256


class Row(NamedTuple):
    """The examples that share a row of `seq_len` tokens. What they leave free is padding."""

    examples: list[Example]
    seq_len: int


def read(
    source: str | os.PathLike[str], *, epochs: int | None = 1, separator: str | None = None
) -> Iterator[dict[str, Any]]:
    """The rows of any source that prep reads, in order, and endlessly if `epochs` is None.

    A text file gives {"text": ...}: one for the file, or one for each part between separators.
    """
    files, options = find_inputs([source]), ReadOptions(separator=separator)
    passes = itertools.count() if epochs is None else range(whole_number("epochs", epochs, 1))

    def rows() -> Iterator[dict[str, Any]]:
        for _ in passes:
            is_empty = True
            for piece in plan_pieces(files, options):
                for records in read_records(piece, options):
                    is_empty = False
                    yield from records
            if is_empty:
                raise ShardmillError(f"{without_secrets(os.fspath(source))} has no rows to read")

    return rows()


def format(rows: Iterable[T], formatter: Callable[[T], U | None]) -> Iterator[U]:
    """What `formatter` makes of each row: a text, a list of messages, or None to leave it out."""
    for row in rows:
        if (item := formatter(row)) is not None:
            yield item


def shuffle(items: Iterable[T], buffer_size: int = 10_000, *, seed: int = 0) -> Iterator[T]:
    """The same items, each drawn at random from the next `buffer_size`."""
    chance, items = random.Random(seed), iter(items)
    held = list(itertools.islice(items, whole_number("buffer_size", buffer_size, 1)))
    for item in items:
        at = chance.randrange(len(held))
        yield held[at]
        held[at] = item
    chance.shuffle(held)
    yield from held


def tokenize(
    items: Iterable[str | Sequence[Mapping[str, Any]]], tokenizer: Tokenizer | str | Path
) -> Iterator[Encoded]:
    """Encode texts as prep does. A list of messages gets a mask on all but the assistant's part."""
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    return encode_items(items, loaded)


def sample(streams: Sequence[Iterable[T]], weights: Sequence[float]) -> Iterator[T]:
    """Interleave streams so that their shares follow `weights` over every short stretch.

    After `tokenize` the shares are in tokens, and each item gets the number of its stream as its
    `source`. Before it they are in items. If a stream runs dry, the rest go on, with a note.
    """
    if len(streams) != len(weights):
        raise ShardmillError(
            f"sample got {plural(len(streams), 'stream')} and {plural(len(weights), 'weight')}: "
            "give a weight for each"
        )
    shares = normalise((f"stream {number}", weight) for number, weight in enumerate(weights))
    mixer = Mixer([iter(stream) for stream in streams], shares, _size, typical_size=1)

    def items() -> Iterator[T]:
        told = 0
        for number, item in mixer:
            for dry in mixer.ran_dry[told:]:
                say(f"stream {dry} of the mix ran dry: the others go on without it")
                told += 1
            yield replace(item, source=number) if isinstance(item, Encoded | Example) else item

    return items()


def shift(documents: Iterable[Encoded]) -> Iterator[Example]:
    """Pair each token with the next as its target. The last one's target is the delimiter."""
    return map(shifted, _expecting(Encoded, documents, "shift", after="tokenize"))


def mask(examples: Iterable[Example], keep: Callable[[Example], Any]) -> Iterator[Example]:
    """Take the loss off every target where `keep(example)`, an array as long as y, is false."""
    for example in _expecting(Example, examples, "mask", after="shift"):
        kept = np.asarray(keep(example))
        if kept.shape != example.y.shape:
            raise ShardmillError(
                f"the mask of document {example.document} has shape {kept.shape}: give one value "
                f"for each of its {len(example)} targets"
            )
        yield replace(example, y=np.where(kept, example.y.astype(np.int32), IGNORE_INDEX))


def pack(examples: Iterable[Example], seq_len: int, packing: str = "concat") -> Iterator[Row]:
    """Fill rows as the Loader does, with `concat` or `best-fit`. No token is dropped."""
    check_packing(packing)
    seq_len = whole_number("seq_len", seq_len, 1)
    examples = _expecting(Example, examples, "pack", after="shift")
    rows = concat_rows(examples, seq_len) if packing == "concat" else _best_fit(examples, seq_len)
    return (Row(row, seq_len) for row in rows)


def collate(rows: Iterable[Row], batch_size: int) -> Iterator[Batch]:
    """Pad and stack rows. Empty rows fill the last batch, so that it is neither lost nor short."""
    batch_size = whole_number("batch_size", batch_size, 1)
    rows = _expecting(Row, rows, "collate", after="pack")
    for first in itertools.count(0, batch_size):
        if not (group := list(itertools.islice(rows, batch_size))):
            return
        filled = [row.examples for row in group]
        x, y = padded(filled + [[]] * (batch_size - len(group)), group[0].seq_len)
        sources, ids = [parts[0].source for parts in filled], range(first, first + len(group))
        yield Batch(x, y, sources, ids, partial(_segments, filled))


def prefetch(items: Iterable[T], depth: int = 2) -> Iterator[T]:
    """Make up to `depth` items ahead in a thread. An error in it is raised here, in its place."""
    ahead = Prefetcher(iter(items), whole_number("depth", depth, 0))
    try:
        yield from ahead
    finally:
        ahead.close()


def _size(item: object) -> int:
    return len(item) if isinstance(item, Encoded | Example) else 1


def _expecting(kind: type[T], items: Iterable[T], stage: str, after: str) -> Iterator[T]:
    for item in items:
        if not isinstance(item, kind):
            raise ShardmillError(
                f"{stage} takes {kind.__name__} items, not {type(item).__name__}: "
                f"put it after {after}"
            )
        yield item


def _best_fit(examples: Iterable[Example], seq_len: int) -> Iterator[list[Example]]:
    chance = random.Random(0)
    for block in in_groups(examples, len, _ROWS_PACKED_AT_ONCE * seq_len):
        rows = best_fit_rows(block, seq_len)
        chance.shuffle(rows)  # the packer sorts them by length
        yield from rows


def _segments(rows: Sequence[Sequence[Example]]) -> list[list[Segment]]:
    return [[Segment(len(part), part.document, part.source) for part in row] for row in rows]
