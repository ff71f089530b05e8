"""retokenize's encoder, which turns documents of one vocabulary into those of another."""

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
from shardmill.ops.convert.cuts import safe_cut
from shardmill.ops.convert.encoder import ShardEncoder
from shardmill.shards.documents import BATCH_TOKENS, DocumentSpan
from shardmill.tokenizer import TokenBatch, Tokenizer
from shardmill.tokenizer.round_trip import LossError
from shardmill.tokenizer.tokenizer import first_invalid_id

_END_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{1,3}")  # UTF-8's continuation bytes
_ESCAPED_BYTE = re.compile("([\udc80-\udcff])")  # what "surrogateescape" makes of an invalid byte

Piece = str | int  # text to encode, or a token of the target


@dataclass(frozen=True)
class Translator(ShardEncoder):
    """Decodes documents with the source's tokenizer, and encodes them with the target's.

    Nearly every span is plain text, and is encoded in one call. A span with a special token or
    with bytes that are not UTF-8 takes a slow path, which cuts its documents into *pieces*.
    """

    source: Tokenizer
    target: Tokenizer
    special_tokens: str  # what to do with one that the target lacks: fail, drop or text
    invalid_utf8: str  # fail or keep

    def start(self) -> str | None:
        return self.target.start_engine().note

    def read(self, work: tuple[int, int]) -> Iterator[DocumentSpan]:
        if not self.reader.is_undivided:
            return super().read(work)
        start, stop = work
        wanted = (*range(start, stop, BATCH_TOKENS), stop)
        cuts = (safe_cut(self.reader.shards, self.source, self.target, at) for at in wanted)
        return (self.reader.read_range(a, b) for a, b in itertools.pairwise(cuts) if a < b)

    def encode(self, span: DocumentSpan) -> EncodedBatch:
        if (offset := first_invalid_id(span.tokens, self.source.vocab_size)) is not None:
            raise self._unknown_id(span, offset)
        span = self._mark_fragments(span)
        specials = self._special_offsets(span)
        utf8 = self.source.decode_ranges(span.tokens, span.starts, span.stops, span.has_start)
        text_bytes = np.array([len(data) for data in utf8], np.int64)
        try:
            texts = None if len(specials) else [str(data, "utf-8") for data in utf8]
        except UnicodeDecodeError:
            texts = None
        if texts is None:
            return self._encode_in_pieces(span, specials, text_bytes)
        bodies = self.target.encode_batch(texts, continued=() if span.has_start else (0,))
        self._check_kept(span, texts, bodies, documents=range(len(texts)))
        return self._with_delimiters(span, bodies, text_bytes)

    def _check_kept(
        self, span: DocumentSpan, texts: list[str], batch: TokenBatch, documents: Sequence[int]
    ) -> None:
        """Stop if the target loses text. `texts[i]` is from the span's document `documents[i]`."""
        try:
            self.target.check_kept(texts, batch)
        except LossError as error:
            raise self._error(span, int(span.starts[documents[error.index]]), str(error)) from None

    def _mark_fragments(self, span: DocumentSpan) -> DocumentSpan:
        """Mark a fragment where the stream begins or ends in mid-character, with no delimiter."""
        is_first, is_last = span.position == 0, span.edges[-1] == self.reader.length
        if not (is_first or is_last):
            return span
        starts_cleanly, ends_cleanly = self._ends_at_characters(span)
        delimiters, has_start, has_end = self.reader.delimiters, span.has_start, span.has_end
        if is_first and self.reader.is_undivided:
            has_start = starts_cleanly  # a text begins here, though it gets no delimiter
        elif is_first and delimiters.bos_id is None and not starts_cleanly:
            has_start = False
        if is_last and delimiters.eos_id is None and not ends_cleanly:
            has_end = False
        return replace(span, has_start=has_start, has_end=has_end)

    def _ends_at_characters(self, span: DocumentSpan) -> tuple[bool, bool]:
        """Return whether the span begins between two characters, and whether it ends so."""
        if not self.source.traits.decodes_by_table:
            return True, True
        entries = self.source.table.entries
        head = span.tokens[span.starts[0] : span.stops[0]][:1].tolist()
        tail = span.tokens[span.starts[-1] : span.stops[-1]][-4:].tolist()
        first, last = (b"".join(entries[token] for token in ids) for ids in (head, tail))
        return not _END_OF_CHARACTER.match(first), not _unfinished_bytes(last)

    def _special_offsets(self, span: DocumentSpan) -> np.ndarray:
        """Return the offsets of the tokens inside documents that stand for no text."""
        ids = self._ids_without_text
        if not len(ids):
            return ids
        # Comparing with the range first is much faster than `isin` on every token.
        in_range = np.flatnonzero((span.tokens >= int(ids[0])) & (span.tokens <= int(ids[-1])))
        found = in_range[np.isin(span.tokens[in_range], ids)]
        document = span.starts.searchsorted(found, "right") - 1
        return found[(document >= 0) & (found < span.stops[document])]

    def _encode_in_pieces(
        self, span: DocumentSpan, specials: np.ndarray, text_bytes: np.ndarray
    ) -> EncodedBatch:
        """Encode a span whose documents hold special tokens, or bytes that are not UTF-8."""
        lost: dict[int, bytes] = {}  # bytes that the target has no token for, by offset in the span
        documents = [self._pieces(span, n, specials, lost) for n in range(len(span.starts))]
        texts: list[str] = []
        continued, document_of_text = [], []
        for number, pieces in enumerate(documents):
            has_start = number > 0 or span.has_start
            for index, piece in enumerate(pieces):
                if isinstance(piece, str):
                    if index > 0 or not has_start:
                        continued.append(len(texts))
                    texts.append(piece)
                    document_of_text.append(number)
        batch = self.target.encode_batch(texts, continued)
        self._check_kept(span, texts, batch, document_of_text)

        encoded = (batch[n] for n in range(len(batch)))
        bodies = []
        for pieces in documents:
            ids = [next(encoded) if isinstance(piece, str) else [piece] for piece in pieces]
            bodies.append(np.concatenate(ids) if ids else np.zeros(0, batch.tokens.dtype))
        joined = TokenBatch.join(bodies, batch.tokens.dtype)
        result = self._with_delimiters(span, joined, text_bytes)
        dropped = sum(not self._special_pieces(span, offset) for offset in specials.tolist())
        lost_bytes = sum(map(len, lost.values()))
        result.tally += Counter(lost_bytes=lost_bytes, dropped_special_tokens=dropped)
        result.problems += [self._lost_bytes(span, offset, data) for offset, data in lost.items()]
        return result

    def _pieces(
        self, span: DocumentSpan, document: int, specials: np.ndarray, lost: dict[int, bytes]
    ) -> list[Piece]:
        """Cut one document into texts and target tokens. Add the bytes that it drops to `lost`."""
        start, stop = int(span.starts[document]), int(span.stops[document])
        low, high = specials.searchsorted([start, stop])
        lacks_start = document == 0 and not span.has_start
        lacks_end = document == len(span.starts) - 1 and not span.has_end
        pieces: list[Piece] = []
        first = start
        for end in [*specials[low:high].tolist(), stop]:  # each run between special tokens
            data = self._decode(span.tokens[first:end], first == start and not lacks_start)
            if self.invalid_utf8 == "fail":
                is_head, is_tail = first == start and lacks_start, end == stop and lacks_end
                self._check_utf8(span, first, data, is_head, is_tail)
            found, without_token = self._text_pieces(data)
            if without_token:
                lost[first] = without_token
            if end < stop:
                found += self._special_pieces(span, end)
            for piece in found:
                if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                    pieces[-1] += piece  # text on both sides of a dropped token is one text
                elif piece != "":
                    pieces.append(piece)
            first = end + 1
        return pieces

    def _decode(self, tokens: np.ndarray, begins_document: bool) -> bytes:
        starts, stops = np.array([0]), np.array([len(tokens)])
        return bytes(self.source.decode_ranges(tokens, starts, stops, begins_document)[0])

    def _check_utf8(
        self, span: DocumentSpan, offset: int, data: bytes, is_head: bool, is_tail: bool
    ) -> None:
        """Refuse invalid UTF-8, apart from half a character where a fragment was cut off."""
        start, stop = 0, len(data)
        if is_head and (match := _END_OF_CHARACTER.match(data)):
            start = match.end()
        if is_tail:
            stop -= _unfinished_bytes(data)
        try:
            data[start:stop].decode()
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 8]
            advice = f"If the source's vocabulary is right, add {named('invalid_utf8', 'keep')}"
            problem = f"the text from here is not UTF-8, at {near!r}. {advice}"
            raise self._error(span, offset, problem) from None

    def _text_pieces(self, data: bytes) -> tuple[list[Piece], bytes]:
        """Return texts, with a byte token for each invalid byte; and the bytes that have none."""
        pieces: list[Piece] = []
        without_token = b""
        for index, text in enumerate(_ESCAPED_BYTE.split(data.decode(errors="surrogateescape"))):
            if index % 2 == 0:  # texts and invalid bytes alternate
                pieces.append(text)
            elif (byte := text.encode(errors="surrogateescape")) in self._byte_tokens:
                pieces.append(self._byte_tokens[byte])
            else:
                without_token += byte
        return pieces, without_token

    def _special_pieces(self, span: DocumentSpan, offset: int) -> list[Piece]:
        """Return what a special token becomes: the target's of that name, its name, or nothing."""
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

    def _lost_bytes(self, span: DocumentSpan, offset: int, data: bytes) -> Problem:
        """Return the report of some dropped bytes, or stop if the user has not allowed that."""
        problem = f"the bytes {data[:16].hex(' ')} are no whole character, and have no token"
        if not self.target.allow_lossy:
            advice = f"To drop them, add {named('allow_lossy', True)}"
            raise self._error(span, offset, f"{problem}. {advice}")
        shards = self.reader.shards
        shard, token = shards.locate(span.position + offset)
        return Problem(shards.shards.index(shard), "token", token + 1, problem)

    def _unknown_id(self, span: DocumentSpan, offset: int) -> ShardmillError:
        problem = f"id {span.tokens[offset]:,} is not in {self.source.name}'s vocabulary"
        advice = f"The file is damaged, or {named('src_tokenizer')} is wrong"
        return self._error(span, offset, f"{problem}. {advice}")

    def _error(self, span: DocumentSpan, offset: int, problem: str) -> ShardmillError:
        return ShardmillError(f"{self.reader.shards.describe(span.position + offset)}: {problem}")

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.source.special_tokens.items()}

    @cached_property
    def _ids_without_text(self) -> np.ndarray:
        """The source's special tokens and unused ids, sorted. Decoding would silently drop them."""
        if self.source.traits.round_trip_error:
            return np.array(sorted(self._special_names), np.int64)
        return np.flatnonzero(self.source.byte_lengths == 0)

    @cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        single = np.flatnonzero(self.target.byte_lengths == 1).tolist()
        return {self.target.token_bytes(token): token for token in single}


def _unfinished_bytes(data: bytes) -> int:
    """Return how many bytes at the end are only the beginning of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    return len(decoder.getstate()[0])
