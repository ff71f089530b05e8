"""Says whether two things are in the same vocabulary: two datasets, or a dataset and a model."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from shardmill.errors import ShardmillError
from shardmill.shards.identity import Identity, saved_tokenizer
from shardmill.shards.manifest.manifest import TOKENIZER_DIR
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.compare import text_split_differently


class Identified(Protocol):
    """Shards with their identity, such as a `Dataset`."""

    @property
    def shards(self) -> ShardSet: ...

    @property
    def identity(self) -> Identity: ...


def vocabularies_differ(first: str | None, second: str | None) -> bool:
    """Compare two tokenizers' fingerprints. None is an unknown vocabulary, and matches any."""
    return bool(first and second and first != second)


def check_same_vocabulary(datasets: Sequence[Identified]) -> None:
    """Refuse to mix datasets that would give the same text different tokens.

    A fingerprint says only what each id stands for, so the tokenizers are compared too. Shards
    pass if their vocabulary is unknown, or if their tokenizer cannot be loaded.
    """
    known = [data for data in datasets if data.identity.fingerprint]
    for data in known[1:]:
        if vocabularies_differ(known[0].identity.fingerprint, data.identity.fingerprint):
            path = data.shards.path
            raise ShardmillError(
                f"{known[0].shards.path} and {path} have different vocabularies: convert one "
                f"with `shardmill retokenize {path} DST TOKENIZER`"
            )

    # Most datasets have the same tokenizer.json, and then no tokenizer needs to be loaded.
    loadable = (data for data in known if data.identity.source)
    distinct = {_saved_checksum(data.shards) or data.identity.source: data for data in loadable}
    if len(distinct) < 2:
        return
    tokenizers = [(data.shards.path, _original_tokenizer(data)) for data in distinct.values()]
    loaded = [(path, tokenizer) for path, tokenizer in tokenizers if tokenizer]
    for path, tokenizer in loaded[1:]:
        first_path, first_tokenizer = loaded[0]
        if text := text_split_differently(first_tokenizer, tokenizer):
            raise ShardmillError(
                f"{first_path} and {path} have one vocabulary, but their tokenizers split text "
                f"such as {text!r} differently: convert one with `shardmill retokenize {path} DST "
                "TOKENIZER`, where TOKENIZER may be the other's folder"
            )


def _saved_checksum(shards: ShardSet) -> str | None:
    """Return the checksum of the tokenizer.json that is saved with the shards, if there is one."""
    record = shards.shards[0].record
    return record.manifest.files.get(f"{TOKENIZER_DIR}/tokenizer.json") if record else None


def _original_tokenizer(data: Identified) -> Tokenizer | None:
    """Return the tokenizer that made the shards, even if the user named another to read them."""
    record = data.shards.shards[0].record
    if record and _saved_checksum(data.shards):
        return saved_tokenizer(record)
    with contextlib.suppress(ShardmillError):
        return data.identity.tokenizer
    return None
