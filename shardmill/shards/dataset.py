"""`Dataset`, which reads one split as tokens, or as documents by their number."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import xxhash

from shardmill.console import plural
from shardmill.errors import ShardmillError
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.documents import DocumentReader, scan_starts
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.manifest.manifest import UNITS
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.stream import Stream, in_temporary_file
from shardmill.storage.folder import is_remote
from shardmill.tokenizer import Tokenizer

if TYPE_CHECKING:  # few callers need to wait for these imports
    import pyarrow as pa

    from shardmill.shards.cache import ShardCache

_PROBE_TOKENS = 1024  # in each of the samples that a fingerprint takes


class Dataset:
    """One split of a dataset, as a sequence of documents. Get one from `shardmill.open`.

    Its length counts the documents that begin in the split, and each item is a document's tokens.
    A slice is a `Dataset` of those documents.

    Attributes:
        path, split, splits: The dataset's location, this split's name, and all its splits.
        num_tokens: The number of tokens in the split, delimiters included.
        delimiter, delimiter_side: The id between documents, or None, and where it stands:
            `"before"`, `"after"`, `"both"` or `"none"`.

    >>> import shardmill
    >>> data = shardmill.open("shards/web")
    >>> int(data[0][0]) == data.delimiter
    True
    >>> data.text(0) == data.tokenizer.decode(data[0][1:])
    True
    >>> len(data[2:5]), data[2:5].text(0) == data.text(2)
    (3, True)
    """

    def __init__(
        self,
        shards: ShardSet,
        identity: Identity,
        split: str,
        span: range | None = None,
        documents: range | None = None,
        cache: "ShardCache | None" = None,
    ) -> None:
        """Take one split of `shards`, or only the range `span` of that split's tokens.

        A slice also has `documents`, the numbers of its documents in the split.
        """
        is_named_so = shards.is_unsplit and split == split_by_name(shards.shards[0].name)
        if split not in shards.splits and not is_named_so:
            raise ShardmillError(
                f"{shards.path} has no {split!r} split. It has: {', '.join(shards.splits)}"
            )
        # These three are for shardmill's own use. `shards` has those of all the splits.
        self.shards, self.identity = shards, identity
        self.vocabulary = identity.fingerprint  # None if it is unknown
        self._split_shards = shards.of_split(split)
        self._documents, self._cache = documents, cache
        self._span = range(self._split_shards.edges[-1]) if span is None else span
        self.is_remote = is_remote(shards.location)
        self.path: Any = shards.location if self.is_remote else Path(shards.location)
        self.split, self.splits = split, shards.splits
        self.num_tokens = len(self._span)
        self.delimiter = identity.delimiters.delimiter
        self.delimiter_side = identity.delimiters.side

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        from shardmill.shards.notebook import as_html

        return as_html(self._summary(), self._split_shards, self.identity, self._span)

    def _summary(self) -> str:
        """Put the sizes into words, without reading anything."""
        shards, sizes = self._split_shards, [plural(self.num_tokens, "token")]
        if self._documents is not None:
            sizes.insert(0, plural(len(self._documents), "document"))
        elif shards.manifest and self.num_tokens == shards.edges[-1]:
            count = sum(shard.record.documents for shard in shards.shards if shard.record)
            sizes.insert(0, plural(count, "document"))
        if size := self.identity.vocab_size:
            sizes[-1] += f" of {self.identity.name or 'a vocabulary'} ({size:,} ids)"
        return f"Dataset {self.shards.path}, {self.split}: {', '.join(sizes)}"

    def __reduce__(self) -> tuple:
        # Leave out the cached properties: a scanned index is a temporary file of this process.
        parts = self.shards, self.identity, self.split, self._span, self._documents, self._cache
        return Dataset, parts

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, document: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, document: slice) -> "Dataset": ...

    def __getitem__(self, document: int | slice) -> "np.ndarray | Dataset":
        """Return a document's tokens, with its delimiter, or a slice as a `Dataset`."""
        if isinstance(document, slice):
            return self._slice(document)
        return self.tokens.read(*self._bounds(document))

    def __iter__(self) -> Iterator[np.ndarray]:
        starts = (start for _, chunk in self.starts.chunks(1 << 16) for start in chunk.tolist())
        edges = itertools.pairwise(itertools.chain(starts, [self.num_tokens]))
        return itertools.starmap(self.tokens.read, edges)

    def text(self, document: int) -> str:
        """Return a document's text, without its delimiter."""
        tokens, delimiters = self[document], self.identity.delimiters
        if len(tokens) and tokens[0] == delimiters.bos_id:
            tokens = tokens[1:]
        if len(tokens) and tokens[-1] == delimiters.eos_id:
            tokens = tokens[:-1]
        return self.tokenizer.decode(tokens)

    def origin(self, document: int) -> str:
        """Return the file and row that a document came from, or else its place in its shard."""
        shards, position = self._split_shards, self._span.start + self._bounds(document)[0]
        if shards.manifest is None:
            return shards.describe(position)
        file, unit, number = shards.recorded_origins(position, position + 1)[-1].tolist()
        return f"{shards.manifest.origin_paths()[file]}, {UNITS[unit]} {number}"

    def columns(self, *names: str | Sequence[str]) -> "pa.Table":
        """Return a table with a row for each document, of all its columns or only those named.

        It has the columns that `score` has added since the dataset was opened, too.
        """
        import pyarrow as pa

        from shardmill.shards.columns import ColumnReader

        wanted = [name for each in names for name in ([each] if isinstance(each, str) else each)]
        shards = self._split_shards.with_current_columns()
        shards.check_has_columns(wanted)
        if not shards.columns:
            return pa.table({"rows": pa.nulls(len(self))}).select([])
        # The shards' own reader keeps a file open, whose position forked processes would share.
        reader = ColumnReader([shard.record for shard in shards.shards if shard.record])
        first = shards.documents_before(self._span.start)
        return reader.read(first, first + len(self), wanted or None)

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that decodes the shards. It raises an error if that is not known."""
        return self.identity.tokenizer

    @cached_property
    def vocab_size(self) -> int:
        """The vocabulary's size or, if that is unknown, one more than the largest id of all."""
        if self.identity.vocab_size:
            return self.identity.vocab_size
        return 1 + max(int(tokens.max()) for _, tokens in self.shards.tokens.chunks())

    # What follows is for shardmill's own use, and may change.

    @property
    def address(self) -> str:
        """The path or URL that opens all the splits again. It may hold a password."""
        if self._documents is not None:
            raise ShardmillError(
                f"a slice of {self.shards.path} can be read, or given to a Loader. Here give "
                "the whole dataset, or write a part of it with `shardmill curate --max-tokens`"
            )
        return self.shards.address

    @property
    def hints(self) -> Hints:
        """The hints that, with `address`, open the same shards in the same way."""
        dtype = self.shards.dtype
        can_be_given = dtype.str in ("<u2", "<u4")
        return replace(self.identity.hints, dtype=dtype.name if can_be_given else None)

    @cached_property
    def tokens(self) -> Stream:
        """All the tokens, end to end."""
        tokens, span = self._split_shards.tokens, self._span
        return self._through_cache(tokens.section(span.start, span.stop))

    @cached_property
    def mask(self) -> Stream | None:
        """The loss mask, if there is one: a byte for each token, which is 0 if not trained on."""
        mask, span = self._split_shards.mask, self._span
        return None if mask is None else self._through_cache(mask.section(span.start, span.stop))

    @cached_property
    def starts(self) -> Stream:
        """The offset in `tokens` at which each document begins."""
        span, documents = self._span, self._documents
        recorded = self._split_shards.recorded_starts
        if documents is not None:
            return self._within_span(self._whole.starts.section(documents.start, documents.stop))
        if recorded is not None:
            first = _count_before(recorded, span.start) if span.start else 0
            is_to_the_end = span.stop == self._split_shards.edges[-1]
            stop = len(recorded) if is_to_the_end else _count_before(recorded, span.stop)
            return self._within_span(self._through_cache(recorded.section(first, stop)))
        reader = DocumentReader(self._split_shards, self.identity.delimiters)
        scan = partial(scan_starts, reader, span, self.split)
        if self._cache is None:
            return scan()
        return self._cache.index(reader.shards.tokens, (self.fingerprint, reader.delimiters), scan)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies these tokens, wherever they lie.

        It covers each shard's checksum or, if no manifest has that, three samples of its tokens.
        """
        hasher = xxhash.xxh3_128(repr((self._span.start, self._span.stop)).encode())
        shards = self._split_shards

        def evidence(number: int) -> bytes:
            shard, edge = shards.shards[number], shards.edges[number]
            if shard.record:
                entry = shard.record.entry
                return f"{entry.xxh3}{entry.sidecars.get('mask', '')}".encode()
            length = min(_PROBE_TOKENS, shard.tokens)
            starts = [edge + (shard.tokens - length) * n // 2 for n in range(3)]
            return b"".join(shards.tokens.read(start, start + length).data for start in starts)

        for part in shards.folder.each(evidence, range(len(shards.shards))):
            hasher.update(part)
        return hasher.hexdigest()

    def section(self, start: int, stop: int) -> "Dataset":
        """Return the tokens from `start` up to `stop` as a dataset of their own."""
        span = self._span[start:stop]
        return Dataset(self.shards, self.identity, self.split, span, cache=self._cache)

    def other_split(self, split: str) -> "Dataset":
        return Dataset(self.shards, self.identity, split)

    def cached_in(self, cache: "ShardCache | None") -> "Dataset":
        """Return the same dataset, with remote shards copied to `cache` as they are read."""
        if cache is None or not self.is_remote:
            return self
        return Dataset(self.shards, self.identity, self.split, self._span, self._documents, cache)

    def _through_cache(self, stream: Stream) -> Stream:
        if self._cache is None or not stream.is_remote:
            return stream
        return self._cache.stream(self._split_shards.tokens, stream)

    @cached_property
    def _whole(self) -> "Dataset":
        """The whole split that this is a slice of."""
        return Dataset(self.shards, self.identity, self.split, cache=self._cache)

    def _slice(self, wanted: slice) -> "Dataset":
        if wanted.step not in (None, 1):
            raise ShardmillError(
                f"a slice of a dataset is a run of documents, and has no step {wanted.step}: "
                "take them one by one, as in [data[n] for n in range(0, len(data), 2)]"
            )
        whole = self if self._documents is None else self._whole
        own_documents = range(len(whole)) if self._documents is None else self._documents
        documents = own_documents[wanted]
        if documents:
            span = range(whole._bounds(documents[0])[0], whole._bounds(documents[-1])[1])
        else:
            documents = span = range(0)
        part = Dataset(self.shards, self.identity, self.split, span, documents, self._cache)
        part._whole = whole  # so that the index is not built again
        return part

    def _within_span(self, starts: Stream) -> Stream:
        """Turn positions in the split into offsets in this part of it."""
        if not (offset := self._span.start):
            return starts
        return in_temporary_file((chunk - offset for _, chunk in starts.chunks()), "<i8")

    def _bounds(self, document: int) -> tuple[int, int]:
        """Return where a document starts and stops in `tokens`."""
        count, number = len(self), operator.index(document)
        if not -count <= number < count:
            raise IndexError(f"there is no document {number}: {self.split} has {count:,}")
        number %= count
        edges = [*self.starts.read(number, min(number + 2, count)).tolist(), self.num_tokens]
        return edges[0], edges[1]


def _count_before(starts: Stream, position: int) -> int:
    """Return how many documents begin before `position`, by binary search."""
    return bisect.bisect_left(range(len(starts)), position, key=lambda n: starts.read(n, n + 1)[0])
