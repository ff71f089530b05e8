"""datatrove's files: bare tokens in X.ds, where documents end in X.ds.index, and X.ds.metadata."""

from dataclasses import dataclass

import numpy as np

from shardmill.console import short
from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard, Vocabulary, check_length
from shardmill.shards.formats.foreign import check_is_tokens
from shardmill.shards.formats.raw import infer_dtype
from shardmill.storage.folder import Folder

_UNNAMED = "Unknown Tokenizer"


@dataclass(frozen=True)
class DatatroveIndex:
    folder: Folder
    name: str
    documents: int

    def read(self, first: int, stop: int) -> np.ndarray:
        # The file holds each document's end, which is the next one's start. The first starts at 0.
        data = self.folder.read(self.name, 8 * max(first - 1, 0), 8 * max(stop - 1, 0))
        if first == 0 < stop:
            data = bytes(8) + data
        return np.frombuffer(data, "<i8")


def _detect(file: Candidate) -> Shard | None:
    index_name, metadata_name = FORMAT.companion_names(file.name)
    tokenizer_name = stated_dtype = index = None
    if metadata_name in file.files:
        tokenizer_name, stated_dtype = _read_metadata(file, metadata_name)
    elif index_name in file.files:
        check_is_tokens(file)
    else:
        return None
    dtype = infer_dtype(file) if stated_dtype is None else stated_dtype
    if index_name in file.files:
        index = _open_index(file, index_name, file.size // dtype.itemsize)
    format = "datatrove" if index or stated_dtype is not None else "raw"
    used = file.stats(index_name, metadata_name)
    return file.as_shard(format, dtype, index=index, tokenizer_name=tokenizer_name, side_files=used)


def _read_metadata(file: Candidate, name: str) -> tuple[str | None, np.dtype | None]:
    """Return the tokenizer's name and the dtype, where the metadata gives them."""
    lines = file.folder.read(name).decode(errors="replace").splitlines()
    first, count, *_ = [*lines, "", ""]  # "TOKENIZER|BYTES_PER_TOKEN", and the number of tokens
    tokenizer, *rest = first.split("|")
    dtype = np.dtype(f"<u{rest[-1]}") if rest and rest[-1] in ("2", "4") else None
    if dtype is not None and count.isdecimal():
        check_length(file.path, file.size / dtype.itemsize, int(count), "its metadata")
    return (tokenizer if tokenizer and tokenizer != _UNNAMED else None), dtype


def _open_index(file: Candidate, name: str, tokens: int) -> DatatroveIndex:
    size = file.files[name].size
    end = int.from_bytes(file.folder.read(name, max(size - 8, 0), size), "little")
    if size % 8 or end != tokens:
        raise ShardmillError(
            f"{file.folder.path(name)} does not end where its {tokens:,} tokens do: "
            "one of the two files is truncated"
        )
    return DatatroveIndex(file.folder, name, size // 8)


def _companions(edges: np.ndarray, vocabulary: Vocabulary) -> list[bytes]:
    name, tokens = vocabulary.name or _UNNAMED, int(edges[-1])
    metadata = f"{name}|{vocabulary.dtype.itemsize}\n{tokens}\n{short(tokens)}T"
    return [edges[1:].astype("<u8").tobytes(), metadata.encode()]


FORMAT = Format(
    "datatrove",
    ".ds",
    _detect,
    companion_suffixes=(".index", ".metadata"),
    companions=_companions,
    mask_suffix=".loss",
)
