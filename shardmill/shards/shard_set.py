"""`ShardSet`, which reads a dataset's shards as one stream of tokens with one index."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import FORMATS, masks
from shardmill.shards.formats.base import Shard
from shardmill.shards.manifest.manifest import (
    MANIFEST_FILE,
    ORIGIN,
    UNITS,
    ColumnEntry,
    Manifest,
    read_manifest,
)
from shardmill.shards.stream import Extent, Stream
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.folder import Folder, is_remote, shown

if TYPE_CHECKING:
    from shardmill.shards.columns import ColumnReader

_STARTS_IN_ONE_READ = 1 << 14
_INDEX_READS_KEPT = 32


@dataclass(frozen=True)
class ShardSet:
    """The shards that a path names. A position counts tokens from the start of the first."""

    location: str  # the folder, a single file, or a pattern
    folder: Folder
    shards: Sequence[Shard]  # val, then train
    gap: str | None = None  # the name of a shard that is missing from a numbered series
    is_pattern: bool = False

    @property
    def path(self) -> str:
        """The location as messages show it."""
        return shown(self.location)

    @property
    def is_single_file(self) -> bool:
        return self.location != self.folder.location and not self.is_pattern

    @property
    def is_unsplit(self) -> bool:
        """Whether this is one file or one split's pattern, and so always opens as train."""
        return self.is_single_file or (self.is_pattern and self.splits == ("train",))

    @property
    def address(self) -> str:
        """The path or URL that opens the same shards. Unlike `location`, it may hold a password."""
        is_folder = self.location == self.folder.location
        return self.folder.address("" if is_folder else os.path.basename(self.location))

    @property
    def dtype(self) -> np.dtype:
        return self.shards[0].dtype

    @property
    def format(self) -> str:
        return self.shards[0].format

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(shard.split for shard in self.shards))

    @cached_property
    def manifest(self) -> Manifest | None:
        """The one manifest that lists all of these shards, if there is one."""
        first = self.shards[0].record
        meta_dirs = {s.record and s.record.meta_dir for s in self.shards}
        return first.manifest if first and len(meta_dirs) == 1 else None

    @property
    def recorded_counts(self) -> dict[str, Any]:
        """The manifest's counts, or none if these are only a few of the shards that it counts."""
        manifest = self.manifest
        return manifest.counts if manifest and len(manifest.shards) == len(self.shards) else {}

    @cached_property
    def has_index(self) -> bool:
        return all(shard.index is not None for shard in self.shards)

    @cached_property
    def edges(self) -> list[int]:
        """The position at which each shard begins, and at which the last one ends."""
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    @cached_property
    def tokens(self) -> Stream:
        extents = []
        for shard in self.shards:
            listed = shard.record.shard_file(self.folder, shard.name) if shard.record else None
            file = self.folder.file(shard.name, shard.stat.size)
            extents.append(Extent(file, shard.offset, shard.tokens, listed))
        return Stream(extents, self.dtype)

    @property
    def has_mask(self) -> bool:
        ours = (shard.record and "mask" in shard.record.entry.sidecars for shard in self.shards)
        return all(ours) or all(shard.mask_file for shard in self.shards)

    @cached_property
    def mask(self) -> Stream | None:
        """The loss mask, if there is one: a byte for each token, which is 0 if not trained on."""
        if not self.has_mask:
            return None
        if self.shards[0].mask_file:
            return masks.mask_stream(self.folder, self.shards, self.tokens)
        records = [shard.record for shard in self.shards if shard.record]
        return Stream([r.sidecar_extent("mask", r.entry.tokens) for r in records], "u1")

    @cached_property
    def masks_tokens(self) -> bool:
        """Whether a mask hides any token. datatrove's often hides none."""
        return self.mask is not None and not all(chunk.all() for _, chunk in self.mask.chunks())

    @cached_property
    def recorded_starts(self) -> Stream | None:
        """Each document's position in its split, straight from our sidecars.

        None unless these shards are one split of a manifest, from its start and with no gap.
        """
        records = [shard.record for shard in self.shards if shard.record]
        if not self.manifest or [r.first_token for r in records] != self.edges[:-1]:
            return None
        return Stream([r.sidecar_extent("starts", r.documents) for r in records], "<i8")

    @property
    def columns(self) -> dict[str, ColumnEntry]:
        """The names of the documents' columns, each with where it came from."""
        return self.manifest.columns if self.manifest else {}

    @cached_property
    def column_reader(self) -> "ColumnReader":
        """Reads the `columns`. It numbers the documents from 0, through all of these shards."""
        from shardmill.shards.columns import ColumnReader

        return ColumnReader([shard.record for shard in self.shards if shard.record])

    def check_has_columns(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise ShardmillError(no_column_message(self.path, name, list(self.columns)))

    def with_current_columns(self) -> "ShardSet":
        """Return the same shards with the manifest as it is now, since `score` may change it."""
        if self.manifest is None or (first := self.shards[0].record) is None:
            return self
        manifest = read_manifest(first.meta_dir.unpinned())
        if manifest == self.manifest:
            return self
        entries = {(each.file, each.xxh3): each for each in manifest.shards} if manifest else {}
        shards = []
        for shard in self.shards:
            assert shard.record is not None
            entry = entries.get((shard.record.entry.file, shard.record.entry.xxh3))
            if manifest is None or entry is None:
                raise ShardmillError(f"{self.path} was replaced after it was opened: open it again")
            record = replace(shard.record, manifest=manifest, entry=entry)
            shards.append(replace(shard, record=record, index=record))
        return replace(self, shards=shards)

    def documents_before(self, position: int) -> int:
        """Return how many documents begin before `position`. It needs an index."""
        counts = [shard.index.documents for shard in self.shards if shard.index]
        for number, first, _ in self._indexed(position, position + 1):
            return sum(counts[:number]) + first
        return sum(counts)

    def read_mask(self, start: int, stop: int) -> np.ndarray:
        """Return a range of `mask`, without converting all of another program's labels first."""
        if self.shards[0].mask_file:
            mask = masks.read_mask(self.folder, self.shards, self.tokens, start, stop)
            self.check_unchanged(start, stop)
            return mask
        assert self.mask is not None
        return self.mask.read(start, stop)

    def check_unchanged(self, start: int, stop: int) -> None:
        """Refuse tokens that were just read, if their files have changed since they were opened.

        This is for local shards with no manifest, which have no checksums to compare a read with.
        """
        if is_remote(self.location):  # the store checks the version in every reply
            return
        first, last = bisect.bisect_right(self.edges, start), bisect.bisect_left(self.edges, stop)
        for shard in self.shards[first - 1 : last]:
            if shard.record:
                continue
            for name, stat in {shard.name: shard.stat, **shard.side_files}.items():
                if self.folder.stat(name) != stat:
                    path = shown(self.folder.path(name))
                    raise changed_error(InputFile(path, stat.size, stat.version))

    def unchecked(self) -> "ShardSet":
        """Return the same shards, to be read without checksums."""
        shards = []
        for shard in self.shards:
            if shard.record:
                record = replace(shard.record, verify=False)
                shard = replace(shard, record=record, index=record)
            shards.append(shard)
        return replace(self, shards=shards)

    def lies_at(self, location: str) -> bool:
        """Whether `location` is where these shards are, under any spelling or link."""
        exist = os.path.exists(location) and os.path.exists(self.location)
        return location == self.location or (exist and os.path.samefile(location, self.location))

    def paths(self) -> list[str]:
        """Return every file that reading these shards may need."""
        paths: list[str] = []
        for shard in self.shards:
            if record := shard.record:
                paths.append(record.meta_dir.path(MANIFEST_FILE))
                paths += [record.meta_dir.path(file.name) for file in record.sidecars.values()]
                if record.entry.columns:
                    paths.append(record.meta_dir.path(record.entry.columns_name))
            companions = FORMATS[shard.format].companion_names(shard.name)
            paths += map(self.folder.path, [shard.name, *companions, *shard.side_files])
        return paths

    def only(self, split: str) -> "ShardSet":
        """Return the shards of one split."""
        return replace(self, shards=[shard for shard in self.shards if shard.split == split])

    def of_split(self, split: str) -> "ShardSet":
        """Return the same as `only`, but take shards that have no splits for the one asked for."""
        return self if self.is_unsplit else self.only(split)

    def locate(self, position: int) -> tuple[Shard, int]:
        """Return the shard that holds the token at `position`, and the token's offset in it."""
        number = min(bisect.bisect_right(self.edges, position), len(self.shards)) - 1
        return self.shards[number], position - self.edges[number]

    def describe(self, position: int) -> str:
        """Name the shard and the token at `position`, for a message."""
        shard, offset = self.locate(position)
        return f"{shown(self.folder.path(shard.name))}, token {offset + 1:,}"

    def indexed_starts(self, start: int, stop: int) -> np.ndarray:
        """Return the positions from `start` up to `stop` at which the index has a document."""
        found = [starts + self.edges[number] for number, _, starts in self._indexed(start, stop)]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def recorded_origins(self, start: int, stop: int) -> np.ndarray:
        """Return the origin of each document that begins in a range. It needs a manifest."""
        found = [np.zeros(0, ORIGIN)]
        for number, first, starts in self._indexed(start, stop):
            record = self.shards[number].record
            assert record is not None
            found.append(record.read_sidecar("origins", ORIGIN, first, first + len(starts)))
            if np.any(found[-1]["file"] >= self._origin_count):
                path = shown(record.meta_dir.path(record.entry.sidecar("origins")))
                raise ShardmillError(
                    f"{path} names a file that is not in the inputs or origin_files of "
                    f"{MANIFEST_FILE}. One of the two is damaged: copy it again"
                )
        return np.concatenate(found)

    def origins_at(self, edges: np.ndarray) -> np.ndarray:
        """Return the origins of consecutive documents, given the `edges` between them.

        Without a manifest, a document's origin is its place in its shard.
        """
        origins = np.zeros(len(edges) - 1, ORIGIN)
        if self.manifest:
            recorded = self.recorded_origins(int(edges[0]), int(edges[-1]))
            origins[len(origins) - len(recorded) :] = recorded  # a leading fragment has none
            return origins
        firsts = np.array(self.edges[:-1])
        files = firsts.searchsorted(edges[:-1], "right") - 1
        origins["file"] = files
        origins["unit"] = UNITS.index("token")
        origins["number"] = edges[:-1] - firsts[files] + 1
        return origins

    def origin_paths(self) -> list[str]:
        """Return the files that an origin's `file` number refers to."""
        if self.manifest:
            return self.manifest.origin_paths()
        return [self.folder.path(shard.name) for shard in self.shards]

    @cached_property
    def _origin_count(self) -> int:
        return len(self.origin_paths())

    def _indexed(self, start: int, stop: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """Look up the documents that begin in a range, shard by shard.

        Yields the shard's number, the number in it of the first such document, and their offsets.
        """
        last = min(bisect.bisect_left(self.edges, stop), len(self.shards))
        for number in range(bisect.bisect_right(self.edges, start) - 1, last):
            shard, edge = self.shards[number], self.edges[number]
            assert shard.index is not None
            low, high = start - edge, min(stop - edge, shard.tokens)
            read = partial(self._read_index, number)
            first = _narrow_down(read, shard.index.documents, low)[0]
            starts = read(first, _narrow_down(read, shard.index.documents, high)[1])
            if np.any(np.diff(starts, prepend=0, append=shard.tokens) < 0):
                raise ShardmillError(
                    f"the index of {shown(self.folder.path(shard.name))} is damaged: its "
                    "documents are out of order, or outside the file. Copy or make it again"
                )
            left, right = starts.searchsorted([low, high]).tolist()
            yield number, first + left, starts[left:right]

    def _read_index(self, number: int, first: int, stop: int) -> np.ndarray:
        """Read from a shard's index. Short reads are kept, since nearby searches repeat them."""
        index, kept = self.shards[number].index, self._index_reads
        key = (number, first, stop)
        assert index is not None
        if (starts := kept.get(key)) is None:
            starts = index.read(first, stop)
            if len(kept) >= _INDEX_READS_KEPT:
                kept.clear()
            if stop - first <= 2 * _STARTS_IN_ONE_READ:
                kept[key] = starts
        return starts

    @cached_property
    def _index_reads(self) -> dict[tuple[int, int, int], np.ndarray]:
        return {}


def _narrow_down(
    read: Callable[[int, int], np.ndarray], documents: int, position: int
) -> tuple[int, int]:
    """Bisect an index down to a short range of documents, in which it reaches `position`."""
    low, high = 0, documents
    while high - low > _STARTS_IN_ONE_READ:
        middle = (low + high) // 2
        if np.any(read(middle, middle + 1) < position):
            low = middle
        else:
            high = middle
    return low, high


def no_column_message(where: str, name: str, names: Sequence[str]) -> str:
    """Say that there is no such column, which there are, and how to add one."""
    has = f"It has {', '.join(map(repr, names))}" if names else "It has none"
    return (
        f"{where} has no column {name!r}. {has}. `shardmill score` adds one, and "
        "`shardmill prep --columns` keeps the input's fields"
    )


def recorded_files(folder: Folder, shard: Shard) -> list[tuple[Folder, str, str]]:
    """Return (folder, name, checksum) for a shard and each file that its manifest adds to it."""
    if shard.record is None:
        return []
    entry, meta_dir = shard.record.entry, shard.record.meta_dir
    return [
        (folder, shard.name, entry.xxh3),
        *((folder, name, xxh3) for name, xxh3 in entry.companions.items()),
        *((meta_dir, entry.sidecar(kind), xxh3) for kind, xxh3 in entry.sidecars.items()),
    ]
