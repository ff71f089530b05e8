"""A study's held-out sets, without the documents that any of its arms trains on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.console import Progress
from shardmill.errors import ShardmillError, named
from shardmill.evals.val_sets import ValSet, passages
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.storage.atomic import write_atomically
from shardmill.studies.record import Record
from shardmill.studies.worker import SourcePlan

_FOLDER = "val-sets"
_TASK_TOKENS = 1 << 23


class HeldOut(NamedTuple):
    """What is left of a set, and the file from which runs read that."""

    val_set: ValSet
    file: str
    left_out: int


def as_passages(val_set: ValSet) -> ValSet:
    """Cut long documents, so that a leak costs only the passages that it touches, and sort them."""
    pieces = (piece for text in val_set.texts for piece in passages(text))
    return replace(val_set, texts=sorted(piece for piece in pieces if piece.strip()))


def without_leaks(
    sets: Mapping[str, ValSet], sources: Sequence[SourcePlan], record: Record, runner: TaskRunner
) -> dict[str, HeldOut]:
    """Leave out of each set what any source holds. The record keeps the result of each search."""
    for source in sources:
        known = record.leaks.setdefault(source.checksum, {})
        if new := {each.checksum: each for each in sets.values() if each.checksum not in known}:
            leaks = _search(list(new.values()), source, record.folder, runner)
            known.update(zip(new, leaks, strict=True))
            record.save()

    held_out = {}
    for name, val_set in sets.items():
        checksum = val_set.checksum
        leaked = {n for source in sources for n in record.leaks[source.checksum][checksum]}
        rest = replace(val_set, texts=[t for n, t in enumerate(val_set.texts) if n not in leaked])
        if not rest.texts:
            raise ShardmillError(
                f"nothing is left of the held-out set {name}, since the arms train on all of its "
                f"documents: give {named('val_set')} other text, or take it out of the arms with "
                "`shardmill curate --decontaminate`"
            )
        held_out[name] = HeldOut(rest, _write(rest, record.folder), len(leaked))
    return held_out


def _search(
    sets: list[ValSet], source: SourcePlan, folder: Path, runner: TaskRunner
) -> list[list[int]]:
    """Return for each set the numbers of the documents that a source has."""
    from shardmill.studies import leaks  # here, since it imports numba

    files = tuple(_write(val_set, folder) for val_set in sets)
    whole, index = range(source.searched_tokens), leaks.index_of(files)
    parts = [whole[start : start + _TASK_TOKENS] for start in whole[::_TASK_TOKENS]]
    tasks = [(files, source.address, source.hints, part) for part in parts]
    is_found = np.zeros(len(index), bool)
    with Progress(f"searching {source.name} for leaks", len(whole), "tokens") as progress:
        for part, found in zip(parts, runner.map(leaks.search, tasks), strict=True):
            is_found[found] = True
            progress.advance(len(part))
    by_set = np.split(index.leaked(is_found), np.cumsum([len(each.texts) for each in sets[:-1]]))
    return [np.flatnonzero(is_leaked).tolist() for is_leaked in by_set]


def _write(val_set: ValSet, folder: Path) -> str:
    path = folder.resolve() / _FOLDER / f"{val_set.checksum}.jsonl"
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in val_set.texts)
    write_atomically(path, "".join(lines).encode())
    return str(path)
