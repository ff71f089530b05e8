"""A table of every token's bytes, which decodes without loading a tokenizer library."""

import io
import itertools
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.tokenizer.definition import BYTE_ALPHABET

_BYTE_OF = {ord(character): byte for byte, character in BYTE_ALPHABET.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class ByteTable:
    """Holds every token's bytes. Entry `i` is `data[offsets[i]:offsets[i + 1]]`.

    Token `t` is entry `t`. But SentencePiece drops the leading space of a text's first token, so
    there it is entry `t + first_shift`. In other vocabularies, `first_shift` is 0.
    """

    data: np.ndarray  # (bytes,)
    offsets: np.ndarray  # (entries + 1,)
    first_shift: int

    @classmethod
    def from_entries(cls, middle: list[bytes], first: list[bytes]) -> "ByteTable":
        """Build a table from each token's bytes in the `middle` of a text, and as its `first`."""
        entries = middle if first == middle else middle + first
        offsets = np.cumsum([0, *map(len, entries)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(entries), np.uint8), offsets, len(entries) - len(middle))

    @classmethod
    def load(cls, path: Path) -> "ByteTable":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(arrays["data"], arrays["offsets"], int(arrays["first_shift"]))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, data=self.data, offsets=self.offsets, first_shift=self.first_shift)
        return file.getvalue()

    @cached_property
    def entries(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def gather(self, entries: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """Join many entries, and return their offsets too. Unlike numba, Arrow starts at once."""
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
        return entries[ids[0] + self.first_shift] + b"".join([entries[token] for token in ids[1:]])


def build_table(reference: Any, spec: dict) -> tuple[ByteTable, bool]:
    """Return the table of a `tokenizers.Tokenizer`, and whether its vocabulary is byte-level."""
    names = {token: name for name, token in reference.get_vocab().items()}
    ids = range(max(names) + 1)
    added = reference.get_added_tokens_decoder()
    stages = json.dumps([spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")])
    if '"type": "ByteLevel"' in stages and not spec["model"].get("end_of_word_suffix"):
        table = [
            names[t].encode() if t in added else from_byte_alphabet(names.get(t, "")) for t in ids
        ]
        return ByteTable.from_entries(table, table), True

    # Otherwise ask the decoder what each token gives, both alone and after an anchor token.
    anchor = reference.encode("a", add_special_tokens=False).ids[-1:] or [max(names)]
    skip = len(reference.decode(anchor, False))
    first = [text.encode() for text in reference.decode_batch([[t] for t in ids], False)]
    pairs = reference.decode_batch([[*anchor, t] for t in ids], False)
    middle = [text[skip:].encode() for text in pairs]
    if '"type": "ByteFallback"' in stages:
        for token, name in names.items():
            if (match := _BYTE_TOKEN.fullmatch(name)) and int(match[1], 16) >= 0x80:
                first[token] = middle[token] = bytes.fromhex(match[1])
    return ByteTable.from_entries(middle, first), False


def from_byte_alphabet(name: str) -> bytes:
    if all(ord(character) in _BYTE_OF for character in name):
        return name.translate(_BYTE_OF).encode("latin-1")
    return name.encode()
