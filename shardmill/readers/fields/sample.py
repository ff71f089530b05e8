"""Finds the field that holds the text or the conversation, from a sample of records."""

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

FieldPath = tuple[str, ...]  # ("meta", "body") for the nested field meta.body

TEXT_FIELDS = ("text", "content")
TEXT_NAME = re.compile(r"(.*[_ ])?(text|content|body|sentence|document|article|code|story)", re.I)
_BODY_FIELDS = ("body", "article", "document", "full_text", "fulltext", "raw_content")
# If a row has one of these beside `text`, that may be the document, and `text` only a summary.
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
    """The fields of a sample of records. `values` has each field's values, by its path."""

    def __init__(self, records: list[dict[str, Any]], source: str) -> None:
        self._source, self.records = source, records
        self.values: dict[FieldPath, list[Any]] = defaultdict(list)
        for record in records:
            self._add(record, ())

    def named(self, name: str) -> FieldPath:
        """Return the path of a field that the user named. Refuse it if the sample lacks it."""
        if found := self._find(name, *name.split(",")):
            return found[0]
        path = _path_of(name)
        # The sample does not show the fields inside lists, JSON strings, nulls and deep objects.
        opaque = any(
            self._is_opaque(parent) or self._is_null(parent) or len(parent) > _DEPTH_SEARCHED
            for parent in (path[:length] for length in range(1, len(path)))
            if parent in self.values
        )
        if opaque or not self.records:
            return path
        raise ShardmillError(
            f"{self._source} has no field {name!r}. Its fields: {self.listing()}. "
            "Where files differ, list several names, as in body,text"
        )

    def alternatives(self, names: str) -> list[FieldPath]:
        """Return the paths for a list such as body,text. The sample must have one of them."""
        first = self.named(names)
        if "," not in names or self._find(names):
            return [first]
        return [self.spelled(_path_of(name)) for name in names.split(",")]

    def found_with(self, path: FieldPath) -> set[str]:
        """Return the top-level fields of the records in which `path` has a value."""
        having = [record for record in self.records if not is_null(record.get(path[0]))]
        return {key for record in having or self.records for key in record}

    def two_texts_error(self, chosen: FieldPath, other: FieldPath) -> ShardmillError:
        first, second = (".".join(path)[:60] for path in (chosen, other))
        return ShardmillError(
            f"{self._source}: the text may be in {first!r} or in {second!r}. Name one with "
            f"{named('text_field')}, or take the first that each row has with "
            f"{named('text_field', f'{second},{first}')}"
        )

    def moved_text_error(self, chosen: FieldPath, other: str) -> ShardmillError:
        name, other = ".".join(chosen)[:60], other[:60]
        return ShardmillError(
            f"{self._source}: a row has no {name!r}, but it has {other!r}. To skip such rows, give "
            f"{named('text_field', name)}. If that is their text, give "
            f"{named('text_field', f'{name},{other}')}"
        )

    def text(self) -> FieldPath:
        """Choose the field that holds the text, or stop if that is unclear."""
        if not self.records:
            return ("text",)
        if len(self.records) == 1:
            self._refuse_wrapper(self.records[0])
        found = self._find(*TEXT_FIELDS)
        texts = [path for path in self.values if self._holds(path, str | bytes)]
        obvious = [path for path in found if path in texts] + list(filter(self._is_null, found))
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
        message = (
            f"{self._source}: cannot tell which field holds the text. Choose with "
            f"{named('text_field')} or {named('template')} from: {self.listing()}"
        )
        if self._find(*PROMPT_FIELDS) and self._find(*REPLY_FIELDS):
            message += f". For prompts and their replies, add {named('chat', True)}"
        raise ShardmillError(message)

    def conversation(self, given: FieldPath | None) -> tuple[FieldPath, dict[str, tuple[str, ...]]]:
        """Choose the field of the messages, or of a prompt's reply. The user may have `given` it.

        Also return the other fields to read with it, in the form of SIDE_FIELDS.
        """
        chats, prompts = self._find(*CHAT_FIELDS), self._find(*PROMPT_FIELDS)
        if given and chats and given in self._find(*REPLY_FIELDS, "rejected"):
            return given, PAIR_FIELDS | {"prompt": (*PROMPT_FIELDS, *CHAT_FIELDS)}
        if given:
            is_reply = prompts and given not in (*chats, *prompts)
            return given, PAIR_FIELDS if is_reply else SIDE_FIELDS | {"reply": REPLY_FIELDS}
        if chats or not self.records:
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
        """Return the paths that these fields could have: next to `path`, or at the record's top.

        Paths that the sample lacks are included, since a later row may be the first to have one.
        """
        places = [(*parent, name) for parent in dict.fromkeys([path[:-1], ()]) for name in names]
        return [place for place in map(self.spelled, places) if place != path]

    def spelled(self, path: FieldPath) -> FieldPath:
        """Return a path as the sample spells it, which may be in another case or as one name."""
        return (self._find(".".join(path)) or [path])[0]

    def _refuse_wrapper(self, record: dict[str, Any]) -> None:
        """Refuse {"version": "1.1", "data": [{...}, ...]}, whose only string is not the text."""
        if any(key.lower() in TEXT_FIELDS + CHAT_FIELDS for key in record):
            return
        for key, value in record.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                raise ShardmillError(
                    f"{self._source} is one object, with records inside {key!r}. Save those as an "
                    f"array or as JSONL, or name a field of the object with {named('text_field')}"
                )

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
        """Whether a field holds a list, or may hold JSON, as a schema's empty string may."""
        texts = (value.lstrip()[:1] for value in self.values[path] if isinstance(value, str))
        return self._holds(path, list) or any(first in ("{", "[", "") for first in texts)

    def _adds_nothing(self, rival: FieldPath, path: FieldPath) -> bool:
        """Whether `rival` equals `path` in every record. A schema's empty strings do not count."""
        texts = self.values[rival]
        return any(texts) and texts == self.values[path]

    def _is_null(self, path: FieldPath) -> bool:
        return all(map(is_null, self.values[path]))

    def _find(self, *names: str) -> list[FieldPath]:
        """Return the paths of those names that exist. An exact match beats one in another case."""
        exact = {".".join(path): path for path in sorted(self.values, key=len, reverse=True)}
        loose = {name.strip().lower(): path for name, path in reversed(exact.items())}
        return [path for name in names if (path := exact.get(name) or loose.get(name.lower()))]

    def listing(self) -> str:
        """List the fields for a message."""
        parents = {path[:-1] for path in self.values}
        names = [".".join(path)[:60] for path in self.values if path not in parents]
        more = ", ..." if len(names) > _FIELDS_LISTED else ""
        shown = (name if name.isprintable() else ascii(name) for name in names[:_FIELDS_LISTED])
        return ", ".join(shown) + more or "none"


def _path_of(name: str) -> FieldPath:
    """Split a name such as answers[0].text into ("answers", "0", "text")."""
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", name).split("."))


def _are_token_ids(name: str, values: list[Any]) -> bool:
    """Whether a field holds token ids. A schema gives no real values, so the name counts too."""
    lists = [it for it in values if isinstance(it, list) and all(type(n) is int for n in it)]
    if name in ("tokens", "ids", "input_tokens", "tokenized"):
        return bool(lists) or any(isinstance(it, str) and _ID_LIST.fullmatch(it) for it in values)
    return name.endswith(("input_ids", "token_ids")) or any(len(it) >= _MANY_IDS for it in lists)
