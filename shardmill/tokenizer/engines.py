"""Encoding: the reference engine defines the tokens, and the fast one is checked against it."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.tokenizer.analysis import PROBE, load_tokenizers
from shardmill.tokenizer.cache import CacheEntry
from shardmill.tokenizer.definition import BYTE_ALPHABET

_UINT32 = np.dtype("<u4")
_TOKENS_BETWEEN_SAMPLES = 1_000_000
_SAMPLE_CHARACTERS = 4000
_LONGEST_FAST_TOKEN = 4096  # bytes. fastokens loads in a time that grows with their square

MAX_RUN = 100_000  # of white space: the reference engines panic on much longer runs

# Unicode's White_Space, which is what the engines mean by \s.
_SPACE = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_LONG_RUN = re.compile(f"(?<!{_SPACE}){_SPACE}{{{MAX_RUN + 1},}}")


@dataclass(frozen=True)
class TokenBatch:
    """Many texts' tokens in one flat array. Text `i` is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: np.ndarray  # (tokens,)
    offsets: np.ndarray  # (texts + 1,)
    mask: np.ndarray | None = None  # (tokens,): 1 on those to train on

    @classmethod
    def join(cls, texts: Sequence[Sequence[int] | np.ndarray], dtype: np.dtype) -> "TokenBatch":
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
        tokens = np.empty(offsets[-1], dtype)
        for text, (start, stop) in zip(texts, itertools.pairwise(offsets.tolist()), strict=True):
            tokens[start:stop] = text
        return cls(tokens, offsets)

    @classmethod
    def of_ranges(cls, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "TokenBatch":
        """A copy of these ranges of one array."""
        ranges = map(tokens.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
        joined = np.frombuffer(bytearray().join(ranges), tokens.dtype)
        return cls(joined, np.append(0, np.cumsum(stops - starts)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def replaced(self, texts: Mapping[int, np.ndarray]) -> "TokenBatch":
        """The same, but with these tokens for the texts at these indices."""
        return TokenBatch.join([texts.get(n, self[n]) for n in range(len(self))], self.tokens.dtype)

    def delimited(self, delimiter: int, dtype: np.dtype, *, after: bool = False) -> "TokenBatch":
        """The same texts as `dtype`, each with the delimiter before it, or after it."""
        # Joining bytes is several times faster than np.insert, which masks every token.
        data, edges = self.tokens.astype(dtype, copy=False).data, self.offsets.tolist()
        texts = map(data.__getitem__, map(slice, edges, edges[1:]))
        parts: list[bytes | memoryview] = [*texts, b""] if after else [b"", *texts]
        joined = bytearray(np.array(delimiter, dtype).tobytes()).join(parts)
        return TokenBatch(np.frombuffer(joined, dtype), self.offsets + np.arange(len(edges)))


Engine = Callable[[list[str]], TokenBatch]


def reference_engine(entry: CacheEntry) -> Engine:
    if entry.pattern is None:
        reference = load_tokenizers(entry.engine_json.read_bytes(), str(entry.engine_json))

        def encode(texts: list[str]) -> list[list[int]]:
            return [e.ids for e in reference.encode_batch_fast(texts, add_special_tokens=False)]

    else:
        import tiktoken

        specials = set(entry.traits.special_tokens.values())
        ranks = {b: t for t, b in enumerate(entry.table.entries) if b and t not in specials}
        encoding = tiktoken.Encoding(
            "reference", pat_str=entry.pattern, mergeable_ranks=ranks, special_tokens={}
        )

        def encode(texts: list[str]) -> list[list[int]]:
            return [encoding.encode_ordinary(text) for text in texts]

    def engine(texts: list[str]) -> TokenBatch:
        try:
            return TokenBatch.join(encode(texts), _UINT32)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            raise ShardmillError(f"the tokenizer could not encode a document: {error}") from None

    return engine


def fast_engine(entry: CacheEntry) -> Engine:
    import fastokens

    if entry.pattern is not None and not np.diff(entry.table.offsets).all():
        tokenizer = fastokens.Tokenizer.from_json_str(_without_holes(entry))
    elif entry.traits.unmerged and (respelled := _with_plain_spaces(entry)):
        tokenizer = fastokens.Tokenizer.from_json_str(respelled)
    else:
        tokenizer = fastokens.Tokenizer.from_file(str(entry.engine_json))

    def engine(texts: list[str]) -> TokenBatch:
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return TokenBatch(np.frombuffer(ids, _UINT32), np.frombuffer(offsets, "<i8"))

    return engine


def _without_holes(entry: CacheEntry) -> str:
    """fastokens refuses unused ids, which cl100k and o200k have. Name them as no text can."""
    spec = json.loads(entry.engine_json.read_bytes())
    vocab, never_utf8 = spec["model"]["vocab"], BYTE_ALPHABET[0xFF] * 8
    for token in set(range(entry.traits.vocab_size)).difference(vocab.values()):
        vocab[f"{never_utf8}{token}"] = token
    return json.dumps(spec)


def _with_plain_spaces(entry: CacheEntry) -> str | None:
    """A vocabulary in Llama-2's layout, with a space for each ▁. None for any other.

    fastokens cuts text between bytes that no token joins, and caches the pieces. ▁ begins with the
    same byte as dashes and curly quotes, which hides most of those cuts.
    """
    spec = json.loads(entry.engine_json.read_bytes())
    model, stages = spec["model"], (spec.get("normalizer") or {}).get("normalizers", [])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    added = "".join(token["content"] for token in spec.get("added_tokens") or [])
    if (
        spec.get("pre_tokenizer")
        or stages[-1:] != [replace]
        or "▁" not in model["vocab"]
        or "▁" in added
        or " " in "".join([added, *model["vocab"]])
    ):
        return None
    stages[-1] = replace | {"pattern": {"String": "▁"}, "content": " "}
    model["vocab"] = {name.replace("▁", " "): token for name, token in model["vocab"].items()}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[name.replace("▁", " ") for name in pair] for pair in pairs]
    return json.dumps(spec)


def _with_fallback(fast: Engine, reference: Engine, unmerged: list[str]) -> Engine:
    """Leave to the reference the few texts that the fast engine is known to get wrong.

    It may take text that spells an unmerged token for that token. And under a split pattern that
    it has no code of its own for, such as cl100k's, it takes U+180E for white space.
    """
    spellings = (re.escape(name.lstrip("▁") or name).replace("▁", "[ ▁]") for name in unmerged)
    spells_one = re.compile("|".join(spellings)).search

    def engine(texts: list[str]) -> TokenBatch:
        batch = fast(texts)
        risky = [n for n, t in enumerate(texts) if "\u180e" in t or (unmerged and spells_one(t))]
        return batch.replaced({n: reference([texts[n]]).tokens for n in risky}) if risky else batch

    return engine


class CheckedEngine:
    """The fast engine where it passes the probe, sampled against the reference as it runs."""

    def __init__(self, entry: CacheEntry, *, allow_fast: bool) -> None:
        self._reference = reference_engine(entry)
        self._fast: Engine | None = None
        self._until_sample = 0
        reason = self._try_fast(entry) if allow_fast else None
        self.note = reason and f"using the reference engine, not the fast one: {reason}"

    def __call__(self, texts: list[str]) -> TokenBatch:
        if self._fast is None or not texts:
            return self._reference(texts)
        try:
            batch = self._fast(texts)
        except ValueError:  # past a limit of its own, such as its regex engine's
            return self._reference(texts)
        self._until_sample -= len(batch.tokens)
        if self._until_sample <= 0:
            self._until_sample = _TOKENS_BETWEEN_SAMPLES
            self._check_sample(self._fast, texts, batch)
        return batch

    def _try_fast(self, entry: CacheEntry) -> str | None:
        """Returns why the fast engine cannot be used, if it cannot."""
        if (longest := np.diff(entry.table.offsets).max()) > _LONGEST_FAST_TOKEN:
            return f"a token has {longest:,} bytes"
        names = [*entry.traits.special_tokens, *entry.traits.added_tokens]
        names = names[:40] + names[40:][-40:]
        probe = [*PROBE, *names, *(f"a{name}b {name} c\n{name}{name}" for name in names)]
        try:
            fast = _with_fallback(fast_engine(entry), self._reference, entry.traits.unmerged)
            got, expected = fast(probe), self._reference(probe)
        except ImportError:
            return "fastokens is not installed"
        except ValueError as error:
            return f"it does not support this tokenizer ({str(error)[:80]})"
        if not all(np.array_equal(got[n], expected[n]) for n in range(len(probe))):
            return "its tokens differ from the reference's on the probe texts"
        self._fast = fast
        return None

    def _check_sample(self, fast: Engine, texts: list[str], batch: TokenBatch) -> None:
        index = len(batch.tokens) % len(texts)
        text = texts[index][:_SAMPLE_CHARACTERS]
        got = batch[index] if text == texts[index] else fast([text]).tokens
        if not np.array_equal(got, self._reference([text]).tokens):
            raise ShardmillError(
                "the fast engine differs from the reference on the text that begins "
                f"{text[:60]!r}. Start again with {named('engine', 'reference')} "
                f"{named('overwrite', True)}"
            )


def cut_long_runs(text: str) -> list[str]:
    """The text in pieces, cut after every `MAX_RUN` characters of a longer run."""
    block = MAX_RUN // 2  # every long run covers a whole block, and most texts have no such block
    if not any(text[at : at + block].isspace() for at in range(0, len(text), block)):
        return [text]
    runs = _LONG_RUN.finditer(text)
    cuts = [cut for run in runs for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
    return [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]
