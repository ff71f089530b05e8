"""Writes a dataset's files. Each appears whole or not at all."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.atomic import write_behind
from shardmill.io.folder import Folder, folder_at, parent_and_name, shown
from shardmill.shards import manifest
from shardmill.shards.checksums import SummedFile, checksum
from shardmill.shards.formats import datatrove, llmc, megatron, npy
from shardmill.shards.manifest import META_DIR_SUFFIX, WORK, Manifest, ShardEntry, sidecar_name
from shardmill.tokenizer import Tokenizer

DEFAULT_SHARD_SIZE = 100_000_000
SUFFIXES = {"llmc": ".bin", "raw": ".bin", "npy": ".npy", "megatron": ".bin", "datatrove": ".ds"}
_FIRST_NUMBER = {"val": 0, "train": 1}  # as llm.c numbers them


class Chunk(NamedTuple):
    """A stretch of a shard, and the documents that begin in it."""

    tokens: np.ndarray
    starts: np.ndarray  # from the start of the chunk
    origins: np.ndarray
    mask: np.ndarray | None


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


@dataclass(frozen=True)
class Writer:
    folder: Folder  # of the shards
    meta_dir: Folder  # of the manifest and sidecars: the same, unless the dataset is a lone file
    name: str  # what the shards' names begin with, or the lone file's name
    vocabulary: Vocabulary
    format: str = "llmc"
    has_mask: bool = False

    @classmethod
    def to_folder(cls, location: str, name: str, *more: Any, **named: Any) -> "Writer":
        return cls(folder_at(location), folder_at(location), name, *more, **named)

    @classmethod
    def to_file(cls, location: str, *more: Any, **named: Any) -> "Writer":
        folder, name = parent_and_name(location)
        return cls(folder, folder / f"{name}{META_DIR_SUFFIX}", name, *more, **named)

    @property
    def is_single_file(self) -> bool:
        return self.meta_dir != self.folder

    @property
    def path(self) -> str:
        return shown(self.folder.path(self.name) if self.is_single_file else self.folder.location)

    @property
    def work(self) -> Folder:
        return self.meta_dir / WORK

    @property
    def delimiter_side(self) -> str:
        if self.vocabulary.delimiter is None:
            return "none"
        return "before" if self.format in ("llmc", "npy") else "after"

    @property
    def keeps_documents_whole(self) -> bool:
        """Whether the format's own index forbids a document to run on into the next shard."""
        return self.format in ("megatron", "datatrove")

    @property
    def file_pattern(self) -> str:
        """Matches the name of every shard that this may write, and of its companions."""
        stem = self.name.removesuffix(".bin") if self.format == "megatron" else self.name
        if not self.is_single_file:
            stem, suffix = rf"{re.escape(self.name)}_(val|train)_\d{{6,}}", SUFFIXES[self.format]
        else:
            stem, suffix = re.escape(stem), self.name.removeprefix(stem)
        endings = {
            "megatron": [suffix, ".idx"],
            "datatrove": [suffix, f"{suffix}.index", f"{suffix}.metadata"],
        }.get(self.format, [suffix])
        return f"{stem}({'|'.join(map(re.escape, endings))})"

    def file_name(self, split: str, number: int) -> str:
        if self.is_single_file:
            return self.name
        return f"{self.name}_{split}_{_FIRST_NUMBER[split] + number:06}{SUFFIXES[self.format]}"

    @property
    def largest_shard(self) -> int:
        """In tokens."""
        room = llmc.MAX_BYTES - llmc.HEADER_BYTES if self.format == "llmc" else sys.maxsize
        return room // self.vocabulary.dtype.itemsize

    def check_shard_size(self, tokens: int, advice: str) -> None:
        if tokens > (most := self.largest_shard):
            raise ShardmillError(
                f"an llm.c shard stays under 2 GiB, which is {most:,} of these tokens: {advice}"
            )

    def write_shard(
        self, split: str, number: int, first_token: int, tokens: int, chunks: Iterable[Chunk]
    ) -> ShardEntry:
        """`first_token` is the shard's place in its split."""
        name, position, documents = self.file_name(split, number), 0, 0
        kinds = ["starts", "origins", *(["mask"] if self.has_mask else [])]
        own_starts = []
        with ExitStack() as stack:
            # The shard is opened first so that it is named last.
            shard_file = stack.enter_context(self.folder.create(name, self.work))
            shard = SummedFile(shard_file)
            sidecars = {
                kind: SummedFile(
                    stack.enter_context(self.meta_dir.create(sidecar_name(name, kind), self.work))
                )
                for kind in kinds
            }
            shard.write(self._header(tokens))
            for chunk in chunks:
                shard.write(chunk.tokens)
                write_behind(shard_file)
                sidecars["starts"].write(chunk.starts + (first_token + position))
                sidecars["origins"].write(chunk.origins)
                if chunk.mask is not None:
                    sidecars["mask"].write(chunk.mask)
                if self.keeps_documents_whole:
                    own_starts.append(chunk.starts + position)
                position, documents = position + len(chunk.tokens), documents + len(chunk.starts)
            assert position == tokens
            companions = self._write_all(self.folder, self._companions(name, own_starts, tokens))
        sums = {kind: file.checksum for kind, file in sidecars.items()}
        return ShardEntry(
            name, split, tokens, documents, shard.size, shard.checksum, sums, companions
        )

    def write_tokenizer(self, tokenizer: Tokenizer) -> dict[str, str]:
        files = {f"{manifest.TOKENIZER}/{name}": data for name, data in tokenizer.files().items()}
        return self._write_all(self.meta_dir, files)

    def write_report(self, lines: Iterable[bytes]) -> dict[str, str]:
        with self.meta_dir.create(manifest.REPORT, self.work) as file:
            report = SummedFile(file)
            for line in lines:
                report.write(line)
        return {manifest.REPORT: report.checksum}

    def write_manifest(self, **fields: Any) -> Manifest:
        vocabulary = self.vocabulary
        written = Manifest(
            name=self.name,
            shard_format=self.format,
            dtype=vocabulary.dtype.name,
            tokenizer={
                key: getattr(vocabulary, key) for key in ("name", "fingerprint", "vocab_size")
            },
            delimiter=vocabulary.delimiter,
            delimiter_side=self.delimiter_side,
            **fields,
        )
        self.meta_dir.write(manifest.NAME, written.to_bytes(), self.work)
        return written

    def _header(self, tokens: int) -> bytes:
        vocabulary = self.vocabulary
        if self.format == "llmc":
            fingerprint = vocabulary.fingerprint or llmc.UNKNOWN_FINGERPRINT
            stamp = llmc.Stamp(fingerprint, vocabulary.vocab_size or 0, vocabulary.delimiter)
            return llmc.header(tokens, vocabulary.dtype, stamp)
        return npy.header(tokens, vocabulary.dtype) if self.format == "npy" else b""

    def _companions(self, name: str, starts: list[np.ndarray], tokens: int) -> dict[str, bytes]:
        if not self.keeps_documents_whole:
            return {}
        dtype = self.vocabulary.dtype
        # These formats have no place for a fragment, so one counts as a document.
        edges = np.union1d(np.concatenate(starts), [0])
        if self.format == "megatron":
            return {megatron.index_name(name): megatron.index_bytes(edges, tokens, dtype)}
        return datatrove.companions(name, edges, tokens, dtype, self.vocabulary.name)

    def _write_all(self, folder: Folder, files: Mapping[str, bytes]) -> dict[str, str]:
        for name, data in files.items():
            folder.write(name, data, self.work)
        return {name: checksum(data) for name, data in files.items()}
