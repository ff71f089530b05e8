"""Samples the tokens of shards that do not name their vocabulary, to tell which it may be."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.identity import Hints
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, load_tokenizer

_SAMPLE_TOKENS = 1 << 18
_MAX_SAMPLE_TOKENS = 1 << 24  # how far to look for a delimiter: a document may be a whole book

# The round trip decodes a few windows of tokens and encodes them again.
_WINDOWS, _WINDOW_TOKENS = 4, 2048
_EDGE_TOKENS = 2  # left out at each end, where even the right tokenizer may give other tokens
_LEAST_AGREEMENT = 0.95  # the share of token pairs that the right tokenizer gives back
_FEWEST_PAIRS = 100  # fewer prove nothing


@dataclass(frozen=True)
class KnownVocab:
    """A popular vocabulary, which shards may be in without saying so."""

    label: str  # what messages call it
    spec: str  # what `load_tokenizer` takes
    vocab_size: int
    delimiters: tuple[int, ...]
    bos_id: int | None = None


_KNOWN_VOCABS = (
    KnownVocab("GPT-2", "gpt2", 50_257, (50_256,)),
    KnownVocab("OLMo", "allenai/gpt-neox-olmo-dolma-v1_5", 50_280, (50_279,)),
    KnownVocab("OLMo-2", "allenai/dolma2-tokenizer", 100_278, (100_257,)),
    KnownVocab("Llama-3", "llama3", 128_256, (128_000, 128_001), bos_id=128_000),
    KnownVocab("o200k", "o200k_base", 200_019, (199_999,)),
)


class TokenSample:
    """The first tokens (`head`) and the last (`tail`) of some shards."""

    def __init__(self, shards: ShardSet) -> None:
        self.shards = shards
        length = len(shards.tokens)
        self.head = shards.tokens.read(0, min(_SAMPLE_TOKENS, length))
        self.tail = shards.tokens.read(length - len(self.head), length)
        self.largest = int(max(self.head.max(), self.tail.max()))

    def describe_largest(self) -> str:
        """Return the largest id and where it lies, for a message."""
        offsets, first = np.flatnonzero(self.head == self.largest), 0
        if not len(offsets):
            offsets = np.flatnonzero(self.tail == self.largest)
            first = len(self.shards.tokens) - len(self.tail)
        return f"id {self.largest:,} ({self.shards.describe(first + int(offsets[0]))})"

    @cached_property
    def likely(self) -> KnownVocab | None:
        """The smallest popular vocabulary that holds all the ids and whose delimiter occurs."""
        fitting = [vocab for vocab in _KNOWN_VOCABS if self.largest < vocab.vocab_size]
        present = set(self.present([token for vocab in fitting for token in vocab.delimiters]))
        return next((vocab for vocab in fitting if present.intersection(vocab.delimiters)), None)

    def advice(self, hints: Hints) -> str:
        """Return a clause that suggests the likely tokenizer, to end a message with, or else ""."""
        if (likely := self.likely) is None:
            return ""
        seen = self.present(likely.delimiters)[0]
        setting = hints.named("tokenizer", likely.spec)
        return f": id {seen} suggests {likely.label}, which is {setting}"

    def could_be(self, vocabulary: Vocabulary) -> bool:
        """Whether the ids fit a built-in vocabulary, although its delimiter never occurs."""
        reaches_the_top = self.largest > 0.98 * (vocabulary.vocab_size or 0)
        if reaches_the_top:
            commonest = np.unique(self.head, return_counts=True)[1].max()
            if commonest < len(self.head) / 100:
                return True  # random ids, as for a benchmark: in real text some token is commoner
        try:
            pairs, kept = _round_trip(self.shards, load_tokenizer(vocabulary.name))
        except ShardmillError:  # the tokenizer cannot be downloaded
            return reaches_the_top
        return self.largest > 256 and kept >= _LEAST_AGREEMENT * pairs

    def present(self, tokens: Sequence[int]) -> list[int]:
        """Return those of `tokens` that occur in the head. If none does, lengthen the head once."""
        can_grow = len(self.head) == _SAMPLE_TOKENS
        if can_grow and tokens and not any(token in self.head for token in tokens):
            stream = self.shards.tokens
            self.head = stream.read(0, min(_MAX_SAMPLE_TOKENS, len(stream)))
        return [token for token in tokens if token in self.head]


def disagreement(shards: ShardSet, tokenizer: Tokenizer) -> str | None:
    """Return a message if a sample shows that `tokenizer` did not make the shards, or else None."""
    pairs, kept = _round_trip(shards, tokenizer)
    if pairs < _FEWEST_PAIRS or kept >= _LEAST_AGREEMENT * pairs:
        return None
    return (
        f"{shards.path} does not look like {tokenizer.name}'s tokens: only {kept / pairs:.0%} of "
        "a sample comes back when decoded and encoded"
    )


def _round_trip(shards: ShardSet, tokenizer: Tokenizer) -> tuple[int, int]:
    """Decode and encode a sample. Return how many token pairs it had, and how many came back.

    The wrong tokenizer decodes the ids to text that it would itself cut in other places.
    """
    tokenizer = load_tokenizer(tokenizer, engine="reference")
    length = shards.edges[-1]
    pairs = kept = 0
    for start in range(0, length, max(length // _WINDOWS, _WINDOW_TOKENS)):
        window = shards.tokens.read(start, min(start + _WINDOW_TOKENS, length)).astype(np.int64)
        is_text = (window >= 0) & (window < tokenizer.vocab_size)
        is_text &= ~np.isin(window, list(tokenizer.special_tokens.values()))
        edges = np.flatnonzero(np.diff(is_text, prepend=False, append=False))
        for run in np.split(window, edges)[1::2]:  # each stretch of text between special tokens
            if inner := run[_EDGE_TOKENS:-_EDGE_TOKENS].tolist():
                before = Counter(itertools.pairwise(inner))
                again = tokenizer.encode(tokenizer.decode(run)).tolist()
                after = Counter(itertools.pairwise(again))
                pairs += before.total()
                kept += (before & after).total()
    return pairs, kept
