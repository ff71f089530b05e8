"""Names what differs between a job and the one that wrote, or began, its output."""

from typing import Any

from shardmill.io.console import plural
from shardmill.io.folder import shown
from shardmill.jobs.job import Job

_INPUTS_NAMED = 3


def changes(job: Job, command: str, settings: dict[str, Any], inputs: list[dict]) -> list[str]:
    if command != job.command:
        return [f"it was made by {command}"]
    found = []
    for key in job.settings | settings:
        old, new = settings.get(key), job.settings.get(key)
        flag = f"--{key.replace('_', '-')}"
        if isinstance(old, dict) and isinstance(new, dict):  # a name, and the digest that counts
            if old["digest"] != new["digest"]:
                is_edited = old["name"] == new["name"]
                change = "has changed" if is_edited else f"was {old['name']}, not {new['name']}"
                found.append(f"{flag} {change}")
        # What came through without an error is the same under either choice.
        elif old != new and (key, old) != ("on_error", "fail"):
            found.append(f"{flag} was {_value(old)}, not {_value(new)}")
    return found + _changed_inputs(job.update_inputs(inputs), job.inputs)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return value["name"]
    if value is None or isinstance(value, bool):
        return "set" if value else "unset"
    return f"{value:,}" if isinstance(value, int) else repr(value)


def _changed_inputs(old: list[dict], new: list[dict]) -> list[str]:
    if old == new:
        return []
    before, after = ({entry["path"]: entry for entry in inputs} for inputs in (old, new))
    found = []
    for path in before | after:
        if path not in before:
            found.append(f"{shown(path)} is new")
        elif path not in after:
            found.append(f"{shown(path)} is no longer an input")
        elif before[path] != after[path]:
            found.append(f"{shown(path)} has changed")
    if rest := found[_INPUTS_NAMED:]:
        return [*found[:_INPUTS_NAMED], f"and {plural(len(rest), 'more input')}"]
    return found or ["the inputs were in another order"]
