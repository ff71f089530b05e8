"""What the first and last tokens of some shards show of their vocabulary and delimiters."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.documents import Delimiters
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.identity import Hints
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, load_tokenizer

_LEAST_AGREEMENT = 0.95  # of pairs of tokens, under the right vocabulary
_FEWEST_PAIRS = 100
_SAMPLE_TOKENS = 1 << 18
_MAX_SAMPLE_TOKENS = 1 << 24  # for a delimiter, when the first documents are whole books
_SAMPLE_DOCUMENTS = 64
_WINDOWS, _WINDOW_TOKENS = 4, 2048
_EDGE_TOKENS = 2  # beside a cut, tokens may rightly differ


@dataclass(frozen=True)
class KnownVocab:
    """A popular vocabulary, which shards that name none may be in."""

    label: str
    spec: str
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
    """The first and last tokens of shards that do not describe themselves."""

    def __init__(self, shards: ShardSet) -> None:
        self.shards, self._tokens = shards, shards.tokens
        self._head = self._tokens.read(0, min(_SAMPLE_TOKENS, len(self._tokens)))
        self._tail = self._tokens.read(len(self._tokens) - len(self._head), len(self._tokens))
        self.largest = int(max(self._head.max(), self._tail.max()))

    @property
    def where_largest(self) -> str:
        found, position = np.flatnonzero(self._head == self.largest), 0
        if not len(found):
            found = np.flatnonzero(self._tail == self.largest)
            position = len(self._tokens) - len(self._tail)
        return f"id {self.largest:,} ({self.shards.describe(position + int(found[0]))})"

    @cached_property
    def likely(self) -> KnownVocab | None:
        """The smallest well-known vocabulary that fits the ids and whose delimiter occurs."""
        fitting = [vocab for vocab in _KNOWN_VOCABS if self.largest < vocab.vocab_size]
        present = set(self._present([token for vocab in fitting for token in vocab.delimiters]))
        return next((vocab for vocab in fitting if present.intersection(vocab.delimiters)), None)

    def advice(self, hints: Hints) -> str:
        """Return a clause that suggests a tokenizer, to end a message with, or else ""."""
        if (likely := self.likely) is None:
            return ""
        seen = self._present(likely.delimiters)[0]
        setting = hints.named("tokenizer", likely.spec)
        return f": id {seen} suggests {likely.label}, which is {setting}"

    def could_be(self, vocabulary: Vocabulary) -> bool:
        """Whether ids that never show a built-in vocabulary's delimiter are its ids even so."""
        fills_it = self.largest > 0.98 * (vocabulary.vocab_size or 0)
        if fills_it and np.unique(self._head, return_counts=True)[1].max() < len(self._head) / 100:
            return True  # random ids, as for a benchmark: every language has a commoner token
        try:
            pairs, kept = _pairs_kept(self.shards, load_tokenizer(vocabulary.name))
        except ShardmillError:  # it cannot be downloaded
            return fills_it
        return self.largest > 256 and kept >= _LEAST_AGREEMENT * pairs

    def delimiters(
        self, candidates: list[int] | None, bos_id: int | None, is_given: bool
    ) -> Delimiters | None:
        """Which of the candidates separate documents. `bos_id` is one that is known to be a BOS.

        None if the sample holds none of them, unless an index makes up for one that is not given.
        """
        if not self.shards.has_index:
            present = self._present(candidates or [])
            return self._by_scan(present, bos_id) if present else None
        found = self._by_index(candidates)
        if not (present := self._present(candidates or [])):
            return None if is_given else found
        is_aligned = found.side != "none"
        share, is_uniform = self.packing(found.delimiter if is_aligned else present[0])
        is_packed = (is_uniform and not self.shards.has_mask) or (is_given and not is_aligned)
        if share and (is_packed or (is_given and share > 0.5)):
            return replace(
                found if is_aligned else self._by_scan(present, bos_id), override_index=True
            )
        return self._by_scan(present, bos_id) if is_given and not is_aligned else found

    def packing(self, delimiter: int | None) -> tuple[float, bool]:
        """Signs that an index lists packed rows, and not documents.

        They are the share of its entries in which text goes on after a delimiter, and whether the
        entries are nearly all of one length. The last row of a file, or of a merged part, is short.
        """
        head = self._head[: next(filter(None, self.shards.edges))]
        starts = np.union1d(self.shards.indexed_starts(0, len(head)), [0])
        is_delimiter = head == delimiter
        # Those that end a run of them, as padding does, with more after them.
        found = np.flatnonzero(is_delimiter[:-1] & ~is_delimiter[1:])
        inner = found[~np.isin(found, starts) & ~np.isin(found + 1, starts)]
        entries = np.unique(starts.searchsorted(inner, "right"))
        alike = np.unique(np.diff(starts), return_counts=True)[1].max(initial=0)
        return len(entries) / len(starts), bool(alike >= max(2, 0.8 * (len(starts) - 1)))

    def _by_index(self, candidates: list[int] | None) -> Delimiters:
        """The candidates that most of the first documents begin with, and end with."""
        shard = next(shard for shard in self.shards.shards if shard.tokens)
        assert shard.index is not None
        count = min(shard.index.documents, _SAMPLE_DOCUMENTS + 1)
        edges = shard.index.read(0, count)
        if count == shard.index.documents:
            edges = np.append(edges, shard.tokens)
        edges = np.unique(edges.clip(0, shard.tokens))
        # A document of one token cannot show on which side that token stands.
        is_long = np.diff(edges) > 1

        def shared(positions: np.ndarray) -> int | None:
            tokens = self._tokens.gather(positions, np.ones_like(positions)).tolist()
            for token, count in Counter(tokens).most_common(1):
                if candidates is not None and token in candidates and count > len(tokens) / 2:
                    return token
                # With no vocabulary, it takes many documents to tell a delimiter from a full stop.
                if candidates is None and count == len(tokens) >= 16:
                    return token
            return None

        return Delimiters(shared(edges[:-1][is_long]), shared(edges[1:][is_long] - 1))

    def _by_scan(self, present: list[int], bos_id: int | None) -> Delimiters:
        """From how the candidates stand to each other, and to the ends of the stream."""
        head, delimiter, format = self._head, present[0], FORMATS[self.shards.format]
        for closing, opening in itertools.permutations(present, 2):
            followers = head[1:][head[:-1] == closing]
            if np.mean(followers == opening) > 0.5 if len(followers) else head[0] == opening:
                return Delimiters(opening, closing)
        has_bos = bos_id is not None and bos_id in head
        usual_side = "before" if has_bos else format.delimiter_side
        # llm.c's layout has the delimiter first, though a shard may well end on one.
        is_numbered = re.search(r"_(train|val)_\d{6}\.", self.shards.shards[0].name)
        if format.name == "llmc" or (format.name == "npy" and is_numbered):
            return Delimiters.on_side(usual_side, delimiter)
        is_first, is_last = head[0] == delimiter, int(self._tail[-1]) == delimiter
        inner = np.flatnonzero(head[1:-1] == delimiter) + 1
        is_paired = (head[inner - 1] == delimiter) ^ (head[inner + 1] == delimiter)
        if np.all(is_paired) and (len(inner) > 8 or (is_first and is_last)):
            return Delimiters(delimiter, delimiter)
        side = usual_side if is_first == is_last else "before" if is_first else "after"
        return Delimiters.on_side(side, delimiter)

    def _present(self, tokens: Sequence[int]) -> list[int]:
        """Those that occur in the head, which is made longer if it holds none."""
        is_short = len(self._head) == _SAMPLE_TOKENS
        if is_short and tokens and not any(token in self._head for token in tokens):
            self._head = self._tokens.read(0, min(_MAX_SAMPLE_TOKENS, len(self._tokens)))
        return [token for token in tokens if token in self._head]


def disagreement(shards: ShardSet, source: Tokenizer) -> str | None:
    """Say how a sample of the shards shows that this tokenizer did not make them, if it does."""
    pairs, kept = _pairs_kept(shards, source)
    if pairs < _FEWEST_PAIRS or kept >= _LEAST_AGREEMENT * pairs:
        return None
    return (
        f"{shards.path} does not look like {source.name}'s tokens: only {kept / pairs:.0%} of "
        "a sample comes back when decoded and encoded"
    )


def _pairs_kept(shards: ShardSet, source: Tokenizer) -> tuple[int, int]:
    """How many pairs of neighbouring tokens were looked at, and how many of them came back.

    Under a wrong vocabulary, ids decode to text that it would have cut in other places.
    """
    source = load_tokenizer(source, engine="reference")
    length, pairs, kept = shards.edges[-1], 0, 0
    for start in range(0, length, max(length // _WINDOWS, _WINDOW_TOKENS)):
        window = shards.tokens.read(start, min(start + _WINDOW_TOKENS, length)).astype(np.int64)
        is_text = (window >= 0) & (window < source.vocab_size)
        is_text &= ~np.isin(window, list(source.special_tokens.values()))
        edges = np.flatnonzero(np.diff(is_text, prepend=False, append=False))
        for run in np.split(window, edges)[1::2]:
            if inner := run[_EDGE_TOKENS:-_EDGE_TOKENS].tolist():
                before = Counter(itertools.pairwise(inner))
                after = Counter(itertools.pairwise(source.encode(source.decode(run)).tolist()))
                pairs, kept = pairs + before.total(), kept + (before & after).total()
    return pairs, kept
