"""Writes a dataset's files. Each appears complete or not at all."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.manifest import manifest
from shardmill.shards.manifest.manifest import (
    COLUMNS_DIR,
    COLUMNS_ENDING,
    INDEX_DIR,
    SKIPPED_FILE,
    TOKENIZER_DIR,
    ColumnEntry,
    ShardEntry,
)
from shardmill.shards.manifest.record import SIDECAR_ENDING, SUMMED_SIDECARS, sidecar_sizes
from shardmill.storage.atomic import write_behind
from shardmill.storage.checksums import BlockHasher, ChecksumWriter
from shardmill.storage.folder import Folder, folder_at, parent_and_name, shown
from shardmill.tokenizer import Tokenizer

DEFAULT_SHARD_SIZE = 100_000_000
_FIRST_NUMBER = {"val": 0, "train": 1}  # as llm.c numbers them
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocabulary.json")


class Chunk(NamedTuple):
    """A run of tokens of a shard, and the documents that begin in it."""

    tokens: np.ndarray  # (tokens,)
    starts: np.ndarray  # (documents,), from the start of the chunk
    origins: np.ndarray  # (documents,)
    mask: np.ndarray | None  # (tokens,)
    columns: Any = None  # a pyarrow.Table with a row for each document, if the dataset has columns


@dataclass(frozen=True)
class Writer:
    """Names and writes the files of one dataset, in one of the `FORMATS`."""

    folder: Folder  # where the shards go
    meta_dir: Folder  # where the manifest and sidecars go: `folder`, unless it is a single file
    name: str  # what the shards' names begin with, or the single file's name
    vocabulary: Vocabulary
    format: str = "llmc"
    has_mask: bool = False
    columns: dict[str, ColumnEntry] = field(default_factory=dict)
    # The reports that this job may write. Other files of such names are the user's.
    reports: tuple[str, ...] = (SKIPPED_FILE,)
    drafts: Folder | None = None  # where incomplete files lie. By default, beside their final place
    final: "Writer | None" = None  # for a `staged` writer, the one whose place its files will take

    @classmethod
    def to_folder(cls, location: str, name: str, vocabulary: Vocabulary, **fields: Any) -> "Writer":
        """Return a writer of a folder of shards, whose names begin with `name`."""
        folder = folder_at(location)
        return cls(folder, folder, name, vocabulary, **fields)

    @classmethod
    def to_file(cls, location: str, vocabulary: Vocabulary, **fields: Any) -> "Writer":
        """Return a writer of one shard, whose manifest goes in a folder beside it."""
        folder, name = parent_and_name(location)
        return cls(folder, folder / f"{name}{manifest.META_DIR_SUFFIX}", name, vocabulary, **fields)

    def staged(self) -> "Writer":
        """Return a writer of the same files into the work folder, to keep an old dataset whole."""
        folder = self.work / manifest.STAGE_DIR
        own_meta_dir = folder / f"{self.name}{manifest.META_DIR_SUFFIX}"
        meta_dir = own_meta_dir if self.is_single_file else folder
        return replace(self, folder=folder, meta_dir=meta_dir, final=self)

    @property
    def is_single_file(self) -> bool:
        return self.meta_dir != self.folder

    @property
    def path(self) -> str:
        """The dataset's final location, as messages show it."""
        if self.final:
            return self.final.path
        return shown(self.folder.path(self.name) if self.is_single_file else self.folder.location)

    @property
    def address(self) -> str:
        """The path or URL that opens the dataset once it is written. It may hold a password."""
        return self.folder.address(self.name if self.is_single_file else "")

    @property
    def work(self) -> Folder:
        """The folder in which an unfinished job keeps its state."""
        return (self.final or self).meta_dir / manifest.WORK_DIR

    @property
    def delimiter_side(self) -> str:
        return "none" if self.vocabulary.delimiter is None else FORMATS[self.format].delimiter_side

    @property
    def keeps_documents_whole(self) -> bool:
        """Whether the format's own index forbids a document to continue in the next shard."""
        return bool(FORMATS[self.format].companion_suffixes)

    @property
    def largest_shard(self) -> int:
        """The most tokens that the format allows in one shard."""
        return FORMATS[self.format].max_bytes // self.vocabulary.dtype.itemsize

    @property
    def file_pattern(self) -> str:
        """A regex for the name of any shard or companion that this writes. job.json stores it."""
        format = FORMATS[self.format]
        if self.is_single_file:
            stem = format.stem(self.name)
            prefix, suffix = re.escape(stem), self.name.removeprefix(stem)
        else:
            prefix, suffix = rf"{re.escape(self.name)}_(val|train)_\d{{6,}}", format.suffix
        endings = [suffix, *format.companion_names(suffix)]
        if format.mask_suffix:
            endings.append(suffix + format.mask_suffix)
        return f"{prefix}({'|'.join(map(re.escape, endings))})"

    def file_name(self, split: str, number: int) -> str:
        if self.is_single_file:
            return self.name
        suffix = FORMATS[self.format].suffix
        return f"{self.name}_{split}_{_FIRST_NUMBER[split] + number:06}{suffix}"

    def existing_files(self, pattern: str) -> set[str]:
        """Return the existing files that belong to a dataset whose shards match `pattern`."""
        names = [manifest.MANIFEST_FILE, *self.reports]
        names += [f"{TOKENIZER_DIR}/{name}" for name in TOKENIZER_FILES]
        fixed = {self.meta_dir.path(name) for name in names if self.meta_dir.stat(name)}
        sidecars = matching_files(self.meta_dir / INDEX_DIR, pattern + SIDECAR_ENDING)
        return fixed | sidecars | self.column_files(pattern) | matching_files(self.folder, pattern)

    def column_files(self, pattern: str) -> set[str]:
        """Return the existing files of columns for the shards that match `pattern`."""
        return matching_files(self.meta_dir / COLUMNS_DIR, pattern + COLUMNS_ENDING)

    def whole_shards(self) -> Callable[[ShardEntry], bool]:
        """List the output once, and return a test of whether a shard's files are all complete."""
        files, sidecars = self.folder.listing()[0], (self.meta_dir / INDEX_DIR).listing()[0]
        columns = (self.meta_dir / COLUMNS_DIR).listing()[0] if self.columns else {}

        def is_whole(shard: ShardEntry) -> bool:
            found = [(files.get(shard.file), shard.bytes)]
            if shard.columns:
                name = shard.columns_name.removeprefix(f"{COLUMNS_DIR}/")
                found.append((columns.get(name), shard.columns["bytes"]))
            for kind, size in sidecar_sizes(shard).items():
                found.append((sidecars.get(f"{shard.file}.{kind}"), size))
            has_companions = all(name in files for name in shard.companions)
            return has_companions and all(stat and stat.size == size for stat, size in found)

        return is_whole

    def check_shard_size(self, tokens: int, advice: str) -> None:
        if tokens > (most := self.largest_shard):
            raise ShardmillError(
                f"an llm.c shard stays under 2 GiB, which is {most:,} of these tokens: {advice}"
            )

    def write_shard(
        self, split: str, number: int, first_token: int, tokens: int, chunks: Iterable[Chunk]
    ) -> ShardEntry:
        """Write a shard with its sidecars and companions, and return its entry for the manifest.

        `chunks` hold `tokens` tokens in all, and `first_token` is their position in the split.
        """
        name, format = self.file_name(split, number), FORMATS[self.format]
        kinds = [kind for kind in SUMMED_SIDECARS if kind != "mask" or self.has_mask]
        hashers = {kind: BlockHasher() for kind in ["shard", *kinds]}
        position = documents = 0
        own_starts = []  # for the format's own index, if it has one
        with ExitStack() as stack:
            # Files get their names in reverse order, so a shard appears only after its sidecars.
            shard_file = stack.enter_context(self.folder.create(name, self.drafts))
            shard = ChecksumWriter(shard_file, hashers["shard"])
            sidecars = {}
            for kind in kinds:
                file = self.meta_dir.create(manifest.sidecar_name(name, kind), self.drafts)
                sidecars[kind] = ChecksumWriter(stack.enter_context(file), hashers[kind])
            own_mask: dict[str, ChecksumWriter] = {}  # the format's own mask file, if it has one
            if self.has_mask and format.mask_suffix:
                file = self.folder.create(name + format.mask_suffix, self.drafts)
                own_mask[name + format.mask_suffix] = ChecksumWriter(stack.enter_context(file))

            if self.columns:
                from shardmill.shards.columns import ColumnSpool, write_columns

                spool = ColumnSpool(self.columns, stack)

            shard.write(format.header(tokens, self.vocabulary))
            for chunk in chunks:
                shard.write(chunk.tokens)
                write_behind(shard_file)
                sidecars["starts"].write(chunk.starts + (first_token + position))
                sidecars["origins"].write(chunk.origins)
                if chunk.mask is not None:
                    for mask_file in (sidecars["mask"], *own_mask.values()):
                        mask_file.write(chunk.mask)
                if self.columns:
                    spool.add(chunk.columns)
                if self.keeps_documents_whole:
                    own_starts.append(chunk.starts + position)
                position += len(chunk.tokens)
                documents += len(chunk.starts)
            assert position == tokens

            columns = None
            if self.columns:
                columns = write_columns(self.meta_dir, name, spool, spool.schema, self.drafts)
            companions = self._write_companions(name, own_starts, tokens) if own_starts else {}
            sums = (piece for hasher in hashers.values() for piece in hasher.sums())
            sums_name = manifest.sidecar_name(name, "blocks")
            blocks = write_pieces(self.meta_dir, sums_name, sums, self.drafts)
        return ShardEntry(
            file=name,
            split=split,
            tokens=tokens,
            documents=documents,
            bytes=shard.size,
            xxh3=shard.checksum,
            sidecars={kind: file.checksum for kind, file in sidecars.items()} | {"blocks": blocks},
            companions=companions | {other: file.checksum for other, file in own_mask.items()},
            columns=columns,
        )

    def finish(self, files: Mapping[str, Iterable[bytes]], **fields: Any) -> manifest.Manifest:
        """Write the tokenizer's files and the reports, and then the manifest, which marks the end.

        `files` has each file's pieces by its name, and `fields` the manifest's other fields.
        """
        checksums = {
            name: write_pieces(self.meta_dir, name, data, self.drafts)
            for name, data in files.items()
        }
        written = manifest.Manifest(
            name=self.name,
            shard_format=self.format,
            dtype=self.vocabulary.dtype.name,
            tokenizer=manifest.TokenizerEntry(
                name=self.vocabulary.name,
                fingerprint=self.vocabulary.fingerprint,
                vocab_size=self.vocabulary.vocab_size,
            ),
            delimiter=self.vocabulary.delimiter,
            delimiter_side=self.delimiter_side,
            files=checksums,
            columns=self.columns,
            **fields,
        )
        self.meta_dir.write(manifest.MANIFEST_FILE, written.to_bytes(), self.drafts)
        return written

    def _write_companions(self, name: str, starts: list[np.ndarray], tokens: int) -> dict[str, str]:
        """Write the format's own files beside a shard, and return their checksums by name."""
        # These formats cannot mark a fragment, so one counts as a document.
        edges = np.union1d(np.concatenate(starts), [0])
        format = FORMATS[self.format]
        contents = format.companions(np.append(edges, tokens), self.vocabulary)
        files = zip(format.companion_names(name), contents, strict=True)
        return {each: write_pieces(self.folder, each, [data], self.drafts) for each, data in files}


def write_pieces(
    folder: Folder, name: str, pieces: Iterable[bytes], drafts: Folder | None = None
) -> str:
    """Write a file, and return its checksum."""
    with folder.create(name, drafts) as file:
        summed = ChecksumWriter(file)
        for piece in pieces:
            summed.write(piece)
    return summed.checksum


def tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, list[bytes]]:
    """Return the files that save a tokenizer beside its shards, for `Writer.finish`."""
    saved = tokenizer.files() if tokenizer else {}
    return {f"{TOKENIZER_DIR}/{name}": [data] for name, data in saved.items()}


def remove_unless_in_use(work: Folder) -> None:
    """Remove a finished dataset's work folder, unless an unfinished job keeps its work there."""
    files, folders = work.listing()
    if manifest.JOB_FILE not in files and manifest.SCORE_DIR not in folders:
        work.remove_tree()


def matching_files(folder: Folder, pattern: str) -> set[str]:
    """Return the locations of the files in `folder` whose names match a regex."""
    return {folder.path(name) for name in folder.listing()[0] if re.fullmatch(pattern, name)}
