"""Opens the sources of a curation, and checks that they can go into one dataset."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shardmill.checks import wrong_value
from shardmill.console import say_once
from shardmill.errors import ShardmillError, named
from shardmill.ops.from_shards import check_whole, vocabulary_of
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints
from shardmill.shards.manifest.manifest import ColumnEntry
from shardmill.shards.open import OpenedShards, open_to_rewrite
from shardmill.shards.same_vocabulary import check_same_vocabulary
from shardmill.shards.shard_set import ShardSet, no_column_message
from shardmill.shards.writer import Vocabulary
from shardmill.sources import Source
from shardmill.storage.checksums import checksum
from shardmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Split:
    """The val or the train split of one source. No document runs from one split into the next."""

    source: int
    name: str
    reader: DocumentReader
    origin_files: np.ndarray  # the number in the output of each file that its origins name


@dataclass(frozen=True)
class Corpus:
    """All the sources of a curation, in one vocabulary."""

    sources: list[ShardSet]
    weights: list[float]  # one for each source, or none
    splits: list[Split]  # every val split, and then every train split
    origin_files: list[str]  # the files that the documents were first read from
    vocabulary: Vocabulary  # of the output
    has_mask: bool  # whether any source has a loss mask
    tokenizer: Tokenizer | None
    why_no_tokenizer: str

    @property
    def size(self) -> int:
        """The bytes that all its tokens would take in the output."""
        return sum(split.reader.length for split in self.splits) * self.vocabulary.dtype.itemsize

    @property
    def setting(self) -> dict[str, str]:
        """The job's "sources" setting. Its digest changes if the splits or their delimiters do."""
        names = [os.path.basename(shards.location) for shards in self.sources]
        layout = [
            [split.source, split.name, split.reader.length, asdict(split.reader.delimiters)]
            for split in self.splits
        ]
        return {"name": " and ".join(names), "digest": checksum(json.dumps(layout).encode())}

    @cached_property
    def columns(self) -> dict[str, ColumnEntry]:
        """The output's columns: all that any source has. A scorer is kept if theirs agree."""
        found: dict[str, ColumnEntry] = {}
        for name in dict.fromkeys(name for shards in self.sources for name in shards.columns):
            entries = [shards.columns.get(name, {}) for shards in self.sources]
            found[name] = entries[0] if entries.count(entries[0]) == len(entries) else {}
        return found

    def column_named(self, wanted: str) -> str | None:
        """Return a column's name, in whatever case it was given. Refuse one that a source lacks."""
        matches = [name for name in self.columns if name.lower() == wanted.lower()]
        name = wanted if wanted in matches else next(iter(matches), None)
        for shards in self.sources:
            shards.check_has_columns([name] if name else [])
        return name

    def lacks_column(self, name: str) -> str:
        """Return a message which says that no source has a column, and lists those they have."""
        paths = " or ".join(shards.path for shards in self.sources)
        return no_column_message(paths, name, list(self.columns))

    @cached_property
    def schema(self) -> "pa.Schema":
        """The types of the output's columns."""
        from shardmill.shards.column_types import common_schema

        return common_schema(each.column_reader.schema for each in self.sources if each.columns)

    def read_columns(
        self, split: Split, numbers: np.ndarray, names: Sequence[str] | None = None
    ) -> "pa.Table":
        """Return the columns of the documents with these sorted numbers, or only `names`."""
        import pyarrow as pa

        from shardmill.shards.column_types import conformed

        shards = split.reader.shards
        schema = self.schema if names is None else pa.schema(map(self.schema.field, names))
        own = [name for name in schema.names if name in shards.columns]
        if not own or not len(numbers):
            return conformed(pa.table({"": pa.nulls(len(numbers))}), schema)
        table = shards.column_reader.read(int(numbers[0]), int(numbers[-1]) + 1, own)
        return conformed(table.take(numbers - numbers[0]), schema)


def open_corpus(given: Sequence[Source], hints: Hints) -> Corpus:
    sources = [_open_source(source, hints, is_alone=len(given) == 1) for source in given]
    # Chat data leads, since its tokenizer has the template that the model will learn.
    leading = min(
        sources,
        key=lambda source: (
            source.reader.delimiters.side == "none",
            not source.identity.source,
            not source.shards.has_mask,
        ),
    )
    splits, file_numbers = [], dict[str, int]()
    for name in ("val", "train"):
        for number, source in enumerate(sources):
            reader = replace(source.reader, shards=source.shards.only(name))
            if reader.length:
                paths = reader.shards.origin_paths()
                numbers = [file_numbers.setdefault(path, len(file_numbers)) for path in paths]
                splits.append(Split(number, name, reader, np.array(numbers, np.uint32)))
    return Corpus(
        sources=[source.shards for source in sources],
        weights=[source.weight for source in given if source.weight is not None],
        splits=splits,
        origin_files=list(file_numbers),
        vocabulary=_common_vocabulary(leading, sources),
        has_mask=any(source.shards.has_mask for source in sources),
        tokenizer=_common_tokenizer([leading, *sources]),
        why_no_tokenizer=sources[0].identity.why_unknown,
    )


def _open_source(source: Source, hints: Hints, *, is_alone: bool) -> OpenedShards:
    if isinstance(source.location, Dataset):
        hints = source.location.hints.with_defaults(hints)
    elif not isinstance(source.location, str):
        expected = "a dataset's path, a list of them, or weights such as {'web': 0.9, 'code': 0.1}"
        raise wrong_value("sources", source.location, expected)
    reader, identity = open_to_rewrite(source.location, hints)
    shards = reader.shards
    check_whole(shards)

    # A shell's glob lists held-out shards among the others, and they must not be trained on.
    split = split_by_name(shards.shards[0].name) if shards.is_single_file and not is_alone else None
    if split == "test":
        raise ShardmillError(
            f"{shards.path} is a test split by its name. Leave it out of the sources, or give it "
            f"to {named('decontaminate')}"
        )
    if split == "val":
        val_shard = replace(shards.shards[0], split="val")
        reader = replace(reader, shards=replace(shards, shards=[val_shard]))

    if reader.is_undivided:
        raise ShardmillError(f"{shards.path} has no documents to choose from")
    if reader.delimiters.side == "both":
        say_once("of the two delimiters around each document, only the one before is kept")
    return OpenedShards(reader, identity)


def _common_vocabulary(leading: OpenedShards, sources: list[OpenedShards]) -> Vocabulary:
    """Return the leading source's vocabulary, and refuse a source that has another."""
    vocabulary = vocabulary_of(leading.reader, leading.identity, "llmc")
    if vocabulary.delimiter is None:
        raise ShardmillError(
            f"{leading.shards.path} has no delimiter to put between documents: name its "
            f"vocabulary with {named('tokenizer')}"
        )
    check_same_vocabulary(sources)
    for source in sources:
        own = vocabulary_of(source.reader, source.identity, "llmc")
        if (own.fingerprint, own.dtype) != (vocabulary.fingerprint, vocabulary.dtype):
            unknown = source if source.identity.fingerprint is None else leading
            raise ShardmillError(unknown.identity.why_unknown)
        if source.reader.delimiters.delimiter not in (None, vocabulary.delimiter):
            raise ShardmillError(
                f"a dataset has one delimiter, but {leading.shards.path} has "
                f"{vocabulary.delimiter} and {source.shards.path} has {own.delimiter}. Change one "
                f"with `shardmill retokenize SRC DST TOKENIZER --delimiter {vocabulary.delimiter}`"
            )
    return vocabulary


def _common_tokenizer(sources: list[OpenedShards]) -> Tokenizer | None:
    """Return the first tokenizer that is known, and refuse chat data with another template."""
    known = [source for source in sources if source.identity.source]
    if not known:
        return None
    tokenizer = known[0].identity.tokenizer
    for source in known:
        is_chat = source.shards.has_mask and source.shards.manifest
        if is_chat and source.identity.tokenizer.chat_template != tokenizer.chat_template:
            raise ShardmillError(
                f"{known[0].shards.path} and {source.shards.path} have different chat templates, "
                "and a model can be prompted with only one. Prepare both with the same "
                "template, using `shardmill prep --chat --chat-template FILE`"
            )
    return tokenizer
