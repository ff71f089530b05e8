"""CORE, the score of DCLM as nanochat computes it: the mean of 22 accuracies, less their chance."""

import math
import random
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.evals.tasks.files import read_examples
from shardmill.evals.tasks.layouts import COMPLETION, QUERY, SCHEMA, Layout
from shardmill.evals.tasks.scores import describe_scores, with_error
from shardmill.evals.tasks.task import EvalTask, core_task


class CoreTask(NamedTuple):
    folder: str
    layout: Layout
    examples: int  # in the published file
    shots: int
    chance: float  # as nanochat has it. DCLM changed three of these in 2025
    separator: str = " "
    stem: str = ""  # of its file, if that is not the task's name


_WORLD, _SENSE = "world_knowledge", "commonsense_reasoning"
_LANGUAGE, _SYMBOLS = "language_understanding", "symbolic_problem_solving"
_READING, _ANSWER = "reading_comprehension", "\nAnswer: "

CORE_TASKS = {
    "hellaswag_zeroshot": CoreTask(_LANGUAGE, QUERY, 10_042, 0, 0.25, stem="hellaswag"),
    "jeopardy": CoreTask(_WORLD, COMPLETION, 2117, 10, 0, _ANSWER, stem="jeopardy_all"),
    "bigbench_qa_wikidata": CoreTask(_WORLD, COMPLETION, 20_321, 10, 0),
    "arc_easy": CoreTask(_WORLD, QUERY, 2376, 10, 0.25, _ANSWER),
    "arc_challenge": CoreTask(_WORLD, QUERY, 1172, 10, 0.25, _ANSWER),
    "copa": CoreTask(_SENSE, QUERY, 100, 0, 0.5),
    "commonsense_qa": CoreTask(_SENSE, QUERY, 1221, 10, 0.2),
    "piqa": CoreTask(_SENSE, QUERY, 1838, 10, 0.5, _ANSWER),
    "openbook_qa": CoreTask(_SENSE, QUERY, 500, 0, 0.25),
    "lambada_openai": CoreTask(_LANGUAGE, COMPLETION, 5153, 0, 0),
    "hellaswag": CoreTask(_LANGUAGE, QUERY, 10_042, 10, 0.25),
    "winograd": CoreTask(_LANGUAGE, SCHEMA, 273, 0, 0.5, stem="winograd_wsc"),
    "winogrande": CoreTask(_LANGUAGE, SCHEMA, 1267, 0, 0.5),
    "bigbench_dyck_languages": CoreTask(_SYMBOLS, COMPLETION, 1000, 10, 0),
    "agi_eval_lsat_ar": CoreTask(_SYMBOLS, QUERY, 230, 3, 0.2),
    "bigbench_cs_algorithms": CoreTask(_SYMBOLS, COMPLETION, 1320, 10, 0),
    "bigbench_operators": CoreTask(_SYMBOLS, COMPLETION, 210, 10, 0),
    "bigbench_repeat_copy_logic": CoreTask(_SYMBOLS, COMPLETION, 32, 10, 0),
    "squad": CoreTask(_READING, COMPLETION, 10_570, 10, 0),
    "coqa": CoreTask(_READING, COMPLETION, 7983, 0, 0),
    "boolq": CoreTask(_READING, QUERY, 3270, 10, 0.62, _ANSWER),
    "bigbench_language_identification": CoreTask(_LANGUAGE, QUERY, 10_000, 10, 0.091),
}
_SHUFFLE_SEED = 1337  # nanochat's. An example's shots depend on its place after the shuffle


def read_core(folder: str, limit: int | None) -> dict[str, EvalTask]:
    """Read those of CORE's tasks that the folder has, or that its eval_data has."""
    root = Path(folder, "eval_data") if Path(folder, "eval_data").is_dir() else Path(folder)
    tasks = {}
    for name, task in CORE_TASKS.items():
        if (path := root / task.folder / f"{task.stem or name}.jsonl").exists():
            examples = read_examples(str(path), [task.layout]).examples
            if len(examples) <= task.shots:
                raise ShardmillError(
                    f"{path} has too few examples for its {task.shots} shots: give the published "
                    f"file, which has {task.examples:,}"
                )
            order = list(range(len(examples)))
            random.Random(_SHUFFLE_SEED).shuffle(order)
            tasks[name] = core_task(
                f"core/{name}", examples, limit, task.shots, order, task.separator
            )
    if not tasks:
        raise ShardmillError(
            f"{named('core', folder)} has none of CORE's tasks, such as {_WORLD}/arc_easy.jsonl. "
            "Give the folder that nanochat's eval_bundle.zip unpacks to"
        )
    return tasks


def missing_tasks(found: Mapping[str, object]) -> list[str]:
    return [name for name in CORE_TASKS if name not in found]


def core_scores(by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Combine the tasks' scores. `score` is None unless every example of every task was scored."""
    tasks, errors = {}, []
    for name, scores in by_task.items():
        chance, error = CORE_TASKS[name].chance, scores["accuracy_stderr"]
        tasks[name] = {**scores, "centered": (scores["accuracy"] - chance) / (1 - chance)}
        errors.append(None if error is None else error / (1 - chance))
    missing = missing_tasks(tasks)
    incomplete = [name for name in tasks if tasks[name]["examples"] != CORE_TASKS[name].examples]
    key = "partial_mean" if missing or incomplete else "score"
    return {
        "score": None,
        "score_stderr": None,
        key: fmean(scores["centered"] for scores in tasks.values()),
        f"{key}_stderr": _error_of_mean(errors),
        "missing": missing,
        "incomplete": incomplete,
        "tasks": tasks,
    }


def describe_core(core: Mapping[str, Any]) -> list[str]:
    """Return a line for each task, and then CORE or the reasons why there is none."""
    width = max(map(len, core["tasks"]))
    lines = [
        f"  {name:<{width}}  centered {scores['centered']:7.4f}, {describe_scores(scores)}"
        for name, scores in core["tasks"].items()
    ]
    if core["score"] is not None:
        return [*lines, f"CORE       {with_error(core, 'score', '.4f')} ({len(lines)} tasks)"]
    mean = with_error(core, "partial_mean", ".4f")
    lines.append(f"  partial mean {mean}, over {len(lines)} of {len(CORE_TASKS)} tasks")
    if core["missing"]:
        lines.append(f"no CORE, since these tasks are missing: {', '.join(core['missing'])}")
    if core["incomplete"]:
        is_all = len(core["incomplete"]) == len(core["tasks"])
        names = "any task" if is_all else ", ".join(core["incomplete"])
        lines.append(f"no CORE, since the published number of examples was not scored in {names}")
    return lines


def _error_of_mean(errors: list[Any]) -> float | None:
    """Return the standard error of a mean of independent estimates."""
    return None if None in errors else math.hypot(*errors) / len(errors)
