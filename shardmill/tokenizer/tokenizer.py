"""The one tokenizer type."""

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
from shardmill.tokenizer.analysis import ByteTable, load_tokenizers
from shardmill.tokenizer.cache import CacheEntry, entry_for
from shardmill.tokenizer.definition import TOOL_USE, TokenizerDefinition
from shardmill.tokenizer.engines import MAX_RUN, CheckedEngine, TokenBatch, cut_long_runs
from shardmill.tokenizer.round_trip import LossError, first_loss

SAVED_VERSION = 1
_ANCHOR = "\n"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Turns text into token ids and back. Get one from `load_tokenizer`. It can be pickled.

    Attributes:
        name, vocab_size: What it is called, and how many ids it has.
        delimiter: The id that goes before each document in shards.
        special_tokens: Their ids, by name.
        dtype: uint16 if every id fits, and else uint32.
        fingerprint: A hash of what each id stands for, by which shards name their vocabulary.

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
        # Of the whole definition: two tokenizers may share a fingerprint, yet split text apart.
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
        # The definition travels too: a worker on another machine has its own cache.
        definition = self.cache_entry.definition()
        return _from_definition, (
            definition,
            self.name,
            self.delimiter,
            self.engine,
            self.allow_lossy,
        )

    def encode(self, text: str) -> np.ndarray:
        """The tokens of a text, with no delimiter. Text that spells a special token stays text."""
        return self.encode_batch([text]).tokens.astype(self.dtype)

    def encode_documents(self, texts: Sequence[str]) -> TokenBatch:
        """Each text's tokens with the delimiter before them, as shards hold them.

        They are for training, so a text that does not come back from its tokens is an error.
        """
        batch = self.encode_batch(texts)
        self.check_kept(texts, batch)
        return batch.delimited(self.delimiter, self.dtype)

    def encode_batch(self, texts: Sequence[str], continued: Collection[int] = ()) -> TokenBatch:
        """Each text's tokens. Those at the indices `continued` are the middle of a text."""
        if max(map(len, texts), default=0) <= MAX_RUN:
            return self._encode_pieces(list(texts), continued)
        cut = [cut_long_runs(text) if len(text) > MAX_RUN else [text] for text in texts]
        firsts = np.cumsum([0, *map(len, cut)])
        text_starts = set(np.delete(firsts[:-1], list(continued)).tolist())
        pieces = [piece for text in cut for piece in text]
        batch = self._encode_pieces(pieces, set(range(len(pieces))) - text_starts)
        return TokenBatch(batch.tokens, batch.offsets[firsts])

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text, with special tokens by name and U+FFFD for a part of a character."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Sequence[int] | np.ndarray) -> bytes:
        """The exact bytes, which need not end on a whole character."""
        tokens = np.asarray(ids, np.int64)
        self._check_ids(tokens)
        if self.traits.decodes_by_table:
            return self.table.decode(tokens.tolist())
        return self._decoder.decode(tokens.tolist(), False).encode()

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for in the middle of a text."""
        return self.table.entries[token]

    def save(self, folder: str | Path) -> None:
        """Write files that `load_tokenizer` and transformers' `AutoTokenizer` both read."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, data in self.files().items():
            Path(folder, name).write_bytes(data)

    # The rest serves the package itself, and may change.

    @property
    def table(self) -> ByteTable:
        return self.cache_entry.table

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """(vocab_size,): bytes of text per id, and 0 for special tokens."""
        return self._byte_lengths(0)

    @cached_property
    def first_byte_lengths(self) -> np.ndarray:
        """The same for a text's first token, of which SentencePiece drops the leading space."""
        return self._byte_lengths(self.table.first_shift)

    @property
    def setting(self) -> dict[str, str]:
        """This tokenizer among a job's settings: the digest counts, and messages give the name."""
        return {"name": self.name, "digest": self.digest}

    def check_kept(self, texts: Sequence[str], batch: TokenBatch) -> None:
        """Raise a `LossError` if a text does not come back from its tokens, unless allowed."""
        for index in () if self.allow_lossy else self._at_risk(texts):
            if self.traits.decodes_by_table:  # with any space before the first token
                data = bytes(self.table.gather(batch[index])[0])
            else:
                data = self.decode_bytes(batch[index])
            if not self.traits.has_decoder and " " not in texts[index]:  # as with DNA
                data = data.replace(b" ", b"")
            if example := first_loss(_repaired(texts[index]), data.decode(errors="replace")):
                error = LossError(
                    f"the tokenizer {self.name} loses text: {example}. Use another, or add "
                    f"{named('allow_lossy', True)}"
                )
                error.index = index
                raise error

    def files(self) -> dict[str, bytes]:
        """What `save` writes, by file name."""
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
        definition = self.cache_entry.definition().without_tool_use()
        return self._with_config(definition, {"chat_template": template}, self.delimiter)

    def with_delimiter(self, delimiter: int) -> "Tokenizer":
        """A template's `eos_token` stays as it is, also where the old delimiter stood in for it."""
        is_implied = not self.eos_token and "eos_token" in (self.chat_template or "")
        config = {"eos_token": self.decode([self.delimiter])} if is_implied else {}
        return self._with_config(self.cache_entry.definition(), config, delimiter)

    def byte_spans(
        self, text: str, is_continued: bool, tokens: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where in the UTF-8 of a text each of its tokens starts, and where it stops."""
        data, lengths = text.encode(errors="surrogatepass"), self.byte_lengths[tokens]
        stops = lengths.cumsum()
        added = int(stops[-1]) - len(data) if len(stops) else 0
        if added in (0, int(self.traits.adds_leading_space and not is_continued)):
            return (stops - lengths - added).clip(0), (stops - added).clip(1)
        # The tokenizer changes the text, so only its library knows where a token came from.
        spans, position = [], 0
        for piece in cut_long_runs(_SURROGATE.sub("\ufffd", text)):
            anchor = _ANCHOR * (self.traits.adds_leading_space and (is_continued or position > 0))
            offsets = self._aligner.encode(anchor + piece, add_special_tokens=False).offsets
            shift = position - len(anchor)
            spans += [(a + shift, b + shift) for a, b in offsets if b > len(anchor)]
            position += len(piece)
        spans = ([(0, 0)] * len(tokens) + spans)[-len(tokens) :]
        characters = np.flatnonzero(np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80)
        starts, stops = characters[np.array(spans).clip(0)].T
        return np.maximum.accumulate(starts), np.maximum.accumulate(stops)

    def decode_ranges(
        self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, first_is_start: bool = True
    ) -> Sequence[bytes | memoryview]:
        """The bytes of many texts. Unless `first_is_start`, the first is the middle of a text."""
        data, starts, stops = self.decode_flat(tokens, starts, stops, first_is_start)
        return list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))

    def decode_flat(
        self, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, first_is_start: bool = True
    ) -> tuple[memoryview, np.ndarray, np.ndarray]:
        """The same in one buffer, and where each text starts and stops in that."""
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
        """As `decode_flat`, and three times as fast once numba has started."""
        if not self.traits.decodes_by_table:
            return self.decode_flat(tokens, starts, stops, first_is_start)
        from shardmill.tokenizer import decode_kernel as kernels

        self._check_ids(tokens)
        shifts = np.full(len(starts), self.table.first_shift)
        shifts[:1] *= first_is_start
        data, edges = kernels.decode(tokens, starts, stops, shifts, *self._padded_table)
        return data.data, edges[:-1], edges[1:]

    def start_engine(self) -> CheckedEngine:
        """Load the engines now, and leave it to the caller to report a fallback."""
        if self._encoder is None:
            self._encoder = CheckedEngine(self.cache_entry, allow_fast=self.engine == "auto")
        return self._encoder

    def _with_config(
        self, definition: TokenizerDefinition, config: dict[str, str], delimiter: int
    ) -> "Tokenizer":
        definition = replace(definition, config=definition.config | config)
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
        # Behind an anchor, which is then taken off, a text gets no leading space.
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
        return load_tokenizers(self.cache_entry.engine_json.read_bytes(), self.name)

    @cached_property
    def _decoder(self) -> Any:
        return load_tokenizers(self.cache_entry.definition().tokenizer_json, self.name)


def first_invalid_id(tokens: np.ndarray, vocab_size: int) -> int | None:
    """The index of the first token that is not an id of the vocabulary, if there is one."""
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
