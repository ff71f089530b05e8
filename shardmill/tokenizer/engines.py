"""The reference engine, which defines right, and the fast one that it keeps honest."""

import json
import re
from collections.abc import Callable

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.tokenizer.analysis import load_tokenizers
from shardmill.tokenizer.batch import TokenBatch
from shardmill.tokenizer.cache import Entry
from shardmill.tokenizer.probe import probe_with
from shardmill.tokenizer.ranks import BYTE_ALPHABET

Engine = Callable[[list[str]], TokenBatch]

_UINT32 = np.dtype("<u4")
_TOKENS_BETWEEN_SAMPLES = 1_000_000
_SAMPLE_CHARACTERS = 4000


def reference_engine(entry: Entry) -> Engine:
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


def fast_engine(entry: Entry) -> Engine:
    import fastokens

    if entry.pattern is not None and not np.diff(entry.table.offsets).all():
        tokenizer = fastokens.Tokenizer.from_json_str(_without_holes(entry))
    else:
        tokenizer = fastokens.Tokenizer.from_file(str(entry.engine_json))

    def engine(texts: list[str]) -> TokenBatch:
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return TokenBatch(np.frombuffer(ids, _UINT32), np.frombuffer(offsets, "<i8"))

    return engine


def _without_holes(entry: Entry) -> str:
    """fastokens refuses unused ids, which cl100k and o200k have. Name them as no text can."""
    spec = json.loads(entry.engine_json.read_bytes())
    vocab, never_utf8 = spec["model"]["vocab"], BYTE_ALPHABET[0xFF] * 8
    for token in set(range(entry.traits.vocab_size)).difference(vocab.values()):
        vocab[f"{never_utf8}{token}"] = token
    return json.dumps(spec)


def _around_known_faults(fast: Engine, reference: Engine, unmerged: list[str]) -> Engine:
    """Leave to the reference the few texts that the fast engine is known to get wrong.

    It may take text that spells an unmerged token for that token. And under a split pattern that
    it has no code of its own for, such as cl100k's, it takes U+180E for white space.
    """
    spellings = (re.escape(name.lstrip("▁") or name).replace("▁", "[ ▁]") for name in unmerged)
    spells_one = re.compile("|".join(spellings)).search

    def is_risky(text: str) -> bool:
        return "\u180e" in text or bool(unmerged and spells_one(text))

    def engine(texts: list[str]) -> TokenBatch:
        batch = fast(texts)
        if not (risky := [index for index, text in enumerate(texts) if is_risky(text)]):
            return batch
        tokens, exact = [batch[i] for i in range(len(batch))], reference([texts[i] for i in risky])
        for number, index in enumerate(risky):
            tokens[index] = exact[number]
        return TokenBatch.join(tokens, _UINT32)

    return engine


class GuardedEngine:
    """The fast engine where it passes the probe, sampled against the reference as it runs."""

    def __init__(self, entry: Entry, *, allow_fast: bool) -> None:
        self._reference = reference_engine(entry)
        self._fast: Engine | None = None
        self._until_sample = 0
        self.why_not_fast: str | None = None
        if allow_fast:
            self._try_fast(entry)

    @property
    def note(self) -> str | None:
        reason = self.why_not_fast
        return reason and f"using the reference engine, not the fast one: {reason}"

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

    def _try_fast(self, entry: Entry) -> None:
        probe = probe_with([*entry.traits.special_tokens, *entry.traits.added_tokens])
        try:
            fast = _around_known_faults(fast_engine(entry), self._reference, entry.traits.unmerged)
            got, expected = fast(probe), self._reference(probe)
        except ImportError:
            self.why_not_fast = "fastokens is not installed"
            return
        except ValueError as error:
            self.why_not_fast = f"it does not support this tokenizer ({str(error)[:80]})"
            return
        if all(np.array_equal(got[i], expected[i]) for i in range(len(probe))):
            self._fast = fast
        else:
            self.why_not_fast = "its tokens differ from the reference's on the probe texts"

    def _check_sample(self, fast: Engine, texts: list[str], batch: TokenBatch) -> None:
        index = len(batch.tokens) % len(texts)
        text = texts[index][:_SAMPLE_CHARACTERS]
        got = batch[index] if text == texts[index] else fast([text]).tokens
        if not np.array_equal(got, self._reference([text]).tokens):
            raise ShardmillError(
                f"the fast engine differs from the reference on the text that begins {text[:60]!r}."
                " Start again with --engine reference --overwrite"
            )
