"""The tasks that have names. Each comes from the repository and split that the harness uses."""

from collections import defaultdict
from typing import NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.evals.tasks import layouts
from shardmill.evals.tasks.examples import Example
from shardmill.evals.tasks.files import read_examples
from shardmill.evals.tasks.task import EvalTask, Scoring, check_shots, core_task, harness_task


class HubTask(NamedTuple):
    dataset: str  # repository:config
    layout: layouts.Layout
    split: str
    shot_split: str


HUB_TASKS = {
    "arc_easy": HubTask("allenai/ai2_arc:ARC-Easy", layouts.ARC, "test", "train"),
    "arc_challenge": HubTask("allenai/ai2_arc:ARC-Challenge", layouts.ARC, "test", "train"),
    "piqa": HubTask("baber/piqa:", layouts.PIQA, "validation", "train"),
    "hellaswag": HubTask("Rowan/hellaswag:", layouts.HELLASWAG, "validation", "train"),
    "winogrande": HubTask(
        "allenai/winogrande:winogrande_xl", layouts.WINOGRANDE, "validation", "train"
    ),
    "boolq": HubTask("aps/super_glue:boolq", layouts.BOOLQ, "validation", "train"),
    # The harness reads one config for each subject, and `all` holds them together.
    "mmlu": HubTask("cais/mmlu:all", layouts.MMLU, "test", "dev"),
    "lambada": HubTask("EleutherAI/lambada_openai:default", layouts.LAMBADA, "test", "test"),
}


def read_hub_task(name: str, limit: int | None, shots: int, scoring: Scoring) -> EvalTask:
    task = HUB_TASKS[name]
    examples = _read_split(name, task.split)
    order = _subjects_in_turn(examples)
    if scoring == "core":
        return core_task(name, examples, limit, shots, order)
    has_own_pool = shots and task.shot_split != task.split
    pool = _read_split(name, task.shot_split) if has_own_pool else examples
    if task.layout is layouts.MMLU:
        return _with_first_shots(name, examples, order[:limit], shots, pool)
    # The harness draws a spare shot only for those of these tasks that it scores on validation.
    return harness_task(name, examples, limit, shots, pool, int(task.split == "validation"))


def _read_split(name: str, split: str) -> list[Example]:
    task = HUB_TASKS[name]
    try:
        return read_examples(f"hf:{task.dataset}:{split}", [task.layout]).examples
    except ShardmillError as error:
        raise ShardmillError(
            f"{error}\n{name} comes from the Hub. To use a copy, give {named('task')} its file"
        ) from None


def _by_subject(examples: list[Example]) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number, example in enumerate(examples):
        numbers[example.heading].append(number)
    return numbers


def _subjects_in_turn(examples: list[Example]) -> list[int]:
    """Order the examples so that a limit takes from all of MMLU's subjects, and not the first."""
    ranked = (each for numbers in _by_subject(examples).values() for each in enumerate(numbers))
    return [number for _, number in sorted(ranked)]


def _with_first_shots(
    name: str, examples: list[Example], numbers: list[int], shots: int, pool: list[Example]
) -> EvalTask:
    """Give each example the first of its subject in `pool`, which are MMLU's standard shots."""
    first = {key: [pool[n] for n in own[:shots]] for key, own in _by_subject(pool).items()}
    scored = [examples[number] for number in numbers]
    chosen = [first.get(example.heading, []) for example in scored]
    check_shots(name, shots, min(map(len, chosen)))
    return EvalTask(name, scored, numbers, chosen)
