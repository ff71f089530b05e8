"""Make batches from text with no shards, in stages that you can combine with your own.

Each stage takes any iterable, is lazy, and holds a bounded number of items.

>>> from shardmill import stream
>>> texts = stream.format(stream.read("corpus"), lambda row: row["text"])
>>> examples = stream.shift(stream.tokenize(texts, "tok.json"))
>>> next(stream.prefetch(stream.collate(stream.pack(examples, 128), 8)))
<Batch of 8 x 128 tokens>
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardmill.calls import public_call, public_generator
from shardmill.checks import as_choice, as_count
from shardmill.console import plural, say
from shardmill.errors import SettingError, ShardmillError, for_reader
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment, next_tokens, stack_rows
from shardmill.loader.mixing import Mixer, parse_mix
from shardmill.loader.packing.conversations import LeftOutCounter, first_rows
from shardmill.loader.packing.packers import PACKINGS, Packer, TokenSlice
from shardmill.prefetch import Prefetcher
from shardmill.readers import canonical_conversation
from shardmill.readers.rows import Skip, repair
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.records import read
from shardmill.tokenizer import TokenBatch, Tokenizer, TokenizerLike, load_tokenizer

__all__ = [
    "Encoded", "Example", "Row", "collate", "format", "mask", "pack", "prefetch", "read", "sample",
    "shift", "shuffle", "tokenize",
]  # fmt: skip

T = TypeVar("T")
U = TypeVar("U")

_ROWS_PACKED_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 18  # enough for the tokenizer to reach its full speed
_CHARACTERS_PER_ITEM = 128  # added to each text, so that a group of empty texts is bounded too


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """One document's tokens, the delimiter first. `mask` is nonzero on those to train on."""

    tokens: np.ndarray
    mask: np.ndarray | None = None
    document: int = 0
    source: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """Inputs and targets of one document, or of a part of it. y is -100 where there is no loss."""

    x: np.ndarray
    y: np.ndarray
    document: int = 0
    source: int = 0

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, part: slice) -> "Example":
        return Example(self.x[part], self.y[part], self.document, self.source)


class Row(NamedTuple):
    """The examples that share a row of `seq_len` tokens. What they leave free is padding."""

    examples: list[Example]
    seq_len: int


def format(rows: Iterable[T], formatter: Callable[[T], U | None]) -> Iterator[U]:
    """Apply `formatter` to each of `rows`. It returns a text, messages, or None to drop the row.

    >>> list(format([{"code": "pass"}, {"code": ""}], lambda row: row["code"] or None))
    ['pass']
    """
    for row in rows:
        if (item := formatter(row)) is not None:
            yield item


def shuffle(items: Iterable[T], buffer_size: int = 10_000, *, seed: int = 0) -> Iterator[T]:
    """Shuffle `items`: each is drawn from the next `buffer_size`, in an order that `seed` fixes.

    >>> sorted(shuffle("abc", buffer_size=2, seed=1))
    ['a', 'b', 'c']
    """
    rng, items = random.Random(seed), iter(items)
    held = list(itertools.islice(items, as_count("buffer_size", buffer_size)))
    for item in items:
        at = rng.randrange(len(held))
        yield held[at]
        held[at] = item
    rng.shuffle(held)
    yield from held


@public_call(delimiter="load_tokenizer's delimiter")
def tokenize(
    items: Iterable[str | Sequence[Mapping[str, Any]]],
    tokenizer: TokenizerLike,
    *,
    allow_lossy: bool = False,
) -> Iterator[Encoded]:
    """Encode each item as one document, just as prep does. Documents are numbered from 0.

    Args:
        items: Texts, or lists of messages. In messages, only the assistant's part is trained on.
        tokenizer: Whatever `shardmill.load_tokenizer` takes.
        allow_lossy: Go on where the tokenizer loses some of the text.

    >>> [encoded.document for encoded in tokenize(["One.", "Two."], "tok.json")]
    [0, 1]
    """
    groups = _encode(items, load_tokenizer(tokenizer, allow_lossy=allow_lossy))
    return public_generator(groups, chat_template="the tokenizer")


def sample(streams: Sequence[Iterable[T]], weights: Sequence[float]) -> Iterator[T]:
    """Interleave `streams` so that their shares follow `weights` over every short stretch.

    After `tokenize` the shares are in tokens, and each item gets the number of its stream as its
    `source`. Before it they are in items. If a stream runs dry, the rest go on, with a note.

    >>> "".join(itertools.islice(sample(["a" * 9, "b" * 9], weights=[3, 1]), 8))
    'aabaaaba'
    """
    if len(streams) != len(weights):
        raise SettingError(
            f"sample got {plural(len(streams), 'stream')} and {plural(len(weights), 'weight')}: "
            "give a weight for each",
            "weights",
        )
    _, schedule = parse_mix({f"stream {number}": weight for number, weight in enumerate(weights)})
    mixer = Mixer(list(map(iter, streams)), schedule.shares_at(0), _size, typical_size=1)

    def items() -> Iterator[T]:
        for number, item in mixer:
            while mixer.exhausted:
                dry = mixer.exhausted.pop(0)
                say(f"stream {dry} of the mix ran dry: the others go on without it")
            yield replace(item, source=number) if isinstance(item, Encoded | Example) else item

    return items()


def shift(documents: Iterable[Encoded]) -> Iterator[Example]:
    """Pair each token of `documents` with the next as its target. The last gets the delimiter.

    >>> next(shift([Encoded(np.array([9, 1, 2]))])).y.tolist()
    [1, 2, 9]
    """
    for item in _expecting(Encoded, documents, "shift", after="tokenize"):
        yield Example(item.tokens, next_tokens(item.tokens, item.mask), item.document, item.source)


def mask(examples: Iterable[Example], keep: Callable[[Example], Any]) -> Iterator[Example]:
    """Drop targets of `examples` from the loss. `keep(example)` gives a boolean for each target.

    >>> examples = shift([Encoded(np.array([9, 1, 2]))])
    >>> next(mask(examples, lambda example: example.y != 9)).y.tolist()
    [1, 2, -100]
    """
    for example in _expecting(Example, examples, "mask", after="shift"):
        kept = np.asarray(keep(example))
        if kept.shape != example.y.shape:
            raise ShardmillError(
                f"the mask of document {example.document} has shape {kept.shape}: give one value "
                f"for each of its {len(example)} targets"
            )
        yield replace(example, y=np.where(kept, example.y.astype(np.int32), IGNORE_INDEX))


def pack(examples: Iterable[Example], seq_len: int, packing: str | None = None) -> Iterator[Row]:
    """Fill rows with `examples`, as the `Loader` does.

    Args:
        examples: What `shift` or `mask` gives. One whose first target is masked is a conversation.
        seq_len: Tokens in a row.
        packing: `"concat"` fills every row. `"best-fit"` cuts only what is longer than a row, and
            gives a conversation only its first row. The default is concat until the first
            conversation, and best-fit from there on.

    >>> rows = pack(shift([Encoded(np.array([9, 1, 2]))] * 2), seq_len=4)
    >>> [[part.x.tolist() for part in row.examples] for row in rows]
    [[[9, 1, 2], [9]], [[1, 2]]]
    """
    packing = as_choice("packing", packing, (*PACKINGS, None))
    seq_len = as_count("seq_len", seq_len)
    slices = map(_as_slice, _expecting(Example, examples, "pack", after="shift"))
    return (
        Row([e if stop - start == len(e.x) else e[start:stop] for e, start, stop in row], seq_len)
        for row in _packed_rows(slices, seq_len, packing)
    )


def collate(rows: Iterable[Row], batch_size: int) -> Iterator[Batch]:
    """Pad `rows` and stack `batch_size` at a time. Empty rows fill the last batch.

    >>> rows = pack(shift([Encoded(np.array([9, 1, 2]))]), seq_len=4)
    >>> next(collate(rows, batch_size=2)).y.tolist()
    [[1, 2, 9, -100], [-100, -100, -100, -100]]
    """
    batch_size = as_count("batch_size", batch_size)
    rows = _expecting(Row, rows, "collate", after="pack")
    for first in itertools.count(0, batch_size):
        group = list(itertools.islice(rows, batch_size))
        if not group:
            return
        parts = [[(example.x, example.y) for example in row.examples] for row in group]
        parts += [[]] * (batch_size - len(group))  # empty rows
        x, y = stack_rows(parts, group[0].seq_len)
        sources = [row.examples[0].source for row in group]
        ids = range(first, first + len(group))
        yield Batch(x, y, sources, ids, partial(_segments, group))


def prefetch(items: Iterable[T], depth: int = 2) -> Iterator[T]:
    """Make up to `depth` of `items` ahead in a thread. An error there is raised in your loop.

    >>> list(prefetch(range(3), depth=2))
    [0, 1, 2]
    """
    ahead = Prefetcher(iter(items), as_count("depth", depth, least=0))
    try:
        yield from ahead
    finally:
        ahead.close()


def _packed_rows(
    slices: Iterator[TokenSlice], seq_len: int, packing: str | None
) -> Iterator[list[TokenSlice]]:
    """Pack by `packing`. If that is None, switch from concat to best-fit at a conversation."""
    if packing in (None, "concat"):
        packer = Packer("concat", seq_len)
        for item in slices:
            example, _, length = item
            if packing is None and length > 0 and example.y[0] == IGNORE_INDEX:
                slices = itertools.chain([item], slices)
                break
            yield from packer.add([item])
        if packer.unfinished:
            yield packer.unfinished
    yield from _best_fit_rows(slices, seq_len, packing or "best-fit")


def _best_fit_rows(
    slices: Iterator[TokenSlice], seq_len: int, packing: str
) -> Iterator[list[TokenSlice]]:
    """Pack one group at a time. Print what is left out at the first cut, and again at the end."""
    packer, rng = Packer(packing, seq_len), random.Random(0)
    counter, printed = LeftOutCounter("the stream", seq_len), ""
    while group := _take(slices, itemgetter(2), _ROWS_PACKED_AT_ONCE * seq_len):
        examples = [example for example, _, _ in group]
        edges = np.cumsum([0, *map(len, examples)])
        is_target = np.concatenate([example.y for example in examples]) != IGNORE_INDEX
        stops, left_out = first_rows(is_target, edges[:-1], edges[1:], seq_len)
        counter.add(left_out)
        if not printed and counter.is_worth_a_note:
            printed = counter.describe()
            say(printed)
        lengths = (stops - edges[:-1]).tolist()
        rows = packer.add([(e, 0, length) for e, length in zip(examples, lengths, strict=True)])
        rng.shuffle(rows)  # best-fit gives them sorted by length
        yield from rows
    counter.require_targets()
    if printed and printed != counter.describe():
        say(counter.describe())


def _encode(items: Iterable[Any], tokenizer: Tokenizer) -> Iterator[list[Encoded]]:
    """Encode one group of items at a time. A group may have both texts and conversations."""
    encoder_for = cache(partial(DocumentEncoder, tokenizer))
    numbered = itertools.starmap(_as_text, enumerate(items))
    while group := _take(numbered, lambda t: len(t[1]) + _CHARACTERS_PER_ITEM, _CHARACTERS_AT_ONCE):
        documents = []
        for chat in (False, True):
            texts = {number: text for number, text, is_chat in group if is_chat == chat}
            if not texts:
                continue
            batch, refused = encoder_for(chat=chat).encode(list(texts.values()))
            if refused:
                index = min(refused)
                raise _unusable(list(texts)[index], refused[index])
            documents += _as_documents(batch, numbers=texts.keys())
        yield sorted(documents, key=attrgetter("document"))


def _as_text(number: int, item: Any) -> tuple[int, str, bool]:
    """Return an item's number, its text as a reader would give it, and whether it is a chat."""
    if isinstance(item, str):
        return number, item, False
    if not isinstance(item, list | tuple):
        raise ShardmillError(
            f"tokenize takes texts and lists of messages, and item {number} is a "
            f"{type(item).__name__}: use format to make one of each row"
        )
    text = canonical_conversation(list(item))
    if isinstance(text, Skip):
        raise _unusable(number, text.problem or "it is empty")
    return number, repair(text), True


def _as_documents(batch: TokenBatch, numbers: Iterable[int]) -> list[Encoded]:
    parts = itertools.starmap(slice, itertools.pairwise(batch.offsets.tolist()))
    return [
        Encoded(batch.tokens[part], None if batch.mask is None else batch.mask[part], number)
        for part, number in zip(parts, numbers, strict=True)
    ]


def _unusable(number: int, problem: str) -> ShardmillError:
    return ShardmillError(
        f"item {number} is a conversation that cannot be used: {for_reader(problem)}. "
        "To leave it out, return None for it in format"
    )


def _as_slice(example: Example) -> TokenSlice:
    if (length := len(example.x)) != len(example.y):
        raise ShardmillError(
            f"document {example.document} has {length} inputs and {len(example.y)} targets: "
            "make its x and y equally long"
        )
    return example, 0, length


def _take(items: Iterator[T], size: Callable[[T], int], total: int) -> list[T]:
    """Return the next items, until their sizes add up to `total`."""
    group = []
    for item in items:
        group.append(item)
        total -= size(item)
        if total <= 0:
            break
    return group


def _size(item: object) -> int:
    return len(item) if isinstance(item, Encoded | Example) else 1


def _expecting(kind: type[T], items: Iterable[T], stage: str, after: str) -> Iterator[T]:
    """Pass the items on, and refuse any that shows that the stages are in the wrong order."""
    for item in items:
        if not isinstance(item, kind):
            raise ShardmillError(
                f"{stage} takes {kind.__name__} items, not {type(item).__name__}: "
                f"put it after {after}"
            )
        yield item


def _segments(rows: Sequence[Row]) -> list[list[Segment]]:
    return [[Segment(len(e), e.document, e.source) for e in row.examples] for row in rows]
