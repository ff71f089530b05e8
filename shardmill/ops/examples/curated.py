"""Reads examples of what curate removed and edited, from a finished dataset and its sources."""

import contextlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.jobs.job import COLUMNS_IN_VERSION
from shardmill.ops.examples.examples import Example, Line, Sources
from shardmill.ops.examples.excerpts import text_of
from shardmill.ops.from_shards import READ_TOKENS, input_entries
from shardmill.shards.detect.discover import find_shards
from shardmill.shards.manifest.manifest import EDITED_FILE, REMOVED_FILE, UNITS, Manifest
from shardmill.shards.open import OpenedShards, without_large_downloads
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.folder import is_remote, shown
from shardmill.storage.listed import checked_copy

_REASON = re.compile(rb'"reason": ("(?:[^"\\]|\\.)*")')
_LINES_AT_ONCE = 1024
_FOLDERS_SEARCHED = 3  # how far above a dataset a moved source is looked for


class Curated:
    """What curate did to make a dataset. Any other dataset has no reasons here.

    A manifest may come from anyone, so no request goes to a host that only the manifest names. A
    source there is read only if it is among the `others` that the user gave.
    """

    def __init__(self, opened: OpenedShards, others: Sequence[ShardSet] = ()) -> None:
        self._opened, self._others = opened, others
        self.counts = opened.shards.recorded_counts
        self.removed: dict[str, int] = self.counts.get("removed", {})
        self.edited: dict[str, int] = +Counter(self.counts.get("edited", {}))  # without zeros
        self.problems: list[str] = []  # why some examples could not be read
        self._sources: dict[str, ShardSet | ShardmillError] = {}

    def examples(self, wanted: Mapping[str, Container[int]], length: int) -> Iterator[Example]:
        """Yield, for each reason, those of its documents that are `wanted`, counted from 0."""
        for name, reasons in ((REMOVED_FILE, self.removed), (EDITED_FILE, self.edited)):
            if name in self._manifest.files and reasons.keys() & wanted.keys():
                with self._noting_problems():
                    yield from self._examples_in(name, wanted, length)

    @property
    def _manifest(self) -> Manifest:
        assert self._opened.shards.manifest is not None
        return self._opened.shards.manifest

    def _examples_in(
        self, name: str, wanted: Mapping[str, Container[int]], length: int
    ) -> Iterator[Example]:
        tokenizer = self._opened.identity.tokenizer
        sources = Sources(self._source, tokenizer, self._manifest.delimiter, self.counts)
        lines = self._lines(name, wanted)
        while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
            written = self._written(batch) if name == EDITED_FILE else {}
            for line in batch:
                with self._noting_problems():
                    edited = self._edited_text(line, written) if name == EDITED_FILE else None
                    yield sources.example(line, length, edited)

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except (ShardmillError, OSError) as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

    def _lines(self, name: str, wanted: Mapping[str, Container[int]]) -> Iterator[Line]:
        """Check a file against the manifest, and parse only its wanted lines."""
        record = self._opened.shards.shards[0].record
        assert record is not None
        numbers = {json.dumps(key, ensure_ascii=False).encode(): wanted[key] for key in wanted}
        seen = Counter[bytes]()
        with checked_copy(record.meta_dir, name, self._manifest.files[name]) as file:
            for line in file:
                if found := _REASON.search(line):
                    if seen[found[1]] in numbers.get(found[1], ()):
                        yield json.loads(line)
                    seen[found[1]] += 1

    def _written(self, lines: list[Line]) -> dict[tuple, list[int]]:
        """Find the dataset's train documents that have these lines' origins, by origin."""
        train, paths = self._opened.shards.only("train"), self._manifest.origin_paths()
        found: dict[tuple, list[int]] = {_origin(line): [] for line in lines}
        rows, first = [row for _, _, row in found], 0
        for start in range(0, train.edges[-1], READ_TOKENS):
            origins = train.recorded_origins(start, start + READ_TOKENS)
            for index in np.flatnonzero(np.isin(origins["number"], rows)).tolist():
                file, unit, row = origins[index].tolist()
                found.get((paths[file], UNITS[unit], row), []).append(first + index)
            first += len(origins)
        return found

    def _edited_text(self, line: Line, written: dict[tuple, list[int]]) -> str:
        """Return a document as it was written. Where several have its origin, its length tells."""
        train, length = self._opened.dataset("train"), line["tokens"] - line["cut_tokens"]
        candidates = (train[number] for number in written[_origin(line)])
        tokens = min(candidates, key=lambda each: (len(each) > length, abs(len(each) - length)))
        return text_of(tokens, train.tokenizer, train.delimiter)

    def _source(self, location: str) -> ShardSet:
        """Open a source, or raise the error that says why not. Each is looked for only once."""
        if location not in self._sources:
            self._sources[location] = self._find(location)
        if isinstance(found := self._sources[location], ShardmillError):
            raise found
        return found

    def _find(self, location: str) -> ShardSet | ShardmillError:
        """Return shards with the checksums that this source had when it was curated."""
        recorded, dataset = _versions(self._manifest.inputs, location), self._opened.shards.location

        def is_the_source(shards: ShardSet) -> bool:
            return _versions(input_entries([shards]), shards.location) == recorded

        problem = "is gone or cannot be read"
        for place in [location, *_places_after_a_move(location, dataset)]:
            with contextlib.suppress(ShardmillError, OSError, ValueError):
                if is_remote(place) and urlsplit(place)[:2] != urlsplit(dataset)[:2]:
                    problem = "is on another host. To read it, give `shardmill report` both"
                elif is_the_source(shards := find_shards(place, descend=False)):
                    return without_large_downloads(shards)
                elif place == location:
                    problem = "has changed since it was curated"
        if given := next(filter(is_the_source, self._others), None):
            return without_large_downloads(given)
        return ShardmillError(f"their text is in {shown(location)}, which {problem}")


def _origin(line: Line) -> tuple[str, str, int]:
    unit = next(unit for unit in UNITS if unit in line)
    return line["file"], unit, line[unit]


def _versions(inputs: list[dict[str, Any]], location: str) -> dict[str, str]:
    """Return the versions of one source's files, apart from its columns, which `score` adds to."""
    return {
        entry["path"].removeprefix(location): entry["version"].partition(COLUMNS_IN_VERSION)[0]
        for entry in inputs
        if f"{entry['path']}/".startswith(f"{location}/")
    }


def _places_after_a_move(source: str, dataset: str) -> list[str]:
    """Return where a source may be, if it was moved or copied together with the dataset."""
    if is_remote(dataset):
        return [f"{os.path.dirname(dataset)}/{os.path.basename(source)}"]
    tails = [PurePath(source).parts[-count:] for count in range(1, _FOLDERS_SEARCHED + 1)]
    above = PurePath(dataset).parents[:_FOLDERS_SEARCHED]
    return [str(folder.joinpath(*tail)) for folder in above for tail in tails]
