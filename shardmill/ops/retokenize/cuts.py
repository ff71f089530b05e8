"""Where a stream with no documents can be cut, so that its parts encode as the whole would."""

import numpy as np

from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer

_SEARCH_TOKENS = 2048
_CONTEXT_TOKENS = 64


def safe_cut(shards: ShardSet, source: Tokenizer, target: Tokenizer, position: int) -> int:
    """The first good cut from `position` on. Neighbouring tasks each work it out, and agree."""
    length = shards.edges[-1]
    if position in (0, length):
        return position
    first = max(position - _CONTEXT_TOKENS, 0)
    ids = shards.tokens.read(first, min(position + _SEARCH_TOKENS + _CONTEXT_TOKENS, length))
    # An id outside the vocabulary is reported by whichever task comes to decode it.
    spelled = [source.token_bytes(t) if 0 <= t < source.vocab_size else b"" for t in ids.tolist()]
    between_characters = [
        cut
        for cut in range(position, min(position + _SEARCH_TOKENS, length))
        if not b"\x80" <= spelled[cut - first][:1] <= b"\xbf"
    ]

    def changes_nothing(cut: int) -> bool:
        at = cut - first
        sides = spelled[max(at - _CONTEXT_TOKENS, 0) : at], spelled[at : at + _CONTEXT_TOKENS]
        left, right = (b"".join(side).decode(errors="ignore") for side in sides)
        batch = target.encode_batch([left, right, left + right], continued=(0, 1, 2))
        return np.array_equal(batch.tokens[: batch.offsets[2]], batch[2])

    end_of_val = shards.only("val").edges[-1]
    for cut in between_characters:
        if cut == end_of_val or (spelled[cut - first][:1].isspace() and changes_nothing(cut)):
            return cut
    if position + _SEARCH_TOKENS > length:
        return length
    # Text with no white space: a cut between characters keeps it whole, if not its tokens.
    return next(filter(changes_nothing, between_characters), [*between_characters, position][0])
