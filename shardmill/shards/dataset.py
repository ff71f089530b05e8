"""One split of a dataset, as tokens and as documents."""

import operator
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardmill.errors import ShardmillError, names_keywords, reworded
from shardmill.io.console import say_once
from shardmill.io.folder import is_remote
from shardmill.shards.discover import find_shards, split_by_name
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, Identity, identify
from shardmill.shards.manifest import UNITS
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.stream import Extent, Stream, in_temporary_file
from shardmill.tokenizer import Tokenizer, TokenizerLike

_PROBE_TOKENS = 1024


@names_keywords({"--tokenizer": "tokenizer="})
def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    tokenizer: TokenizerLike | None = None,
    dtype: str | np.dtype | None = None,
    delimiter: str | int | None = None,
) -> "Dataset":
    """Open a dataset, one shard, or the newest dataset in a folder, in any known format.

    Args:
        path: A dataset's folder, a shard, or a folder of datasets.
        split: `"train"` or `"val"`.
        tokenizer: Anything that `load_tokenizer` takes, for shards that do not name theirs.
        dtype: `"uint16"` or `"uint32"`, for shards with no header.
        delimiter: The name or id of the token between documents, or `"none"`, if it is unusual.

    >>> import shardmill
    >>> data = shardmill.open("shards/web")
    >>> data.split
    'train'
    >>> len(data) > 0 and data.num_tokens > len(data)
    True
    """
    if is_remote(os.fspath(path)):
        raise ShardmillError(f"{path}: shards are read at random, so copy them to a disk first")
    shards = find_shards(path, dtype)
    if shards.gap:
        say_once(f"{shards.path} seems to lack {shards.gap}: reading the rest as one stream")
    identity = identify(shards, Hints(tokenizer, delimiter, flag=reworded("--tokenizer")))
    if identity.basis == "guess":
        say_once(f"{shards.path} does not name its vocabulary: it is taken to be {identity.name}")
    return Dataset(shards, identity, split)


class Dataset:
    """One split of a dataset, as a sequence of documents. Get one from `shardmill.open`.

    Its length counts the documents that begin in the split, and each item is a document's tokens.

    Attributes:
        path, split, splits: Where it lies, which split this is, and which there are.
        num_tokens: The tokens in the split, with delimiters.
        delimiter, delimiter_side: The id between documents, or None, and where it stands:
            `"before"`, `"after"`, `"both"` or `"none"`.

    >>> import shardmill
    >>> data = shardmill.open("shards/web")
    >>> int(data[0][0]) == data.delimiter
    True
    >>> data.text(0) == data.tokenizer.decode(data[0][1:])
    True
    """

    def __init__(
        self, shards: ShardSet, identity: Identity, split: str, span: range | None = None
    ) -> None:
        is_its_name = shards.is_single_file and split == split_by_name(shards.shards[0].name)
        if split not in shards.splits and not is_its_name:
            raise ShardmillError(
                f"{shards.path} has no {split!r} split. It has: {', '.join(shards.splits)}"
            )
        self._all, self._identity = shards, identity
        self._shards = shards if shards.is_single_file else shards.only(split)
        self._span = range(self._shards.edges[-1]) if span is None else span
        self.path: Any = Path(shards.location)
        if is_remote(shards.location):  # a `Path` would mangle a URL
            self.path = shards.location
        self.split, self.splits = split, shards.splits
        self.num_tokens = len(self._span)
        self.delimiter = identity.delimiters.delimiter
        self.delimiter_side = identity.delimiters.side

    def __repr__(self) -> str:
        return f"<Dataset {self._all.path}, {self.split}: {self.num_tokens:,} tokens>"

    def __reduce__(self) -> tuple:
        # Without what was cached: a scanned index is a temporary file of this process.
        return Dataset, (self._all, self._identity, self.split, self._span)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, document: int) -> np.ndarray:
        """A document's tokens, with its delimiter."""
        return self.tokens.read(*self._bounds(document))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[document] for document in range(len(self)))

    def text(self, document: int) -> str:
        """A document's text, without its delimiter."""
        tokens, delimiters = self[document], self._identity.delimiters
        if len(tokens) and tokens[0] == delimiters.bos_id:
            tokens = tokens[1:]
        if len(tokens) and tokens[-1] == delimiters.eos_id:
            tokens = tokens[:-1]
        return self.tokenizer.decode(tokens)

    def origin(self, document: int) -> str:
        """The file and row that a document came from, or else its position in its shard."""
        shards, position = self._shards, self._span.start + self._bounds(document)[0]
        if shards.manifest is None:
            return shards.describe(position)
        file, unit, number = shards.recorded_origins(position, position + 1)[-1].tolist()
        return f"{shards.manifest.origin_paths()[file]}, {UNITS[unit]} {number}"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._identity.tokenizer

    @cached_property
    def vocab_size(self) -> int:
        """Where the vocabulary is unknown, one more than the largest id in any split."""
        chunks = self._all.tokens.chunks()
        return self._identity.vocab_size or 1 + max(int(tokens.max()) for _, tokens in chunks)

    # The rest serves the package itself, and may change.

    @property
    def vocabulary(self) -> str | None:
        return self._identity.fingerprint

    @property
    def hints(self) -> Hints:
        """What was said of the shards when they were opened."""
        return self._identity.hints

    @property
    def dtype_hint(self) -> str | None:
        """The `dtype` that opens the same shards again."""
        return self._all.dtype.name if self._all.dtype.str in ("<u2", "<u4") else None

    @cached_property
    def tokens(self) -> Stream:
        return self._shards.tokens.section(self._span.start, self._span.stop)

    @cached_property
    def mask(self) -> Stream | None:
        mask = self._shards.mask
        return None if mask is None else mask.section(self._span.start, self._span.stop)

    @cached_property
    def starts(self) -> Stream:
        """Where each document begins."""
        shards, span = self._shards, self._span
        records = [shard.record for shard in shards.shards if shard.record]
        if shards.manifest and len(span) == shards.edges[-1] and records[0].first_token == 0:
            return Stream([Extent(r.path("starts"), 0, r.documents) for r in records], "<i8")
        found = DocumentReader(shards, self._identity.delimiters).all_starts(span.start, span.stop)
        return in_temporary_file((starts - span.start for starts in found), "<i8")

    @cached_property
    def fingerprint(self) -> str:
        """Of the checksums, or where no manifest has them, of three samples of each shard."""
        hasher = xxhash.xxh3_128(repr((self._span.start, self._span.stop)).encode())
        for shard, edge in zip(self._shards.shards, self._shards.edges, strict=False):
            if shard.record:
                entry = shard.record.entry
                hasher.update(f"{entry.xxh3}{entry.sidecars.get('mask', '')}".encode())
                continue
            length = min(_PROBE_TOKENS, shard.tokens)
            starts = [edge + (shard.tokens - length) * n // 2 for n in range(3)]
            hasher.update(self._shards.tokens.gather(starts, [length] * 3).tobytes())
        return hasher.hexdigest()

    def section(self, start: int, stop: int) -> "Dataset":
        return Dataset(self._all, self._identity, self.split, self._span[start:stop])

    def _bounds(self, document: int) -> tuple[int, int]:
        count, number = len(self), operator.index(document)
        if not -count <= number < count:
            raise IndexError(f"there is no document {number}: {self.split} has {count:,}")
        number %= count
        edges = [*self.starts.read(number, min(number + 2, count)).tolist(), self.num_tokens]
        return edges[0], edges[1]
