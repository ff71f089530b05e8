"""The types that describe a format, a shard and its vocabulary."""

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
    """What is written about a shard's tokens. Only the dtype is always known."""

    dtype: np.dtype
    delimiter: int | None
    name: str | None = None
    fingerprint: str | None = None
    vocab_size: int | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        return cls(
            dtype=tokenizer.dtype,
            delimiter=tokenizer.delimiter,
            name=tokenizer.name,
            fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
        )


class DocumentIndex(Protocol):
    """Says where a shard's documents begin."""

    @property
    def documents(self) -> int: ...

    def read(self, first: int, stop: int) -> np.ndarray:
        """Return the offsets in the shard at which documents `first` up to `stop` begin."""


@dataclass(frozen=True)
class Shard:
    """One file of tokens."""

    name: str
    stat: Stat
    format: str
    dtype: np.dtype
    tokens: int
    offset: int = 0  # the bytes before the first token
    split: str = "train"
    index: DocumentIndex | None = None
    record: ShardRecord | None = None  # its entry, if a manifest of ours lists it
    stamp: Vocabulary | None = None  # what our stamp in its header says
    tokenizer_name: str | None = None  # what a companion says, which may be wrong
    mask_file: str | None = None  # another program's loss mask, or labels
    # The files beside it that affect how it is read, such as an index or a mask.
    side_files: Mapping[str, Stat] = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    """A file whose format is to be detected."""

    folder: Folder
    name: str
    files: Mapping[str, Stat]  # this file, and those beside it
    head: bytes  # its first few kB
    dtype: np.dtype | None  # if the user gave one

    @property
    def path(self) -> str:
        return shown(self.folder.path(self.name))

    @property
    def size(self) -> int:
        return self.files[self.name].size

    def as_shard(self, format: str, dtype: np.dtype, offset: int = 0, **more: Any) -> Shard:
        """Return the file as a shard whose tokens run from byte `offset` to its end."""
        tokens = (self.size - offset) // dtype.itemsize
        return Shard(self.name, self.files[self.name], format, dtype, tokens, offset, **more)

    def stats(self, *names: str) -> dict[str, Stat]:
        """Return the size and version of each of these files that exists."""
        return {name: self.files[name] for name in names if name in self.files}


@dataclass(frozen=True)
class Format:
    """How shards of one format are detected and written. The defaults suit bare tokens."""

    name: str
    suffix: str
    # Returns None for a file of another format, and raises for a damaged file of this one.
    detect: Callable[[Candidate], Shard | None]
    magic: tuple[bytes, ...] = ()  # how its files begin, to recognize them under any name
    delimiter_side: str = "after"
    is_writable: bool = True
    max_bytes: int = sys.maxsize  # the limit on a shard's tokens, in bytes
    header: Callable[[int, Vocabulary], bytes] = lambda tokens, vocabulary: b""
    # Companions are the format's own files beside a shard, such as an index of its documents.
    # Each is named by the shard's `stem` and a suffix.
    companion_suffixes: tuple[str, ...] = ()
    stem: Callable[[str], str] = str
    # Returns their contents, in that order, given the edges between the shard's documents.
    companions: Callable[[np.ndarray, Vocabulary], list[bytes]] = lambda edges, vocabulary: []
    # If the format has a loss mask, of one byte per token, its name is the shard's plus this.
    mask_suffix: str | None = None

    def companion_names(self, name: str) -> list[str]:
        return [self.stem(name) + suffix for suffix in self.companion_suffixes]


def check_length(path: str, held: float, stated: int, source: str, unit: str = "tokens") -> None:
    """Refuse a file that does not hold as much as `source`, such as its header, says."""
    if held != stated:
        fault = "too long" if held > stated else "truncated"
        if held == 0 and unit == "bytes":
            fault = "empty"
        raise ShardmillError(
            f"{path} is {fault}: {source} counts {stated:,} {unit}, and it holds {held:,.15g}. "
            "Copy or make it again"
        )
