"""datatrove's files: bare tokens in X.ds, where documents end in X.ds.index, and X.ds.metadata."""

from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.console import short
from shardmill.io.folder import Folder

_UNNAMED = "Unknown Tokenizer"


def companions(
    name: str, starts: np.ndarray, tokens: int, dtype: np.dtype, tokenizer: str | None
) -> dict[str, bytes]:
    ends = np.append(starts[1:], tokens).astype("<u8")
    metadata = f"{tokenizer or _UNNAMED}|{dtype.itemsize}\n{tokens}\n{short(tokens)}T"
    return {f"{name}.index": ends.tobytes(), f"{name}.metadata": metadata.encode()}


def parse_metadata(data: bytes, size: int, place: str) -> tuple[str | None, np.dtype | None]:
    """The tokenizer's name and the type of the tokens, where they are given."""
    first, count, *_ = [*data.decode(errors="replace").splitlines(), "", ""]
    name, *rest = first.split("|")
    dtype = np.dtype(f"<u{rest[-1]}") if rest and rest[-1] in ("2", "4") else None
    if dtype is not None and count.isdecimal() and int(count) * dtype.itemsize != size:
        fault = "is truncated" if size < int(count) * dtype.itemsize else "is too long"
        raise ShardmillError(
            f"{place} {fault}: its metadata counts {int(count):,} tokens, "
            f"and it holds {size // dtype.itemsize:,}"
        )
    return (name if name and name != _UNNAMED else None), dtype


@dataclass(frozen=True)
class DatatroveIndex:
    folder: Folder
    name: str
    documents: int

    @classmethod
    def open(cls, folder: Folder, name: str, size: int, tokens: int) -> "DatatroveIndex":
        end = int.from_bytes(folder.read(name, max(size - 8, 0), size), "little")
        if size % 8 or end != tokens:
            raise ShardmillError(
                f"{folder.path(name)} does not end where its {tokens:,} tokens do: "
                "one of the two files is truncated"
            )
        return cls(folder, name, size // 8)

    def read(self, first: int, stop: int) -> np.ndarray:
        data = self.folder.read(self.name, 8 * max(first - 1, 0), 8 * max(stop - 1, 0))
        return np.frombuffer(bytes(8 if first == 0 < stop else 0) + data, "<i8")
