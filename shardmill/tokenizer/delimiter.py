"""Which token stands between documents."""

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.tokenizer.cache import Entry, entry_for
from shardmill.tokenizer.tokenizer import Tokenizer

_ADDED_WHEN_MISSING = "<|endoftext|>"
# These come before a config's BOS and EOS, which in chat models mark turns, not documents.
_DOCUMENT_MARKS = ("<|begin_of_text|>", "<|endoftext|>")
_USUAL_NAMES = (
    "<s>", "<bos>", "<|bos|>", "[BOS]", "<|startoftext|>",
    "</s>", "<eos>", "<|eos|>", "[EOS]", "<|end_of_text|>", "<eod>", "<|eod|>", "<eot>", "<|eot|>",
)  # fmt: skip


def settle_delimiter(entry: Entry, wanted: str | int | None, place: str) -> tuple[Entry, int]:
    """The delimiter's id, and the entry, extended if the delimiter had to be made special."""
    traits = entry.traits
    if wanted is None:
        wanted = _obvious_delimiter(entry, place)
    if wanted in traits.special_tokens:
        return entry, traits.special_tokens[str(wanted)]
    if isinstance(wanted, int) or (wanted.isascii() and wanted.isdigit()):
        if not 0 <= int(wanted) < traits.vocab_size:
            raise ShardmillError(f"delimiter {wanted} is past {place}'s {traits.vocab_size:,} ids")
        return entry, int(wanted)

    tokens = entry.table.entries[: traits.vocab_size]
    if wanted.encode() in tokens:
        token = tokens.index(wanted.encode())
        if wanted not in (*traits.added_tokens, *_DOCUMENT_MARKS):
            return entry, token
    elif wanted == _ADDED_WHEN_MISSING:
        token = traits.vocab_size
        say(f"{place} has no delimiter, so {wanted} is added to it as id {token}")
    else:
        raise ShardmillError(f"{place} has no token {wanted!r}. {_advice(entry)}")
    return entry_for(entry.definition().with_special_token(wanted, token), place), token


def possible_delimiters(tokenizer: Tokenizer) -> list[int]:
    """The ids that someone else's shards may have between documents, the likeliest first."""
    names = (tokenizer.bos_token, tokenizer.eos_token, *_DOCUMENT_MARKS, *_USUAL_NAMES)
    others = [tokenizer.special_tokens[name] for name in names if name in tokenizer.special_tokens]
    return list(dict.fromkeys([tokenizer.delimiter, *others]))


def _obvious_delimiter(entry: Entry, place: str) -> str:
    specials = entry.traits.special_tokens
    roles = [entry.config[role] for role in ("bos_token", "eos_token") if role in entry.config]
    for name in (*_DOCUMENT_MARKS, *roles, *_USUAL_NAMES):
        if name in specials or name in entry.traits.added_tokens:
            return name
    if not specials:
        return _ADDED_WHEN_MISSING
    free = [n for n in specials if not any(use in n.lower() for use in ("unk", "pad", "mask"))]
    if len(free) == 1:
        return free[0]
    raise ShardmillError(
        f"it is not clear which token of {place} parts documents. {_advice(entry)}"
    )


def _advice(entry: Entry) -> str:
    specials = list(entry.traits.special_tokens.items())
    listed = ", ".join(f"{name} ({token})" for name, token in specials[:12]) or "none"
    more = ", ..." if len(specials) > 12 else ""
    return (
        f"Give --delimiter an id or a name; its special tokens are: {listed}{more}. "
        f"--delimiter '{_ADDED_WHEN_MISSING}' adds that token if it is missing"
    )
