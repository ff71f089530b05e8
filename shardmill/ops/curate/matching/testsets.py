"""Reads the items of test sets, from shards or from any files that prep reads."""

import array
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from shardmill.checks import as_path
from shardmill.errors import ShardmillError, named
from shardmill.readers import FileRange, ReadOptions, find_inputs, read_documents, read_records
from shardmill.readers.fields.sample import IDENTIFIER
from shardmill.readers.formats import format_by_name
from shardmill.shards.dataset import Dataset
from shardmill.shards.detect.text_or_shards import holds_shards
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_rewrite
from shardmill.storage.folder import shown
from shardmill.tokenizer import TokenizerLike

if TYPE_CHECKING:
    from shardmill.ops.curate.matching.items import ItemIndex

FEWEST_WORDS = 8  # a shorter item is too likely to be in a document by chance
MOST_BYTES = 200_000_000  # of text, in all test sets together
FIELD = np.dtype([("item", "<i4"), ("is_option", "?"), ("is_label", "?"), ("is_question", "?")])

_PACKED_FIELD = struct.Struct("<i???")  # a FIELD; a tuple would take far more memory than its text
_DEEPEST = 8  # how many levels of nested lists and objects are read
# An open question has one of these names and at least so many words, in a row of few texts.
_QUESTION_NAME = re.compile("question|problem|query", re.I)
_QUESTION_WORDS, _MOST_TEXTS = 10, 4
_LONGEST_LABEL = 2  # characters, as in "B" or "12"
_MARKUP = re.compile(r"\[(header|title|step|substeps)\]")  # in HellaSwag, but not on the web
# A prompt may hold several fields in one text. It is cut at these labels, since a document that
# quotes the fields may label them differently.
_LABEL = re.compile(
    r"""^(?:Question|Answer|Q|A|Context|Passage|Choices|Options|Problem|Solution|Input|Output
          |System|User|Assistant):(?=\s|$)
      | ^(?P<option>\(?[A-J][.)])(?=\s)
      | <\|[\w ]+\|>(?:(?:system|user|assistant)(?=\n|<\|))?
      | \[/?INST\]""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass
class TestFile:
    """One test set. Its counts grow as it is read."""

    path: str
    shard_paths: Sequence[str] = ()  # its files, if it is a dataset
    unit: str = "row"  # what the numbers of its rows count
    rows: int = 0
    bad_rows: int = 0
    fields: dict[str, None] = field(default_factory=dict)  # the names that were read, in order


@dataclass(frozen=True)
class TestSets:
    """The items of all test sets. An item is a row of a file, and its texts are its fields."""

    files: list[TestFile]
    data: bytes  # the text of every field, end to end
    offsets: np.ndarray  # (fields + 1,): where each field begins in `data`
    fields: np.ndarray  # (fields,) of FIELD
    places: np.ndarray  # (items, 2): the number of each item's file, and of its row

    @property
    def setting(self) -> dict[str, str]:
        """The job's "decontaminate" setting. Its digest changes if any item does."""
        hasher = xxhash.xxh3_64(self.data)
        hasher.update(self.offsets.tobytes() + self.fields.tobytes() + self.places.tobytes())
        name = self.files[0].path.rpartition("/")[2]
        if len(self.files) > 1:
            name += " and others"
        return {"name": name, "digest": hasher.hexdigest()}

    @cached_property
    def index(self) -> "ItemIndex":
        """Build the index on first use. Only workers do, so the driver does not wait for numba."""
        from shardmill.ops.curate.matching.items import ItemIndex

        return ItemIndex(self.data, self.offsets, self.fields, self.places, FEWEST_WORDS)

    def describe(self, word: int) -> dict[str, Any]:
        """Return the file, the row and the text of the quotation that begins at this word."""
        number, row = self.places[self.index.items_of(word)].tolist()
        file = self.files[number]
        return {"file": file.path, file.unit: row, "phrase": self.index.text_from(word)}


class _Field(NamedTuple):
    name: str
    text: str
    is_option: bool = False  # one of several answers, which says little by itself


_Rows = Iterator[tuple[int, list[_Field]]]  # each row's number, and its fields


def read_test_sets(
    sources: Sequence[Any], options: ReadOptions, tokenizer: TokenizerLike | None
) -> TestSets:
    """Read every item into memory. `tokenizer` is for shards that do not name theirs."""
    files, places = list[TestFile](), list[tuple[int, int]]()
    data, offsets, fields = bytearray(), array.array("q", [0]), bytearray()
    for file, rows in _open(sources, options, tokenizer):
        for row, given in rows:
            file.rows += 1
            file.fields.update(dict.fromkeys(each.name for each in given))
            question = _open_question(given)
            for item in _items_of(given):
                for text, is_option in item.items():
                    data += text.encode()
                    offsets.append(len(data))
                    is_label = len(text) <= _LONGEST_LABEL
                    fields += _PACKED_FIELD.pack(len(places), is_option, is_label, text == question)
                places.append((len(files), row))
            if len(data) > MOST_BYTES:
                raise ShardmillError(
                    f"{named('decontaminate')} takes up to {MOST_BYTES // 10**6} MB of text, and "
                    f"{shown(file.path)} goes past that. Curate several times, each with some of "
                    "the files"
                )
        if not places or places[-1][0] != len(files):
            raise ShardmillError(f"{shown(file.path)} has no text to look for")
        files.append(file)
    return TestSets(
        files=files,
        data=bytes(data),
        offsets=np.frombuffer(offsets, np.int64),
        fields=np.frombuffer(fields, FIELD),
        places=np.array(places),
    )


def _open(
    sources: Sequence[Any], options: ReadOptions, tokenizer: TokenizerLike | None
) -> Iterator[tuple[TestFile, _Rows]]:
    """Yield each test set with its rows: first the files, and then the datasets."""
    paths, datasets = [], []
    for source in sources:
        if isinstance(source, Dataset):
            datasets.append(source)
        elif holds_shards(path := as_path("decontaminate", source)):
            opened = open_to_rewrite(path, Hints(tokenizer=tokenizer))
            datasets.append(opened.dataset(min(opened.shards.splits)))
        else:
            paths.append(path)
    for number, found in enumerate(find_inputs(paths) if paths else ()):
        file = TestFile(found.path)
        yield file, _file_rows(FileRange(number, found, found.size), options, file)
    for data in datasets:
        yield TestFile(str(data.path), data.shards.paths(), "document"), _document_rows(data)


def _document_rows(data: Dataset) -> _Rows:
    """Number a dataset's documents as rows.

    A whole train split stands for val too, since prep took both from the same file of items.
    """
    splits = [data]
    if data.split == "train" and len(data) == len(data.other_split("train")):
        splits = [data.other_split(name) for name in sorted(data.splits)]
    texts = (split.text(number) for split in splits for number in range(len(split)))
    return enumerate([_Field("text", text)] for text in texts)


def _file_rows(whole: FileRange, options: ReadOptions, file: TestFile) -> _Rows:
    """Yield each row's fields: the one text that the user chose, or else all its texts."""
    name, format = options.template or options.text_field, format_by_name(file.path)
    is_whole_text_file = name == "text" and format == "text"
    if name and not is_whole_text_file:
        for batch in read_documents(whole, options):
            file.unit = batch.unit
            file.bad_rows += len(batch.problems)
            for row, text in zip(batch.rows.tolist(), batch.texts, strict=True):
                yield row + 1, [_Field(name, text)]
        return
    fields = []
    for records in read_records(whole, replace(options, text_field=None)):
        file.unit = records.unit
        file.bad_rows += records.bad_rows
        for row, record in zip(records.numbers, records.values, strict=True):
            fields = [each for key, value in record.items() for each in _fields_in(key, value)]
            yield row + 1, fields
    is_one_text = format in ("text", None) and file.rows == 1 and len(fields) == 1
    if is_one_text and not (name or options.separator) and "\n" in fields[0].text.strip():
        raise ShardmillError(
            f"cannot tell what the items of {shown(file.path)} are. Give {named('separator')} "
            f"'\\n' if each line is one, or '\\n\\n' for paragraphs, or "
            f"{named('text_field', 'text')} if the file is one item"
        )


def _fields_in(name: str, value: Any, is_option: bool = False, depth: int = 0) -> Iterator[_Field]:
    """Yield every text in a value, nested ones too, except ids such as a URL."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        if not (IDENTIFIER.fullmatch(str(name)) and value.isascii() and " " not in value):
            yield _Field(name, value, is_option)
    elif isinstance(value, list) and depth < _DEEPEST:
        for each in value:
            yield from _fields_in(name, each, len(value) > 1, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, each in value.items():
            if " " in str(key):  # BIG-bench has its answers as keys
                yield _Field(name, key, True)
            for inner in _fields_in(key, each, False, depth + 1):
                yield inner._replace(name=name)


def _open_question(fields: list[_Field]) -> str | None:
    """Return the question of a row that has no options. Other rows may answer the same one."""
    if len(fields) > _MOST_TEXTS or any(each.is_option for each in fields):
        return None
    questions = (each.text.strip() for each in fields if _QUESTION_NAME.fullmatch(str(each.name)))
    return next((text for text in questions if len(text.split()) >= _QUESTION_WORDS), None)


def _items_of(fields: list[_Field]) -> Iterator[dict[str, bool]]:
    """Yield a row as an item: its distinct texts, each with whether it is an option.

    A row with markup gives a second item, without the markup.
    """
    item: dict[str, bool] = {}
    for _, text, is_option in fields:
        parts = [None, *_LABEL.split(text)]  # in turns, the letter of an option or None, and a text
        for letter, part in zip(parts[::2], parts[1::2], strict=True):
            if part and part.strip():
                item.setdefault(part.strip(), is_option or bool(letter))
    if item:
        yield item
    if any(map(_MARKUP.search, item)):
        yield {_MARKUP.sub("", text): is_option for text, is_option in item.items()}
