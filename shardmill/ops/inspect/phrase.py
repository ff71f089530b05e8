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
from shardmill.jobs.calls import CallWorker
from shardmill.jobs.executors.local import LocalPool
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.ops.from_shards import check_ids
from shardmill.shards.documents import BATCH_TOKENS, DocumentReader, DocumentSpan
from shardmill.shards.manifest.manifest import UNITS
from shardmill.tokenizer import Tokenizer

CONTEXT_CHARACTERS = 40  # on each side of a match
MOST_HITS_HELD = 50_000  # in memory at once. Past that, they are found again as they are needed

_TASK_TOKENS = 1 << 20
_TOKENS_WORTH_A_WORKER = 16 << 20  # for fewer, starting a process or numba takes longer
_LAST_CASED = 0x1E943  # the last code point that has an upper or lower case


class Match(NamedTuple):
    split: str
    document: int | None  # None before the first document
    start: int  # the range of its tokens, counted from the start of the split
    stop: int
    origin: tuple[str, str, int] | None  # a file, a unit such as "line", and a number
    before: str
    text: str
    after: str


class _Found(NamedTuple):
    """The matches in a span of documents, which they number from the span's first."""

    matches: Iterable[Match]
    documents: int


@dataclass(frozen=True)
class _Query:
    splits: dict[str, DocumentReader]
    tokenizer: Tokenizer
    text: str
    ignore_case: bool

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes] | None:
        """Match any case of letters outside ASCII, which `bytes.lower` leaves as they are."""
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
        """Return the range of the first match. To ignore case, `data` must be in lower case."""
        if self.pattern:
            match = self.pattern.search(data, start, stop)
            return match.span() if match else None
        phrase = self.text.encode().lower() if self.ignore_case else self.text.encode()
        at = data.find(phrase, start, stop)
        return None if at < 0 else (at, at + len(phrase))


def find_phrase(
    reader: DocumentReader,
    tokenizer: Tokenizer,
    text: str,
    ignore_case: bool = False,
    workers: int | None = None,
) -> Iterator[Match]:
    """Yield each match in the order of the shards. None overlaps another or spans two documents."""
    shards = reader.shards
    splits = {name: replace(reader, shards=shards.only(name)) for name in shards.splits}
    tasks = [
        (name, start, min(start + _TASK_TOKENS, split.length))
        for name, split in splits.items()
        for start in range(0, split.length, _TASK_TOKENS)
    ]
    query = _Query(splits, tokenizer, text, ignore_case)
    first_document = 0  # the number of the next span's first document
    with (
        closing(LocalPool(CallWorker(query))) as pool,
        Progress("search", reader.length, "tokens") as progress,
    ):
        results: Iterable[list[_Found] | None] = [None] * len(tasks)
        workers = workers or min(pool.capacity, 1 + reader.length // _TOKENS_WORTH_A_WORKER)
        if workers > 1:
            pool.start(workers)
            results = TaskRunner(pool).map(_search_in_worker, tasks)
        for (name, start, stop), spans in zip(tasks, results, strict=True):
            if start == 0:
                # A split may begin in the middle of a document, which has no number.
                begins_whole = reader.is_undivided or len(splits[name].starts(0, 1)) > 0
                first_document = 0 if begins_whole else -1
            for found in _search(query, name, start, stop) if spans is None else spans:
                for match in found.matches:
                    number = first_document + (match.document or 0)
                    yield match._replace(document=number if number >= 0 else None)
                first_document += found.documents
            progress.advance(stop - start)


def _search_in_worker(query: _Query, split: str, start: int, stop: int) -> list[_Found] | None:
    """Return a task's matches, or None if they are too many to hold. The driver then finds them."""
    spans = []
    room = MOST_HITS_HELD
    for found in _search(query, split, start, stop):
        held = list(itertools.islice(found.matches, room))
        spans.append(_Found(held, found.documents))
        room -= len(held)
        if not room:
            return None
    return spans


def _search(query: _Query, split: str, start: int, stop: int) -> Iterator[_Found]:
    """Search the documents that begin in a range of tokens, one span of them at a time."""
    reader = query.splits[split]
    if not reader.is_undivided:
        for span in reader.spans(start, stop):
            yield _Found(_matches_in(query, split, span), len(span.starts))
        return
    # With no documents to cut at, each piece is read with a margin for matches across its ends.
    margin = 4 * (len(query.text.encode()) + CONTEXT_CHARACTERS)
    for first in range(start, stop, BATCH_TOKENS):
        last = min(first + BATCH_TOKENS, stop)
        span = reader.read_range(max(first - margin, 0), min(last + margin, reader.length))
        matches = _matches_in(query, split, span)
        yield _Found([match for match in matches if first <= match.start < last], 0)


def _byte_ranges(
    query: _Query, text: bytes, starts: np.ndarray, stops: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """Yield the document of each match that lies inside one, and the match's range of bytes."""
    data = text.lower() if query.ignore_case else text
    at = 0
    while match := query.find(data, at, len(data)):
        document = int(starts.searchsorted(match[0], "right")) - 1
        is_inside = document >= 0 and match[1] <= stops[document]
        if is_inside:
            yield document, *match
        at = match[1] if is_inside else match[0] + 1


def _matches_in(query: _Query, split: str, span: DocumentSpan) -> Iterator[Match]:
    """Decode a span of documents, and yield each match with its tokens, origin and context."""
    reader, tokenizer = query.splits[split], query.tokenizer
    check_ids(reader.shards, span.position, span.tokens, tokenizer)
    is_large = reader.length > _TOKENS_WORTH_A_WORKER
    decode = tokenizer.decode_compiled if is_large else tokenizer.decode_flat
    view, starts, stops = decode(span.tokens, span.starts, span.stops, span.has_start)
    text = bytes(view)
    found = _byte_ranges(query, text, starts, stops)
    if (first := next(found, None)) is None:
        return

    # Where each token's bytes end. If the tokenizer does not decode token by token, a match's
    # tokens cannot be told, and it is given all those of its document.
    token_ends = np.diff(tokenizer.table.offsets[: tokenizer.vocab_size + 1])[span.tokens].cumsum()
    origins = reader.shards.origins_at(span.edges).tolist()
    paths = reader.shards.origin_paths()
    reach = 4 * CONTEXT_CHARACTERS  # in bytes
    for document, begin, end in itertools.chain([first], found):
        low, high = int(span.starts[document]), int(span.stops[document])
        if tokenizer.traits.decodes_by_table:
            # Counted from the end, since a document's first token may lose its leading space.
            shift = token_ends[high - 1] - stops[document]
            low, high = token_ends.searchsorted([begin + shift + 1, end + shift]).tolist()
            high += 1
        file, unit, number = origins[document]
        origin = (paths[file], UNITS[unit], number) if number else None
        if reader.is_undivided:
            shard, offset = reader.shards.locate(span.position + low)
            origin = reader.shards.folder.path(shard.name), "token", offset + 1
        before = text[max(begin - reach, starts[document]) : begin].decode(errors="replace")
        after = text[end : min(end + reach, stops[document])].decode(errors="replace")
        yield Match(
            split=split,
            document=document,
            start=span.position + low,
            stop=span.position + high,
            origin=origin,
            before=before[-CONTEXT_CHARACTERS:],
            text=text[begin:end].decode(errors="replace"),
            after=after[:CONTEXT_CHARACTERS],
        )
