"""The bytes of every token: decoding without an engine."""

import io
import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.tokenizer.ranks import BYTE_ALPHABET

_BYTE_OF = {ord(character): byte for byte, character in BYTE_ALPHABET.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class ByteTable:
    """Entry `i` is `data[offsets[i]:offsets[i + 1]]`.

    Token `t` is entry `t`, but at the start of a text it is entry `t + opening`: there
    SentencePiece drops its leading space. `opening` is 0 where the place makes no difference.
    """

    data: np.ndarray
    offsets: np.ndarray
    opening: int

    @classmethod
    def of(cls, middle: list[bytes], first: list[bytes]) -> "ByteTable":
        entries = middle if first == middle else middle + first
        offsets = np.cumsum([0, *map(len, entries)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(entries), np.uint8), offsets, len(entries) - len(middle))

    @classmethod
    def load(cls, path: Path) -> "ByteTable":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(arrays["data"], arrays["offsets"], int(arrays["opening"]))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, data=self.data, offsets=self.offsets, opening=self.opening)
        return file.getvalue()

    @cached_property
    def entries(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def gather(self, entries: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """Many entries end to end, and their offsets. Arrow's take needs no compiler to start."""
        import pyarrow as pa

        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        table = pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)
        kind = pa.from_numpy_dtype(entries.dtype)
        indices = pa.Array.from_buffers(kind, len(entries), [None, pa.py_buffer(entries)])
        _, offsets, data = table.take(indices).buffers()
        return memoryview(data).cast("B"), np.frombuffer(offsets, np.int64, len(entries) + 1)

    def decode(self, ids: list[int]) -> bytes:
        if not ids:
            return b""
        entries = self.entries
        return entries[ids[0] + self.opening] + b"".join([entries[token] for token in ids[1:]])


def build_table(reference: Any, spec: dict) -> tuple[ByteTable, bool]:
    """The table of a `tokenizers` tokenizer, and whether its tokens are plain bytes."""
    names = {token: name for name, token in reference.get_vocab().items()}
    ids = range(max(names) + 1)
    added = reference.get_added_tokens_decoder()
    stages = [spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")]
    if _has_step(stages, "ByteLevel") and not spec["model"].get("end_of_word_suffix"):
        table = [names[t].encode() if t in added else _unspell(names.get(t, "")) for t in ids]
        return ByteTable.of(table, table), True

    # Ask the decoder itself what each token gives, alone and after another.
    anchor = reference.encode("a", add_special_tokens=False).ids[-1:] or [max(names)]
    skip = len(reference.decode(anchor, False))
    first = [text.encode() for text in reference.decode_batch([[t] for t in ids], False)]
    pairs = reference.decode_batch([[*anchor, t] for t in ids], False)
    middle = [text[skip:].encode() for text in pairs]
    if _has_step(stages, "ByteFallback"):
        for token, name in names.items():
            if (match := _BYTE_TOKEN.fullmatch(name)) and int(match[1], 16) >= 0x80:
                first[token] = middle[token] = bytes.fromhex(match[1])
    return ByteTable.of(middle, first), False


def _unspell(name: str) -> bytes:
    if all(ord(character) in _BYTE_OF for character in name):
        return name.translate(_BYTE_OF).encode("latin-1")
    return name.encode()


def _has_step(node: object, kind: str) -> bool:
    if isinstance(node, dict):
        return node.get("type") == kind or _has_step(list(node.values()), kind)
    return isinstance(node, list) and any(_has_step(child, kind) for child in node)
