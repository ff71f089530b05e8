"""Reads LAMBADA, HellaSwag and other multiple-choice tasks, and computes their scores.

Contexts, endings and scores are those of EleutherAI's lm-evaluation-harness.
"""

import io
import json
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from shardmill.console import plural
from shardmill.errors import SettingError, ShardmillError, named


@dataclass(frozen=True)
class Likelihood:
    """How likely a model finds one ending."""

    log_probability: float
    is_greedy: bool  # every token of the ending is the model's first choice
    context_characters: int = 0  # characters of the context that share a token with the ending

    def plus(self, other: "Likelihood") -> "Likelihood":
        """Combine the likelihoods of two parts of one ending."""
        total = self.log_probability + other.log_probability
        return Likelihood(total, self.is_greedy and other.is_greedy, self.context_characters)


@dataclass(frozen=True)
class TaskExample:
    context: str
    choices: list[str]  # each follows the context after one space
    answer: int = 0  # the index of the right choice


class EvalTask(ABC):
    """A task, with the examples from one JSONL file, or only the first `limit` of them."""

    title: ClassVar[str]

    def __init__(self, path: Path, limit: int | None = None) -> None:
        with path.open("rb") as data:
            # Undecodable bytes pass here, so that `_read` can report their line.
            encoding = json.detect_encoding(data.peek(4))
            file = io.TextIOWrapper(data, encoding, errors="surrogateescape")
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            self.examples = [self._read(line, f"{path}:{n}") for n, line in islice(lines, limit)]
        if not self.examples:
            raise ShardmillError(f"{path} is empty: give a {self.title} JSONL file")

    def pairs(self) -> list[tuple[str, str]]:
        """Return (context, ending) for every choice of every example."""
        return [(each.context, f" {choice}") for each in self.examples for choice in each.choices]

    @abstractmethod
    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, float]:
        """Compute the task's scores from the likelihood of each of `pairs()`."""

    @abstractmethod
    def _example(self, row: dict[str, Any]) -> TaskExample:
        """Turn a row of the file into an example, or raise a ValueError that says what is wrong."""

    def _read(self, line: str, place: str) -> TaskExample:
        try:
            row = json.loads(line.encode())
        except UnicodeError:
            raise ShardmillError(f"{place} is not UTF-8: give a {self.title} JSONL file") from None
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise ShardmillError(f"{place} is not a JSON object: give a {self.title} JSONL file")
        try:
            return self._example(row)
        except ValueError as error:
            raise ShardmillError(f"{place} is not a {self.title} example: {error}") from None


class Lambada(EvalTask):
    """The model must predict the last word of a passage."""

    title = "LAMBADA"

    def _example(self, row: dict[str, Any]) -> TaskExample:
        context, _, word = _text(row, "text").rpartition(" ")
        return TaskExample(context, [word])

    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, float]:
        return {
            "accuracy": fmean(each.is_greedy for each in likelihoods),
            "perplexity": perplexity(-fmean(each.log_probability for each in likelihoods)),
        }


class MultipleChoice(EvalTask):
    """The model must find the right choice likelier than the others."""

    title = "multiple-choice"

    def _example(self, row: dict[str, Any]) -> TaskExample:
        question, choices = _text(row, "question"), _texts(row, "choices")
        answer = row.get("answer")
        if len(choices) < 2 or not all(map(str.strip, choices)):
            raise ValueError("it needs two 'choices' or more, and none may be empty")
        if answer is None or isinstance(answer, bool) or answer not in range(len(choices)):
            raise ValueError(
                f"its 'answer' is {json.dumps(answer):.40}, and must be the number of the right "
                f"choice, from 0 to {len(choices) - 1}"
            )
        # `pairs` puts exactly one space between the question and a choice.
        return TaskExample(question.rstrip(" "), [c.lstrip(" ") for c in choices], int(answer))

    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, float]:
        """`accuracy` ranks the choices by log probability, and `accuracy_norm` per character."""
        remaining = iter(likelihoods)
        is_right, is_right_per_character = [], []
        for example in self.examples:
            own = list(islice(remaining, len(example.choices)))
            totals = [each.log_probability for each in own]
            per_character = [
                total / (own[0].context_characters + len(choice)) if choice else -math.inf
                for total, choice in zip(totals, example.choices, strict=True)
            ]
            is_right.append(totals.index(max(totals)) == example.answer)
            is_right_per_character.append(per_character.index(max(per_character)) == example.answer)
        return {"accuracy": fmean(is_right), "accuracy_norm": fmean(is_right_per_character)}


class HellaSwag(MultipleChoice):
    """The model must pick the right one of four endings."""

    title = "HellaSwag"

    def _example(self, row: dict[str, Any]) -> TaskExample:
        topic, start, end = (_text(row, key) for key in ("activity_label", "ctx_a", "ctx_b"))
        endings, label = _texts(row, "endings"), str(row.get("label"))
        if not label.isdecimal() or int(label) >= len(endings):
            raise ValueError(
                "its 'label' is not the number of an ending. "
                "The test split has no labels, so give the validation split"
            )
        context = _without_markup(f"{topic}: {start} {end.capitalize()}")
        return TaskExample(context, [_without_markup(ending) for ending in endings], int(label))


# Each name is also an option of `evaluate` and of `train`, whose value is the task's file.
TASKS: dict[str, type[EvalTask]] = {"lambada": Lambada, "hellaswag": HellaSwag}
# `evaluate` uses these keys for the scores on shards, so no task may have such a name.
_RESERVED_NAMES = ("loss", "perplexity", "bpb", "split", "tokens", "bytes", "seq_len")


def read_tasks(
    settings: Mapping[str, Any], files: Iterable[str], limit: int | None
) -> dict[str, EvalTask]:
    """Read each of `TASKS` that `settings` gives a path for, and the multiple-choice `files`.

    Return the tasks by name. A file's task is named after the file, without its extension.
    """
    given = [name for name in TASKS if settings.get(name)]
    tasks = {name: TASKS[name](Path(settings[name]), limit) for name in given}
    for path in map(Path, files):
        if path.stem in (*tasks, *_RESERVED_NAMES):
            raise SettingError(
                f"{named('task', str(path))}: another result is called {path.stem}. "
                "Rename the file",
                "task",
            )
        tasks[path.stem] = MultipleChoice(path, limit)
    return tasks


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Format one task's scores as a line of text."""
    formats = {"accuracy": ".2%", "accuracy_norm": ".2%", "perplexity": ",.2f"}
    parts = [f"{key} {scores[key]:{spec}}" for key, spec in formats.items() if key in scores]
    return f"{', '.join(parts)} ({plural(scores['examples'], 'example')})"


def perplexity(loss: float) -> float:
    """Return exp(loss), or infinity if that would overflow."""
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def _text(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row.get(key), str):
        raise ValueError(f"it has no text in {key!r}")
    return text


def _texts(row: dict[str, Any], key: str) -> list[str]:
    texts = row.get(key)
    if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
        raise ValueError(f"its {key!r} is not a list of texts")
    return texts


def _without_markup(text: str) -> str:
    """Remove tags such as [title] and [step], which HellaSwag's examples from WikiHow have."""
    sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", sentences).replace("  ", " ")
