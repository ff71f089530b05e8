"""Recognizes files that lie among shards, or look like them, but do not hold tokens."""

import codecs
import re
import struct
from collections.abc import Sequence

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate
from shardmill.storage.folder import Folder, shown

EXPORT_ADVICE = (
    "Read the ids with its own library, and write them to one file with NumPy's `tofile`"
)

_FETCH_ADVICE = (
    "Text goes through `shardmill prep`. If it should be a shard, fetch it again or unpack it"
)
_MODEL_ADVICE = "Name the shards themselves, or keep them in a folder of their own"
_BY_MAGIC = {
    b"PAR1": ("Parquet", _FETCH_ADVICE),
    b"ARROW1": ("Arrow", _FETCH_ADVICE),
    b"\x1f\x8b\x08": ("gzip", _FETCH_ADVICE),
    b"\x28\xb5\x2f\xfd": ("zstd", _FETCH_ADVICE),
    b"\xfd7zXZ\0": ("xz", _FETCH_ADVICE),
    b"PK\x03\x04": ("zip, as `torch.save` and `numpy.savez` write", EXPORT_ADVICE),
    b"\x80\x02\x8a\x0a\x6c\xfc": ("a pickle of `torch.save`", EXPORT_ADVICE),
    b"\x89HDF\r\n": ("HDF5", EXPORT_ADVICE),
    b"LITPKDS": ("a PackedDataset chunk of lit-gpt or TinyLlama", EXPORT_ADVICE),
    b"MMIDIDX\0\0": ("a Megatron index", "Name the .bin file beside it"),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the file with `git lfs pull`"),
    struct.pack("<i", 20240326): ("a model of llm.c", _MODEL_ADVICE),
    struct.pack("<i", 20240327): ("a training state of llm.c", _MODEL_ADVICE),
    struct.pack("<i", 20240328): ("a tokenizer of llm.c", _MODEL_ADVICE),
    struct.pack("<i", 20240522): ("an evaluation task of llm.c", _MODEL_ADVICE),
}
_INDEX_MAP = re.compile(r".*_indexmap_.*\.npy|[0-9a-f]{32}[-_].*(idx|index)\.npy")
_MDS = re.compile(r"shard\.\d+\.mds(\.\w+)?")
# If two files' names differ only in these words, the one with a side word describes the other.
_TOKEN_WORDS = {"input", "ids", "token", "tokens", "text"}
_SIDE_WORDS = {
    "label", "labels", "mask", "masks", "loss", "attention", "targets", "position", "positions",
    "offsets", "lengths", "lens", "sizes", "starts", "idx", "index", "indices",
}  # fmt: skip


def is_index_map(name: str) -> bool:
    """Whether a file is an order of samples, which Megatron and GPT-NeoX cache beside shards."""
    return bool(_INDEX_MAP.fullmatch(name))


def is_mds(name: str) -> bool:
    """Whether a file is named like a shard of MosaicML's streaming library."""
    return bool(_MDS.fullmatch(name))


def other_format(head: bytes) -> tuple[str, str] | None:
    """Return (what it is, advice) if a file's first bytes show that it does not hold tokens."""
    for magic, found in _BY_MAGIC.items():
        if head.startswith(magic):
            return found
    if head[257:262] == b"ustar":
        return "tar", _FETCH_ADVICE
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return None
    is_text = len(text) > 4 and not any(c < "\t" or "\r" < c < " " for c in text)
    return ("text", _FETCH_ADVICE) if is_text else None


def check_is_tokens(file: Candidate) -> None:
    """Refuse a file of a known other kind. With no header, any bytes would pass for tokens."""
    if container := _container(file):
        raise ShardmillError(f"{file.path} holds {container}, not bare tokens. {EXPORT_ADVICE}")
    if other := other_format(file.head):
        raise ShardmillError(f"{file.path} holds {other[0]}, not tokens. {other[1]}")


def _container(file: Candidate) -> str | None:
    """Name the file's format if it is one that begins with lengths or offsets, not a magic."""
    head, size = file.head.ljust(16, b"\0"), file.size
    if is_mds(file.name):
        return "a MosaicML MDS shard"
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < size:
        return "safetensors"
    if head[:4] == b"\xff" * 4 and int.from_bytes(head[4:8], "little") < size:
        return "an Arrow stream, as `datasets` saves it"
    if head[:3] in (b"\x80\x04\x95", b"\x80\x05\x95") and not any(head[7:11]):
        return "a pickle"
    # litData and MDS begin with a count and a table of offsets. In MDS, JSON follows the table.
    count, first = struct.unpack_from("<II", head)
    table = 4 * (count + 2)
    offsets = np.frombuffer(head, "<u4", min(count + 1, len(head) // 4 - 1), 4).astype(np.int64)
    if not count or not table <= first <= size or np.any(np.diff(offsets) < 0):
        return None
    if first > table:
        is_json = file.folder.read(file.name, table, min(table + 9, size)) == b'{"column_'
        return "a MosaicML MDS shard" if is_json else None
    return "a litData chunk that no index.json beside it lists"


def refuse_side_arrays(folder: Folder, names: Sequence[str]) -> None:
    """Refuse a file such as train_mask.bin beside train.bin, whose meaning only its maker knows."""
    words = {name: re.findall(r"[a-z]+|\d+", name.lower().rsplit(".", 1)[0]) for name in names}
    ignored = _TOKEN_WORDS | _SIDE_WORDS
    keys = {name: tuple(word for word in words[name] if word not in ignored) for name in names}
    tokens = {keys[name]: name for name in names if _SIDE_WORDS.isdisjoint(words[name])}
    for name in sorted(names):
        if keys[name] in tokens and not _SIDE_WORDS.isdisjoint(words[name]):
            raise ShardmillError(
                f"{shown(folder.path(name))} seems to describe {tokens[keys[name]]}, in a layout "
                "that is not known. To read the tokens without it, name their file or move it "
                "away. If it is a shard too, rename it"
            )
