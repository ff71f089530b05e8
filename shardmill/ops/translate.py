"""From documents in one vocabulary to the same documents in another."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from shardmill.shards.documents import DocumentSpan
from shardmill.tokenizer import TokenBatch, Tokenizer

_CONTINUATION = re.compile(rb"[\x80-\xbf]{1,3}")
_ESCAPED_BYTE = re.compile("([\udc80-\udcff])")

TextOrToken = str | int  # text to encode, or a token of the target


class BadTokens(Exception):
    """Source tokens that cannot be translated, at an offset in their span."""

    def __init__(self, offset: int, problem: str) -> None:
        self.offset, self.problem = int(offset), problem


@dataclass
class Translation:
    bodies: TokenBatch
    text_bytes: np.ndarray
    tally: Counter[str] = field(default_factory=Counter)
    problems: list[tuple[int, str]] = field(default_factory=list)  # by offset in the span


@dataclass(frozen=True)
class Translator:
    """Decodes documents with the source's tokenizer, and encodes them with the target's."""

    source: Tokenizer
    target: Tokenizer
    special_tokens: str  # those that the target lacks: fail, drop or text
    invalid_utf8: str  # fail or keep

    def translate(self, span: DocumentSpan) -> Translation:
        specials = self._special_offsets(span)
        utf8 = self.source.decode_ranges(span.tokens, span.starts, span.stops, span.opens)
        text_bytes = np.array([len(data) for data in utf8], np.int64)
        if not len(specials):
            try:
                texts = [str(data, "utf-8") for data in utf8]
            except UnicodeDecodeError:
                pass
            else:
                continued = () if span.opens else (0,)
                return Translation(self.target.encode_batch(texts, continued), text_bytes)
        return self._translate_in_parts(span, specials, text_bytes)

    def ends_at_characters(self, span: DocumentSpan) -> tuple[bool, bool]:
        """Whether the span begins, and whether it ends, at the boundary of a character."""
        if not self.source.traits.decodes_by_table:
            return True, True
        entries = self.source.table.entries
        head = span.tokens[span.starts[0] : span.stops[0]][:1].tolist()
        tail = span.tokens[span.starts[-1] : span.stops[-1]][-4:].tolist()
        first, last = (b"".join(entries[token] for token in ids) for ids in (head, tail))
        return not _CONTINUATION.match(first), not _unfinished_bytes(last)

    def check_ids(self, span: DocumentSpan) -> None:
        if (offset := span.first_outside(self.source.vocab_size)) is not None:
            raise self._unknown_id(span, offset)

    def _special_offsets(self, span: DocumentSpan) -> np.ndarray:
        """Where tokens that are not text stand inside documents."""
        ids = self._not_text
        if not len(ids):
            return ids
        near = np.flatnonzero((span.tokens >= int(ids[0])) & (span.tokens <= int(ids[-1])))
        found = near[np.isin(span.tokens[near], ids)]
        document = span.starts.searchsorted(found, "right") - 1
        return found[(document >= 0) & (found < span.stops[document])]

    def _translate_in_parts(
        self, span: DocumentSpan, specials: np.ndarray, text_bytes: np.ndarray
    ) -> Translation:
        result = Translation(TokenBatch.join([], np.dtype("<u4")), text_bytes)
        documents = [self._parts(span, n, specials, result) for n in range(len(span.starts))]
        texts: list[str] = []
        continued = []
        for number, parts in enumerate(documents):
            for index, part in enumerate(parts):
                if isinstance(part, str):
                    if index or not (number or span.opens):
                        continued.append(len(texts))
                    texts.append(part)
        batch = self.target.encode_batch(texts, continued)
        encoded = (batch[n] for n in range(len(batch)))
        bodies = [
            np.concatenate([[], *(next(encoded) if isinstance(p, str) else [p] for p in parts)])
            for parts in documents
        ]
        result.bodies = TokenBatch.join(bodies, batch.tokens.dtype)
        return result

    def _parts(
        self, span: DocumentSpan, document: int, specials: np.ndarray, result: Translation
    ) -> list[TextOrToken]:
        start, stop = int(span.starts[document]), int(span.stops[document])
        inside = specials[slice(*specials.searchsorted([start, stop]))].tolist()
        is_cut_at_start = document == 0 and not span.opens
        is_cut_at_end = document == len(span.starts) - 1 and not span.closes
        parts: list[TextOrToken] = []
        first = start
        for end in [*inside, stop]:
            opens = first == start and not is_cut_at_start
            bounds = np.array([0, end - first])
            (data,) = self.source.decode_ranges(
                span.tokens[first:end], bounds[:1], bounds[1:], opens
            )
            cuts = (first == start and is_cut_at_start, end == stop and is_cut_at_end)
            found = self._text_parts(bytes(data), *cuts, first, result)
            if end < stop:
                found += self._special_parts(span, end, result)
            for part in filter(lambda part: part != "", found):
                if isinstance(part, str) and parts and isinstance(parts[-1], str):
                    parts[-1] += part
                else:
                    parts.append(part)
            first = end + 1
        return parts

    def _text_parts(
        self, data: bytes, is_head: bool, is_tail: bool, offset: int, result: Translation
    ) -> list[TextOrToken]:
        if self.invalid_utf8 == "fail":
            first = match.end() if is_head and (match := _CONTINUATION.match(data)) else 0
            try:
                data[first : len(data) - _unfinished_bytes(data) * is_tail].decode()
            except UnicodeDecodeError as error:
                near = error.object[max(error.start - 20, 0) : error.end + 8]
                raise BadTokens(
                    offset,
                    f"the text from here is not UTF-8, at {near!r}. If the source's vocabulary "
                    "is right, add --invalid-utf8 keep",
                ) from None
        parts: list[TextOrToken] = []
        lost = b""
        for index, text in enumerate(_ESCAPED_BYTE.split(data.decode(errors="surrogateescape"))):
            byte = text.encode(errors="surrogateescape") if index % 2 else None
            if byte is None or byte in self._byte_tokens:
                parts.append(text if byte is None else self._byte_tokens[byte])
            else:
                lost += byte
        if lost:
            result.tally["lost_bytes"] += len(lost)
            problem = f"the bytes {lost[:16].hex(' ')} are no whole character, and have no token"
            result.problems.append((offset, problem))
        return parts

    def _special_parts(
        self, span: DocumentSpan, offset: int, result: Translation
    ) -> list[TextOrToken]:
        name = self._special_names.get(int(span.tokens[offset]))
        if name is None:
            raise self._unknown_id(span, offset)
        for tokens in (self.target.special_tokens, self.target.traits.added_tokens):
            if name in tokens:
                return [tokens[name]]
        if self.special_tokens == "fail":
            raise BadTokens(
                offset,
                f"{self.target.name} has no special token {name}. "
                "Add --special-tokens drop, or --special-tokens text",
            )
        result.tally["dropped_special_tokens"] += self.special_tokens == "drop"
        return [name] if self.special_tokens == "text" else []

    def _unknown_id(self, span: DocumentSpan, offset: int) -> BadTokens:
        return BadTokens(
            offset,
            f"id {span.tokens[offset]:,} is not in {self.source.name}'s vocabulary. "
            "The file is damaged, or --from is wrong",
        )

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
