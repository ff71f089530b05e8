"""Checks whether two tokenizers with the same vocabulary also split text in the same way.

Comparing their files would not do, since each library writes the same rules differently.
"""

import itertools
import random

from shardmill.tokenizer.analysis import load_with_tokenizers
from shardmill.tokenizer.probe import PROBE
from shardmill.tokenizer.tokenizer import Tokenizer

# One of each kind of character that split patterns tell apart.
_KINDS = ["the", "The", "'s", "1", "2024", " ", "  ", "\n", "\t", ".", "/", "_", "e\u0301", "日"]
_SAMPLED_TOKENS = 20_000


def text_split_differently(first: Tokenizer, second: Tokenizer) -> str | None:
    """Return the start of a probe text for which the two give different tokens, or None."""
    files = [tokenizer.cache_entry.engine_json.read_bytes() for tokenizer in (first, second)]
    if files[0] == files[1]:
        return None
    texts = [*probe_texts(first), *first.traits.added_tokens, *second.traits.added_tokens]
    ours, theirs = (
        load_with_tokenizers(file, first.name).encode_batch_fast(texts, add_special_tokens=False)
        for file in files
    )
    pairs = zip(texts, ours, theirs, strict=True)
    return next((text[:40] for text, one, other in pairs if one.ids != other.ids), None)


def probe_texts(tokenizer: Tokenizer) -> list[str]:
    """Return texts that test the split pattern, and random runs of tokens that test the merges."""
    rules = list(map("".join, itertools.product(_KINDS, repeat=3)))
    ids = tokenizer.byte_lengths.nonzero()[0].tolist()
    ids = random.Random(0).choices(ids, k=_SAMPLED_TOKENS)
    words = [tokenizer.token_bytes(token).decode(errors="ignore") for token in ids]
    return [*rules, *PROBE, *("".join(words[at : at + 4]) for at in range(0, len(words), 4))]
