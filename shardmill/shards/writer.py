"""Writes a dataset's files. Each appears complete or not at all."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.atomic import write_behind
from shardmill.io.folder import Folder, folder_at, parent_and_name, shown
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.manifest import (
    INDEX_DIR,
    MANIFEST_FILE,
    META_DIR_SUFFIX,
    REPORT,
    TOKENIZER_DIR,
    WORK_DIR,
    ChecksumWriter,
    Manifest,
    ShardEntry,
    checksum,
    sidecar_name,
)
from shardmill.tokenizer import Tokenizer

DEFAULT_SHARD_SIZE = 100_000_000
_FIRST_NUMBER = {"val": 0, "train": 1}  # as llm.c numbers them
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocabulary.json")
_FIXED_NAMES = (MANIFEST_FILE, REPORT, *(f"{TOKENIZER_DIR}/{name}" for name in _TOKENIZER_FILES))


class Chunk(NamedTuple):
    """A run of tokens of a shard, and the documents that begin in it."""

    tokens: np.ndarray  # (tokens,)
    starts: np.ndarray  # (documents,), from the start of the chunk
    origins: np.ndarray  # (documents,)
    mask: np.ndarray | None  # (tokens,)


@dataclass(frozen=True)
class Writer:
    """Names and writes the files of one dataset, in one of the `FORMATS`."""

    folder: Folder  # of the shards
    meta_dir: Folder  # of the manifest and sidecars: the same, unless the dataset is a single file
    name: str  # what the shards' names begin with, or the single file's name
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
        return self.meta_dir / WORK_DIR

    @property
    def delimiter_side(self) -> str:
        return "none" if self.vocabulary.delimiter is None else FORMATS[self.format].delimiter_side

    @property
    def keeps_documents_whole(self) -> bool:
        """Whether the format's own index forbids a document to continue in the next shard."""
        return bool(FORMATS[self.format].companion_suffixes)

    @property
    def largest_shard(self) -> int:
        """In tokens."""
        return FORMATS[self.format].max_bytes // self.vocabulary.dtype.itemsize

    @property
    def file_pattern(self) -> str:
        """Matches every shard that this may write, and its companions. job.json stores it."""
        format = FORMATS[self.format]
        if self.is_single_file:
            stem = format.stem(self.name)
            prefix, suffix = re.escape(stem), self.name.removeprefix(stem)
        else:
            prefix, suffix = rf"{re.escape(self.name)}_(val|train)_\d{{6,}}", format.suffix
        endings = [suffix, *format.companion_names(suffix)]
        return f"{prefix}({'|'.join(map(re.escape, endings))})"

    def file_name(self, split: str, number: int) -> str:
        if self.is_single_file:
            return self.name
        suffix = FORMATS[self.format].suffix
        return f"{self.name}_{split}_{_FIRST_NUMBER[split] + number:06}{suffix}"

    def existing_files(self, pattern: str) -> set[str]:
        """The locations that exist, of all that a dataset whose shards match `pattern` may have."""
        meta_dir = self.meta_dir
        fixed = {meta_dir.path(name) for name in _FIXED_NAMES if meta_dir.stat(name)}
        sidecars = matching_files(meta_dir / INDEX_DIR, rf"{pattern}\.(starts|origins|mask)")
        return fixed | sidecars | matching_files(self.folder, pattern)

    def check_shard_size(self, tokens: int, advice: str) -> None:
        if tokens > (most := self.largest_shard):
            raise ShardmillError(
                f"an llm.c shard stays under 2 GiB, which is {most:,} of these tokens: {advice}"
            )

    def write_shard(
        self, split: str, number: int, first_token: int, tokens: int, chunks: Iterable[Chunk]
    ) -> ShardEntry:
        """`first_token` is the shard's position in its split."""
        name, position, documents = self.file_name(split, number), 0, 0
        kinds = ["starts", "origins", *(["mask"] if self.has_mask else [])]
        own_starts = []
        with ExitStack() as stack:
            # The shard is opened first so that it is named last.
            shard_file = stack.enter_context(self.folder.create(name, self.work))
            shard = ChecksumWriter(shard_file)
            sidecars = {}
            for kind in kinds:
                file = self.meta_dir.create(sidecar_name(name, kind), self.work)
                sidecars[kind] = ChecksumWriter(stack.enter_context(file))
            shard.write(FORMATS[self.format].header(tokens, self.vocabulary))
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
        files = {f"{TOKENIZER_DIR}/{name}": data for name, data in tokenizer.files().items()}
        return self._write_all(self.meta_dir, files)

    def write_report(self, lines: Iterable[bytes]) -> dict[str, str]:
        with self.meta_dir.create(REPORT, self.work) as file:
            report = ChecksumWriter(file)
            for line in lines:
                report.write(line)
        return {REPORT: report.checksum}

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
        self.meta_dir.write(MANIFEST_FILE, written.to_bytes(), self.work)
        return written

    def _companions(self, name: str, starts: list[np.ndarray], tokens: int) -> dict[str, bytes]:
        if not self.keeps_documents_whole:
            return {}
        # These formats cannot mark a fragment, so one counts as a document.
        format, edges = FORMATS[self.format], np.union1d(np.concatenate(starts), [0])
        contents = format.companions(np.append(edges, tokens), self.vocabulary)
        return dict(zip(format.companion_names(name), contents, strict=True))

    def _write_all(self, folder: Folder, files: Mapping[str, bytes]) -> dict[str, str]:
        for name, data in files.items():
            folder.write(name, data, self.work)
        return {name: checksum(data) for name, data in files.items()}


def matching_files(folder: Folder, pattern: str) -> set[str]:
    return {folder.path(name) for name in folder.listing()[0] if re.fullmatch(pattern, name)}
