"""Reads other programs' loss masks, each of which is a file beside its shard.

OLMo and datatrove store a byte for each token. GPT-NeoX stores *labels*: the tokens again, with
-100 in place of those that are not trained on.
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

_IGNORED_LABEL = -100
# Each pair is a regex for a shard's name, and the name of its mask.
_NAMES = (
    (r"(.*)_document\.bin", r"\1_label_document.bin"),
    (r"(.*)_text_document\.bin", r"\1_label_document.bin"),
    (r"(.*)input_ids(.*\.npy)", r"\1label_mask\2"),
    (r"(.*)token_ids(.*\.npy)", r"\1labels_mask\2"),
    (r"(.*\.ds)", r"\1.loss"),
)


def mask_names(name: str) -> list[str]:
    """Return the names that a shard's mask could have."""
    matches = ((re.fullmatch(pattern, name), mask) for pattern, mask in _NAMES)
    return [match.expand(mask) for match, mask in matches if match]


def with_mask(file: Candidate, shard: Shard) -> Shard:
    """Return the shard with its mask file, if one lies beside it."""
    _refuse_a_mask_itself(file, shard)
    for name, stat in file.stats(*mask_names(file.name)).items():
        head = file.folder.read(name, 0, min(len(file.head), stat.size))
        is_npy = head.startswith(MAGIC_PREFIX)
        header = 10 + int.from_bytes(head[8:10], "little") if is_npy else 0
        width = shard.dtype.itemsize if _is_labels(name) else 1
        if stat.size - header != shard.tokens * width:
            if _is_labels(name) and not _holds_ignored_label(head, shard.dtype):
                continue  # Megatron names the tokens of a field called `label` the same way
            raise ShardmillError(
                f"{shown(file.folder.path(name))} is no loss mask for the {shard.tokens:,} tokens "
                f"of {shard.name}. Copy both again, or move it away to train on every token"
            )
        return replace(shard, mask_file=name, side_files={**shard.side_files, name: stat})
    return shard


def mask_stream(folder: Folder, shards: Sequence[Shard], tokens: Stream) -> Stream:
    """Return the mask as a byte for each of `tokens`, which are the shards' tokens."""
    stored = _stored(folder, shards, tokens)
    if stored.dtype == np.uint8:
        return stored
    return in_temporary_file(_labels_as_mask(stored, tokens), "u1")


def read_mask(
    folder: Folder, shards: Sequence[Shard], tokens: Stream, start: int, stop: int
) -> np.ndarray:
    """Return a range of `mask_stream`, without writing a temporary file."""
    stored = _stored(folder, shards, tokens).section(start, stop)
    if stored.dtype == np.uint8:
        return stored.read(0, len(stored))
    parts = _labels_as_mask(stored, tokens.section(start, stop))
    return np.concatenate(list(parts)).astype(np.uint8)


def _stored(folder: Folder, shards: Sequence[Shard], tokens: Stream) -> Stream:
    """Return the masks or labels as their files store them."""
    dtype = tokens.dtype if _is_labels(str(shards[0].mask_file)) else np.dtype("u1")
    extents = []
    for shard in shards:
        name = str(shard.mask_file)
        size = shard.side_files[name].size
        header = size - shard.tokens * dtype.itemsize
        extents.append(Extent(folder.file(name, size), header, shard.tokens))
    return Stream(extents, dtype)


def _labels_as_mask(labels: Stream, tokens: Stream) -> Iterator[np.ndarray]:
    """Yield which tokens are trained on, and refuse labels that differ from their tokens."""
    ignored = np.array(_IGNORED_LABEL).astype(labels.dtype)
    for position, chunk in labels.chunks():
        is_trained = chunk != ignored
        if np.any(is_trained & (chunk != tokens.read(position, position + len(chunk)))):
            path = shown(str(labels.section(position, position + 1).extents[0].path))
            raise ShardmillError(
                f"{path} has labels that are neither {_IGNORED_LABEL} nor its shard's tokens. "
                "Make it again, or move it away to train on every token"
            )
        yield is_trained


def _is_labels(name: str) -> bool:
    return name.endswith(".bin")


def _holds_ignored_label(data: bytes, dtype: np.dtype) -> bool:
    """Whether `data` holds -100. In 16 bits that cannot be told from a token's id."""
    width = dtype.itemsize
    return width >= 4 and _IGNORED_LABEL in np.frombuffer(data, f"<i{width}", len(data) // width)


def _refuse_a_mask_itself(file: Candidate, shard: Shard) -> None:
    """Refuse a file of labels or a mask that was given as a shard."""
    data = file.head[shard.offset :]
    if _holds_ignored_label(data, shard.dtype):
        what = f"labels, such as GPT-NeoX's, with {_IGNORED_LABEL} where nothing is trained"
    elif shard.format == "raw" and set(data) == {0, 1} and b"\1" * 4 in data:
        what = "a mask of zeros and ones, such as OLMo's"
    else:
        return
    raise ShardmillError(f"{file.path} holds {what}. Name the file of tokens that it belongs to")
