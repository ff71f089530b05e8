"""Decides which documents are for training, which for validation, and which are a test set.

A file's name or a row's `split` field may name the split. Otherwise a hash of the text chooses val.
"""

import functools
import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmill.errors import ShardmillError, named
from shardmill.split_names import TEXT_SPLIT_WORDS

SPLIT_FIELD = "split"

# These words may name a topic instead of a split, as in web_dev.
_ALSO_TOPICS = ("dev", "eval", "evaluation", "testing")
_HELD_OUT_HINT = re.compile("val|dev|test|held|hold")
_FILLERS = ("of", "part", "shard", "set", "split", "data")  # as in test_set-00001-of-00008


class FileName(NamedTuple):
    """A file's name, as the rules for splits see it."""

    path: str  # relative to its source, and without a format's extension
    kind: str  # "rows" for JSONL and the like, "page" for Markdown and the like, or else "text"


def split_named(value: Any) -> str | None:
    """Return the split that the value of a `split` field names, such as "val" for "Validation"."""
    return _split_in(value[:100]) if isinstance(value, str) else None


def may_name_split(path: str) -> bool:
    """Check quickly whether a path may name held-out data. A folder may have millions of files."""
    return bool(_HELD_OUT_HINT.search(path.lower()))


def split_of_record(record: dict[str, Any]) -> str | None:
    """Return the split that a record's `split` field names, if it has one."""
    spellings = (SPLIT_FIELD, SPLIT_FIELD.title(), SPLIT_FIELD.upper())
    return next((split_named(record[key]) for key in spellings if key in record), None)


def splits_by_name(names: Sequence[FileName], source: str) -> list[str | None]:
    """Return "val", "test" or None for each file of a folder. Stop at a name that is ambiguous."""
    parts = {part for name in names for part in _parts(name.path)}
    train = {part for part in parts if "train" in part.words and part.split == "train"}
    train_stems = {part.stem for part in train}
    folders_with_train = {part.parent for part in train}
    not_held_out_stems = {part.stem for part in parts if part.split in (None, "train")}

    def is_split(part: _Part, kind: str) -> bool:
        """Whether a word such as `test` names a split here, and is not just part of a title."""
        if part.stem in train_stems:  # quiz_test beside quiz_train
            return True
        if kind == "page":  # pages often have such words in their titles
            return False
        stands_alone = len(part.words) == 1
        has_counterpart = part.stem in not_held_out_stems  # quiz_test beside quiz
        if part.words[-1] in _ALSO_TOPICS:
            return kind == "rows" and (stands_alone or has_counterpart)
        if part.words[-1] not in TEXT_SPLIT_WORDS:
            return False
        is_beside_train = part.parent in folders_with_train
        return kind == "rows" or stands_alone or has_counterpart or is_beside_train

    def split_of(name: FileName) -> str | None:
        held_out = [part for part in _parts(name.path) if part.split in ("val", "test")]
        for part in reversed(held_out):
            if is_split(part, name.kind):
                return part.split
        for part in held_out:
            if name.kind == "rows" or (name.kind == "text" and part.parent in folders_with_train):
                raise ShardmillError(
                    f"{source}: {name.path} may be held-out data. To leave it out, name only the "
                    f"other files. {ignore_splits_advice()}"
                )
        return None

    return list(map(split_of, names))


def splits_of_sources(sources: Sequence[FileName]) -> list[str | None]:
    """Return "val", "test" or None for each of several sources that were named together.

    A shell expands `data/*` to such a list, so naming a file does not mean that the user wants to
    train on it. If every source is held out by its name, all are read as training data.
    """
    root = posixpath.commonprefix([source.path for source in sources]).rpartition("/")[0]
    names = [it._replace(path=it.path.removeprefix(root).lstrip("/")) for it in sources]
    # Sources in different folders were typed one by one. Their names count only where they pair
    # up, as d/val/x does with d/train/x.
    train = {part.stem for name in names for part in _parts(name.path) if part.split == "train"}
    chosen = [
        name
        for name in names
        if "/" not in name.path or any(part.stem in train for part in _parts(name.path))
    ]
    if len(chosen) < 2:
        return [None] * len(names)
    splits = dict(zip(chosen, splits_by_name(chosen, root), strict=True))
    found = [splits.get(name) for name in names]
    return found if None in found else [None] * len(found)


def text_hashes(documents: Iterable[bytes | memoryview]) -> np.ndarray:
    """Hash the UTF-8 of each document."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, documents), np.uint64)


def are_validation(documents: Iterable[bytes | memoryview], fraction: float) -> np.ndarray:
    """Choose val documents by a hash of their text, so that copies go to the same split."""
    return text_hashes(documents) < np.uint64(math.ceil(fraction * 2**64))


class _Part(NamedTuple):
    """The name of one folder or file in a path."""

    parent: str
    words: tuple[str, ...]
    split: str | None

    @property
    def stem(self) -> tuple[str, ...]:
        """The name without its split word, which is the same for quiz_train and quiz_test."""
        if not self.words:  # so that 1.txt does not pair up with dev.txt
            return (self.parent, "")
        return (self.parent, *(word for word in self.words if word not in TEXT_SPLIT_WORDS))


def _parts(path: str) -> list[_Part]:
    names = path.split("/")
    return [
        _Part("/".join(names[:depth]), _words(name), _split_in(name))
        for depth, name in enumerate(names)
    ]


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words, without numbers and fillers."""
    name = re.sub(r"[0-9a-f]{16,}", "", name)  # the Hub's shards end in a hash
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(held|hold)[-_ ]out", r"\1out", name)
    name = re.sub(r"(train|val|valid|dev|eval|test)set", r"\1", name)
    return tuple(word for word in re.findall(r"[^\W\d_]+", name) if word not in _FILLERS)


@functools.lru_cache(maxsize=1024)
def _split_in(name: str) -> str | None:
    """Return the split that a name mentions. The last mention decides, as in dev_corpus_train."""
    splits = [TEXT_SPLIT_WORDS[word] for word in _words(name) if word in TEXT_SPLIT_WORDS]
    return splits[-1] if splits else None


def ignore_splits_advice() -> str:
    return f"To read it as training data, add {named('ignore_splits', True)}"
