"""Hashes the bytes of files, to notice damage or change. There are three kinds of checksum:

- A file's *checksum* is the XXH3 of all of it, and identifies its content.
- Its *block sums*, or *sums*, are one 32-bit hash for each *checksum block* of 1 KiB. They let a
  reader check any range without reading the rest. Each is salted with the file's checksum, so the
  sums of one version of a file never pass for those of another.
- An *additive checksum* identifies a large input that many workers each hash a part of.
"""

import itertools
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import xxhash

# At this size a row of 1,024 two-byte tokens spans three blocks, and the sums add 0.4% to the data.
BLOCK_BYTES = 1024
SUM = np.dtype("<u4")

Ranges = Sequence[tuple[int, int]]  # each is (start, stop)
ReadRange = Callable[[int, int], bytes | memoryview]  # returns the bytes from start up to stop

_BLOCK_STRUCT = struct.Struct(f"{BLOCK_BYTES}s")
_SUM_BYTES_IN_MEMORY = 4 << 20
_READ_BYTES = 1 << 18
_ADDITIVE_CHUNK_BYTES = 64 << 10

checksum = xxhash.xxh3_64_hexdigest


def checksum_of_chunks(chunks: Iterable[bytes], hasher: "BlockHasher | None" = None) -> str:
    """Return the checksum of the chunks, end to end. A `hasher` also gets their block sums."""
    state = hasher or xxhash.xxh3_64()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def file_checksum(*paths: str | os.PathLike[str]) -> str:
    """Return the checksum of a local file, or of several laid end to end."""
    return checksum_of_chunks(chunk for path in paths for chunk in _file_chunks(path))


def cancellable_checksum(path: str, is_cancelled: Callable[[], bool]) -> str | None:
    """Return `file_checksum(path)`, or None as soon as `is_cancelled()` is true."""
    # Large reads let a background thread take the GIL from the main thread less often.
    chunks = _file_chunks(path, chunk_bytes=8 << 20)
    found = checksum_of_chunks(itertools.takewhile(lambda _: not is_cancelled(), chunks))
    return None if is_cancelled() else found


def additive_checksum(path: str, start: int, stop: int, size: int) -> int:
    """Return one range's share of a checksum that many processes compute together.

    The shares of ranges that cover a file add up, modulo 2**64, to the same number however the
    file is divided. A share is the sum of the hashes of the 64 KiB chunks that begin in the range.
    A range that reaches `size` runs to the end of the file, since `size` may leave out a header.
    """
    first = -(-start // _ADDITIVE_CHUNK_BYTES)
    numbers: Iterable[int] = range(first, -(-stop // _ADDITIVE_CHUNK_BYTES))
    if stop >= size:
        numbers = itertools.count(first)
    chunks = _file_chunks(path, first * _ADDITIVE_CHUNK_BYTES, _ADDITIVE_CHUNK_BYTES)
    numbered = zip(numbers, chunks, strict=False)
    return sum(xxhash.xxh3_64_intdigest(chunk, number) for number, chunk in numbered) % (1 << 64)


def _file_chunks(
    path: str | os.PathLike[str], start: int = 0, chunk_bytes: int = _READ_BYTES
) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        while chunk := file.read(chunk_bytes):
            yield chunk


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def size_of_sums(size: int) -> int:
    """Return how many bytes the block sums take for a file of `size` bytes."""
    return count_blocks(size) * SUM.itemsize


def salt_of(name: str) -> int:
    """Return the salt of a file's sums, from its checksum or another hexadecimal name for it."""
    return int(name[-8:], 16)


def read_checked(
    read: ReadRange, size: int, ranges: Ranges, read_sums: ReadRange, salt: int, offset: int = 0
) -> list[memoryview] | None:
    """Read ranges of a file of `size` bytes, or return None if they do not match their sums.

    `read_sums` reads the file that holds the sums, from byte `offset` on. This reads whole blocks
    and returns slices of them, so the caller gets exactly the bytes that were checked.
    """
    found, sums, digests = [], [], list[bytes]()
    for start, stop in ranges:
        first, last = start // BLOCK_BYTES, count_blocks(stop)
        sums.append(read_sums(offset + first * SUM.itemsize, offset + last * SUM.itemsize))
        low, high = first * BLOCK_BYTES, min(last * BLOCK_BYTES, size)
        data = read(low, high)
        if len(data) != high - low:
            return None
        found.append(memoryview(data)[start - low : stop - low])
        digests += _block_digests(data)
    return found if (_as_sums(digests) ^ salt).tobytes() == b"".join(sums) else None


def _block_digests(data: bytes | memoryview) -> Iterator[bytes]:
    """Return each block's XXH64, as the loader's kernel computes it. The last is zero-padded."""
    data = memoryview(data)
    whole = len(data) - len(data) % BLOCK_BYTES
    blocks = _BLOCK_STRUCT.iter_unpack(data[:whole])  # 1-tuples, cut in C for speed
    last = [(_BLOCK_STRUCT.pack(bytes(data[whole:])),)] if whole < len(data) else []
    return itertools.starmap(xxhash.xxh64_digest, itertools.chain(blocks, last))


def _as_sums(digests: Iterable[bytes]) -> np.ndarray:
    """Return the low 32 bits of each digest, which is its sum before salting."""
    return np.frombuffer(b"".join(digests), ">u8").astype(SUM)


class BlockHasher:
    """Computes a file's checksum and block sums from its bytes, given in pieces of any size."""

    def __init__(self) -> None:
        self._hasher = xxhash.xxh3_64()
        self._partial_block = b""
        self._unsalted_sums = tempfile.SpooledTemporaryFile(_SUM_BYTES_IN_MEMORY)  # noqa: SIM115

    def hexdigest(self) -> str:
        return self._hasher.hexdigest()

    def update(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        lacking = -len(self._partial_block) % BLOCK_BYTES
        self._partial_block += data[:lacking]
        if len(self._partial_block) % BLOCK_BYTES:
            return
        data = memoryview(data)[lacking:]
        whole = len(data) - len(data) % BLOCK_BYTES
        for blocks in (self._partial_block, data[:whole]):
            self._unsalted_sums.write(_as_sums(_block_digests(blocks)).tobytes())
        self._partial_block = bytes(data[whole:])

    def sums(self, salt: int | None = None) -> Iterator[bytes]:
        """Yield the sums in pieces. Call it once, after the last `update`."""
        salt = salt_of(self.hexdigest()) if salt is None else salt
        with self._unsalted_sums as hashes:
            hashes.write(_as_sums(_block_digests(self._partial_block)).tobytes())
            hashes.seek(0)
            while chunk := hashes.read(_SUM_BYTES_IN_MEMORY):
                yield (np.frombuffer(chunk, SUM) ^ salt).tobytes()

    def __del__(self) -> None:
        self._unsalted_sums.close()


class ChecksumWriter:
    """Writes to a file, and keeps the size and checksum. A `hasher` also gets the block sums."""

    def __init__(self, file: BinaryIO, hasher: BlockHasher | None = None) -> None:
        self._file = file
        self._hasher = hasher or xxhash.xxh3_64()
        self.size = 0

    def write(self, data: bytes | np.ndarray) -> None:
        view = data if isinstance(data, bytes) else data.view(np.uint8).data
        self._file.write(view)
        self._hasher.update(view)
        self.size += len(view)

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()
