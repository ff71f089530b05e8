"""What a look at the tokens tells of shards that do not describe themselves."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.shards.delimiters import Delimiters, marks_by_index, marks_by_scan
from shardmill.shards.shard_set import ShardSet

_FIRST_LOOK = 1 << 18
_LONGEST_LOOK = 1 << 24  # for a delimiter, when the first documents are whole books
_DOCUMENTS_LOOKED_AT = 64


@dataclass(frozen=True)
class KnownVocab:
    label: str
    spec: str
    vocab_size: int
    delimiters: tuple[int, ...]
    bos_id: int | None = None


_SUSPECTS = (
    KnownVocab("GPT-2", "gpt2", 50_257, (50_256,)),
    KnownVocab("OLMo", "allenai/gpt-neox-olmo-dolma-v1_5", 50_280, (50_279,)),
    KnownVocab("OLMo-2", "allenai/dolma2-tokenizer", 100_278, (100_257,)),
    KnownVocab("Llama-3", "llama3", 128_256, (128_000, 128_001), bos_id=128_000),
    KnownVocab("o200k", "o200k_base", 200_019, (199_999,)),
)


class Sample:
    def __init__(self, shards: ShardSet) -> None:
        self.shards, self._tokens = shards, shards.tokens
        self._head = self._look(_FIRST_LOOK)
        self._tail = self._tokens.read(max(len(self._tokens) - _FIRST_LOOK, 0), len(self._tokens))
        self.largest = int(max(self._head.max(), self._tail.max()))

    @property
    def largest_in_place(self) -> str:
        found, position = np.flatnonzero(self._head == self.largest), 0
        if not len(found):
            found = np.flatnonzero(self._tail == self.largest)
            position = len(self._tokens) - len(self._tail)
        return f"id {self.largest:,} ({self.shards.describe(position + int(found[0]))})"

    @cached_property
    def likely(self) -> KnownVocab | None:
        """The smallest well-known vocabulary that fits the ids and whose delimiter occurs."""
        fitting = [suspect for suspect in _SUSPECTS if self.largest < suspect.vocab_size]
        look = self._until_any([token for suspect in fitting for token in suspect.delimiters])
        return next((s for s in fitting if _holds_any(look, s.delimiters)), None)

    def advice(self, flag: str) -> str:
        """The end of a sentence that names `flag`."""
        if (likely := self.likely) is None:
            return ""
        seen = next(token for token in likely.delimiters if np.any(self._head == token))
        return f": id {seen} suggests {likely.label}, which is {flag} {likely.spec}"

    def delimiters(self, candidates: list[int] | None, bos_id: int | None) -> Delimiters | None:
        """Which of the candidates part documents. `bos_id` is one that is known to be a BOS."""
        if self.shards.has_index:
            return marks_by_index(*self._ends_of_documents(), candidates)
        look = self._until_any(candidates or [])
        # llm.c's layout has the delimiter first, though a shard may well end on one.
        is_numbered = re.search(r"_(train|val)_\d{6}\.", self.shards.shards[0].name)
        is_fixed = self.shards.format == "llmc" or (
            self.shards.format == "npy" and bool(is_numbered)
        )
        is_bos = bos_id is not None and bool(np.any(look == bos_id))
        usual = "before" if is_bos or self.shards.format in ("llmc", "npy") else "after"
        return marks_by_scan(look, int(self._tail[-1]), candidates or [], usual, is_fixed)

    def _ends_of_documents(self) -> tuple[np.ndarray, np.ndarray]:
        shard = next(shard for shard in self.shards.shards if shard.tokens)
        assert shard.index is not None
        count = min(shard.index.documents, _DOCUMENTS_LOOKED_AT + 1)
        edges = shard.index.read(0, count)
        if count == shard.index.documents:
            edges = np.append(edges, shard.tokens)
        edges = np.unique(edges.clip(0, shard.tokens))
        # A document of one token cannot show on which side that token stands.
        is_telling = np.diff(edges) > 1
        firsts, lasts = edges[:-1][is_telling], edges[1:][is_telling] - 1
        return self._tokens.take(firsts), self._tokens.take(lasts)

    def _until_any(self, tokens: list[int]) -> np.ndarray:
        if tokens and len(self._head) == _FIRST_LOOK and not _holds_any(self._head, tokens):
            self._head = self._look(_LONGEST_LOOK)
        return self._head

    def _look(self, length: int) -> np.ndarray:
        return self._tokens.read(0, min(length, len(self._tokens)))


def _holds_any(look: np.ndarray, tokens: tuple[int, ...] | list[int]) -> bool:
    return any(np.any(look == token) for token in tokens)
