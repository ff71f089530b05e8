"""The text that a run validates on: the same for any vocabulary, row length, seed and mix.

It is measured in bytes, since a count of tokens would end elsewhere in each vocabulary.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from shardmill.evals.rows import Piece
from shardmill.shards import Dataset
from shardmill.tokenizer import Tokenizer

Document = tuple[np.ndarray, np.ndarray | None]  # its tokens with their delimiter, and a loss mask

BYTES_PER_TOKEN = 4  # what each token of --val-tokens stands for
_STRETCHES = 16
_TOKENS_PER_READ = 1 << 14
_LONGEST_CONVERSATION = 1 << 16  # in bytes. A shorter one is never cut, or it might lose its reply


@dataclass
class ValText:
    """Stretches of consecutive documents. Only the last of each may be cut short."""

    tokenizer: Tokenizer | None
    delimiter: int | None
    stretches: list[list[Piece]] = field(default_factory=list)
    size: int = 0  # in bytes
    copies: int = 0  # val rows of streamed text that were left out, since the run trains on them
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def identity(self) -> str:
        """A checksum of the text that is scored, whatever its tokens and its documents' order."""
        return xxhash.xxh3_64_hexdigest(b"".join(sorted(self._hashes)))

    def add(self, documents: Iterable[Document], size: int) -> None:
        """Add a stretch of `size` bytes, up to the token that holds the last of them."""
        if size <= 0:
            return
        stretch, stop = [], self.size + size
        for tokens, mask in documents:
            room = stop - self.size
            if mask is not None:
                room = max(room, _LONGEST_CONVERSATION)
            lengths = self._lengths(tokens)
            if lengths.sum() > room:
                kept = slice(int(lengths.cumsum().searchsorted(room)) + 1)
                tokens, lengths, mask = tokens[kept], lengths[kept], _part(mask, kept)
            is_scored = lengths > 0 if mask is None else (lengths > 0) & (mask > 0)
            self._hashes.append(xxhash.xxh3_64_digest(self._text(tokens[is_scored])[:room]))
            opens = np.zeros(len(tokens), bool)
            is_delimiter_last = tokens[-1] == self.delimiter and tokens[0] != self.delimiter
            opens[-1 if is_delimiter_last else 0] = True
            stretch.append(Piece(tokens, mask, opens))
            self.size += min(int(lengths.sum()), room)
            if self.size >= stop:
                break
        self.stretches.append(stretch)

    def _lengths(self, tokens: np.ndarray) -> np.ndarray:
        """Return the bytes of text that each token stands for."""
        if self.tokenizer is None:
            return np.full(len(tokens), BYTES_PER_TOKEN)
        is_text = (tokens < self.tokenizer.vocab_size) & (tokens != self.delimiter)
        lengths = self.tokenizer.byte_lengths.take(tokens, mode="clip") * is_text
        first = np.flatnonzero(lengths)[:1]
        lengths[first] = self.tokenizer.first_byte_lengths[tokens[first]]
        return lengths

    def _text(self, tokens: np.ndarray) -> bytes:
        if self.tokenizer is None:
            return tokens.astype("<u4").tobytes()
        return self.tokenizer.decode_bytes(tokens)


def sample_split(
    val: Dataset,
    size: int,
    tokenizer: Tokenizer | None,
    delimiter: int | None,
    is_copy: Callable[[int], bool],
) -> ValText:
    """Take all of a small split. Of a larger one, take evenly spaced stretches.

    `is_copy` gets a document's number, and says whether to leave it out.
    """
    has_fragment = not len(val) or val.starts.read(0, 1)[0] > 0
    numbers = range(-1 if has_fragment else 0, len(val))
    if val.num_tokens <= 2 * size:  # otherwise its text cannot fit
        whole = ValText(tokenizer, delimiter)
        whole.add(_documents(val, numbers, is_copy, size + 1), size + 1)
        if whole.size <= size:
            return whole
    text, count = ValText(tokenizer, delimiter), min(_STRETCHES, len(numbers))
    for n in range(count):
        own = numbers[n * len(numbers) // count : (n + 1) * len(numbers) // count]
        share = math.ceil((size - text.size) / (count - n))
        text.add(_documents(val, own, is_copy, share), share)
    return text


def _documents(
    val: Dataset, numbers: range, is_copy: Callable[[int], bool], size: int
) -> Iterator[Document]:
    """Yield these documents, each cut to the most tokens that `size` bytes could take.

    Neighbours are read together. Number -1 stands for the tokens before the first document, which
    a loader numbers `len(val)`.
    """
    most = 2 * max(size, _LONGEST_CONVERSATION)
    index = val.starts.section(max(numbers.start, 0), min(numbers.stop + 1, len(val)))
    starts = (start for _, chunk in index.chunks(1024) for start in chunk.tolist())
    edges = itertools.chain([0] if numbers.start < 0 else [], starts, [val.num_tokens])
    held = range(0)
    for number, (start, stop) in zip(numbers, itertools.pairwise(edges), strict=False):
        if start == stop or is_copy(len(val) if number < 0 else number):
            continue
        if (stop := min(stop, start + most)) > held.stop:
            ahead = min(size, _TOKENS_PER_READ)
            held = range(start, min(max(stop, start + ahead), val.num_tokens))
            tokens = val.tokens.read(held.start, held.stop)
            mask = None if val.mask is None else val.mask.read(held.start, held.stop)
        own = slice(start - held.start, stop - held.start)
        yield tokens[own], _part(mask, own)


def _part(mask: np.ndarray | None, part: slice) -> np.ndarray | None:
    return None if mask is None else mask[part]
