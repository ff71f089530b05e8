"""Says how a job differs from the one that wrote, or began, its output."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from shardmill.console import Progress, plural
from shardmill.errors import ShardmillError, named
from shardmill.jobs.input_checksums import hashed_bytes, holds_same_bytes
from shardmill.jobs.job import COLUMNS_IN_VERSION, InputEntry, Inputs, Job
from shardmill.shards.manifest.manifest import VAL_FRACTION_GIVEN
from shardmill.shards.writer import Writer
from shardmill.storage.folder import is_remote, shown

_MOST_INPUTS_NAMED = 3
_OPTIONS = {"from": "src_tokenizer"}  # the settings that are stored under another name
# What messages call the settings that are not options.
_DESCRIPTIONS = {
    "sources": "the list of sources",
    "weights": "the list of weights",
    "rules_version": "the version of curate's rules",
    "val_files": "the number of val files",
}


def changes(job: Job, earlier: dict[str, Any]) -> list[str]:
    """Return a phrase for each difference. `earlier` is a manifest's fields, or job.json's."""
    if earlier["command"] != job.command:
        return [f"it was made by {earlier['command']}"]
    old_inputs = job.inputs.update_recorded(earlier["inputs"])
    found = [
        *_changed_settings(earlier["settings"], job.settings),
        *_changed_share_of_train_rows(earlier, job.settings),
        *_changed_inputs(old_inputs, job.inputs),
    ]
    if found:  # then there is no need to read the inputs
        return found
    return list(itertools.islice(_changed_bytes(old_inputs, job.inputs), _MOST_INPUTS_NAMED))


def refusal(writer: Writer, holds: str, differences: list[str]) -> ShardmillError:
    """Return the error for an output that `holds` another job's work."""
    return ShardmillError(
        f"{writer.path} holds {holds}: {'; '.join(differences)}. Write somewhere else, or add "
        f"{named('overwrite', True)} to replace it"
    )


def file_id(path: str) -> str | tuple[int, int]:
    """Return a value that is the same for all links to one file."""
    if is_remote(path) or not os.path.exists(path):
        return path
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _changed_settings(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for key in after | before:
        old, new = before.get(key), after.get(key)
        name = _DESCRIPTIONS.get(key) or named(_OPTIONS.get(key, key))
        if isinstance(old, dict) and isinstance(new, dict):
            # A tokenizer or a filter has a name to show, and a digest to compare.
            if old["digest"] == new["digest"]:
                continue
            if old["name"] == new["name"]:
                yield f"{name} has changed"
            else:
                yield f"{name} was {old['name']}, not {new['name']}"
        elif key == VAL_FRACTION_GIVEN:
            continue  # `_changed_share_of_train_rows` compares it
        elif key == "on_error" and old == "fail":
            continue  # it met no bad row so far, so skipping them would have written the same
        elif old != new:
            yield f"{name} was {_shown_value(old)}, not {_shown_value(new)}"


def _changed_share_of_train_rows(earlier: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """Tell a given --val-fraction from the same default. Only rows marked train feel that."""
    before = earlier["settings"]
    old, new = before.get(VAL_FRACTION_GIVEN), after.get(VAL_FRACTION_GIVEN)
    may_have_marks = "counts" not in earlier or earlier["counts"].get("with_stated_split")
    is_same_share = before.get("val_fraction") == after.get("val_fraction")
    if old not in (new, "unknown") and may_have_marks and is_same_share:
        was = "given" if old else "not given"
        yield f"{named('val_fraction')} was {was}, which decides if rows marked train may go to val"


def _shown_value(value: Any) -> str:
    if isinstance(value, dict):
        return value["name"]
    if value is None or isinstance(value, bool):
        return "set" if value else "unset"
    return f"{value:,}" if isinstance(value, int) else repr(value)


def _changed_inputs(old: list[InputEntry], inputs: Inputs) -> list[str]:
    """Return the differences that show without reading any input."""
    new = inputs.entries

    def may_be_same(before: InputEntry, number: int) -> bool:
        after = new[number]
        if "checksum" in before and number in inputs.hashed:
            return before["size"] == after["size"]
        # The version of a local file that is not hashed is a checksum, so the file may move.
        is_local = os.path.isabs(before["path"]) and os.path.isabs(after["path"])
        keys = ("size", "version") if is_local else ("size", "version", "path")
        return all(before[key] == after[key] for key in keys)

    if len(old) == len(new) and all(may_be_same(entry, n) for n, entry in enumerate(old)):
        return []
    if _base_names(old) == _base_names(new):  # the same files, perhaps in another folder
        differences = (
            _difference(it, new[n]) for n, it in enumerate(old) if not may_be_same(it, n)
        )
        found = list(dict.fromkeys(differences))
    else:
        old_entries = {entry["path"]: entry for entry in old}
        new_numbers = {entry["path"]: number for number, entry in enumerate(new)}
        found = []
        for path in old_entries | new_numbers:
            if path not in old_entries:
                found.append(f"{shown(path)} is new")
            elif path not in new_numbers:
                found.append(f"{shown(path)} is no longer an input")
            elif not may_be_same(old_entries[path], new_numbers[path]):
                found.append(f"{shown(path)} has changed")
    if rest := found[_MOST_INPUTS_NAMED:]:
        return [*found[:_MOST_INPUTS_NAMED], f"and {plural(len(rest), 'more input')}"]
    return found or ["the inputs were in another order"]


def _changed_bytes(old: list[InputEntry], inputs: Inputs) -> Iterator[str]:
    """Hash the inputs that were moved or touched, and yield a phrase for each that differs."""
    pairs = [
        (before, after)
        for before, after in zip(old, inputs.entries, strict=True)
        if "checksum" in before and any(before[key] != after[key] for key in ("path", "version"))
    ]
    if not pairs:
        return
    total = sum(hashed_bytes(before) for before, _ in pairs)
    with Progress("checking inputs", total, "B") as progress:
        for before, after in pairs:
            if not holds_same_bytes(after["path"], before):
                yield _difference(before, after)
            progress.advance(hashed_bytes(before))


def _base_names(entries: list[InputEntry]) -> list[str]:
    return [os.path.basename(entry["path"]) for entry in entries]


def _difference(before: InputEntry, after: InputEntry) -> str:
    old, new = shown(before["path"]), shown(after["path"])
    tokens = {each["version"].partition(COLUMNS_IN_VERSION)[0] for each in (before, after)}
    if len(tokens) == 1 and before["version"] != after["version"]:
        return f"the columns of {os.path.dirname(new)} have changed since, as by `shardmill score`"
    return f"{new} has changed" if old == new else f"{new} is not what {old} was"
