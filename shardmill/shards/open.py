"""Opens shards. Every command and call that reads shards comes through `open_shards`.

The other functions here add what to do when the vocabulary or the delimiter is in doubt. A caller
that only reads gets a warning, and one that writes the documents elsewhere gets an error.
"""

import os
from typing import NamedTuple

import numpy as np

from shardmill.calls import public_call
from shardmill.console import say, say_once
from shardmill.errors import ShardmillError
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.discover import find_shards
from shardmill.shards.detect.identify import identify
from shardmill.shards.detect.sample import disagreement
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.folder import is_remote
from shardmill.tokenizer import TokenizerLike

ShardsLike = str | os.PathLike[str] | Dataset

_NO_HINTS = Hints()
_BYTES_DOWNLOADED_TO_CHECK = 32_000_000


class OpenedShards(NamedTuple):
    """All the splits of a dataset: a reader of their documents, and their vocabulary."""

    reader: DocumentReader
    identity: Identity

    @property
    def shards(self) -> ShardSet:
        return self.reader.shards

    def dataset(self, split: str) -> Dataset:
        """Return one split, for reading documents by their number."""
        return Dataset(self.shards, self.identity, split)


def open_shards(
    source: ShardsLike,
    hints: Hints = _NO_HINTS,
    *,
    descend: bool = True,
    lazily: bool = False,
    verify: bool | None = True,
) -> OpenedShards:
    """Find the shards at `source`, and work out their vocabulary and delimiters.

    Whatever stays in doubt is recorded in the identity, for the caller to act on. A `Dataset` is
    opened again, with its own hints as the defaults. `descend` and `lazily` are as for
    `find_shards`, and `verify` is as for `open_dataset`.
    """
    if isinstance(source, Dataset):
        hints = hints.with_defaults(source.hints)
        source = source.address
    shards = find_shards(source, hints.dtype, descend=descend, lazily=lazily)
    if verify is None:
        shards = without_large_downloads(shards)
    elif not verify:
        shards = shards.unchecked()
    identity = identify(shards, hints)
    return OpenedShards(DocumentReader(shards, identity.delimiters), identity)


def open_to_inspect(source: ShardsLike, hints: Hints, *, descend: bool = True) -> OpenedShards:
    """Open shards to look at them, and warn if their document boundaries are in doubt."""
    opened = open_shards(source, hints, descend=descend)
    _warn_of_doubt(opened.identity)
    return opened


def open_to_rewrite(source: ShardsLike, hints: Hints) -> OpenedShards:
    """Open shards whose documents will be written elsewhere, and stop if anything is in doubt."""
    opened = open_shards(source, hints, descend=False)
    shards, identity = opened.shards, opened.identity
    if identity.doubt:
        raise ShardmillError(identity.doubt)
    if identity.lacks_delimiter:
        raise ShardmillError(
            f"cannot tell which token separates the documents in {shards.path}. Give "
            f"{hints.named('delimiter')} an id, or none, or name the vocabulary with "
            f"{hints.named('tokenizer')}"
        )
    if identity.basis in ("guess", "magic", "metadata"):
        if mismatch := disagreement(shards, identity.tokenizer):
            raise ShardmillError(f"{mismatch}. Name its vocabulary with {hints.named('tokenizer')}")
        if identity.basis == "guess":
            say(f"reading {shards.path} as {identity.name}, which a sample of its tokens fits")
    return opened


@public_call()
def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    tokenizer: TokenizerLike | None = None,
    dtype: str | np.dtype | None = None,
    delimiter: str | int | None = None,
    verify: bool | None = None,
) -> Dataset:
    """Open a dataset, one shard, or the only dataset in a folder, in any known format.

    Args:
        path: A dataset's folder, a shard, a pattern such as `"data/web_train_*.bin"`, or a folder
            that holds one dataset. It may be an `s3://`, `https://` or `hf://datasets/` address.
        split: `"train"` or `"val"`.
        tokenizer: Anything that `load_tokenizer` takes, for shards that do not name theirs.
        dtype: `"uint16"` or `"uint32"`, for shards with no header.
        delimiter: The name or id of the token between documents, or `"none"`, for shards that do
            not use their tokenizer's usual one.
        verify: Every read is checked against the manifest, except in a remote dataset of over
            32 MB that has no block checksums. `True` checks that too, and so downloads each shard
            when it is first used. `False` checks nothing.

    >>> import shardmill
    >>> data = shardmill.open("shards/web")
    >>> data.split
    'train'
    >>> len(data) > 0 and data.num_tokens > len(data)
    True
    """
    hints = Hints(tokenizer=tokenizer, dtype=dtype, delimiter=delimiter)
    opened = open_shards(path, hints, lazily=True, verify=verify)
    shards, identity = opened.shards, opened.identity
    if shards.gap:
        say_once(f"{shards.path} seems to lack {shards.gap}: reading the rest as one stream")
    if identity.basis == "guess":
        say_once(f"{shards.path} does not name its vocabulary: it is taken to be {identity.name}")
    _warn_of_doubt(identity)
    return opened.dataset(split)


def without_large_downloads(shards: ShardSet) -> ShardSet:
    """Turn checks off for a large remote dataset that has no block checksums.

    To check one row of it, a reader would have to download that row's whole shard.
    """
    entries = (shard.record.entry for shard in shards.shards if shard.record)
    size = sum(entry.bytes for entry in entries if not entry.has_block_sums)
    if not is_remote(shards.location) or size <= _BYTES_DOWNLOADED_TO_CHECK:
        return shards
    say_once(
        f"{shards.path} has no block checksums, so its rows are checked only once they are in a "
        "cache. `shardmill verify PATH --upgrade` adds them"
    )
    return shards.unchecked()


def _warn_of_doubt(identity: Identity) -> None:
    if identity.doubt:
        say_once(f"warning: {identity.doubt}")
