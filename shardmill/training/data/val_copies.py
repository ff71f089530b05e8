"""Finds the val documents that a run may also train on, so that validation leaves them out.

Two documents are copies if they have the same tokens. Local shards are searched for them. Where
that would take long and both sources were split by the hash of the text, the hash alone tells
which val documents the other source can have in its train split.
"""

import bisect
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import xxhash

from shardmill.console import Progress, plural, say, short
from shardmill.readers import are_validation
from shardmill.shards import Dataset
from shardmill.shards.documents import SCAN_TOKENS, DocumentReader, DocumentSpan
from shardmill.storage.atomic import write_atomically
from shardmill.storage.caches.home import cache_home
from shardmill.training.distributed import Ranks

# Up to this many train tokens are searched at every start. The result for more is cached.
SMALL_TOKENS = 1 << 26
_CACHE_FOLDER = "val-copies-1"


@dataclass
class ValCopies:
    """The documents of one val split that validation leaves out. Checkpoints store this."""

    starts: list[int] = field(default_factory=list)  # where in the split each found copy begins
    hash_limit: float | None = None  # score only the texts that this --val-fraction holds out

    def __bool__(self) -> bool:
        return bool(self.starts) or self.hash_limit is not None

    def add(self, starts: Sequence[int] = (), hash_limit: float | None = None) -> None:
        self.starts = sorted({*self.starts, *starts})
        self.hash_limit = min(filter(None, [self.hash_limit, hash_limit]), default=None)

    def has(self, val: Dataset, document: int) -> bool:
        """Return whether a document is left out. Number `len(val)` is a fragment at the start."""
        is_fragment = document == len(val)
        start = 0 if is_fragment else int(val.starts.read(document, document + 1)[0])
        place = bisect.bisect_left(self.starts, start)
        if self.starts[place : place + 1] == [start]:
            return True
        if self.hash_limit is None:
            return False
        return is_fragment or not are_validation([val.text(document).encode()], self.hash_limit)[0]


@dataclass(frozen=True)
class SplitSource:
    """A source's two parts. `val` is its val split, or else the tail that follows `train`."""

    name: str
    train: Dataset
    val: Dataset

    @property
    def hash_fraction(self) -> float | None:
        """The share that prep held out by the hash of the text, if nothing else chose val."""
        shards = self.train.shards
        if shards.manifest is None or shards.is_unsplit or self.val.split != "val":
            return None
        settings, counts = shards.manifest.settings, shards.manifest.counts
        if settings.get("val_files") or settings.get("split_by") or counts.get("with_stated_split"):
            return None
        return settings.get("val_fraction") or None

    @property
    def train_range(self) -> range:
        """Where the train part lies in the stream of all the source's shards, val ones first."""
        stop = self.train.shards.edges[-1]
        if self.val.split == self.train.split:
            stop -= self.val.num_tokens
        return range(stop - self.train.num_tokens, stop)

    @property
    def val_range(self) -> range:
        start = self.train_range.stop if self.val.split == self.train.split else 0
        return range(start, start + self.val.num_tokens)

    def reader(self) -> DocumentReader:
        return DocumentReader(self.train.shards, self.train.identity.delimiters)


class CopySearch:
    """Compares the val part of each source with the train part of each. All ranks take part.

    `stored` is what `state_dict` gave at the last start. Those documents stay out, because the
    run may have trained on them in a source that it no longer has.
    """

    def __init__(
        self,
        all_sources: list[SplitSource],
        is_used: Sequence[bool],
        ranks: Ranks,
        stored: dict[str, Any],
    ) -> None:
        self._vals = [source.val for source in all_sources]
        self._sources = sources = list(itertools.compress(all_sources, is_used))
        self._copies = {key: ValCopies(**fields) for key, fields in stored.items()}
        self._unsearched: dict[str, list[str]] = {source.name: [] for source in sources}
        vals, trains = dict[str, SplitSource](), dict[str, SplitSource]()
        for source, other in itertools.product(sources, sources):
            is_remote = source.val.is_remote or other.train.is_remote
            is_costly = is_remote or other.train.num_tokens > SMALL_TOKENS
            if is_costly and self._settle_by_hash(source, other):
                continue
            if is_remote:
                self._unsearched[source.name].append(other.name)
            else:
                vals[source.val.fingerprint], trains[other.train.fingerprint] = source, other
        if vals:
            found = _find_once(list(vals.values()), list(trains.values()), ranks)
            for source, starts in zip(vals.values(), found, strict=True):
                self.copies_in(source.val).add(starts)

    def has_copies(self, source: int) -> bool:
        """Return whether validation leaves out any of a source's documents."""
        return bool(self.copies_in(self._vals[source]))

    def is_copy(self, source: int, document: int) -> bool:
        copies = self.copies_in(self._vals[source])
        return bool(copies) and copies.has(self._vals[source], document)

    def copies_in(self, val: Dataset) -> ValCopies:
        return self._copies.setdefault(val.fingerprint, ValCopies())

    def state_dict(self) -> dict[str, Any]:
        return {key: asdict(copies) for key, copies in self._copies.items() if copies}

    def describe(self) -> Iterator[str]:
        """Yield the plan's lines on what is left out, and on what could not be searched."""
        for source in self._sources:
            name, copies = source.name, self.copies_in(source.val)
            if copies.starts:
                count = plural(len(copies.starts), "document")
                yield f"{name}: leaving out {count} that the run also trains on"
            if copies.hash_limit and source.hash_fraction:
                share = 1 - copies.hash_limit / source.hash_fraction
                yield f"{name}: leaving out the {share:.0%} that another source may train on"
            if others := self._unsearched[name]:
                names = ", ".join(others)
                yield f"{name}: not compared with the train split of {names}, to spare a download"

    def _settle_by_hash(self, source: SplitSource, other: SplitSource) -> bool:
        """Find the copies without a search, if both were split by hash. Return whether they were.

        A text that is in the val split of `source` is in that of `other` too, unless `other` holds
        out a smaller share.
        """
        own, limit = source.hash_fraction, other.hash_fraction
        if own is None or limit is None:
            return False
        if own <= limit:
            return True
        if source.val.shards.has_mask:  # its tokens do not give back the messages that were hashed
            return False
        self.copies_in(source.val).add(hash_limit=limit)
        return True


def _find_once(vals: list[SplitSource], trains: list[SplitSource], ranks: Ranks) -> list[list[int]]:
    """Search small data each time. For large data, use or fill this machine's cache."""
    tokens = sum(source.train.num_tokens for source in trains)
    if tokens <= SMALL_TOKENS:
        return _find(vals, trains, ranks)
    parts = [[source.val for source in vals], [source.train for source in trains]]
    key = [[_cache_key(data) for data in part] for part in parts]
    path = cache_home() / _CACHE_FOLDER / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
    cached = None
    with contextlib.suppress(OSError, ValueError):
        cached = json.loads(path.read_bytes())
    if ranks.sum(bool(cached)):  # all ranks search, or none
        return next(filter(None, ranks.gather(cached)))
    if ranks.is_main:
        say(f"searching {short(tokens)} train tokens for copies of val documents, this once")
    found = _find(vals, trains, ranks)
    if ranks.is_main:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(found).encode())
    return found


def _cache_key(data: Dataset) -> list[object]:
    """Shards that are read unchecked may be damaged, so their file versions count too."""
    unchecked = (s for s in data.shards.shards if not (s.record and s.record.verify))
    versions = [shard.stat.version for shard in unchecked]
    return [data.fingerprint, data.delimiter, data.delimiter_side, *versions]


def _find(vals: list[SplitSource], trains: list[SplitSource], ranks: Ranks) -> list[list[int]]:
    """For each of `vals`, return the starts of the documents that one of `trains` has whole."""
    documents = [_val_documents(source) for source in vals]
    wanted = np.unique(np.concatenate([hashes for _, hashes in documents]))
    if not len(wanted):
        return [[] for _ in vals]
    is_found = np.zeros(len(wanted), bool)
    with ranks.failing_together():
        for hashes in _train_hashes(trains, ranks):
            places = wanted.searchsorted(hashes).clip(max=len(wanted) - 1)
            is_found[places[wanted[places] == hashes]] = True
    found = wanted[ranks.sum(is_found).numpy() > 0]
    return [starts[np.isin(hashes, found)].tolist() for starts, hashes in documents]


def _val_documents(source: SplitSource) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and hash of each document that lies in the val part, even if only partly."""
    reader, part = source.reader(), source.val_range
    starts, hashes = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
    if not reader.is_undivided:
        for piece in _pieces(range(_document_start(reader, part.start), part.stop)):
            for span in reader.spans(piece.start, piece.stop):
                starts.append((span.edges[:-1] - part.start).clip(min=0))
                hashes.append(_hashes(span))
    return np.concatenate(starts), np.concatenate(hashes)


def _train_hashes(sources: list[SplitSource], ranks: Ranks) -> Iterator[np.ndarray]:
    """Yield the hashes of this rank's share of the documents that lie wholly in a train part."""
    work = []
    for source in sources:
        if not (reader := source.reader()).is_undivided:
            work += [(reader, piece, source.train_range) for piece in _pieces(source.train_range)]
    work = work[ranks.rank :: ranks.world_size]
    with Progress("search", sum(len(piece) for _, piece, _ in work), "tokens") as progress:
        for reader, piece, part in work:
            for span in reader.spans(piece.start, piece.stop):
                yield _hashes(span)[span.edges[1:] <= part.stop]
            if ranks.is_main:
                progress.advance(len(piece))


def _pieces(part: range) -> list[range]:
    return [part[at : at + SCAN_TOKENS] for at in range(0, len(part), SCAN_TOKENS)]


def _document_start(reader: DocumentReader, position: int) -> int:
    """Return the start of the document that holds the token at `position`."""
    for piece in reversed(_pieces(range(position + 1))):
        if len(starts := reader.starts(piece.start, piece.stop)):
            return int(starts[-1])
    return 0


def _hashes(span: DocumentSpan) -> np.ndarray:
    """Hash each document as uint32 without its delimiters, so that any two formats compare."""
    tokens = span.tokens.astype("<u4", copy=False).data
    bounds = zip(span.starts.tolist(), span.stops.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(tokens[a:b]) for a, b in bounds], np.uint64)
