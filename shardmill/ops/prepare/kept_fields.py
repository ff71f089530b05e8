"""The fields that prep takes from each row besides its text, for `--columns` and `--split-by`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardmill.jobs.job import Totals
from shardmill.ops.where import ABSENT, field_path, look_up, no_field_error, refuse_unseen_field
from shardmill.readers.fields.kept import as_text, cell_value, plain
from shardmill.readers.fields.sample import FieldPath
from shardmill.readers.values import Skip

Values = tuple[Any, ...]  # one row's value for each column, and then for --split-by

_HAVE = "rows that have "  # followed by a field's name, this key counts the rows that have it


class KeptFields:
    """Takes the same fields from each row. `columns` names those that are stored."""

    def __init__(
        self, columns: Sequence[str], split_by: str | None, implied: Sequence[str] = ()
    ) -> None:
        """Keep `columns`, and also the `implied` ones, which the input may lack."""
        given = {".".join(path): path for path in map(field_path, columns)}
        taken = set(map(str.lower, given))
        paths = given | {name: (name,) for name in implied if name not in taken}
        self.columns, self.paths = list(paths), list(paths.values())
        self.settings: dict[str, Any] = {"columns": list(given)} if given else {}
        # The fields that the input must have, each with the setting that names it.
        self._required = dict.fromkeys(given.values(), "columns")
        self.splits = split_by is not None
        if split_by is not None:
            self.paths.append(field_path(split_by))
            self.settings["split_by"] = ".".join(self.paths[-1])
            self._required[self.paths[-1]] = "split_by"
        self._keys = {path: _HAVE + ".".join(path) for path in self._required}

    def values(self, record: Any, tally: Counter[str]) -> Values | Skip:
        """Return a row's values, or why it is a bad row. Count in `tally` the fields it has."""
        values, present = [], set()
        for path in self.paths:
            value = look_up(record, path)
            if value is not ABSENT:
                present.add(path)
            try:
                values.append(None if value is ABSENT else plain(value))
            except (ValueError, OverflowError) as error:
                return Skip("malformed", f"{'.'.join(path)!r} {error}")
        if self.splits and values[-1] in (None, ""):  # a field with no values chooses no split
            present.discard(self.paths[-1])
        for path in present.intersection(self._keys):
            tally[self._keys[path]] += 1
        return tuple(values)

    def split_keys(self, rows: Sequence[Values]) -> list[bytes | None]:
        """Return the bytes whose hash chooses each row's split, or None where it has no value.

        A number and its text give the same, so the input's format does not matter.
        """
        keys = []
        for *_, value in rows:
            spelled = cell_value(value) if isinstance(value, str) else None
            text = as_text(value if spelled is None else spelled)
            keys.append(text.encode() if text else None)
        return keys

    def check_schemas(self, examples: Iterable[dict[str, Any] | None]) -> None:
        """Refuse a field that no input's schema or header has, before any work is done.

        `examples` has a record with the fields of each input, or None if only its rows can tell.
        """
        missing, first = list(self._required), None
        if not missing:
            return
        for example in examples:
            if example is None:
                return
            first = first or example
            if not (missing := [path for path in missing if not _may_have(example, path)]):
                return
        if first:
            raise no_field_error(".".join(missing[0]), self._required[missing[0]], [first])

    def check_fields_exist(self, totals: Totals, first_records: Callable[[], list[Any]]) -> None:
        for path, setting in self._required.items():
            if not totals.tally[self._keys[path]]:
                refuse_unseen_field(".".join(path), setting, totals, first_records)


def _may_have(example: dict[str, Any], path: FieldPath) -> bool:
    """Whether a schema has a field, or has text, a list or a map that the field may be inside."""
    parents = (look_up(example, path[:length]) for length in range(1, len(path)))
    return look_up(example, path) is not ABSENT or any(it in ("", [], None) for it in parents)
