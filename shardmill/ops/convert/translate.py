"""From documents in one vocabulary to the same documents in another."""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.jobs.tasks import EncodedBatch, Problem
from shardmill.ops.from_shards import ShardEncoder
from shardmill.shards.documents import BATCH_TOKENS, DocumentSpan
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import TokenBatch, Tokenizer
from shardmill.tokenizer.round_trip import LossError

_SEARCH_TOKENS = 2048
_CONTEXT_TOKENS = 64
_CONTINUATION = re.compile(rb"[\x80-\xbf]{1,3}")
_ESCAPED_BYTE = re.compile("([\udc80-\udcff])")

TextOrToken = str | int  # text to encode, or a token of the target


@dataclass(frozen=True)
class Translator(ShardEncoder):
    """Decodes documents with the source's tokenizer, and encodes them with the target's."""

    source: Tokenizer
    target: Tokenizer
    special_tokens: str  # those that the target lacks: fail, drop or text
    invalid_utf8: str  # fail or keep

    def start(self) -> str | None:
        return self.target.start_engine().note

    def encode(self, span: DocumentSpan) -> EncodedBatch:
        if (offset := span.first_outside(self.source.vocab_size)) is not None:
            raise self._unknown_id(span, offset)
        span = self._with_true_ends(span)
        specials = self._special_offsets(span)
        utf8 = self.source.decode_ranges(span.tokens, span.starts, span.stops, span.has_start)
        text_bytes = np.array([len(data) for data in utf8], np.int64)
        try:
            texts = None if len(specials) else [str(data, "utf-8") for data in utf8]
        except UnicodeDecodeError:
            texts = None
        if texts is None:
            return self._encode_in_parts(span, specials, text_bytes)
        bodies = self.target.encode_batch(texts, continued=() if span.has_start else (0,))
        self._check_kept(span, texts, bodies, range(len(texts)))
        return self._delimited(span, bodies, text_bytes)

    def _check_kept(
        self, span: DocumentSpan, texts: list[str], batch: TokenBatch, documents: Sequence[int]
    ) -> None:
        """Stop if the target loses text. `documents` has the number in the span of each text's."""
        try:
            self.target.check_kept(texts, batch)
        except LossError as error:
            raise self._error(span, int(span.starts[documents[error.index]]), str(error)) from None

    def _stretches(self, start: int, stop: int) -> Iterator[DocumentSpan]:
        wanted = (*range(start, stop, BATCH_TOKENS), stop)
        cuts = (_safe_cut(self.reader.shards, self.source, self.target, at) for at in wanted)
        return (self.reader.read_range(a, b) for a, b in itertools.pairwise(cuts) if a < b)

    def _with_true_ends(self, span: DocumentSpan) -> DocumentSpan:
        """Half a character at an end of the stream shows a fragment, where no delimiter can."""
        is_first, is_last = span.position == 0, span.edges[-1] == self.reader.length
        if not (is_first or is_last):
            return span
        clean_start, clean_end = self._ends_at_characters(span)
        delimiters = self.reader.delimiters
        has_start = span.has_start and (
            clean_start or not is_first or delimiters.bos_id is not None
        )
        has_end = span.has_end and (clean_end or not is_last or delimiters.eos_id is not None)
        if self.reader.is_undivided and is_first:
            has_start = clean_start  # it is where a text begins, though it gets no delimiter
        return replace(span, has_start=has_start, has_end=has_end)

    def _ends_at_characters(self, span: DocumentSpan) -> tuple[bool, bool]:
        """Whether the span begins, and whether it ends, at the boundary of a character."""
        if not self.source.traits.decodes_by_table:
            return True, True
        entries = self.source.table.entries
        head = span.tokens[span.starts[0] : span.stops[0]][:1].tolist()
        tail = span.tokens[span.starts[-1] : span.stops[-1]][-4:].tolist()
        first, last = (b"".join(entries[token] for token in ids) for ids in (head, tail))
        return not _CONTINUATION.match(first), not _unfinished_bytes(last)

    def _special_offsets(self, span: DocumentSpan) -> np.ndarray:
        """Where tokens that are not text stand inside documents."""
        ids = self._not_text
        if not len(ids):
            return ids
        near = np.flatnonzero((span.tokens >= int(ids[0])) & (span.tokens <= int(ids[-1])))
        found = near[np.isin(span.tokens[near], ids)]
        document = span.starts.searchsorted(found, "right") - 1
        return found[(document >= 0) & (found < span.stops[document])]

    def _encode_in_parts(
        self, span: DocumentSpan, specials: np.ndarray, text_bytes: np.ndarray
    ) -> EncodedBatch:
        """The slow way, for documents that hold special tokens or bytes that are not UTF-8."""
        lost: dict[int, bytes] = {}  # by offset in the span
        documents = [self._parts(span, n, specials, lost) for n in range(len(span.starts))]
        texts: list[str] = []
        continued, owners = [], []
        for number, parts in enumerate(documents):
            for index, part in enumerate(parts):
                if isinstance(part, str):
                    if index or not (number or span.has_start):
                        continued.append(len(texts))
                    texts.append(part)
                    owners.append(number)
        batch = self.target.encode_batch(texts, continued)
        self._check_kept(span, texts, batch, owners)
        encoded = (batch[n] for n in range(len(batch)))
        bodies = [
            np.concatenate([[], *(next(encoded) if isinstance(p, str) else [p] for p in parts)])
            for parts in documents
        ]
        result = self._delimited(span, TokenBatch.join(bodies, batch.tokens.dtype), text_bytes)
        dropped = sum(not self._special_parts(span, offset) for offset in specials.tolist())
        result.tally += Counter(lost_bytes=sum(map(len, lost.values())))
        result.tally += Counter(dropped_special_tokens=dropped)
        shards = self.reader.shards
        for offset, data in lost.items():
            shard, token = shards.locate(span.position + offset)
            problem = f"the bytes {data[:16].hex(' ')} are no whole character, and have no token"
            if not self.target.allow_lossy:
                raise self._error(
                    span, offset, f"{problem}. To drop them, add {named('allow_lossy', True)}"
                )
            result.problems.append(Problem(shards.shards.index(shard), "token", token + 1, problem))
        return result

    def _parts(
        self, span: DocumentSpan, document: int, specials: np.ndarray, lost: dict[int, bytes]
    ) -> list[TextOrToken]:
        start, stop = int(span.starts[document]), int(span.stops[document])
        inside = specials[slice(*specials.searchsorted([start, stop]))].tolist()
        is_cut_at_start = document == 0 and not span.has_start
        is_cut_at_end = document == len(span.starts) - 1 and not span.has_end
        parts: list[TextOrToken] = []
        first = start
        for end in [*inside, stop]:
            has_start = first == start and not is_cut_at_start
            bounds = np.array([0, end - first])
            (data,) = self.source.decode_ranges(
                span.tokens[first:end], bounds[:1], bounds[1:], has_start
            )
            if self.invalid_utf8 == "fail":
                cuts = (first == start and is_cut_at_start, end == stop and is_cut_at_end)
                self._check_utf8(span, first, bytes(data), *cuts)
            found, unspelled = self._text_parts(bytes(data))
            if unspelled:
                lost[first] = unspelled
            if end < stop:
                found += self._special_parts(span, end)
            for part in filter(lambda part: part != "", found):
                if isinstance(part, str) and parts and isinstance(parts[-1], str):
                    parts[-1] += part
                else:
                    parts.append(part)
            first = end + 1
        return parts

    def _check_utf8(
        self, span: DocumentSpan, offset: int, data: bytes, is_head: bool, is_tail: bool
    ) -> None:
        """Only where the stream was cut may there be half a character."""
        first = match.end() if is_head and (match := _CONTINUATION.match(data)) else 0
        try:
            data[first : len(data) - _unfinished_bytes(data) * is_tail].decode()
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 8]
            advice = f"If the source's vocabulary is right, add {named('invalid_utf8', 'keep')}"
            problem = f"the text from here is not UTF-8, at {near!r}. {advice}"
            raise self._error(span, offset, problem) from None

    def _text_parts(self, data: bytes) -> tuple[list[TextOrToken], bytes]:
        """Text and byte tokens, and the bytes that are no character and have no token."""
        parts: list[TextOrToken] = []
        lost = b""
        for index, text in enumerate(_ESCAPED_BYTE.split(data.decode(errors="surrogateescape"))):
            byte = text.encode(errors="surrogateescape") if index % 2 else None
            if byte is None or byte in self._byte_tokens:
                parts.append(text if byte is None else self._byte_tokens[byte])
            else:
                lost += byte
        return parts, lost

    def _special_parts(self, span: DocumentSpan, offset: int) -> list[TextOrToken]:
        name = self._special_names.get(int(span.tokens[offset]))
        if name is None:
            raise self._unknown_id(span, offset)
        for tokens in (self.target.special_tokens, self.target.traits.added_tokens):
            if name in tokens:
                return [tokens[name]]
        if self.special_tokens == "fail":
            advice = f"Add {named('special_tokens', 'drop')}, or {named('special_tokens', 'text')}"
            problem = f"{self.target.name} has no special token {name}. {advice}"
            raise self._error(span, offset, problem)
        return [name] if self.special_tokens == "text" else []

    def _unknown_id(self, span: DocumentSpan, offset: int) -> ShardmillError:
        problem = f"id {span.tokens[offset]:,} is not in {self.source.name}'s vocabulary"
        return self._error(
            span, offset, f"{problem}. The file is damaged, or {named('src_tokenizer')} is wrong"
        )

    def _error(self, span: DocumentSpan, offset: int, problem: str) -> ShardmillError:
        return ShardmillError(f"{self.reader.shards.describe(span.position + offset)}: {problem}")

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.source.special_tokens.items()}

    @cached_property
    def _not_text(self) -> np.ndarray:
        """Special tokens, and gaps among the ids, which would vanish without a word."""
        if self.source.traits.round_trip_error:
            return np.array(sorted(self._special_names), np.int64)
        return np.flatnonzero(self.source.byte_lengths == 0)

    @cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        single = np.flatnonzero(self.target.byte_lengths == 1).tolist()
        return {self.target.token_bytes(token): token for token in single}


def _unfinished_bytes(data: bytes) -> int:
    """How many bytes at the end are the beginning of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    return len(decoder.getstate()[0])


def _safe_cut(shards: ShardSet, source: Tokenizer, target: Tokenizer, position: int) -> int:
    """Where to cut a stream with no documents, so that its parts encode as the whole would.

    It is the first such cut from `position` on. Neighbouring tasks each work it out, and agree.
    """
    length = shards.edges[-1]
    if position in (0, length):
        return position
    first = max(position - _CONTEXT_TOKENS, 0)
    ids = shards.tokens.read(first, min(position + _SEARCH_TOKENS + _CONTEXT_TOKENS, length))
    # An id outside the vocabulary is reported by whichever task comes to decode it.
    spelled = [source.token_bytes(t) if 0 <= t < source.vocab_size else b"" for t in ids.tolist()]
    between_characters = [
        cut
        for cut in range(position, min(position + _SEARCH_TOKENS, length))
        if not b"\x80" <= spelled[cut - first][:1] <= b"\xbf"
    ]

    def changes_nothing(cut: int) -> bool:
        at = cut - first
        sides = spelled[max(at - _CONTEXT_TOKENS, 0) : at], spelled[at : at + _CONTEXT_TOKENS]
        left, right = (b"".join(side).decode(errors="ignore") for side in sides)
        batch = target.encode_batch([left, right, left + right], continued=(0, 1, 2))
        return np.array_equal(batch.tokens[: batch.offsets[2]], batch[2])

    end_of_val = shards.only("val").edges[-1]
    for cut in between_characters:
        if cut == end_of_val or (spelled[cut - first][:1].isspace() and changes_nothing(cut)):
            return cut
    if position + _SEARCH_TOKENS > length:
        return length
    # Text with no white space: a cut between characters keeps it whole, if not its tokens.
    return next(filter(changes_nothing, between_characters), [*between_characters, position][0])
