"""What a study judges by: its held-out sets and tasks, without what any of its arms trains on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.console import Progress, plural, say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.evals.tasks import EvalTask, read_tasks
from shardmill.evals.val_sets import ValSet, passages, read_val_sets
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.readers import ReadOptions
from shardmill.storage.atomic import write_atomically
from shardmill.studies.record import Record
from shardmill.studies.worker import SourcePlan
from shardmill.training.config.options import Settings

_FOLDER = "val-sets"
_PIECE = 500  # characters, at most
_TASK_TOKENS = 1 << 23


class HeldOut(NamedTuple):
    """A held-out set, or a task. A task's `text` has each example's context and right answer."""

    text: ValSet
    task: EvalTask | None = None
    left_out: int = 0  # how many documents or examples have been taken from it
    shortened: int = 0  # how many of the other documents have lost some pieces

    @property
    def key(self) -> str:
        """What a run stores its score under."""
        return f"task-{self.text.checksum}" if self.task else self.text.checksum

    @property
    def unit(self) -> str:
        return "example" if self.task else "document"

    @property
    def searched(self) -> ValSet:
        """The texts and then their pieces, since a long text may leak only in a part."""
        pieces = [piece for text in self.text.texts for piece in passages(text, _PIECE)]
        return replace(self.text, texts=self.text.texts + pieces)

    def without(self, leaked: set[str]) -> "HeldOut":
        """Leave out these texts, and cut these pieces from the others. An example is never cut."""

        def rest_of(text: str) -> str:
            rest = "".join(piece for piece in passages(text, _PIECE) if piece not in leaked)
            return "" if text in leaked or (self.task and rest != text) else rest

        rests = [(text, rest) for text in self.text.texts if (rest := rest_of(text)).strip()]
        if task := self.task:
            kept = [bool(rest_of(text)) for text in task.texts()]
            task = replace(
                task,
                examples=list(compress(task.examples, kept)),
                numbers=list(compress(task.numbers, kept)),
                shots=list(compress(task.shots, kept)),
            )
        return HeldOut(
            text=replace(self.text, texts=[rest for _, rest in rests]),
            task=task,
            left_out=len(self.text.texts) - len(rests),
            shortened=sum(text != rest for text, rest in rests),
        )


def read_held_out(settings: Settings, size: str) -> dict[str, HeldOut]:
    """Read the sets and the tasks, by name. Texts are sorted, so a checksum tells their numbers.

    Long documents are cut, so that a leak costs only the passages that it touches.
    """
    sets = read_val_sets(settings.val_set or {}, size, ReadOptions.from_options(settings))
    held_out = {}
    for name, val_set in sets.items():
        pieces = (piece for text in val_set.texts for piece in passages(text) if piece.strip())
        held_out[name] = HeldOut(replace(val_set, texts=sorted(pieces)))
    for name, task in read_tasks(vars(settings), settings.task or (), settings.eval_limit).items():
        if name in held_out:
            raise SettingError(f"a task is called {name} too: rename the held-out set", "val_set")
        held_out[name] = HeldOut(ValSet(sorted(task.texts()), "a task"), task)
    if not held_out:
        raise SettingError(f"give {named('val_set')}: the text to judge the arms by", "val_set")
    return held_out


def without_leaks(
    whole: Mapping[str, HeldOut], sources: Sequence[SourcePlan], record: Record, runner: TaskRunner
) -> dict[str, HeldOut]:
    """Leave out of each set what any source holds. The record keeps the result of each search."""
    searched = {name: own.searched for name, own in whole.items()}
    sets = {each.checksum: each for each in searched.values()}
    for source in sources:
        known = record.leaks.setdefault(source.checksum, {})
        if new := {checksum: each for checksum, each in sets.items() if checksum not in known}:
            leaks = _search(list(new.values()), source, record.folder, runner)
            known.update(zip(new, leaks, strict=True))
            record.save()

    rest = {}
    for name, own in whole.items():
        texts, checksum = searched[name].texts, searched[name].checksum
        leaked = {texts[n] for source in sources for n in record.leaks[source.checksum][checksum]}
        text, _, left_out, shortened = rest[name] = own.without(leaked)
        if not text.texts:
            raise ShardmillError(
                f"nothing is left of {name} ({text.origin}), since the arms hold every {own.unit} "
                "of it. Judge by text that they lack, such as a split that prep's --val-fraction "
                "holds out, or take this text out of them with `shardmill curate --decontaminate`"
            )
        if left_out or shortened:
            count = f"{left_out:,} of {plural(len(own.text.texts), own.unit)}"
            count += f", and parts of {shortened:,} more," if shortened else ""
            say(f"{name}: leaving out {count} for all arms, since an arm's data holds them")
    return rest


def _search(
    sets: list[ValSet], source: SourcePlan, folder: Path, runner: TaskRunner
) -> list[list[int]]:
    """Return for each set the numbers of the texts that a source has."""
    from shardmill.studies import leaks  # here, since it imports numba

    files = tuple(write_set(val_set, folder) for val_set in sets)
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


def write_set(val_set: ValSet, folder: Path) -> str:
    """Write a set as a JSONL file in the study's folder, for the workers. Return its path."""
    path = folder.resolve() / _FOLDER / f"{val_set.checksum}.jsonl"
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in val_set.texts)
    write_atomically(path, "".join(lines).encode())
    return str(path)
