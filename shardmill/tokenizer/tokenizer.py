"""The `Tokenizer` class, which encodes and decodes with any vocabulary."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.tokenizer.analysis import load_with_tokenizers
from shardmill.tokenizer.byte_table import ByteTable
from shardmill.tokenizer.cache import CacheEntry, entry_for
from shardmill.tokenizer.definition import TOOL_USE, TokenizerDefinition
from shardmill.tokenizer.engines import MAX_RUN, CheckedEngine, cut_long_runs
from shardmill.tokenizer.round_trip import LossError, first_loss
from shardmill.tokenizer.token_batch import TokenBatch

SAVED_VERSION = 1
# A text that continues another is encoded after this, so that SentencePiece adds no space to it.
_ANCHOR = "\n"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Turns text into token ids and back. Get one from `load_tokenizer`. It can be pickled.

    Attributes:
        name: What messages call it.
        vocab_size: How many ids it has.
        delimiter: The id that goes before each document in shards.
        special_tokens: The id of each special token, by name.
        dtype: uint16 if every id fits, and else uint32.
        fingerprint: A hash of what each id stands for, which shards store to name their vocabulary.

    >>> import shardmill
    >>> tokenizer = shardmill.load_tokenizer("gpt2")
    >>> tokenizer.encode("Hello world").tolist()
    [15496, 995]
    >>> tokenizer.decode([15496, 995, tokenizer.delimiter])
    'Hello world<|endoftext|>'
    """

    def __init__(
        self,
        entry: CacheEntry,
        name: str,
        delimiter: int,
        engine: str = "auto",
        allow_lossy: bool = False,
    ) -> None:
        self.cache_entry, self.engine, self.allow_lossy = entry, engine, allow_lossy
        self._encoder: CheckedEngine | None = None
        self.traits = entry.traits
        # A hash of the whole definition. Tokenizers with one fingerprint may still encode text
        # differently, but those with one digest cannot.
        self.digest = entry.folder.name
        self.name = name
        self.delimiter = delimiter
        self.fingerprint = entry.traits.fingerprint
        self.vocab_size = entry.traits.vocab_size
        self.special_tokens = entry.traits.special_tokens
        self.dtype = np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")
        self.bos_token = entry.config.get("bos_token")
        self.eos_token = entry.config.get("eos_token")
        self.chat_template = entry.config.get("chat_template")
        self.tool_use_template = entry.config.get(TOOL_USE)

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {self.vocab_size:,} ids, delimiter {self.delimiter}>"

    def __reduce__(self) -> tuple:
        # Pickle the definition itself, since a worker on another machine has its own cache.
        definition = self.cache_entry.definition()
        arguments = definition, self.name, self.delimiter, self.engine, self.allow_lossy
        return _from_definition, arguments

    def encode(self, text: str) -> np.ndarray:
        """Encode a text, with no delimiter. Text that spells a special token stays plain text."""
        return self.encode_batch([text]).tokens.astype(self.dtype)

    def encode_documents(self, texts: Sequence[str]) -> TokenBatch:
        """Encode texts as shards hold them, each with the delimiter before it.

        These tokens are for training, so a text that does not come back from them is an error.
        """
        batch = self.encode_batch(texts)
        self.check_kept(texts, batch)
        return batch.delimited(self.delimiter, self.dtype)

    def encode_batch(self, texts: Sequence[str], continued: Collection[int] = ()) -> TokenBatch:
        """Encode texts, with no delimiters.

        `continued` has the indices of texts that continue another, and so get no leading space.
        """
        if max(map(len, texts), default=0) <= MAX_RUN:
            return self._encode_pieces(list(texts), continued)
        # Encode texts with very long runs of white space in pieces, and join the pieces' tokens.
        cut = [cut_long_runs(text) if len(text) > MAX_RUN else [text] for text in texts]
        firsts = np.cumsum([0, *map(len, cut)])
        text_starts = set(np.delete(firsts[:-1], list(continued)).tolist())
        pieces = [piece for text in cut for piece in text]
        batch = self._encode_pieces(pieces, set(range(len(pieces))) - text_starts)
        return TokenBatch(batch.tokens, batch.offsets[firsts])

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Decode ids to text. A special token gives its name, and a partial character U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Sequence[int] | np.ndarray) -> bytes:
        """Decode ids to their exact bytes, which need not end on a whole character."""
        tokens = np.asarray(ids, np.int64)
        self._check_ids(tokens)
        if self.traits.decodes_by_table:
            return self.table.decode(tokens.tolist())
        return self._decoder.decode(tokens.tolist(), False).encode()

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that one token stands for in the middle of a text."""
        return self.table.entries[token]

    def save(self, folder: str | Path) -> None:
        """Write files that `load_tokenizer` and transformers' `AutoTokenizer` both read."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, data in self.files().items():
            Path(folder, name).write_bytes(data)

    # The methods below are for shardmill's own use, and may change.

    @property
    def table(self) -> ByteTable:
        return self.cache_entry.table

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """(vocab_size,): how many bytes of text each id stands for. Special tokens have 0."""
        return self._byte_lengths(0)

    @cached_property
    def first_byte_lengths(self) -> np.ndarray:
        """Like `byte_lengths`, for a text's first token, whose space SentencePiece drops."""
        return self._byte_lengths(self.table.first_shift)

    @property
    def setting(self) -> dict[str, str]:
        """How a job stores this tokenizer. A resume compares the digest, and errors name it."""
        return {"name": self.name, "digest": self.digest}

    def check_kept(self, texts: Sequence[str], batch: TokenBatch) -> None:
        """Raise a `LossError` if a text does not come back from its tokens, unless allowed."""
        if self.allow_lossy:
            return
        for index in self._at_risk(texts):
            if self.traits.decodes_by_table:  # `gather` keeps a space before the first token
                data = bytes(self.table.gather(batch[index])[0])
            else:
                data = self.decode_bytes(batch[index])
            # With no decoder, spaces appear between tokens. They are no loss in text such as DNA.
            if not self.traits.has_decoder and " " not in texts[index]:
                data = data.replace(b" ", b"")
            if example := first_loss(_repaired(texts[index]), data.decode(errors="replace")):
                error = LossError(
                    f"the tokenizer {self.name} loses text: {example}. Use another, or add "
                    f"{named('allow_lossy', True)}"
                )
                error.index = index
                raise error

    def files(self) -> dict[str, bytes]:
        """Return the files that `save` writes, by name."""
        definition = self.cache_entry.definition()
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **definition.config}
        if tool_use := config.pop(TOOL_USE, None):
            templates = {"default": config["chat_template"], "tool_use": tool_use}
            config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        ours = {
            "version": SAVED_VERSION,
            "name": self.name,
            "delimiter": self.delimiter,
            "pattern": definition.pattern,
        }
        return {
            "tokenizer.json": definition.tokenizer_json,
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
            "vocabulary.json": json.dumps(ours, indent=2).encode(),
        }

    def with_chat_template(self, template: str) -> "Tokenizer":
        """Return a copy that uses this template for every conversation, with or without tools."""
        config = {key: value for key, value in self.cache_entry.config.items() if key != TOOL_USE}
        return self._copy(config | {"chat_template": template}, self.delimiter)

    def with_delimiter(self, delimiter: int) -> "Tokenizer":
        """Return a copy with another delimiter.

        If the chat template used the old delimiter for lack of an `eos_token`, it keeps that token.
        """
        is_implied = not self.eos_token and "eos_token" in (self.chat_template or "")
        config = {"eos_token": self.decode([self.delimiter])} if is_implied else {}
        return self._copy(self.cache_entry.config | config, delimiter)

    def byte_spans(
        self, text: str, is_continued: bool, tokens: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets in a text's UTF-8 at which each of its tokens starts and stops."""
        data, lengths = text.encode(errors="surrogatepass"), self.byte_lengths[tokens]
        stops = lengths.cumsum()
        added = int(stops[-1]) - len(data) if len(stops) else 0
        adds_space = self.traits.adds_leading_space
        if added == 0 or (added == 1 and adds_space and not is_continued):
            return (stops - lengths - added).clip(0), (stops - added).clip(1)
        # The tokenizer changes the text, so only its library knows where a token came from.
        spans, position = [], 0
        for piece in cut_long_runs(_SURROGATE.sub("\ufffd", text)):
            anchor = _ANCHOR if adds_space and (is_continued or position > 0) else ""
            offsets = self._aligner.encode(anchor + piece, add_special_tokens=False).offsets
            shift = position - len(anchor)
            spans += [(a + shift, b + shift) for a, b in offsets if b > len(anchor)]
            position += len(piece)
        spans = ([(0, 0)] * len(tokens) + spans)[-len(tokens) :]  # exactly one for each token
        # The library counts characters. Each begins at a byte that is no UTF-8 continuation byte.
        characters = np.flatnonzero(np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80)
        starts, stops = characters[np.array(spans).clip(0)].T
        return np.maximum.accumulate(starts), np.maximum.accumulate(stops)

    def decode_ranges(
        self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, first_is_start: bool = True
    ) -> Sequence[bytes | memoryview]:
        """Decode each range of `tokens` as a text of its own.

        `first_is_start=False` says that the first range continues an earlier text.
        """
        data, starts, stops = self.decode_flat(tokens, starts, stops, first_is_start)
        return list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))

    def decode_flat(
        self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, first_is_start: bool = True
    ) -> tuple[memoryview, np.ndarray, np.ndarray]:
        """Like `decode_ranges`, but return one buffer, and each text's start and stop in it."""
        if not self.traits.decodes_by_table:
            ranges = zip(starts.tolist(), stops.tolist(), strict=True)
            texts = [self.decode_bytes(tokens[start:stop]) for start, stop in ranges]
            offsets = np.cumsum([0, *map(len, texts)])
            return memoryview(b"".join(texts)), offsets[:-1], offsets[1:]
        if self.table.first_shift:
            is_start = starts < stops
            is_start[:1] &= first_is_start
            tokens = tokens.astype(np.uint32)
            tokens[starts[is_start]] += self.table.first_shift
        data, offsets = self.table.gather(tokens)
        return data, offsets[starts], offsets[stops]

    def decode_compiled(
        self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, first_is_start: bool = True
    ) -> tuple[memoryview, np.ndarray, np.ndarray]:
        """Like `decode_flat`, but three times as fast once numba has started."""
        if not self.traits.decodes_by_table:
            return self.decode_flat(tokens, starts, stops, first_is_start)
        from shardmill.tokenizer import decode_kernel

        self._check_ids(tokens)
        shifts = np.full(len(starts), self.table.first_shift)
        if not first_is_start:
            shifts[:1] = 0
        table, offsets = self._padded_table
        if len(tokens) > len(offsets):
            # A copy brings the table into the processor's cache far sooner than look-ups would.
            table, offsets = table.copy(), offsets.copy()
        data, edges = decode_kernel.decode(tokens, starts, stops, shifts, table, offsets)
        return data.data, edges[:-1], edges[1:]

    def start_engine(self) -> CheckedEngine:
        """Load the engines now. The caller should show the result's `note`, if it has one."""
        if self._encoder is None:
            self._encoder = CheckedEngine(self.cache_entry, allow_fast=self.engine == "auto")
        return self._encoder

    def _copy(self, config: dict[str, str], delimiter: int) -> "Tokenizer":
        definition = replace(self.cache_entry.definition(), config=config)
        return _from_definition(definition, self.name, delimiter, self.engine, self.allow_lossy)

    def _at_risk(self, texts: Sequence[str]) -> Iterator[int]:
        """Yield the indices of the texts that this tokenizer may not keep."""
        if self.traits.risky_bytes is None:
            yield from range(len(texts))
        elif risky := list(map(bytes.fromhex, self.traits.risky_bytes)):
            for index, text in enumerate(texts):
                data = text.encode(errors="replace")
                if any(map(data.__contains__, risky)):
                    yield index

    def _check_ids(self, tokens: np.ndarray) -> None:
        if (at := first_invalid_id(tokens, self.vocab_size)) is not None:
            raise ShardmillError(f"id {tokens[at]} is not among {self.name}'s {self.vocab_size:,}")

    def _byte_lengths(self, shift: int) -> np.ndarray:
        lengths = np.diff(self.table.offsets[shift : shift + self.vocab_size + 1])
        lengths[list(self.special_tokens.values())] = 0
        return lengths

    def _encode_pieces(self, texts: list[str], continued: Collection[int]) -> TokenBatch:
        if self._encoder is None and (note := self.start_engine().note):
            say(note)
        encode = self.start_engine()
        try:
            batch = encode(texts)
        except (UnicodeEncodeError, ShardmillError):
            repaired = list(map(_repaired, texts))
            if repaired == texts:
                raise
            texts, batch = repaired, encode(repaired)
        if not (continued and self.traits.adds_leading_space):
            return batch
        # Encode the continued texts again after the anchor, and drop the anchor's tokens.
        tokens, anchor = {}, encode([_ANCHOR]).tokens
        anchored = encode([_ANCHOR + texts[index] for index in continued])
        for number, index in enumerate(continued):
            if np.array_equal(anchored[number][: len(anchor)], anchor):
                tokens[index] = anchored[number][len(anchor) :]
        return batch.replaced(tokens)

    @cached_property
    def _padded_table(self) -> tuple[np.ndarray, np.ndarray]:
        from shardmill.tokenizer.decode_kernel import SPARE_BYTES

        return np.pad(self.table.data, (0, SPARE_BYTES)), self.table.offsets

    @cached_property
    def _aligner(self) -> Any:
        return load_with_tokenizers(self.cache_entry.engine_json.read_bytes(), self.name)

    @cached_property
    def _decoder(self) -> Any:
        return load_with_tokenizers(self.cache_entry.definition().tokenizer_json, self.name)


def first_invalid_id(tokens: np.ndarray, vocab_size: int) -> int | None:
    """Return the index of the first token that is not an id of the vocabulary, or None."""
    is_negative = tokens.dtype.kind == "i" and tokens.min(initial=0) < 0
    if is_negative or int(tokens.max(initial=0)) >= vocab_size:
        return int(np.argmax((tokens < 0) | (tokens >= vocab_size)))
    return None


def _repaired(text: str) -> str:
    """Replace lone surrogates with U+FFFD, as tiktoken does."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _from_definition(
    definition: TokenizerDefinition, name: str, delimiter: int, engine: str, allow_lossy: bool
) -> Tokenizer:
    return Tokenizer(entry_for(definition, name), name, delimiter, engine, allow_lossy)
