"""Find a phrase in shards. They are decoded as they are read, so it needs no index."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardmill.console import Progress
from shardmill.errors import SettingError
from shardmill.jobs.calls import CallWorker
from shardmill.jobs.executors.local import LocalPool
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.ops.from_shards import check_ids
from shardmill.shards.documents import BATCH_TOKENS, DocumentReader, DocumentSpan
from shardmill.shards.manifest.manifest import UNITS
from shardmill.tokenizer import Tokenizer

CONTEXT_CHARACTERS = 40  # on each side
MOST_HITS_HELD = 50_000  # at once. More are found again as they are printed

_TASK_TOKENS = 1 << 20
_TOKENS_WORTH_A_WORKER = 16 << 20  # and worth numba
_LAST_CASED = 0x1E943  # of all code points


class Hit(NamedTuple):
    split: str
    document: int | None  # None before the first
    start: int  # its tokens, counted from the start of the split
    stop: int
    origin: tuple[str, str, int] | None  # a file, a unit and a number
    context: tuple[str, str, str]  # before it, itself, and after it


_Span = tuple[Iterable[Hit], int]  # its hits, numbered from its first document, and its documents


@dataclass(frozen=True)
class _Query:
    splits: dict[str, DocumentReader]
    tokenizer: Tokenizer
    text: str
    ignore_case: bool

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes] | None:
        """For lower-cased bytes, where a letter outside ASCII has other cases."""
        if not self.ignore_case or self.text.isascii():
            return None
        forms: dict[str, set[str]] = {c.casefold(): set() for c in self.text}
        for other in map(chr, range(_LAST_CASED + 1)):
            forms.get(other.casefold(), set()).add(other)

        def any_case(c: str) -> bytes:
            cases = {c, c.lower(), c.upper(), *forms[c.casefold()]}
            spelled = sorted({case.encode().lower() for case in cases}, key=len, reverse=True)
            return b"(?:%s)" % b"|".join(map(re.escape, spelled))

        return re.compile(b"".join(map(any_case, self.text)))

    def find(self, data: bytes, start: int, stop: int) -> tuple[int, int] | None:
        if self.pattern:
            return match.span() if (match := self.pattern.search(data, start, stop)) else None
        phrase = self.text.encode().lower() if self.ignore_case else self.text.encode()
        return None if (at := data.find(phrase, start, stop)) < 0 else (at, at + len(phrase))


def search(
    reader: DocumentReader,
    tokenizer: Tokenizer,
    text: str,
    ignore_case: bool = False,
    workers: int | None = None,
) -> Iterator[Hit]:
    """Every hit, in the order of the shards. Hits do not overlap, and none spans two documents."""
    if not text or re.search("[\ud800-\udfff]", text):
        raise SettingError("TEXT is empty, or is not UTF-8: give a phrase to look for")
    shards = reader.shards
    splits = {name: replace(reader, shards=shards.only(name)) for name in shards.splits}
    tasks = [
        (name, start, min(start + _TASK_TOKENS, split.length))
        for name, split in splits.items()
        for start in range(0, split.length, _TASK_TOKENS)
    ]
    query, before = _Query(splits, tokenizer, text, ignore_case), 0
    with (
        closing(LocalPool(CallWorker(query))) as pool,
        Progress("search", reader.length, "tokens") as progress,
    ):
        results: Iterable[list[_Span] | None] = [None] * len(tasks)
        workers = workers or min(pool.capacity, 1 + reader.length // _TOKENS_WORTH_A_WORKER)
        if workers > 1:
            pool.start(workers)
            results = TaskRunner(pool).map(_listed, tasks)
        for (name, start, stop), spans in zip(tasks, results, strict=True):
            if start == 0:
                before = -int(not len(splits[name].starts(0, 1)) and not reader.is_undivided)
            for hits, documents in _search(query, name, start, stop) if spans is None else spans:
                for hit in hits:
                    number = before + (hit.document or 0)
                    yield hit._replace(document=number if number >= 0 else None)
                before += documents
            progress.advance(stop - start)


def _listed(query: _Query, split: str, start: int, stop: int) -> list[_Span] | None:
    """Search a task in a worker. Return None if it has too many hits to hold."""
    spans, room = list[_Span](), MOST_HITS_HELD
    for hits, documents in _search(query, split, start, stop):
        spans.append((held := list(itertools.islice(hits, room)), documents))
        if not (room := room - len(held)):
            return None
    return spans


def _search(query: _Query, split: str, start: int, stop: int) -> Iterator[_Span]:
    """Search the documents that begin in a task, a span at a time."""
    reader = query.splits[split]
    if not reader.is_undivided:
        for span in reader.spans(start, stop):
            yield _hits_in(query, split, span), len(span.starts)
        return
    margin = 4 * (len(query.text.encode()) + CONTEXT_CHARACTERS)
    for first in range(start, stop, BATCH_TOKENS):
        last = min(first + BATCH_TOKENS, stop)
        span = reader.read_range(max(first - margin, 0), min(last + margin, reader.length))
        yield [hit for hit in _hits_in(query, split, span) if first <= hit.start < last], 0


def _matches(
    query: _Query, text: bytes, starts: np.ndarray, stops: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """Yield the document of each match that lies inside one, and the match's range of bytes."""
    data, at = text.lower() if query.ignore_case else text, 0
    while match := query.find(data, at, len(data)):
        document = int(starts.searchsorted(match[0], "right")) - 1
        if is_inside := document >= 0 and match[1] <= stops[document]:
            yield document, *match
        at = match[1] if is_inside else match[0] + 1


def _hits_in(query: _Query, split: str, span: DocumentSpan) -> Iterator[Hit]:
    reader, tokenizer = query.splits[split], query.tokenizer
    check_ids(reader.shards, span.position, span.tokens, tokenizer)
    is_large = reader.length > _TOKENS_WORTH_A_WORKER
    decode = tokenizer.decode_compiled if is_large else tokenizer.decode_flat
    view, starts, stops = decode(span.tokens, span.starts, span.stops, span.has_start)
    text = bytes(view)
    found = _matches(query, text, starts, stops)
    if (first := next(found, None)) is None:
        return

    # The byte after each token. Where no table tells, a hit has all of its document's tokens.
    sizes = np.diff(tokenizer.table.offsets[: tokenizer.vocab_size + 1])[span.tokens].cumsum()
    origins, paths = reader.shards.origins_at(span.edges).tolist(), reader.shards.origin_paths()
    reach = 4 * CONTEXT_CHARACTERS
    for document, begin, end in itertools.chain([first], found):
        low, high = int(span.starts[document]), int(span.stops[document])
        if tokenizer.traits.decodes_by_table:
            # Counted from the end, since a document's first token may lose its leading space.
            shift = sizes[high - 1] - stops[document]
            low, high = sizes.searchsorted([begin + shift + 1, end + shift]).tolist()
            high += 1
        file, unit, number = origins[document]
        origin = (paths[file], UNITS[unit], number) if number else None
        if reader.is_undivided:
            shard, offset = reader.shards.locate(span.position + low)
            origin = reader.shards.folder.path(shard.name), "token", offset + 1
        context = (
            text[max(begin - reach, starts[document]) : begin].decode(errors="replace"),
            text[begin:end].decode(errors="replace"),
            text[end : min(end + reach, stops[document])].decode(errors="replace"),
        )
        context = context[0][-CONTEXT_CHARACTERS:], context[1], context[2][:CONTEXT_CHARACTERS]
        place = span.position + low, span.position + high
        yield Hit(split, document, *place, origin, context)
