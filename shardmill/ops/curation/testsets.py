"""The items of test sets, from any files that prep reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.io.folder import shown
from shardmill.readers import FileRange, ReadOptions, find_inputs, read_documents, read_records
from shardmill.readers.field_sample import IDENTIFIER, TEXT_FIELDS
from shardmill.readers.formats import format_by_name

if TYPE_CHECKING:
    from shardmill.ops.curation.phrases import PhraseIndex

PHRASE_WORDS = 13
FEWEST_WORDS = 8  # of an item. Fewer are too likely to be in a document by chance
MOST_BYTES = 200_000_000
_MARKUP = re.compile(r"\[(header|title|step|substeps)\]")  # HellaSwag's, which no web page has
_DEEPEST = 8


@dataclass
class TestFile:
    path: str
    unit: str = "row"
    rows: int = 0
    bad_rows: int = 0
    fields: dict[str, None] = field(default_factory=dict)  # those that items came from, in order


@dataclass(frozen=True)
class TestSets:
    """Items, end to end. A row of a file gives one for each of its texts."""

    files: list[TestFile]
    data: bytes
    offsets: np.ndarray  # (items + 1,)
    places: np.ndarray  # (items, 2): its file, and its row from 1

    @property
    def setting(self) -> dict[str, str]:
        hasher = xxhash.xxh3_64(self.data)
        hasher.update(self.offsets.tobytes() + self.places.tobytes())
        name = self.files[0].path.rpartition("/")[2] + " and others" * (len(self.files) > 1)
        return {"name": name, "digest": hasher.hexdigest()}

    @cached_property
    def index(self) -> "PhraseIndex":
        """Each worker makes its own."""
        from shardmill.ops.curation.phrases import PhraseIndex

        return PhraseIndex(self.data, self.offsets, self.places[:, 0], PHRASE_WORDS, FEWEST_WORDS)

    def describe(self, phrase: int) -> dict[str, Any]:
        """A phrase of the index, as the reports give it."""
        number, row = self.places[self.index.items[phrase]].tolist()
        file = self.files[number]
        return {"file": file.path, file.unit: row, "phrase": self.index.text(phrase)}


def read_test_sets(sources: Sequence[Any], options: ReadOptions) -> TestSets:
    files, texts, places, size = [], [], [], 0
    for number, found in enumerate(find_inputs(sources)):
        files.append(file := TestFile(found.path))
        for row, fields in _rows(FileRange(number, found, found.size), options, file):
            file.rows += 1
            file.fields |= dict.fromkeys(name for name, _ in fields)
            for text in dict.fromkeys(text for _, text in fields):
                texts.append(text.encode())
                places.append((number, row + 1))
                size += len(texts[-1])
            if size > MOST_BYTES:
                raise ShardmillError(
                    f"--decontaminate takes up to {MOST_BYTES // 10**6} MB of text, and "
                    f"{shown(found.path)} goes past that. Curate in turns, with some files each"
                )
        if not file.fields:
            raise ShardmillError(f"{shown(found.path)} has no text to look for")
        is_one_text = file.rows == 1 and format_by_name(found.path) in ("text", None)
        if is_one_text and not options.separator and b"\n" in texts[-1].strip():
            say(f"{shown(found.path)} is one item. If each line is one, add --separator '\\n'")
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    return TestSets(files, b"".join(texts), offsets, np.array(places, np.int64))


def _rows(
    whole: FileRange, options: ReadOptions, file: TestFile
) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """Each row's number, and its texts with the names of their fields."""
    if name := options.template or options.text_field:
        for batch in read_documents(whole, options):
            file.unit, file.bad_rows = batch.unit, file.bad_rows + len(batch.problems)
            for row, text in zip(batch.rows.tolist(), batch.texts, strict=True):
                yield row, [(name, text)]
        return
    for records in read_records(whole, options):
        file.unit, file.bad_rows = records.unit, file.bad_rows + records.bad_rows
        yield from zip(records.numbers, map(_texts_of, records.values), strict=True)


def _texts_of(record: dict[str, Any]) -> list[tuple[str, str]]:
    """What prep would take, if that is plain. Otherwise every text that is no id or label."""
    for name in TEXT_FIELDS:
        if isinstance(record.get(name), str):
            return [(name, record[name])]
    context, endings = record.get("ctx"), record.get("endings")
    if isinstance(context, str) and isinstance(endings, list):
        # HellaSwag. The text goes on from the context into an ending, which is no item by itself.
        texts = [context, *(f"{context} {ending}" for ending in endings)]
        return [("ctx with endings", form) for t in texts for form in (t, _MARKUP.sub("", t))]
    return [(name, text) for name, value in record.items() for text in _strings(name, value, 0)]


def _strings(name: str, value: Any, depth: int) -> Iterator[str]:
    if IDENTIFIER.fullmatch(str(name)) or depth > _DEEPEST:
        return
    if isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")
    elif isinstance(value, dict | list):
        inner = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in inner:
            yield from _strings(key, item, depth + 1)
