"""Finds a tokenizer's delimiter: the token that goes before each document in shards."""

import contextlib
import numbers

from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.tokenizer.cache import CacheEntry, entry_for
from shardmill.tokenizer.tokenizer import Tokenizer

_ADDED_WHEN_MISSING = "<|endoftext|>"
# These are preferred to a config's BOS and EOS, which in chat models mark turns, not documents.
_DOCUMENT_TOKENS = ("<|begin_of_text|>", "<|endoftext|>")
_USUAL_NAMES = (
    "<s>", "<bos>", "<|bos|>", "[BOS]", "<|startoftext|>",
    "</s>", "<eos>", "<|eos|>", "[EOS]", "<|end_of_text|>", "<eod>", "<|eod|>", "<eot>", "<|eot|>",
)  # fmt: skip


def with_delimiter(
    entry: CacheEntry, name: str, wanted: str | int | None, location: str = ""
) -> Tokenizer:
    """Make a `Tokenizer` whose delimiter is `wanted`: a name, an id, or None for the obvious one.

    An added token, or a missing <|endoftext|>, is made a special token first. That changes the
    definition.
    """
    traits, location = entry.traits, location or name
    if wanted is None:
        wanted = _obvious_delimiter(entry, location)
    if isinstance(wanted, bool) or not isinstance(wanted, str | numbers.Integral):
        raise SettingError(
            f"{named('delimiter')}: {wanted!r} is neither a token's name nor its id", "delimiter"
        )
    if wanted in traits.special_tokens:
        return Tokenizer(entry, name, traits.special_tokens[str(wanted)])
    if not isinstance(wanted, str) or (wanted.isascii() and wanted.isdigit()):
        if not 0 <= int(wanted) < traits.vocab_size:
            raise ShardmillError(
                f"{named('delimiter', int(wanted))} is past {location}'s {traits.vocab_size:,} ids"
            )
        return Tokenizer(entry, name, int(wanted))

    tokens = entry.table.entries[: traits.vocab_size]
    if wanted.encode() in tokens:
        token = tokens.index(wanted.encode())
        if wanted not in (*traits.added_tokens, *_DOCUMENT_TOKENS):
            return Tokenizer(entry, name, token)
    elif wanted == _ADDED_WHEN_MISSING:
        token = traits.vocab_size
        say(f"{location} has no delimiter, so {wanted} is added to it as id {token}")
    else:
        raise ShardmillError(f"{location} has no token {wanted!r}. {_advice(entry)}")
    entry = entry_for(entry.definition().with_special_token(wanted, token), location)
    return Tokenizer(entry, name, token)


def possible_delimiters(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that another program's shards may have between documents, likeliest first."""
    names = (tokenizer.bos_token, tokenizer.eos_token, *_DOCUMENT_TOKENS, *_USUAL_NAMES)
    others = [tokenizer.special_tokens[name] for name in names if name in tokenizer.special_tokens]
    return list(dict.fromkeys([tokenizer.delimiter, *others]))


def usual_delimiter(tokenizer: Tokenizer) -> int | None:
    """Return the vocabulary's usual delimiter, or None, for shards that have no delimiter.

    The tokenizer of such shards is loaded with the delimiter 0, so that no token is added to it.
    """
    with contextlib.suppress(ShardmillError):
        ids = tokenizer.traits.added_tokens | tokenizer.special_tokens
        return tokenizer.delimiter or ids.get(_obvious_delimiter(tokenizer.cache_entry, ""))
    return None


def _obvious_delimiter(entry: CacheEntry, location: str) -> str:
    specials = entry.traits.special_tokens
    roles = [entry.config[role] for role in ("bos_token", "eos_token") if role in entry.config]
    for name in (*_DOCUMENT_TOKENS, *roles, *_USUAL_NAMES):
        if name in specials or name in entry.traits.added_tokens:
            return name
    if not specials:
        return _ADDED_WHEN_MISSING
    candidates = [
        n for n in specials if not any(use in n.lower() for use in ("unk", "pad", "mask"))
    ]
    if len(candidates) == 1:
        return candidates[0]
    raise ShardmillError(
        f"cannot tell which token of {location} separates documents. {_advice(entry)}"
    )


def _advice(entry: CacheEntry) -> str:
    specials = list(entry.traits.special_tokens.items())
    listed = ", ".join(f"{name} ({token})" for name, token in specials[:12]) or "none"
    more = ", ..." if len(specials) > 12 else ""
    return (
        f"Give {named('delimiter')} an id or a name; its special tokens are: {listed}{more}. "
        f"{named('delimiter')} '{_ADDED_WHEN_MISSING}' adds that token if it is missing"
    )
