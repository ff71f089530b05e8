"""Other programs' loss masks, each in a file beside its shard.

OLMo and datatrove have a byte for each token. GPT-NeoX has the tokens again, with -100 for those
that are not trained on.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Shard
from shardmill.shards.stream import Extent, Stream, in_temporary_file
from shardmill.storage.folder import Folder, shown

_NO_LABEL = -100
# From the name of a shard to that of its mask.
_NAMES = (
    (r"(.*)_document\.bin", r"\1_label_document.bin"),
    (r"(.*)_text_document\.bin", r"\1_label_document.bin"),
    (r"(.*)input_ids(.*\.npy)", r"\1label_mask\2"),
    (r"(.*)token_ids(.*\.npy)", r"\1labels_mask\2"),
    (r"(.*\.ds)", r"\1.loss"),
)


def mask_names(name: str) -> list[str]:
    matches = ((re.fullmatch(pattern, name), mask) for pattern, mask in _NAMES)
    return [match.expand(mask) for match, mask in matches if match]


def with_mask(file: Candidate, shard: Shard) -> Shard:
    _refuse_a_mask_itself(file, shard)
    for name, stat in file.stats(*mask_names(file.name)).items():
        head = file.folder.read(name, 0, min(len(file.head), stat.size))
        is_npy = head.startswith(MAGIC_PREFIX)
        header = 10 + int.from_bytes(head[8:10], "little") if is_npy else 0
        if stat.size - header != shard.tokens * (shard.dtype.itemsize if _is_labels(name) else 1):
            if _is_labels(name) and not _has_no_label(head, shard.dtype):
                continue  # Megatron names the tokens of a field called `label` the same way
            raise ShardmillError(
                f"{shown(file.folder.path(name))} is no loss mask for the {shard.tokens:,} tokens "
                f"of {shard.name}. Copy both again, or move it away to train on every token"
            )
        return replace(shard, mask_file=name, side_files={**shard.side_files, name: stat})
    return shard


def mask_stream(folder: Folder, shards: Sequence[Shard], tokens: Stream) -> Stream:
    """A byte for each of `tokens`, which are those of the shards."""
    stored = _stored(folder, shards, tokens)
    return stored if stored.dtype == np.uint8 else in_temporary_file(_trained(stored, tokens), "u1")


def read_mask(
    folder: Folder, shards: Sequence[Shard], tokens: Stream, start: int, stop: int
) -> np.ndarray:
    """A range of the same, with no temporary file."""
    stored = _stored(folder, shards, tokens).section(start, stop)
    if stored.dtype == np.uint8:
        return stored.read(0, len(stored))
    return np.concatenate(list(_trained(stored, tokens.section(start, stop)))).astype(np.uint8)


def _stored(folder: Folder, shards: Sequence[Shard], tokens: Stream) -> Stream:
    """The masks or labels as their files have them."""
    dtype, extents = tokens.dtype if _is_labels(str(shards[0].mask_file)) else np.dtype("u1"), []
    for shard in shards:
        name = str(shard.mask_file)
        size = shard.side_files[name].size
        header = size - shard.tokens * dtype.itemsize
        extents.append(Extent(folder.file(name, size), header, shard.tokens))
    return Stream(extents, dtype)


def _trained(labels: Stream, tokens: Stream) -> Iterator[np.ndarray]:
    no_label = np.array(_NO_LABEL).astype(labels.dtype)
    for position, chunk in labels.chunks():
        is_trained = chunk != no_label
        if np.any(is_trained & (chunk != tokens.read(position, position + len(chunk)))):
            path = shown(str(labels.section(position, position + 1).extents[0].path))
            raise ShardmillError(
                f"{path} has labels that are neither {_NO_LABEL} nor its shard's tokens. "
                "Make it again, or move it away to train on every token"
            )
        yield is_trained


def _is_labels(name: str) -> bool:
    return name.endswith(".bin")


def _has_no_label(data: bytes, dtype: np.dtype) -> bool:
    """In 16 bits, -100 would be an id like any other."""
    width = dtype.itemsize
    return width >= 4 and _NO_LABEL in np.frombuffer(data, f"<i{width}", len(data) // width)


def _refuse_a_mask_itself(file: Candidate, shard: Shard) -> None:
    data = file.head[shard.offset :]
    if _has_no_label(data, shard.dtype):
        what = f"labels, such as GPT-NeoX's, with {_NO_LABEL} where nothing is trained"
    elif shard.format == "raw" and set(data) == {0, 1} and b"\1" * 4 in data:
        what = "a mask of zeros and ones, such as OLMo's"
    else:
        return
    raise ShardmillError(f"{file.path} holds {what}. Name the file of tokens that it belongs to")
