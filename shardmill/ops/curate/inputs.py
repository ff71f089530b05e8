"""The datasets that are curated, as splits in one order and one vocabulary."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.checks import as_number
from shardmill.console import Progress, say_once
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.ops.from_shards import check_whole, vocabulary_of
from shardmill.readers import split_weight
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_to_rewrite
from shardmill.shards.same_vocabulary import check_same_vocabulary
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import Vocabulary
from shardmill.storage.checksums import checksum, file_checksum
from shardmill.storage.folder import is_remote
from shardmill.tokenizer import Tokenizer, TokenizerLike


@dataclass(frozen=True)
class Source:
    reader: DocumentReader
    identity: Identity
    weight: float | None

    @property
    def shards(self) -> ShardSet:
        return self.reader.shards

    @property
    def path(self) -> str:
        return self.reader.shards.path


@dataclass(frozen=True)
class Split:
    """The val or the train split of one source. No document runs from one into the next."""

    source: int
    name: str
    reader: DocumentReader
    origin_files: np.ndarray  # the number in the output of each file that its origins name


def open_sources(
    given: Any, tokenizer: TokenizerLike | None, dtype: str | None, delimiter: str | int | None
) -> list[Source]:
    sources, pairs = [], _with_weights(given)
    for source, weight in pairs:
        hints = Hints(tokenizer=tokenizer, dtype=dtype, delimiter=delimiter)
        if isinstance(source, Dataset):
            hints = source.hints.with_defaults(hints)
        reader, identity = open_to_rewrite(source, hints)
        check_whole(reader.shards)
        shards, first = reader.shards, reader.shards.shards[0]
        # A shell's glob lists held-out shards among the others, and they must not be trained on.
        split = split_by_name(first.name) if len(pairs) > 1 and shards.is_single_file else None
        if split == "test":
            raise ShardmillError(
                f"{shards.path} is a test split by its name. Leave it out of the sources, or give "
                f"it to {named('decontaminate')}"
            )
        if split == "val":
            reader = replace(reader, shards=replace(shards, shards=[replace(first, split="val")]))
        if reader.is_undivided:
            raise ShardmillError(f"{reader.shards.path} has no documents to choose from")
        if reader.delimiters.side == "both":
            say_once("of the two delimiters around each document, only the one before is kept")
        sources.append(Source(reader, identity, weight))
    return sources


def _with_weights(given: Any) -> list[tuple[Any, float | None]]:
    single = str | os.PathLike | Dataset
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        items = given if isinstance(given, list | tuple) else [given]
        pairs = [split_weight(item) if isinstance(item, str) else (item, None) for item in items]
    if not pairs or not all(isinstance(source, single) for source, _ in pairs):
        raise SettingError(
            f"sources: {given!r:.60} is not a dataset's path, a list of them, or weights such as "
            "{'web/': 0.9, 'code/': 0.1}"
        )
    names = [str(source.path if isinstance(source, Dataset) else source) for source, _ in pairs]
    bare = [name for name, (_, weight) in zip(names, pairs, strict=True) if weight is None]
    if len(bare) == len(pairs):
        return pairs
    if bare:
        raise SettingError(f"{bare[0]} has no weight: give one to every source, or to none")
    for number, (source, weight) in enumerate(pairs):
        try:
            pairs[number] = source, as_number("weight", weight, zero=True)
        except SettingError:
            fault = f"the weight of {names[number]} is {weight!r}"
            raise SettingError(f"{fault}: give a number, 0 or more") from None
    if not any(weight for _, weight in pairs):
        raise SettingError("every source has weight 0: give one a weight above that")
    return pairs


def common_vocabulary(sources: Sequence[Source]) -> tuple[Vocabulary, Tokenizer | None]:
    """That of the output, and its tokenizer if a source has it."""
    # Chat data comes first, since its tokenizer has the template that the model will learn.
    first = min(
        sources,
        key=lambda s: (
            s.reader.delimiters.side == "none",
            not s.identity.source,
            not s.reader.shards.has_mask,
        ),
    )
    vocabulary = vocabulary_of(first.reader, first.identity, "llmc")
    if vocabulary.delimiter is None:
        raise ShardmillError(
            f"{first.path} has no delimiter to put between documents: name its vocabulary with "
            f"{named('tokenizer')}"
        )
    check_same_vocabulary(sources)
    for source in sources:
        own = vocabulary_of(source.reader, source.identity, "llmc")
        if (own.fingerprint, own.dtype) != (vocabulary.fingerprint, vocabulary.dtype):
            unknown = next(s for s in (source, first) if s.identity.fingerprint is None)
            raise ShardmillError(unknown.identity.why_unknown)
        if source.reader.delimiters.delimiter not in (None, vocabulary.delimiter):
            raise ShardmillError(
                f"a dataset has one delimiter, but {first.path} has {vocabulary.delimiter} and "
                f"{source.path} has {own.delimiter}. Change one with `shardmill retokenize SRC DST "
                f"TOKENIZER {named('delimiter')} {vocabulary.delimiter}`"
            )
    known = [source for source in (first, *sources) if source.identity.source]
    if not known:
        return vocabulary, None
    tokenizer = known[0].identity.tokenizer
    for source in known:
        is_chat = source.reader.shards.has_mask and source.reader.shards.manifest
        if is_chat and source.identity.tokenizer.chat_template != tokenizer.chat_template:
            raise ShardmillError(
                f"{known[0].path} and {source.path} have different chat templates, and a model can "
                f"be prompted with only one. Prepare both with the same {named('chat_template')}"
            )
    return vocabulary, tokenizer


def splits_of(sources: Sequence[Source]) -> tuple[list[Split], list[str]]:
    """Every val split and then every train split, and all the files that origins name."""
    splits, files = [], dict[str, int]()
    for name in ("val", "train"):
        for number, source in enumerate(sources):
            if (shards := source.reader.shards.only(name)).edges[-1]:
                numbers = [files.setdefault(path, len(files)) for path in shards.origin_paths()]
                reader = replace(source.reader, shards=shards)
                splits.append(Split(number, name, reader, np.array(numbers, np.uint32)))
    return splits, list(files)


def inputs_of(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """The job's inputs. Each is known by a checksum, so that it may move while the job waits."""
    inputs: list[dict[str, Any]] = []
    unhashed = []
    for shards in (source.reader.shards for source in sources):
        for shard in shards.shards:
            size = shard.tokens * shard.dtype.itemsize
            for name, stat in {shard.name: shard.stat, **shard.side_files}.items():
                path, version = shards.folder.path(name), stat.version
                inputs.append({"path": path, "size": size * (name == shard.name)})
                if shard.record:
                    sidecars = shard.record.entry.sidecars
                    sums = [shard.record.entry.xxh3]
                    # An upgrade adds `blocks` to the same data.
                    sums += [sidecars[kind] for kind in sidecars if kind != "blocks"]
                    version = checksum("".join(sums).encode())
                elif not is_remote(path):
                    unhashed.append(inputs[-1])
                inputs[-1]["version"] = version
    if unhashed:
        total = sum(entry["size"] for entry in unhashed)
        with Progress("checksums", total, "B") as progress, ThreadPoolExecutor(8) as threads:
            versions = threads.map(file_checksum, [entry["path"] for entry in unhashed])
            for entry, version in zip(unhashed, versions, strict=True):
                entry["version"] = version
                progress.advance(entry["size"])
    return inputs
