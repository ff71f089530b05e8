"""The two engines that encode text: the reference, and a fast one that is checked against it."""

import itertools
import json
import re
from collections.abc import Callable

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.tokenizer.analysis import load_with_tokenizers
from shardmill.tokenizer.cache import CacheEntry
from shardmill.tokenizer.definition import BYTE_ALPHABET
from shardmill.tokenizer.probe import PROBE
from shardmill.tokenizer.token_batch import TokenBatch

_UINT32 = np.dtype("<u4")
_TOKENS_BETWEEN_SAMPLES = 1_000_000
_SAMPLE_CHARACTERS = 4000
_LONGEST_FAST_TOKEN = 4096  # bytes. fastokens' load time is quadratic in a token's length

# Longer runs of white space are cut, because the reference engines panic on very long ones.
MAX_RUN = 100_000

# Unicode's White_Space, which is what the engines mean by \s.
_SPACE = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_LONG_RUN = re.compile(f"(?<!{_SPACE}){_SPACE}{{{MAX_RUN + 1},}}")


Engine = Callable[[list[str]], TokenBatch]


def reference_engine(entry: CacheEntry) -> Engine:
    """Return the engine that defines the tokens, which is tiktoken or `tokenizers`."""
    if entry.pattern is None:
        reference = load_with_tokenizers(entry.engine_json.read_bytes(), str(entry.engine_json))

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


def fast_engine(entry: CacheEntry) -> tuple[Engine, list[str]]:
    """Return an engine with no check of its results, and the tokens that a text must not spell.

    Our BPE engine knows no added tokens. fastokens may encode text that spells an unmerged token
    as that token.
    """
    if rules := entry.bpe_rules():
        from shardmill.tokenizer.bpe.engine import BpeEngine  # here, so that others skip numba

        return BpeEngine(rules), list(entry.traits.added_tokens)
    return _fastokens(entry), entry.traits.unmerged


def _fastokens(entry: CacheEntry) -> Engine:
    import fastokens

    has_unused_ids = not np.diff(entry.table.offsets).all()
    if entry.pattern is not None and has_unused_ids:
        tokenizer = fastokens.Tokenizer.from_json_str(_with_unused_ids_filled(entry))
    else:
        tokenizer = fastokens.Tokenizer.from_file(str(entry.engine_json))

    def engine(texts: list[str]) -> TokenBatch:
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return TokenBatch(np.frombuffer(ids, _UINT32), np.frombuffer(offsets, "<i8"))

    return engine


def _with_unused_ids_filled(entry: CacheEntry) -> str:
    """Give unused ids names that no text has. cl100k and o200k have some, and fastokens refuses."""
    spec = json.loads(entry.engine_json.read_bytes())
    vocab, never_utf8 = spec["model"]["vocab"], BYTE_ALPHABET[0xFF] * 8
    for token in set(range(entry.traits.vocab_size)).difference(vocab.values()):
        vocab[f"{never_utf8}{token}"] = token
    return json.dumps(spec)


def _with_fallback(fast: Engine, reference: Engine, names: list[str]) -> Engine:
    """Return an engine that uses the reference for the few texts that the fast one gets wrong.

    Those are the texts that spell one of `names`, or hold U+180E. With a split pattern that it has
    no special code for, such as cl100k's, fastokens treats that as white space.
    """
    spellings = (re.escape(name.lstrip("▁") or name).replace("▁", "[ ▁]") for name in names)
    spells_one = re.compile("|".join(spellings)).search

    def engine(texts: list[str]) -> TokenBatch:
        batch = fast(texts)
        risky = [n for n, t in enumerate(texts) if "\u180e" in t or (names and spells_one(t))]
        return batch.replaced({n: reference([texts[n]]).tokens for n in risky}) if risky else batch

    return engine


class CheckedEngine:
    """Encodes with the fast engine if it passes the probe, and checks samples of its results.

    `note` says why the fast engine is not used, if it was allowed but failed.
    """

    def __init__(self, entry: CacheEntry, *, allow_fast: bool) -> None:
        self._reference = reference_engine(entry)
        self._fast: Engine | None = None
        self._until_sample = 0
        reason = self._try_fast(entry) if allow_fast else None
        self.note = f"using the reference engine, not the fast one: {reason}" if reason else None

    def __call__(self, texts: list[str]) -> TokenBatch:
        if self._fast is None or not texts:
            return self._reference(texts)
        try:
            batch = self._fast(texts)
        except ValueError:  # the text exceeds a limit of fastokens, such as its regex engine's
            return self._reference(texts)
        self._until_sample -= len(batch.tokens)
        if self._until_sample <= 0:
            self._until_sample = _TOKENS_BETWEEN_SAMPLES
            self._check_sample(self._fast, texts, batch)
        return batch

    def _try_fast(self, entry: CacheEntry) -> str | None:
        """Start the fast engine and probe it. Return the reason if it cannot be used."""
        if (longest := np.diff(entry.table.offsets).max()) > _LONGEST_FAST_TOKEN:
            return f"a token has {longest:,} bytes"
        names = [*entry.traits.special_tokens, *entry.traits.added_tokens]
        if len(names) > 80:
            names = names[:40] + names[-40:]
        probe = [*PROBE, *names, *(f"a{name}b {name} c\n{name}{name}" for name in names)]
        try:
            unchecked, avoided = fast_engine(entry)
            fast = _with_fallback(unchecked, self._reference, avoided)
            got, expected = fast(probe), self._reference(probe)
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed"
        except ImportError as error:  # as when numba does not know this NumPy
            return str(error)
        except ValueError as error:
            return f"it does not support this tokenizer ({str(error)[:80]})"
        if not all(np.array_equal(got[n], expected[n]) for n in range(len(probe))):
            return "its tokens differ from the reference's on the probe texts"
        self._fast = fast
        return None

    def _check_sample(self, fast: Engine, texts: list[str], batch: TokenBatch) -> None:
        """Encode the start of one text with the reference too, and stop if the tokens differ."""
        index = len(batch.tokens) % len(texts)
        text = texts[index][:_SAMPLE_CHARACTERS]
        got = batch[index] if text == texts[index] else fast([text]).tokens
        if not np.array_equal(got, self._reference([text]).tokens):
            raise ShardmillError(
                "the fast engine differs from the reference on the text that begins "
                f"{text[:60]!r}. Start again with {named('engine', 'reference')} and "
                f"{named('overwrite', True)}"
            )


def cut_long_runs(text: str) -> list[str]:
    """Cut a text after every `MAX_RUN` characters of a longer run of white space."""
    # A quick test first: every long run fills at least one of these windows.
    window = MAX_RUN // 2
    if not any(text[at : at + window].isspace() for at in range(0, len(text), window)):
        return [text]
    runs = _LONG_RUN.finditer(text)
    cuts = [cut for run in runs for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
    return [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]
