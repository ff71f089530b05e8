"""What differs between a job and the one that wrote, or began, its output."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from shardmill.console import Progress, plural
from shardmill.errors import named
from shardmill.jobs.job import Job
from shardmill.jobs.output.input_checksums import hashed_bytes, holds_same_bytes
from shardmill.storage.folder import is_remote, shown

_INPUTS_NAMED = 3
_NO_FLAGS = {
    "sources": "the list of sources",
    "weights": "the list of weights",
    "rules": "the version of curate's rules",
    "val_files": "the number of val files",
}

Inputs = list[dict[str, Any]]


def changes(job: Job, earlier: dict[str, Any]) -> list[str]:
    """`earlier` is a manifest's fields, or a job file's."""
    if earlier["command"] != job.command:
        return [f"it was made by {earlier['command']}"]
    found, settings = [], earlier["settings"]
    for key in job.settings | settings:
        old, new = settings.get(key), job.settings.get(key)
        if isinstance(old, dict) and isinstance(new, dict):  # a name, and the digest that counts
            if old["digest"] != new["digest"]:
                is_edited = old["name"] == new["name"]
                change = "has changed" if is_edited else f"was {old['name']}, not {new['name']}"
                found.append(f"{_name(key)} {change}")
        # What came through without an error is the same under either choice.
        elif old != new and (key, old) != ("on_error", "fail"):
            found.append(f"{_name(key)} was {_value(old)}, not {_value(new)}")
    inputs = job.update_inputs(earlier["inputs"])
    found += _changed_inputs(job, inputs)
    return found or list(itertools.islice(_changed_bytes(job, inputs), _INPUTS_NAMED))


def file_id(path: str) -> str | tuple[int, int]:
    """The same for all of a file's links."""
    if is_remote(path) or not os.path.exists(path):
        return path
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _name(key: str) -> str:
    return _NO_FLAGS.get(key) or named(key)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return value["name"]
    if value is None or isinstance(value, bool):
        return "set" if value else "unset"
    return f"{value:,}" if isinstance(value, int) else repr(value)


def _changed_inputs(job: Job, old: Inputs) -> list[str]:
    """What shows without reading them."""

    def may_be_same(before: dict[str, Any], number: int) -> bool:
        after = job.inputs[number]
        if "checksum" in before and number in job.hashed:
            return before["size"] == after["size"]
        # A local input that is not hashed has its content's checksum for a version.
        is_local = os.path.isabs(before["path"]) and os.path.isabs(after["path"])
        keys = ("size", "version") if is_local else ("size", "version", "path")
        return all(before[key] == after[key] for key in keys)

    if len(old) == len(job.inputs) and all(map(may_be_same, old, itertools.count())):
        return []
    before = {entry["path"]: entry for entry in old}
    after = {entry["path"]: number for number, entry in enumerate(job.inputs)}
    names = [[os.path.basename(entry["path"]) for entry in each] for each in (old, job.inputs)]
    if names[0] == names[1]:
        found = [_difference(e, job.inputs[n]) for n, e in enumerate(old) if not may_be_same(e, n)]
    else:
        found = []
        for path in [*before, *(path for path in after if path not in before)]:
            if path not in before:
                found.append(f"{shown(path)} is new")
            elif path not in after:
                found.append(f"{shown(path)} is no longer an input")
            elif not may_be_same(before[path], after[path]):
                found.append(f"{shown(path)} has changed")
    if rest := found[_INPUTS_NAMED:]:
        return [*found[:_INPUTS_NAMED], f"and {plural(len(rest), 'more input')}"]
    return found or ["the inputs were in another order"]


def _changed_bytes(job: Job, old: Inputs) -> Iterator[str]:
    """Hash again those whose path or time differs."""
    pairs = [
        (before, after)
        for before, after in zip(old, job.inputs, strict=True)
        if "checksum" in before and any(before[key] != after[key] for key in ("path", "version"))
    ]
    if not pairs:
        return
    sizes = [hashed_bytes(before) for before, _ in pairs]
    with Progress("checking inputs", sum(sizes), "B") as progress:
        for (before, after), size in zip(pairs, sizes, strict=True):
            if not holds_same_bytes(after["path"], before):
                yield _difference(before, after)
            progress.advance(size)


def _difference(before: dict[str, Any], after: dict[str, Any]) -> str:
    old, new = shown(before["path"]), shown(after["path"])
    return f"{new} has changed" if old == new else f"{new} is not what {old} was"
