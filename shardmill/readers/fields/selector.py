"""Takes the document out of each record: one field, a template over several, or a conversation."""

import itertools
import json
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.readers.fields.conversations import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    REPLY_FIELDS,
    canonical_conversation,
    is_null,
    parsed_cell,
    without_nulls,
)
from shardmill.readers.fields.sample import (
    IDENTIFIER,
    RIVAL_FIELDS,
    TEXT_FIELDS,
    FieldPath,
    SampledFields,
)
from shardmill.readers.options import ReadOptions, unescape
from shardmill.readers.splits import SPLIT_FIELD, split_named
from shardmill.readers.values import MISSING, NULL, InSplit, Skip, Unsanitized, decode


def _whole_record(record: Any) -> Any:
    if isinstance(record, str):
        return {"text": record}
    return record if isinstance(record, dict) else _not_a_record(record)


@dataclass(frozen=True)
class Selector:
    """Takes the wanted part of each record. By default that is the whole record."""

    select: Callable[[Any], Any] = _whole_record
    paths: Sequence[FieldPath] | None = None  # the fields that it reads; None for all
    column: str | None = None  # set if the text is just this top-level field, for a fast path
    text_field: str | None = None  # the text's field, if we chose it and the user did not
    example: dict[str, Any] | None = None  # the record that it was built from, if a schema gave it

    def __call__(self, record: Any) -> Any:
        if type(record) is Skip:
            return record
        if type(record) is Unsanitized:
            value = self.select(record.value)
            return value if isinstance(value, Skip | Unsanitized | InSplit) else Unsanitized(value)
        return self.select(record)


def choose_selector(
    sample: Iterable[Any], options: ReadOptions, source: str, from_arrow: bool = False
) -> Selector:
    """Build the selector for a file from its first records.

    `source` names the file in errors. `from_arrow` says that nulls in nested objects were added by
    Arrow, and stand for keys that the objects never had.
    """
    if options.all_fields:
        return Selector()
    records = (record.value if isinstance(record, Unsanitized) else record for record in sample)
    fields = SampledFields([record for record in records if isinstance(record, dict)], source)
    if options.template is not None:
        parsed = _parse_template(options.template)
        parts = [fields.named(text) if is_field else text for text, is_field in parsed]
        select = Selector(partial(_filled, parts), [it for it in parts if isinstance(it, tuple)])
    elif options.chat:
        select = _chat_selector(fields, options.text_field, from_arrow)
    elif options.text_field:
        select = _field_selector(fields.alternatives(options.text_field))
    else:
        select = _default_selector(fields)
    if not options.ignore_splits:
        select = _with_split(select, fields)
    if not options.with_records:
        return select
    paths = None
    if (wanted := options.record_fields) is not None and select.paths is not None:
        # The sample may show only the top of a path, such as one that leads into a list.
        by_top = [(*fields.spelled(path[:1]), *path[1:]) for path in wanted]
        paths = [*select.paths, *by_top, *map(fields.spelled, wanted)]
    return Selector(lambda record: (_whole_record(record), select(record)), paths)


def _chat_selector(fields: SampledFields, text_field: str | None, from_arrow: bool) -> Selector:
    given = fields.named(text_field) if text_field else None
    path, names = fields.conversation(given)
    others = {key: fields.beside(path, spellings) for key, spellings in names.items()}
    select: Callable[[Any], Any] = partial(_conversation, path, others, from_arrow)
    if not given:
        select = _guarded(select, path, fields, rivals=frozenset())
    return Selector(select, [path, *itertools.chain.from_iterable(others.values())])


def _field_selector(paths: list[FieldPath]) -> Selector:
    """Take the field that the user named, or the first with a text of a list such as body,text."""
    if len(paths) > 1:
        return Selector(partial(_first_text, paths), paths)
    return Selector(partial(_text, paths[0]), paths, column=_column(paths[0]))


def _default_selector(fields: SampledFields) -> Selector:
    """Take the field that holds the text in the sample."""
    path = fields.text()
    select = _guarded(partial(_text, path), path, fields, rivals=RIVAL_FIELDS - {path[0]})
    text_field = ".".join(path) if fields.records else None
    return Selector(select, [path], column=_column(path), text_field=text_field)


def _column(path: FieldPath) -> str | None:
    return path[0] if len(path) == 1 else None


def _guarded(
    select: Callable[[Any], Any], path: FieldPath, fields: SampledFields, rivals: frozenset[str]
) -> Callable[[Any], Any]:
    """Make `select` stop at a row whose text may be in another field than `path`.

    Only the first rows chose `path`. A later row may add one of the `rivals`, such as `body` beside
    `text`, or have a new field in place of `path`.
    """
    usual = fields.found_with(path)

    def guarded(record: Any) -> Any:
        value = select(record)
        if type(record) is not dict:
            return value
        if not rivals.isdisjoint(record):
            for key in sorted(rivals.intersection(record)):
                if isinstance(record[key], str) and record[key] not in ("", value):
                    raise fields.two_texts_error(path, (key,))
        if value is MISSING or value is NULL:
            for key, other in record.items():
                is_text = other and isinstance(other, str | list | dict)
                if is_text and key not in usual and not IDENTIFIER.fullmatch(key):
                    raise fields.moved_text_error(path, key)
        return value

    return guarded


def _with_split(select: Selector, fields: SampledFields) -> Selector:
    """Mark each text with the split that its row names."""
    path, take = fields.spelled((SPLIT_FIELD,)), select.select

    def marked(record: Any) -> Any:
        value = take(record)
        if type(record) is not dict or path[0] not in record or isinstance(value, Skip):
            return value
        split = split_named(record[path[0]])
        text = value.value if isinstance(value, Unsanitized) else value
        return InSplit(text, split) if split else value

    if path not in fields.values:  # in JSON, a later row may still have it
        return replace(select, select=marked)
    return replace(select, select=marked, paths=[*(select.paths or ()), path], column=None)


def _first_text(paths: list[FieldPath], record: Any) -> Any:
    values = [_text(path, record) for path in paths]
    return next((value for value in values if value not in (MISSING, NULL, "")), values[0])


def _text(path: FieldPath, record: Any) -> Any:
    value = record if type(record) is str else _look_up(record, path)
    if type(value) is str or type(value) is Skip:
        return value
    if isinstance(value, bytes):
        return decode(value)
    return Skip("malformed", f"{'.'.join(path)!r} holds {_kind(value)}, not text")


def _filled(template: list[str | FieldPath], record: Any) -> Any:
    """Fill a template, whose parts are literal text and the paths of fields."""
    texts, clean = [], True
    for part in template:
        value = part if isinstance(part, str) else _look_up(record, part)
        if isinstance(value, bytes):
            value = decode(value)
        if isinstance(value, Skip):
            return value
        if isinstance(value, Unsanitized):
            value, clean = value.value, False
        if isinstance(value, dict | list | bool):
            try:
                value = json.dumps(value, ensure_ascii=False, default=str)
            except RecursionError:
                return Skip("malformed", f"{'.'.join(part)!r} is nested too deeply to print")
        texts.append(str(value))
    return "".join(texts) if clean else Unsanitized("".join(texts))


def _conversation(
    path: FieldPath, others: dict[str, list[FieldPath]], from_arrow: bool, record: Any
) -> Any:
    """Convert the conversation at `path`. `others` says where each of its side fields may be."""
    value = record if isinstance(record, list) else _look_up(record, path)
    if isinstance(value, Skip):
        return value
    row = {}
    for key, paths in others.items():
        found = (_look_up(record, other) for other in paths)
        row[key] = next((it for it in found if not isinstance(it, Skip) and it != ""), None)
    if from_arrow:
        value, row = without_nulls([value, row])
    text = canonical_conversation(value, row)
    # JSON inside a cell was parsed just now, and its escapes may have made lone surrogates.
    return Unsanitized(text) if isinstance(text, str) else text


def wanted_names(options: ReadOptions) -> list[str]:
    """Return the names of the fields that these options look for."""
    if options.template is not None:
        return [text for text, is_field in _parse_template(options.template) if is_field]
    if options.text_field:
        return [options.text_field]
    if options.chat:
        return [*CHAT_FIELDS, *PROMPT_FIELDS, *REPLY_FIELDS]
    return list(TEXT_FIELDS)


def _look_up(record: Any, path: FieldPath) -> Any:
    """Return the value at `path`, also inside lists and JSON strings, or else a Skip."""
    if type(record) is not dict:
        return _not_a_record(record)
    value: Any = record
    for key in path:
        if type(value) is str:
            value = parsed_cell(value)
        try:
            value = value[int(key)] if type(value) is list else value[key]
        except (LookupError, TypeError, ValueError):
            return MISSING
        if is_null(value):
            return NULL
    return value


def _parse_template(template: str) -> list[tuple[str, bool]]:
    """Split a template into (text, whether it names a field). Nothing in it is ever evaluated."""
    advice = "Write a field as {name}, and a brace as {{ or }}"
    shown = f"{named('template')} {template!r}"
    try:
        parsed = list(string.Formatter().parse(unescape(template)))
    except ValueError as error:
        raise ShardmillError(f"{shown}: {error}. {advice}") from None
    parts = []
    for text, name, format_spec, conversion in parsed:
        if name == "" or format_spec or conversion:
            raise ShardmillError(f"{shown} has more than names in braces. {advice}")
        parts.append((text, False))
        if name:
            parts.append((name, True))
    if not any(is_field for _, is_field in parts):
        raise ShardmillError(f"{shown} names no field. {advice}")
    return parts


def _not_a_record(value: Any) -> Skip:
    if value is None:
        return NULL
    return Skip("malformed", f"expected an object with fields, found {_kind(value)}")


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", int: "a number", float: "a number", str: "a string"}
    return kinds.get(type(value), f"a {type(value).__name__}")
