"""Builds the tables of our BPE engine, and runs its loops on a batch of texts."""

import threading

import numpy as np

from shardmill.tokenizer.bpe import kernels
from shardmill.tokenizer.bpe.rules import NO_RANK, Rules
from shardmill.tokenizer.definition import SPACE_MARK
from shardmill.tokenizer.token_batch import TokenBatch

_SPARE = bytes(kernels.KEY_BYTES + 1)


class _Cache(threading.local):
    """The tokens of recent pieces, in 16 MB. The loops hold no lock, so each thread has its own."""

    def __init__(self) -> None:
        memory = np.zeros((64 << kernels.CACHE_BITS) + 64, np.uint8)
        start = -memory.ctypes.data % 64
        rows = memory[start : start - 64].reshape(-1, 64)
        self.keys, self.values = rows.view(np.uint64), rows.view(np.uint32)


class BpeEngine:
    """Encodes texts to the tokens that `tokenizers` gives, if none spells an added token."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._cache = rules, _Cache()
        self._made = rules.merges[:, 2].astype(np.uint32)
        self._has_phrases = bool(rules.first_stage < len(rules.merges))
        self._pairs = np.full(_power_of_two(3 * len(rules.merges)), NO_RANK, np.uint64)
        kernels.add_merges(rules.merges, self._pairs)
        if self._has_phrases:
            # The merges inside a token happen in the same order in every context. So the tokens of
            # a text can only join where they stand side by side in the spelling of some token.
            edges = rules.spelling_edges.copy()
            tokens = self._first_stage(rules.spellings.tobytes() + _SPARE, edges, is_text=False)
            links = edges[-1] - np.count_nonzero(np.diff(edges))
            self._links = np.zeros(_power_of_two(4 * links), np.uint8)
            kernels.add_links(tokens[: edges[-1]], self._links)

    def __call__(self, texts: list[str]) -> TokenBatch:
        if len(self._rules.leading_spaces):
            texts = list(map(self._with_plain_spaces, texts))
        encoded = [text.encode() for text in texts]
        edges = np.cumsum([0, *map(len, encoded)])
        tokens = self._first_stage(b"".join([*encoded, _SPARE]), edges, is_text=True)
        if self._has_phrases:
            room = _room_to_merge(edges)
            kernels.encode_phrases(tokens, edges, self._links, self._pairs, self._made, *room)
        return TokenBatch(tokens[: edges[-1]], edges)

    def _with_plain_spaces(self, text: str) -> str:
        """Add SentencePiece's leading space, and read ▁ as a space, as it does."""
        usual, before_space, before_mark = self._rules.leading_spaces.tolist()
        count = {"": 0, " ": before_space, SPACE_MARK: before_mark}.get(text[:1], usual)
        return " " * count + text.replace(SPACE_MARK, " ")

    def _first_stage(self, data: bytes, edges: np.ndarray, is_text: bool) -> np.ndarray:
        """Return an array that starts with the first-stage tokens, and change `edges` to theirs."""
        rules, cache, text = self._rules, self._cache, np.frombuffer(data, np.uint8)
        begins, tokens = np.empty(len(text), np.uint8), np.empty(len(text), np.uint32)
        kernels.mark_pieces(text, rules.joins, begins)
        begins[edges] = kernels.WALL
        if is_text and len(rules.kinds):
            kernels.mark_numbers(text, edges, rules.kinds, rules.groups_from_right, begins)
        starts = np.flatnonzero(begins[: edges[-1] + 1] != 0).view(np.uint64)
        kernels.encode_pieces(
            text, edges, begins, starts,
            rules.byte_ids, rules.character_ids,
            self._pairs, self._made[: rules.first_stage], *_room_to_merge(edges),
            cache.keys, cache.values, self._has_phrases, tokens,
        )  # fmt: skip
        return tokens


def _room_to_merge(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a tree and spans for the longest text. Only the part that is used takes memory."""
    longest = np.diff(edges).max(initial=0)
    return np.empty(2 * longest, np.uint64), np.empty(longest, np.uint32)


def _power_of_two(least: int) -> int:
    return 1 << int(least).bit_length()
