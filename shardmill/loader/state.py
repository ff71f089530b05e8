"""A loader's place as JSON, and back."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.loader.mix import carry_over
from shardmill.loader.plan import Place
from shardmill.loader.source import Source

# A cursor means something only under the same shuffle, blocks and packer. A release that changes
# any of them must raise this, and keep the old ones for old states.
VERSION = 1


def dump_state(
    kind: str, settings: Mapping[str, Any], sources: Sequence[Source], place: Place
) -> dict[str, Any]:
    entries = [
        {
            "name": source.name,
            "fingerprint": source.fingerprint,
            "weight": source.weight,
            "cursor": {name: _as_json(value) for name, value in cursor._asdict().items()},
            "served": served,
        }
        for source, cursor, served in zip(sources, place.cursors, place.served, strict=True)
    ]
    header = {"kind": kind, "version": VERSION, "settings": dict(settings)}
    return header | {"step": place.step, "sources": entries}


def parse_state(
    state: Any, kind: str, settings: Mapping[str, Any], sources: Sequence[Source]
) -> Place:
    """The place that `state` describes, for sources that may have been added or reweighted."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ShardmillError(f"this is not the state of a {kind}: pass what its state_dict() gave")
    try:
        _check_header(state, settings)
        return _place(state, sources, settings["seq_len"])
    except ShardmillError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ShardmillError(
            f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
        ) from error


def count(value: Any) -> int:
    """A field of a state that counts something."""
    if operator.index(value) < 0:
        raise ValueError(f"a count is {value}")
    return operator.index(value)


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value


def _check_header(state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if state["version"] > VERSION:
        raise ShardmillError(
            f"the loader state has version {state['version']}, and this release reads up to "
            f"{VERSION}: upgrade shardmill"
        )
    for name, value in settings.items():
        if (saved := state["settings"][name]) != value:
            raise ShardmillError(
                f"the loader state was saved with {name}={saved!r}, not {value!r}: "
                f"use {saved!r}, or start afresh without the state"
            )


def _place(state: Mapping[str, Any], sources: Sequence[Source], seq_len: int) -> Place:
    cursors = [source.start for source in sources]
    served, weights = [0] * len(sources), [0.0] * len(sources)
    for number, entry in _match(state["sources"], sources).items():
        cursors[number] = sources[number].parse_cursor(entry["cursor"])
        served[number], weights[number] = operator.index(entry["served"]), float(entry["weight"])
    if weights != [source.weight for source in sources]:
        served = carry_over(served, weights, seq_len)
    return Place(count(state["step"]), tuple(cursors), tuple(served))


def _match(entries: Sequence[Any], sources: Sequence[Source]) -> dict[int, Mapping[str, Any]]:
    """The saved entries by the number of their source, found by content, since data may move."""
    matched: dict[int, Mapping[str, Any]] = {}
    for entry in entries:
        same = [
            number
            for number, source in enumerate(sources)
            if number not in matched and source.matches(entry["fingerprint"])
        ]
        if same:
            matched[same[0]] = entry
        elif entry["weight"]:
            raise ShardmillError(
                f"the loader state is for different data: no source matches {entry['name']} as it "
                "was then. Give that data again (weight 0 leaves it unused), or start afresh"
            )
    return matched
