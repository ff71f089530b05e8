"""The items of test sets, from any files that prep reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.io.folder import shown
from shardmill.ops.curation.scripts import has_unspaced_script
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
    fewest: np.ndarray  # (items,): the words that it needs, to be looked for

    @property
    def setting(self) -> dict[str, str]:
        hasher = xxhash.xxh3_64(self.data)
        hasher.update(self.offsets.tobytes() + self.places.tobytes() + self.fewest.tobytes())
        name = self.files[0].path.rpartition("/")[2] + " and others" * (len(self.files) > 1)
        return {"name": name, "digest": hasher.hexdigest()}

    @cached_property
    def index(self) -> "PhraseIndex":
        """Each worker makes its own."""
        from shardmill.ops.curation.phrases import PhraseIndex

        widths = PHRASE_WORDS, FEWEST_WORDS
        return PhraseIndex(self.data, self.offsets, self.places[:, 0], self.fewest, widths)

    def describe(self, phrase: int) -> dict[str, Any]:
        """A phrase of the index, as the reports give it."""
        number, row = self.places[self.index.items[phrase]].tolist()
        file = self.files[number]
        return {"file": file.path, file.unit: row, "phrase": self.index.text(phrase)}


def read_test_sets(sources: Sequence[Any], options: ReadOptions) -> TestSets:
    files, texts, places, fewest, size = [], [], [], [], 0
    for number, found in enumerate(find_inputs(sources)):
        files.append(file := TestFile(found.path))
        for row, items in _rows(FileRange(number, found, found.size), options, file):
            file.rows += 1
            for name, text, is_option in dict.fromkeys(items):
                file.fields[name] = None
                texts.append(text.encode())
                places.append((number, row + 1))
                is_slight = is_option or has_unspaced_script(text)
                fewest.append(PHRASE_WORDS if is_slight else FEWEST_WORDS)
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
    return TestSets(
        files, b"".join(texts), offsets, np.array(places, np.int64), np.array(fewest, np.int8)
    )


class _Item(NamedTuple):
    field: str
    text: str
    is_option: bool = False  # one of several answers, which says little by itself


def _rows(
    whole: FileRange, options: ReadOptions, file: TestFile
) -> Iterator[tuple[int, list[_Item]]]:
    """Each row's number, and its items."""
    if name := options.template or options.text_field:
        for batch in read_documents(whole, options):
            file.unit, file.bad_rows = batch.unit, file.bad_rows + len(batch.problems)
            for row, text in zip(batch.rows.tolist(), batch.texts, strict=True):
                yield row, [_Item(name, text)]
        return
    for records in read_records(whole, options):
        file.unit, file.bad_rows = records.unit, file.bad_rows + records.bad_rows
        yield from zip(records.numbers, map(_items_of, records.values), strict=True)


def _items_of(record: dict[str, Any]) -> list[_Item]:
    """What prep would take, if that is plain. Otherwise every text that is no id or label."""
    for name in TEXT_FIELDS:
        if isinstance(record.get(name), str):
            return [_Item(name, record[name])]
    context, endings = record.get("ctx"), record.get("endings")
    if isinstance(context, str) and isinstance(endings, list):
        # HellaSwag. The text goes on from the context into an ending, which is no item by itself.
        texts = [context, *(f"{context} {ending}" for ending in endings)]
        forms = (form for text in texts for form in (text, _MARKUP.sub("", text)))
        return [_Item("ctx with endings", form) for form in forms]
    return [_Item(name, *text) for name, value in record.items() for text in _texts(name, value)]


def _texts(
    name: str, value: Any, is_option: bool = False, depth: int = 0
) -> Iterator[tuple[str, bool]]:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        is_identifier = IDENTIFIER.fullmatch(str(name)) and value.isascii() and " " not in value
        yield from () if is_identifier else [(value, is_option)]
    elif isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from _texts(name, item, len(value) > 1, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            if " " in str(key):  # BIG-bench has its answers as keys
                yield key, True
            yield from _texts(key, item, False, depth + 1)
