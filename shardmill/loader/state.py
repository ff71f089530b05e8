"""A loader's state: `LoaderState` while it runs, and `SavedState` as `state_dict()` stores it.

`upgrade` is the only code that knows what older releases stored.
"""

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from shardmill.errors import ShardmillError
from shardmill.loader.packing.packers import PACKINGS
from shardmill.loader.rows.source import RowSource, hash_of_files
from shardmill.loader.settings import RowSettings, TextSettings
from shardmill.storage.files import InputFile
from shardmill.storage.stores.hub import commit_of

# A cursor leads to the same rows only under the same shuffle and the same packing. A release that
# changes either must raise this number, and keep the old behaviour for old states.
STATE_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class SavedSource:
    """One source of a saved state. The fields are its keys in the JSON."""

    name: str
    fingerprint: str
    checksum: str | None = None  # only local text files have one
    weight: float  # its share of the mix
    cursor: dict[str, Any]
    served: int  # as in `LoaderState`

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        return cls(
            name=entry["name"],
            fingerprint=entry["fingerprint"],
            checksum=entry.get("checksum"),
            weight=float(entry["weight"]),
            cursor=entry["cursor"],
            served=operator.index(entry["served"]),
        )

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def is_of(self, source: RowSource) -> bool:
        """Return whether this was saved for the data that `source` reads."""
        return source.matches(self.fingerprint, self.checksum)


class LoaderState(NamedTuple):
    """All that a loader remembers between two batches."""

    step: int  # batches so far
    cursors: tuple[Any, ...]  # one for each source, as are the next two fields
    served: tuple[int, ...]  # tokens drawn. `with_shares` restarts the count, so it may be negative
    shares: tuple[float, ...]  # the weights under which `served` was counted. They add up to 1
    rows: int  # rows so far, over all ranks. A mix schedule is read at this point
    left_out: tuple[SavedSource, ...] = ()  # sources no longer given, kept in case they come back

    def with_shares(self, shares: tuple[float, ...], limit: int) -> "LoaderState":
        """Switch to new shares. Each source keeps its lead or lag, up to `limit` tokens.

        To restart every count from zero would starve a rare source whose weight changes often.
        """
        if shares == self.shares:
            return self
        total = sum(self.served) + sum(source.served for source in self.left_out)
        served = []
        for tokens, share in zip(self.served, self.shares, strict=True):
            lead = round(tokens - share * total)
            served.append(max(-limit, min(lead, limit)))
        return self._replace(served=tuple(served), shares=shares)


@dataclass(frozen=True, kw_only=True)
class SavedState:
    """A state as it is stored. The fields are its keys in the JSON, which also has a version."""

    kind: str  # "Loader" or "TextLoader"
    settings: dict[str, Any]  # the fields of `ShardSettings` or `TextSettings`
    step: int
    rows: int
    sources: tuple[SavedSource, ...]
    left_out: tuple[SavedSource, ...]

    @classmethod
    def of(cls, state: LoaderState, settings: RowSettings, sources: Sequence[RowSource]) -> Self:
        """Describe a running loader."""
        saved = tuple(
            SavedSource(
                name=source.name,
                fingerprint=source.fingerprint,
                checksum=source.checksum,
                weight=state.shares[number],
                cursor=_cursor_to_json(state.cursors[number], source),
                served=state.served[number],
            )
            for number, source in enumerate(sources)
        )
        return cls(
            kind=settings.kind,
            settings=dict(vars(settings)),
            step=state.step,
            rows=state.rows,
            sources=saved,
            left_out=state.left_out,
        )

    @classmethod
    def from_json(cls, stored: Any, sources: Sequence[RowSource], batch_rows: int) -> Self:
        """Read what `state_dict()` of any release gave. `upgrade` explains the arguments."""
        with _reporting_damage():
            stored = upgrade(stored, sources, batch_rows)
            if stored["settings"]["packing"] not in PACKINGS:
                raise ValueError(f"its packing is {stored['settings']['packing']!r}")
            return cls(
                kind=stored["kind"],
                settings=stored["settings"],
                step=_count(stored["step"]),
                rows=_count(stored["rows"]),
                sources=tuple(map(SavedSource.from_json, stored["sources"])),
                left_out=tuple(map(SavedSource.from_json, stored["left_out"])),
            )

    def to_json(self) -> dict[str, Any]:
        stored = {
            "kind": self.kind,
            "version": STATE_VERSION,
            "settings": self.settings,
            "step": self.step,
            "rows": self.rows,
            "sources": [source.to_json() for source in self.sources],
        }
        if self.left_out:
            stored["left_out"] = [source.to_json() for source in self.left_out]
        return stored

    def settings_for(self, own: RowSettings, given_packing: str | None) -> RowSettings:
        """Return the settings to resume with, and refuse a loader whose `own` ones differ.

        The state decides `continue_conversations`, and also the packing unless the user gave one.
        """
        with _reporting_damage():
            settings = replace(
                own,
                packing=given_packing or self.settings["packing"],
                continue_conversations=self.settings["continue_conversations"],
            )
            for name, value in vars(settings).items():
                saved = self.settings[name]
                if saved != value:
                    raise ShardmillError(
                        f"the loader state was saved with {name}={saved!r}, not {value!r}: "
                        f"use {saved!r}, or start afresh without the state"
                    )
        return settings

    def state_for(self, sources: Sequence[RowSource]) -> LoaderState:
        """Return the state of a loader over `sources`. One that is new starts at its beginning.

        Sources are matched by their content, because they may have moved or changed their order.
        """
        cursors = [source.start for source in sources]
        served, shares = [0] * len(sources), [0.0] * len(sources)
        unmatched, left_out = list(range(len(sources))), []
        for saved in (*self.sources, *self.left_out):
            matching = [number for number in unmatched if saved.is_of(sources[number])]
            if matching:
                number = matching[0]
                unmatched.remove(number)
                cursors[number] = _cursor_from_json(saved.cursor, sources[number])
                served[number], shares[number] = saved.served, saved.weight
            elif saved.weight == 0:
                left_out.append(saved)
            else:
                raise self._missing_source_error(saved)
        return LoaderState(
            step=self.step,
            cursors=tuple(cursors),
            served=tuple(served),
            shares=tuple(shares),
            rows=self.rows,
            left_out=tuple(left_out),
        )

    def _missing_source_error(self, saved: SavedSource) -> ShardmillError:
        message = (
            f"the loader state is for different data: no source matches {saved.name} as it was "
            "then. Give that data again (weight 0 leaves it unused), or start afresh"
        )
        if self.kind == TextSettings.kind and saved.checksum is None:
            message += ". Its files are known by their names, sizes and modification times"
        return ShardmillError(message)


def saved_sources(stored: Any, sources: Sequence[RowSource] = ()) -> list[SavedSource]:
    """List the sources in a stored state. Give `sources` if you will compare them with these."""
    saved = SavedState.from_json(stored, sources, batch_rows=0)
    return [*saved.sources, *saved.left_out]


def upgrade(
    stored: Mapping[str, Any], sources: Sequence[RowSource], batch_rows: int
) -> dict[str, Any]:
    """Return a copy of a stored state in the present format, with every key filled in.

    An old state lacks some facts, so they come from the loader that resumes it: its `sources`, and
    `batch_rows`, the rows in one batch over all ranks.
    """
    if stored["version"] > STATE_VERSION:
        raise ShardmillError(
            f"the loader state has version {stored['version']}, and this release reads up to "
            f"{STATE_VERSION}: upgrade shardmill"
        )
    state = {**stored, "version": STATE_VERSION}
    if stored["version"] == 1:  # best-fit gave a long conversation all its rows
        state["settings"] = {**state["settings"], "continue_conversations": True}
    state.setdefault("rows", state["step"] * batch_rows)

    # A source that was left out keeps its old fingerprint, even in a state of the present version.
    present = {
        older: source.fingerprint
        for source in sources
        for older in _older_fingerprints(source.text_files)
    }

    def with_present_fingerprint(entry: Mapping[str, Any]) -> dict[str, Any]:
        return {**entry, "fingerprint": present.get(entry["fingerprint"], entry["fingerprint"])}

    state["sources"] = list(map(with_present_fingerprint, stored["sources"]))
    state["left_out"] = list(map(with_present_fingerprint, stored.get("left_out", ())))
    return state


def _older_fingerprints(files: Sequence[InputFile]) -> Iterator[str]:
    """Yield each fingerprint that shardmill 0.1 may have stored for these text files."""
    if not files:
        return
    versions = tuple(file.version for file in files)
    weak_etags = tuple(f"W/{tag}" if tag.startswith('"') else tag for tag in versions)
    bare_etags = tuple(tag.strip('"') for tag in versions)
    hub_commits = tuple(commit_of(file) or file.version for file in files)
    for spelling in {versions, weak_etags, bare_etags, hub_commits}:
        fingerprint = hash_of_files(files, spelling)
        yield fingerprint
        yield f"{fingerprint}-2"  # some formats, such as CSV, had this suffix


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """Turn a missing key or a value of the wrong type into an error for the user."""
    try:
        yield
    except ShardmillError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ShardmillError(
            f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
        ) from error


def _cursor_to_json(cursor: tuple[Any, ...], source: RowSource) -> dict[str, Any]:
    """Return a cursor's fields by their stored keys. Each is a count, or pairs of counts."""
    return {
        key: [list(pair) for pair in value] if isinstance(value, tuple) else value
        for key, value in zip(source.cursor_keys, cursor, strict=True)
    }


def _cursor_from_json(stored: Mapping[str, Any], source: RowSource) -> Any:
    values: list[Any] = []
    with _reporting_damage():
        for key, initial in zip(source.cursor_keys, source.start, strict=True):
            if isinstance(initial, tuple):
                values.append(tuple((_count(a), _count(b)) for a, b in stored[key]))
            else:
                values.append(_count(stored[key]))
    return source.start._make(values)


def _count(value: Any) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"a count is {value}")
    return operator.index(value)
