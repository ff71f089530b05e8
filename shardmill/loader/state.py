"""A loader's state, and the JSON in which `state_dict()` stores it.

`upgrade` is the only code that knows what older releases stored.
"""

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError
from shardmill.loader.packing.packers import PACKINGS
from shardmill.loader.rows.source import RowSource, hash_of_files
from shardmill.loader.settings import RowSettings, TextSettings
from shardmill.split_names import VAL_FRACTION
from shardmill.storage.files import InputFile
from shardmill.storage.stores.hub import commit_of

# A cursor leads to the same rows only under the same split, shuffle and packing. A release that
# changes one must raise this number, and keep the old behaviour for old states.
STATE_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class SavedSource:
    """One source of a saved state. The fields are its keys in the JSON."""

    name: str
    fingerprint: str
    checksum: str | None = None  # only local text files have one
    weight: float  # its share of the mix
    cursor: dict[str, Any]
    served: int  # as in `LoaderState`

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


def dump_state(
    state: LoaderState, settings: RowSettings, sources: Sequence[RowSource]
) -> dict[str, Any]:
    """Return what `state_dict()` gives for a loader with these settings and sources."""
    saved = [
        SavedSource(
            name=source.name,
            fingerprint=source.fingerprint,
            checksum=source.checksum,
            weight=state.shares[number],
            cursor=_cursor_to_json(state.cursors[number], source),
            served=state.served[number],
        )
        for number, source in enumerate(sources)
    ]
    stored = {
        "kind": settings.kind,
        "version": STATE_VERSION,
        "settings": dict(vars(settings)),
        "step": state.step,
        "rows": state.rows,
        "sources": [source.to_json() for source in saved],
    }
    if state.left_out:
        stored["left_out"] = [source.to_json() for source in state.left_out]
    return stored


@_reporting_damage()
def parse_state(
    stored: Any,
    own: RowSettings,
    given_packing: str | None,
    sources: Sequence[RowSource],
    global_rows: int,
) -> tuple[LoaderState, RowSettings]:
    """Return the state and the settings to resume with, for a loader whose settings are `own`.

    The state decides `continue_conversations` and `legacy_split`, and also the packing unless the
    user gave one. All other settings must be the same as when it was saved.
    """
    if not isinstance(stored, Mapping) or stored.get("kind") != own.kind:
        raise ShardmillError(
            f"this is not the state of a {own.kind}: pass what its state_dict() gave"
        )
    stored = upgrade(stored, sources, global_rows)
    saved = stored["settings"]
    if saved["packing"] not in PACKINGS:
        raise ValueError(f"its packing is {saved['packing']!r}")
    settings = replace(
        own,
        packing=given_packing or saved["packing"],
        continue_conversations=saved["continue_conversations"],
    )
    if isinstance(settings, TextSettings):
        settings = replace(settings, legacy_split=saved["legacy_split"])
        if settings.legacy_split and settings.val_fraction is None:  # it stores the default too
            settings = replace(settings, val_fraction=VAL_FRACTION)
    for name, value in vars(settings).items():
        if saved[name] != value:
            raise ShardmillError(
                f"the loader state was saved with {name}={saved[name]!r}, not {value!r}: "
                f"use {saved[name]!r}, or start afresh without the state"
            )
    return _match_sources(stored, sources), settings


@_reporting_damage()
def saved_sources(stored: Any, sources: Sequence[RowSource] = ()) -> list[SavedSource]:
    """List the sources in a stored state. Give `sources` if you will compare them with these."""
    stored = upgrade(stored, sources, global_rows=0)
    return [
        SavedSource(
            name=entry["name"],
            fingerprint=entry["fingerprint"],
            checksum=entry.get("checksum"),
            weight=float(entry["weight"]),
            cursor=entry["cursor"],
            served=operator.index(entry["served"]),
        )
        for entry in (*stored["sources"], *stored["left_out"])
    ]


@_reporting_damage()
def has_legacy_split(stored: Any) -> bool:
    """Return whether a stored state of streamed text goes on with `LegacySplitter`."""
    return upgrade(stored, sources=(), global_rows=0)["settings"]["legacy_split"]


def upgrade(
    stored: Mapping[str, Any], sources: Sequence[RowSource], global_rows: int
) -> dict[str, Any]:
    """Return a copy of a stored state in the present format, with every key filled in.

    An old state lacks some facts, so they come from the loader that resumes it: its `sources`, and
    `global_rows`, the rows in one batch over all ranks.
    """
    if stored["version"] > STATE_VERSION:
        raise ShardmillError(
            f"the loader state has version {stored['version']}, and this release reads up to "
            f"{STATE_VERSION}: upgrade shardmill"
        )
    state = {"left_out": (), **stored, "version": STATE_VERSION}
    if stored["version"] == 1:  # best-fit gave a long conversation all its rows
        state["settings"] = {**state["settings"], "continue_conversations": True}
    if stored["version"] <= 2 and stored["kind"] == TextSettings.kind:  # its split was not prep's
        state["settings"] = {**state["settings"], "legacy_split": True}
    state.setdefault("rows", state["step"] * global_rows)

    # A source that was left out keeps its old fingerprint, even in a state of the present version.
    present = {
        older: source.fingerprint
        for source in sources
        for older in _older_fingerprints(source.text_files)
    }

    for key in ("sources", "left_out"):
        state[key] = [
            {**entry, "fingerprint": present.get(entry["fingerprint"], entry["fingerprint"])}
            for entry in state[key]
        ]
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


def _match_sources(stored: Mapping[str, Any], sources: Sequence[RowSource]) -> LoaderState:
    """Give each source its saved cursor. One that is new starts at its beginning.

    Sources are matched by their content, because they may have moved or changed their order.
    """
    cursors = [source.start for source in sources]
    served, shares = [0] * len(sources), [0.0] * len(sources)
    unmatched, left_out = list(range(len(sources))), []
    for saved in saved_sources(stored):
        matching = [number for number in unmatched if saved.is_of(sources[number])]
        if matching:
            number = matching[0]
            unmatched.remove(number)
            cursors[number] = _cursor_from_json(saved.cursor, sources[number])
            served[number], shares[number] = saved.served, saved.weight
        elif saved.weight == 0:
            left_out.append(saved)
        else:
            message = (
                f"the loader state is for different data: no source matches {saved.name} as it was "
                "then. Give that data again (weight 0 leaves it unused), or start afresh"
            )
            if stored["kind"] == TextSettings.kind and saved.checksum is None:
                message += ". Its files are known by their names, sizes and modification times"
            raise ShardmillError(message)
    return LoaderState(
        step=_count(stored["step"]),
        cursors=tuple(cursors),
        served=tuple(served),
        shares=tuple(shares),
        rows=_count(stored["rows"]),
        left_out=tuple(left_out),
    )


def _cursor_to_json(cursor: tuple[Any, ...], source: RowSource) -> dict[str, Any]:
    """Return a cursor's fields by their stored keys. Each is a count, or pairs of counts."""
    return {
        key: [list(pair) for pair in value] if isinstance(value, tuple) else value
        for key, value in zip(source.cursor_keys, cursor, strict=True)
    }


def _cursor_from_json(stored: Mapping[str, Any], source: RowSource) -> Any:
    values: list[Any] = []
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
