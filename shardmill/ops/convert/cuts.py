"""Finds where to cut a stream with no documents, so that its pieces encode as the whole would."""

import numpy as np

from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer

_SEARCH_TOKENS = 2048  # how far to look for a cut
_CONTEXT_TOKENS = 64  # how much on each side of a cut is encoded to test it


def safe_cut(shards: ShardSet, source: Tokenizer, target: Tokenizer, position: int) -> int:
    """Return the first cut from `position` on that changes none of the target's tokens.

    It depends only on the tokens nearby, so two neighbouring tasks each work it out and agree.
    """
    length = shards.edges[-1]
    if position in (0, length):
        return position
    first = max(position - _CONTEXT_TOKENS, 0)
    ids = shards.tokens.read(first, min(position + _SEARCH_TOKENS + _CONTEXT_TOKENS, length))
    # An id outside the vocabulary is reported by whichever task comes to decode it.
    pieces = [source.token_bytes(t) if 0 <= t < source.vocab_size else b"" for t in ids.tolist()]

    def byte_after(cut: int) -> bytes:
        return pieces[cut - first][:1]

    def changes_nothing(cut: int) -> bool:
        at = cut - first
        left = b"".join(pieces[max(at - _CONTEXT_TOKENS, 0) : at]).decode(errors="ignore")
        right = b"".join(pieces[at : at + _CONTEXT_TOKENS]).decode(errors="ignore")
        batch = target.encode_batch([left, right, left + right], continued=(0, 1, 2))
        apart, together = batch.tokens[: batch.offsets[2]], batch[2]
        return np.array_equal(apart, together)

    between_characters = [
        cut
        for cut in range(position, min(position + _SEARCH_TOKENS, length))
        if not b"\x80" <= byte_after(cut) <= b"\xbf"  # such a byte continues a UTF-8 character
    ]
    end_of_val = shards.only("val").edges[-1]
    for cut in between_characters:
        if cut == end_of_val or (byte_after(cut).isspace() and changes_nothing(cut)):
            return cut
    if position + _SEARCH_TOKENS > length:
        return length
    # The text has no white space. Any cut between characters keeps it whole, if not its tokens.
    fallback = between_characters[0] if between_characters else position
    return next(filter(changes_nothing, between_characters), fallback)
