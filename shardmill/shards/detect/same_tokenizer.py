"""Checks that datasets may be mixed: they must give the same text the same tokens."""

import contextlib
from collections.abc import Sequence

from shardmill.errors import ShardmillError
from shardmill.shards.detect.identity import Identity, saved_tokenizer
from shardmill.shards.manifest.manifest import TOKENIZER_DIR
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.compare import text_split_differently


def check_same_tokenizer(datasets: Sequence[tuple[ShardSet, Identity]]) -> None:
    """Refuse datasets whose vocabularies differ, or whose tokenizers split text differently.

    A fingerprint says only what the ids stand for, so the tokenizers are compared too. Shards
    whose vocabulary is unknown pass, and so do those whose tokenizer is not at hand.
    """
    known = [(shards, identity) for shards, identity in datasets if identity.fingerprint]
    for shards, identity in known[1:]:
        if identity.fingerprint != known[0][1].fingerprint:
            raise ShardmillError(
                f"{known[0][0].path} and {shards.path} have different vocabularies: convert one "
                f"with `shardmill retokenize {shards.path} DST TOKENIZER`"
            )
    # Datasets with the same tokenizer.json, as most are, need no tokenizer to be loaded.
    distinct = {_saved_checksum(s) or i.source: (s, i) for s, i in known if i.source}
    if len(distinct) < 2:
        return
    loaded = [(s.path, found) for s, i in distinct.values() if (found := _tokenizer_of(s, i))]
    for path, tokenizer in loaded[1:]:
        first, own = loaded[0]
        if text := text_split_differently(own, tokenizer):
            raise ShardmillError(
                f"{first} and {path} have one vocabulary, but their tokenizers split text such as "
                f"{text!r} differently: convert one with `shardmill retokenize {path} DST "
                "TOKENIZER`, where TOKENIZER may be the other's folder"
            )


def _saved_checksum(shards: ShardSet) -> str | None:
    record = shards.shards[0].record
    return record.manifest.files.get(f"{TOKENIZER_DIR}/tokenizer.json") if record else None


def _tokenizer_of(shards: ShardSet, identity: Identity) -> Tokenizer | None:
    """Return the one that made the shards, whichever the user has named for reading them."""
    if (record := shards.shards[0].record) and _saved_checksum(shards):
        return saved_tokenizer(record)
    with contextlib.suppress(ShardmillError):
        return identity.tokenizer
    return None
