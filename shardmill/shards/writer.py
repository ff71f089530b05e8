"""Writes a dataset's files. Each appears complete or not at all."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.manifest import manifest
from shardmill.shards.manifest.manifest import INDEX_DIR, REPORT, TOKENIZER_DIR, ShardEntry
from shardmill.shards.manifest.record import SIDECAR_ENDING, SUMMED_SIDECARS, sidecar_sizes
from shardmill.storage.atomic import write_behind
from shardmill.storage.checksums import ChecksumWriter, Summer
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


@dataclass(frozen=True)
class Writer:
    """Names and writes the files of one dataset, in one of the `FORMATS`."""

    folder: Folder  # of the shards
    meta_dir: Folder  # of the manifest and sidecars: the same, unless the dataset is a single file
    name: str  # what the shards' names begin with, or the single file's name
    vocabulary: Vocabulary
    format: str = "llmc"
    has_mask: bool = False
    reports: tuple[str, ...] = (REPORT,)  # that it may write. Any other such file is the user's
    drafts: Folder | None = None  # where files lie until they are complete; else beside their name
    final: "Writer | None" = None  # if this one is `staged`: where its files will be moved

    @classmethod
    def to_folder(cls, location: str, name: str, *more: Any, **named: Any) -> "Writer":
        return cls(folder_at(location), folder_at(location), name, *more, **named)

    @classmethod
    def to_file(cls, location: str, *more: Any, **named: Any) -> "Writer":
        folder, name = parent_and_name(location)
        return cls(folder, folder / f"{name}{manifest.META_DIR_SUFFIX}", name, *more, **named)

    def staged(self) -> "Writer":
        """Return a writer of the same files in the work folder, which leaves an old dataset be."""
        folder = self.work / manifest.STAGE_DIR
        own_meta_dir = folder / f"{self.name}{manifest.META_DIR_SUFFIX}"
        meta_dir = own_meta_dir if self.is_single_file else folder
        return replace(self, folder=folder, meta_dir=meta_dir, final=self)

    @property
    def is_single_file(self) -> bool:
        return self.meta_dir != self.folder

    @property
    def path(self) -> str:
        if self.final:
            return self.final.path
        return shown(self.folder.path(self.name) if self.is_single_file else self.folder.location)

    @property
    def address(self) -> str:
        """The path or URL that opens the dataset once it is written. It may hold a password."""
        return self.folder.address(self.name if self.is_single_file else "")

    @property
    def work(self) -> Folder:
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
        if format.mask_suffix:
            endings.append(suffix + format.mask_suffix)
        return f"{prefix}({'|'.join(map(re.escape, endings))})"

    def file_name(self, split: str, number: int) -> str:
        if self.is_single_file:
            return self.name
        suffix = FORMATS[self.format].suffix
        return f"{self.name}_{split}_{_FIRST_NUMBER[split] + number:06}{suffix}"

    def existing_files(self, pattern: str) -> set[str]:
        """The locations that exist, of all that a dataset whose shards match `pattern` may have."""
        names = [manifest.MANIFEST_FILE, *self.reports]
        names += [f"{TOKENIZER_DIR}/{name}" for name in TOKENIZER_FILES]
        fixed = {self.meta_dir.path(name) for name in names if self.meta_dir.stat(name)}
        sidecars = matching_files(self.meta_dir / INDEX_DIR, pattern + SIDECAR_ENDING)
        return fixed | sidecars | matching_files(self.folder, pattern)

    def whole_shards(self) -> Callable[[ShardEntry], bool]:
        """A test of whether all of a shard's files are there now, at their sizes."""
        files, sidecars = self.folder.listing()[0], (self.meta_dir / INDEX_DIR).listing()[0]

        def is_whole(shard: ShardEntry) -> bool:
            found = [(files.get(shard.file), shard.bytes)]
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
        """`first_token` is the shard's position in its split."""
        name, format = self.file_name(split, number), FORMATS[self.format]
        position, documents, own_starts = 0, 0, []
        kinds = [kind for kind in SUMMED_SIDECARS if kind != "mask" or self.has_mask]
        summers = {kind: Summer() for kind in ["shard", *kinds]}
        with ExitStack() as stack:
            # The shard is opened first so that it is named last.
            shard_file = stack.enter_context(self.folder.create(name, self.drafts))
            shard, sidecars = ChecksumWriter(shard_file, summers["shard"]), {}
            for kind in kinds:
                file = self.meta_dir.create(manifest.sidecar_name(name, kind), self.drafts)
                sidecars[kind] = ChecksumWriter(stack.enter_context(file), summers[kind])
            own_mask: dict[str, ChecksumWriter] = {}  # the format's own file, if it has one
            if self.has_mask and format.mask_suffix:
                file = self.folder.create(name + format.mask_suffix, self.drafts)
                own_mask[name + format.mask_suffix] = ChecksumWriter(stack.enter_context(file))
            shard.write(format.header(tokens, self.vocabulary))
            for chunk in chunks:
                shard.write(chunk.tokens)
                write_behind(shard_file)
                sidecars["starts"].write(chunk.starts + (first_token + position))
                sidecars["origins"].write(chunk.origins)
                if chunk.mask is not None:
                    for mask_file in (sidecars["mask"], *own_mask.values()):
                        mask_file.write(chunk.mask)
                if self.keeps_documents_whole:
                    own_starts.append(chunk.starts + position)
                position, documents = position + len(chunk.tokens), documents + len(chunk.starts)
            assert position == tokens
            companions = self._write_companions(name, own_starts, tokens) if own_starts else {}
            sums = (chunk for summer in summers.values() for chunk in summer.sums())
            blocks = self._write(self.meta_dir, manifest.sidecar_name(name, "blocks"), sums)
        companions |= {other: file.checksum for other, file in own_mask.items()}
        checksums = {kind: file.checksum for kind, file in sidecars.items()} | {"blocks": blocks}
        return ShardEntry(
            name, split, tokens, documents, shard.size, shard.checksum, checksums, companions
        )

    def finish(self, files: Mapping[str, Iterable[bytes]], **fields: Any) -> manifest.Manifest:
        """Write `files`, such as the tokenizer's, and last the manifest with `fields`."""
        sums = {name: self._write(self.meta_dir, name, data) for name, data in files.items()}
        about = vars(self.vocabulary)
        written = manifest.Manifest(
            name=self.name,
            shard_format=self.format,
            dtype=self.vocabulary.dtype.name,
            tokenizer={key: about[key] for key in ("name", "fingerprint", "vocab_size")},
            delimiter=self.vocabulary.delimiter,
            delimiter_side=self.delimiter_side,
            files=sums,
            **fields,
        )
        self._write(self.meta_dir, manifest.MANIFEST_FILE, [written.to_bytes()])
        return written

    def _write_companions(self, name: str, starts: list[np.ndarray], tokens: int) -> dict[str, str]:
        # These formats cannot mark a fragment, so one counts as a document.
        format, edges = FORMATS[self.format], np.union1d(np.concatenate(starts), [0])
        contents = format.companions(np.append(edges, tokens), self.vocabulary)
        files = zip(format.companion_names(name), contents, strict=True)
        return {other: self._write(self.folder, other, [data]) for other, data in files}

    def _write(self, folder: Folder, name: str, pieces: Iterable[bytes]) -> str:
        """Returns the file's checksum."""
        with folder.create(name, self.drafts) as file:
            summed = ChecksumWriter(file)
            for piece in pieces:
                summed.write(piece)
        return summed.checksum


def tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, list[bytes]]:
    """Return the files that save a tokenizer beside its shards, for `Writer.finish`."""
    saved = tokenizer.files() if tokenizer else {}
    return {f"{TOKENIZER_DIR}/{name}": [data] for name, data in saved.items()}


def refuse_unfinished(meta_dir: Folder) -> None:
    work = meta_dir / manifest.WORK_DIR
    is_writing_here = work.stat(manifest.JOB_FILE) and not work.stat(manifest.REPLACING)
    if is_writing_here and not meta_dir.stat(manifest.MANIFEST_FILE):
        path = shown(meta_dir.location)
        raise ShardmillError(
            f"{path.removesuffix(manifest.META_DIR_SUFFIX)} is unfinished: its job is running, or "
            f"was stopped. Run the same job again to finish it, or delete {path} to give it up"
        )


def matching_files(folder: Folder, pattern: str) -> set[str]:
    return {folder.path(name) for name in folder.listing()[0] if re.fullmatch(pattern, name)}
