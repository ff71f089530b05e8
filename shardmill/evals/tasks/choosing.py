"""Reads the tasks that a user asks for, by their names or from their files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from shardmill.errors import SettingError, named
from shardmill.evals.tasks import layouts
from shardmill.evals.tasks.files import is_hub_dataset, read_examples
from shardmill.evals.tasks.hub import HUB_TASKS, read_hub_task
from shardmill.evals.tasks.task import EvalTask, Scoring, core_task, harness_task
from shardmill.readers.compression import uncompressed
from shardmill.urls import is_url, without_secrets

# Each name is also an option of `evaluate` and of `train`, whose file has one of these layouts.
TASKS = {
    "lambada": (layouts.LAMBADA, layouts.COMPLETION),
    "hellaswag": (layouts.HELLASWAG, layouts.QUERY),
}
_ALIASES = {"arc": ["arc_easy", "arc_challenge"], "lambada_openai": ["lambada"]}
# `evaluate` uses these keys for the scores on text, so no task may have such a name.
_RESERVED_NAMES = ("loss", "perplexity", "bpb", "split", "tokens", "bytes", "seq_len", "val_set")


def read_tasks(
    settings: Mapping[str, Any],
    sources: Iterable[str],
    limit: int | None,
    shots: int = 0,
    scoring: Scoring = "harness",
) -> dict[str, EvalTask]:
    """Read each of `TASKS` that `settings` gives a path for, and each name or file in `sources`.

    Return the tasks by name. A file's task is named after the file, without its extension.
    """
    tasks: dict[str, EvalTask] = {}

    def from_file(name: str, source: str, allowed: Sequence[layouts.Layout]) -> EvalTask:
        examples, layout = read_examples(source, allowed)
        if scoring == "core":
            return core_task(name, examples, limit, shots)
        if layout.is_plain:
            examples = [example.without_spaces() for example in examples]
        return harness_task(name, examples, limit, shots)

    for name, allowed in TASKS.items():
        if settings.get(name):
            tasks[name] = from_file(name, settings[name], allowed)
    for source in sources:
        hub_names = _hub_names(source)
        for name in hub_names or [_name_of_file(source)]:
            if name in (*tasks, *_RESERVED_NAMES) or (name == "core" and settings.get("core")):
                raise SettingError(
                    f"{named('task', source)}: another result is called {name}. "
                    "Leave one out, or rename the file",
                    "task",
                )
            if hub_names:
                tasks[name] = read_hub_task(name, limit, shots, scoring)
            else:
                tasks[name] = from_file(name, source, layouts.LAYOUTS)
    return tasks


def absolute_task(source: str) -> str:
    """Return a task as a run stores it: a file by its absolute path, and a name or URL as it is."""
    is_remote = is_url(source) or is_hub_dataset(source)
    return source if is_remote or _hub_names(source) else os.path.abspath(source)


def _hub_names(source: str) -> list[str]:
    """Return the named tasks that `source` stands for, or none if it is a file."""
    key = source.lower().replace("-", "_")
    names = [key] if key in HUB_TASKS else _ALIASES.get(key, [])
    if names and os.path.isfile(source):
        raise SettingError(
            f"{named('task', source)} is both a task's name and a file here. "
            f"Give ./{source} for the file, or rename it",
            "task",
        )
    if not names and key.isidentifier() and not os.path.exists(source):
        raise SettingError(
            f"{named('task', source)} is neither a file nor a task's name. "
            f"The names are {', '.join(HUB_TASKS)}",
            "task",
        )
    return names


def _name_of_file(source: str) -> str:
    """Return quiz for quiz.jsonl.gz, and quiz:main:test for hf:org/quiz:main:test."""
    if is_hub_dataset(source):
        return source.partition("/")[2]
    return PurePath(uncompressed(without_secrets(source) if is_url(source) else source)).stem
