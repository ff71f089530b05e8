"""The fields in a sample of records, and which of them hold the text or the conversation."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.readers.fields.conversations import (
    CHAT_FIELDS,
    PAIR_FIELDS,
    PROMPT_FIELDS,
    REPLY_FIELDS,
    SIDE_FIELDS,
    is_null,
)

FieldPath = tuple[str, ...]

TEXT_FIELDS = ("text", "content")
TEXT_NAME = re.compile(r"(.*[_ ])?(text|content|body|sentence|document|article|code|story)", re.I)
_BODY_FIELDS = ("body", "article", "document", "full_text", "fulltext", "raw_content")
# Beside `text`, any of these may be the document, and `text` only its teaser.
RIVAL_FIELDS = frozenset(
    spelling(name)
    for name in (*TEXT_FIELDS, *_BODY_FIELDS)
    for spelling in (str.lower, str.title, str.upper)
)
_ID_LIST = re.compile(r"[\[\]\d,\s]*")
_MANY_IDS = 32
IDENTIFIER = re.compile(r"(.*[_ ])?(id|uuid|url|hash|date|timestamp|label|lang|language)", re.I)
_DEPTH_SEARCHED = 4
_FIELDS_LISTED = 20


class SampledFields:
    """The fields seen in a sample of records."""

    def __init__(self, records: list[dict[str, Any]], source: str) -> None:
        self._source, self._records, self._unknown = source, records, not records
        self.values: dict[FieldPath, list[Any]] = defaultdict(list)
        for record in records:
            self._add(record, ())

    def named(self, name: str) -> FieldPath:
        if found := self._find(name, *name.split(",")):
            return found[0]
        path = _path_of(name)
        # The sample does not tell what lies inside lists, JSON strings, nulls and deep objects.
        opaque = any(
            self._is_opaque(parent) or self._is_null(parent) or len(parent) > _DEPTH_SEARCHED
            for parent in (path[:length] for length in range(1, len(path)))
            if parent in self.values
        )
        if opaque or self._unknown:
            return path
        raise ShardmillError(
            f"{self._source} has no field {name!r}. Its fields: {self.listing()}. "
            "Where files differ, list several names, as in body,text"
        )

    def alternatives(self, names: str) -> list[FieldPath]:
        """Return the fields of a list such as body,text. Later rows may have any of them."""
        first = self.named(names)
        if "," not in names or self._find(names):
            return [first]
        return [self.spelled(_path_of(name)) for name in names.split(",")]

    def found_with(self, path: FieldPath) -> set[str]:
        """Return the top-level fields of the records in which `path` has a value."""
        having = [record for record in self._records if not is_null(record.get(path[0]))]
        return {key for record in having or self._records for key in record}

    def two_texts_error(self, chosen: FieldPath, other: FieldPath) -> ShardmillError:
        first, second = (".".join(path)[:60] for path in (chosen, other))
        return ShardmillError(
            f"{self._source}: the text may be in {first!r} or in {second!r}. Name one with "
            f"{named('text_field')}, or take the first that each row has with "
            f"{named('text_field')} {second},{first}"
        )

    def moved_text_error(self, chosen: FieldPath, other: str) -> ShardmillError:
        name, other = ".".join(chosen)[:60], other[:60]
        return ShardmillError(
            f"{self._source}: a row has no {name!r}, but it has {other!r}. To skip such rows, give "
            f"{named('text_field')} {name}. If that is their text, give {named('text_field')} "
            f"{name},{other}"
        )

    def text(self) -> FieldPath:
        found = self._find(*TEXT_FIELDS)
        texts = [path for path in self.values if self._holds(path, str | bytes)]
        obvious = [path for path in found if path in texts] + list(filter(self._is_null, found))
        if self._unknown:
            return ("text",)
        if obvious:
            rivals = (path for path in texts if len(path) == 1 and path[0].strip() in RIVAL_FIELDS)
            for rival in rivals:
                if rival != obvious[0] and not self._adds_nothing(rival, obvious[0]):
                    raise self.two_texts_error(obvious[0], rival)
            return obvious[0]
        if chat := self._find(*CHAT_FIELDS):
            raise ShardmillError(
                f"{self._source} holds conversations in {chat[0][0]!r}: add {named('chat', True)}, "
                f"or name the text with {named('text_field')}. Its fields: {self.listing()}"
            )
        if not (len(texts) == 1 and TEXT_NAME.fullmatch(texts[0][-1])):
            self._refuse_token_ids()
        if len(texts) == 1 and not found and not IDENTIFIER.fullmatch(texts[0][-1]):
            return texts[0]
        is_pair = self._find(*PROMPT_FIELDS) and self._find(*REPLY_FIELDS)
        raise ShardmillError(
            (
                f"{self._source}: cannot tell which field holds the text. Choose with "
                f"{named('text_field')} or {named('template')} from: {self.listing()}"
            )
            + f". For prompts and their replies, add {named('chat', True)}" * bool(is_pair)
        )

    def conversation(self, given: FieldPath | None) -> tuple[FieldPath, dict[str, tuple[str, ...]]]:
        """The field of the messages or of a prompt's reply, and the fields that go with it."""
        chats, prompts = self._find(*CHAT_FIELDS), self._find(*PROMPT_FIELDS)
        if given and chats and given in self._find(*REPLY_FIELDS, "rejected"):
            return given, PAIR_FIELDS | {"prompt": (*PROMPT_FIELDS, *CHAT_FIELDS)}
        if given:
            is_reply = prompts and given not in (*chats, *prompts)
            return given, PAIR_FIELDS if is_reply else SIDE_FIELDS | {"reply": REPLY_FIELDS}
        if chats or self._unknown:
            others = SIDE_FIELDS | {"reply": REPLY_FIELDS, "chosen": ("chosen",)}
            return chats[0] if chats else ("messages",), others
        if prompts and (replies := self._find(*REPLY_FIELDS)):
            if len(replies) == 1:
                return replies[0], PAIR_FIELDS
            raise ShardmillError(
                f"{self._source} has both {replies[0][0]!r} and {replies[1][0]!r}: name the reply "
                f"with {named('text_field')}"
            )
        self._refuse_token_ids()
        raise ShardmillError(
            f"{self._source}: {named('chat', True)} needs a field 'messages' or 'conversations', "
            "'prompt' with 'completion', or 'instruction' with 'output'. Name other messages, or "
            f"the reply to a prompt, with {named('text_field')}. Its fields: {self.listing()}"
        )

    def beside(self, path: FieldPath, names: Sequence[str]) -> list[FieldPath]:
        """Where fields of these names would be: next to `path`, or else at the top of the record.

        The sample gives only their spelling, since a later row may be the first to have one.
        """
        places = [(*parent, name) for parent in dict.fromkeys([path[:-1], ()]) for name in names]
        return [place for place in map(self.spelled, places) if place != path]

    def spelled(self, path: FieldPath) -> FieldPath:
        """As the sample has it, if it does: in another case, or flattened into one name."""
        return (self._find(".".join(path)) or [path])[0]

    def _refuse_token_ids(self) -> None:
        for path, values in self.values.items():
            if _are_token_ids(path[-1].strip().lower(), values):
                raise ShardmillError(
                    f"{self._source} holds token ids in {'.'.join(path)!r}, not text. Give the "
                    "text that they were made from, or if a field has it, name that with "
                    f"{named('text_field')}. Its fields: {self.listing()}"
                )

    def _add(self, record: dict[str, Any], parent: FieldPath) -> None:
        for key, value in record.items():
            self.values[*parent, key].append(value)
            if isinstance(value, dict) and len(parent) < _DEPTH_SEARCHED:
                self._add(value, (*parent, key))

    def _holds(self, path: FieldPath, kind: Any) -> bool:
        return any(isinstance(value, kind) for value in self.values[path])

    def _is_opaque(self, path: FieldPath) -> bool:
        """Whether it holds a list, or may hold JSON. A schema's example of a string is empty."""
        texts = (value.lstrip()[:1] for value in self.values[path] if isinstance(value, str))
        return self._holds(path, list) or any(first in ("{", "[", "") for first in texts)

    def _adds_nothing(self, rival: FieldPath, path: FieldPath) -> bool:
        """Whether each record repeats its text in `rival`. A schema's empty example cannot tell."""
        texts = self.values[rival]
        return any(texts) and texts == self.values[path]

    def _is_null(self, path: FieldPath) -> bool:
        return all(map(is_null, self.values[path]))

    def _find(self, *names: str) -> list[FieldPath]:
        """The fields of these names. An exact spelling comes before one in another case."""
        exact = {".".join(path): path for path in sorted(self.values, key=len, reverse=True)}
        loose = {name.strip().lower(): path for name, path in reversed(exact.items())}
        return [path for name in names if (path := exact.get(name) or loose.get(name.lower()))]

    def listing(self) -> str:
        parents = {path[:-1] for path in self.values}
        names = [".".join(path)[:60] for path in self.values if path not in parents]
        more = ", ..." if len(names) > _FIELDS_LISTED else ""
        shown = (name if name.isprintable() else ascii(name) for name in names[:_FIELDS_LISTED])
        return ", ".join(shown) + more or "none"


def _path_of(name: str) -> FieldPath:
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", name).split("."))


def _are_token_ids(name: str, values: list[Any]) -> bool:
    """A schema or a table's header gives only an empty example: there the name must tell."""
    lists = [it for it in values if isinstance(it, list) and all(type(n) is int for n in it)]
    if name in ("tokens", "ids", "input_tokens", "tokenized"):
        return bool(lists) or any(isinstance(it, str) and _ID_LIST.fullmatch(it) for it in values)
    return name.endswith(("input_ids", "token_ids")) or any(len(it) >= _MANY_IDS for it in lists)
