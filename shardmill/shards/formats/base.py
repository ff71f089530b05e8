"""What a format must supply, and the types that it works with."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.manifest.record import ShardRecord
from shardmill.storage.folder import Folder, Stat, shown
from shardmill.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """What shards say of their tokens. Only the type is always known."""

    dtype: np.dtype
    delimiter: int | None
    name: str | None = None
    fingerprint: str | None = None
    vocab_size: int | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        about = (tokenizer.name, tokenizer.fingerprint, tokenizer.vocab_size)
        return cls(tokenizer.dtype, tokenizer.delimiter, *about)


class DocumentIndex(Protocol):
    """Where a shard's documents begin."""

    @property
    def documents(self) -> int: ...

    def read(self, first: int, stop: int) -> np.ndarray:
        """The starts of these documents, in tokens from the start of the shard."""


@dataclass(frozen=True)
class Shard:
    """One file of tokens."""

    name: str
    stat: Stat
    format: str
    dtype: np.dtype
    tokens: int
    offset: int = 0  # of the first token, in bytes
    split: str = "train"
    index: DocumentIndex | None = None
    record: ShardRecord | None = None
    stamp: Vocabulary | None = None  # from its header
    tokenizer_name: str | None = None  # from a companion, and not to be relied on
    mask_file: str | None = None  # another program's loss mask, or labels
    side_files: Mapping[str, Stat] = field(default_factory=dict)  # those that decide how it reads


@dataclass(frozen=True)
class Candidate:
    """A file whose format is to be detected."""

    folder: Folder
    name: str
    files: Mapping[str, Stat]  # itself, and the files beside it
    head: bytes  # its first few kB
    dtype: np.dtype | None  # if the user gave one

    @property
    def path(self) -> str:
        return shown(self.folder.path(self.name))

    @property
    def size(self) -> int:
        return self.files[self.name].size

    def as_shard(self, format: str, dtype: np.dtype, offset: int = 0, **more: Any) -> Shard:
        tokens = (self.size - offset) // dtype.itemsize
        return Shard(self.name, self.files[self.name], format, dtype, tokens, offset, **more)

    def stats(self, *names: str) -> dict[str, Stat]:
        """Of those of these files that are there."""
        return {name: self.files[name] for name in names if name in self.files}


@dataclass(frozen=True)
class Format:
    """How shards of one format are detected and written. The defaults suit bare tokens."""

    name: str
    suffix: str
    # None for a file of another format, and an error for a damaged one of this.
    detect: Callable[[Candidate], Shard | None]
    magic: tuple[bytes, ...] = ()  # how its files begin, to tell them under any name
    delimiter_side: str = "after"
    is_writable: bool = True
    max_bytes: int = sys.maxsize  # of tokens in one shard
    header: Callable[[int, Vocabulary], bytes] = lambda tokens, vocabulary: b""
    # Companions are the format's own files beside a shard, such as an index of its documents.
    # Each is named by the shard's `stem` and a suffix.
    companion_suffixes: tuple[str, ...] = ()
    stem: Callable[[str], str] = str
    # Their contents, in that order, from where the documents begin and end.
    companions: Callable[[np.ndarray, Vocabulary], list[bytes]] = lambda edges, vocabulary: []
    # Its readers find a loss mask, of a byte for each token, under the shard's name and this.
    mask_suffix: str | None = None

    def companion_names(self, name: str) -> list[str]:
        return [self.stem(name) + suffix for suffix in self.companion_suffixes]


def check_length(path: str, held: float, stated: int, source: str, unit: str = "tokens") -> None:
    """Refuse a file that does not hold as much as `source`, such as its header, says."""
    if held != stated:
        is_empty = (held, unit) == (0, "bytes")
        fault = "too long" if held > stated else "empty" if is_empty else "truncated"
        raise ShardmillError(
            f"{path} is {fault}: {source} counts {stated:,} {unit}, and it holds {held:,.15g}. "
            "Copy or make it again"
        )
