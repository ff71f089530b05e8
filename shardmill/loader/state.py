"""A loader's state as JSON, and back."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.loader.mixing import LoaderState, RowSource
from shardmill.loader.packing.packers import PACKINGS

# A cursor means something only under the same shuffle, blocks and packer. A release that changes
# any of them must raise this, and keep the old ones for old states.
STATE_VERSION = 2


def dump_state(
    state: LoaderState, kind: str, sources: Sequence[RowSource], settings: Mapping[str, Any]
) -> dict[str, Any]:
    step, cursors, served, shares, rows, left_out = state
    entries = [
        {
            "name": source.name,
            **source.identity,
            "weight": share,
            "cursor": dict(zip(source.cursor_keys, _as_json(cursor), strict=True)),
            "served": tokens,
        }
        for source, cursor, tokens, share in zip(sources, cursors, served, shares, strict=True)
    ]
    header = {"kind": kind, "version": STATE_VERSION, "settings": dict(settings)}
    body = {"step": step, "rows": rows, "sources": entries}
    return header | body | ({"left_out": list(map(dict, left_out))} if left_out else {})


@dataclass(frozen=True, kw_only=True)
class SavedSource:
    """One source of a saved state. The fields are its keys in the JSON."""

    name: str
    fingerprint: str
    checksum: str | None = None
    weight: float
    cursor: dict[str, Any]
    served: int

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def saved_sources(state: Mapping[str, Any]) -> list[SavedSource]:
    try:
        return [SavedSource(**entry) for entry in (*state["sources"], *state.get("left_out", ()))]
    except (LookupError, TypeError) as error:
        raise ShardmillError(
            f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
        ) from error


def upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a state in the present format. The given one is not changed."""
    if state["version"] > STATE_VERSION:
        raise ShardmillError(
            f"the loader state has version {state['version']}, and this release reads up to "
            f"{STATE_VERSION}: upgrade shardmill"
        )
    if state["version"] == 1:  # best-fit gave a long conversation all its rows
        settings = {**state["settings"], "continue_conversations": True}
        state = {**state, "version": 2, "settings": settings}
    return state


def parse_state(
    state: Any, kind: str, sources: Sequence[RowSource], settings: Mapping[str, Any], step_rows: int
) -> tuple[LoaderState, dict[str, Any]]:
    """Return what `dump_state` was given, if that was for these sources and settings.

    A setting that is None takes its saved value. In a state with no "rows", each step counts as
    `step_rows` rows.
    """
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ShardmillError(f"this is not the state of a {kind}: pass what its state_dict() gave")
    try:
        state = upgrade(state)
        saved = _match_settings(state["settings"], settings)
        return _match_sources(state, sources, step_rows), saved
    except ShardmillError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ShardmillError(
            f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
        ) from error


def _match_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    if saved["packing"] not in PACKINGS:
        raise ValueError(f"its packing is {saved['packing']!r}")
    for name, value in settings.items():
        if value is not None and saved[name] != value:
            raise ShardmillError(
                f"the loader state was saved with {name}={saved[name]!r}, not {value!r}: "
                f"use {saved[name]!r}, or start afresh without the state"
            )
    return {name: saved[name] if value is None else value for name, value in settings.items()}


def _match_sources(
    state: Mapping[str, Any], sources: Sequence[RowSource], step_rows: int
) -> LoaderState:
    """Sources may have been added or reweighted. They are found by content, since data may move."""
    cursors = [source.start for source in sources]
    served, weights = [0] * len(sources), [0.0] * len(sources)
    unmatched, left_out = dict(enumerate(sources)), []
    for entry in map(SavedSource.to_json, saved_sources(state)):
        same = [n for n, source in unmatched.items() if source.matches(entry)]
        if same:
            source, n = unmatched.pop(same[0]), same[0]
            fields = [entry["cursor"][key] for key in source.cursor_keys]
            cursors[n] = source.start._make(map(_parse_field, fields, source.start))
            served[n], weights[n] = operator.index(entry["served"]), float(entry["weight"])
        elif entry["weight"]:
            is_by_time = state["kind"] == "TextLoader" and "checksum" not in entry
            raise ShardmillError(
                f"the loader state is for different data: no source matches {entry['name']} as it "
                "was then. Give that data again (weight 0 leaves it unused), or start afresh"
                + ". Its files are known by their names, sizes and modification times"
                * is_by_time
            )
        else:
            left_out.append({**entry, "served": operator.index(entry["served"])})
    step = _parse_field(state["step"])
    rows = _parse_field(state.get("rows", step * step_rows))
    return LoaderState(step, tuple(cursors), tuple(served), tuple(weights), rows, tuple(left_out))


def _parse_field(value: Any, like: Any = 0) -> Any:
    """A count, or pairs of counts if `like` is a tuple."""
    if isinstance(like, tuple):
        return tuple((_parse_field(first), _parse_field(second)) for first, second in value)
    if operator.index(value) < 0:
        raise ValueError(f"a count is {value}")
    return operator.index(value)


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
