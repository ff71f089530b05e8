"""LAMBADA, HellaSwag and any multiple-choice task, posed as lm-evaluation-harness poses them."""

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

from shardmill.checks import as_local_path
from shardmill.console import plural
from shardmill.errors import SettingError, ShardmillError, named


@dataclass(frozen=True)
class Likelihood:
    log_probability: float
    is_greedy: bool  # every token of the ending is the model's first choice
    context_characters: int = 0  # that were scored too, since a token holds them and the ending

    def plus(self, other: "Likelihood") -> "Likelihood":
        """Return that of an ending which was scored in these two parts."""
        total = self.log_probability + other.log_probability
        return Likelihood(total, self.is_greedy and other.is_greedy, self.context_characters)


@dataclass(frozen=True)
class TaskExample:
    context: str
    choices: list[str]  # each follows the context after one space
    answer: int = 0


class EvalTask(ABC):
    """The examples of one JSONL file, or the first `limit` of them."""

    title: ClassVar[str]

    def __init__(self, path: Path, limit: int | None = None) -> None:
        with path.open("rb") as data:
            file = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape")
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            self.examples = [self._read(line, f"{path}:{n}") for n, line in islice(lines, limit)]
        if not self.examples:
            raise ShardmillError(f"{path} is empty: give a {self.title} JSONL file")

    def pairs(self) -> list[tuple[str, str]]:
        """(context, ending) for every choice of every example."""
        return [(each.context, f" {choice}") for each in self.examples for choice in each.choices]

    @abstractmethod
    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, float]:
        """The scores, given the likelihood of each of `pairs`."""

    @abstractmethod
    def _example(self, row: dict[str, Any]) -> TaskExample:
        """Raises ValueError, which says what is wrong with the row."""

    def _read(self, line: str, source: str) -> TaskExample:
        try:
            row = json.loads(line.encode())
        except UnicodeError:
            raise ShardmillError(f"{source} is not UTF-8: give a {self.title} JSONL file") from None
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise ShardmillError(f"{source} is not a JSON object: give a {self.title} JSONL file")
        try:
            return self._example(row)
        except ValueError as error:
            raise ShardmillError(f"{source} is no {self.title} example: {error}") from None


class Lambada(EvalTask):
    """Guess the last word of a passage."""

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
    """Pick the likeliest of some choices."""

    title = "multiple-choice"

    def _example(self, row: dict[str, Any]) -> TaskExample:
        question, choices, answer = _text(row, "question"), row.get("choices"), row.get("answer")
        if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
            raise ValueError("its 'choices' is not a list of texts")
        if len(choices) < 2 or not all(map(str.strip, choices)):
            raise ValueError("it needs two 'choices' or more, and none may be empty")
        if answer is None or isinstance(answer, bool) or answer not in range(len(choices)):
            raise ValueError(
                f"its 'answer' is {json.dumps(answer):.40}, and must be the number of the right "
                f"choice, from 0 to {len(choices) - 1}"
            )
        # `pairs` puts the one space between them.
        return TaskExample(question.rstrip(" "), [c.lstrip(" ") for c in choices], int(answer))

    def metrics(self, likelihoods: Sequence[Likelihood]) -> dict[str, float]:
        remaining, right, right_per_character = iter(likelihoods), [], []
        for example in self.examples:
            found = list(islice(remaining, len(example.choices)))
            totals, shared = [each.log_probability for each in found], found[0].context_characters
            rates = [
                total / (shared + len(choice)) if choice else -math.inf
                for total, choice in zip(totals, example.choices, strict=True)
            ]
            right.append(totals.index(max(totals)) == example.answer)
            right_per_character.append(rates.index(max(rates)) == example.answer)
        return {"accuracy": fmean(right), "accuracy_norm": fmean(right_per_character)}


class HellaSwag(MultipleChoice):
    """Pick the right one of four endings."""

    title = "HellaSwag"

    def _example(self, row: dict[str, Any]) -> TaskExample:
        topic, before, last = (_text(row, key) for key in ("activity_label", "ctx_a", "ctx_b"))
        endings, label = row.get("endings"), str(row.get("label"))
        if not isinstance(endings, list) or not all(isinstance(each, str) for each in endings):
            raise ValueError("its 'endings' is not a list of texts")
        if not label.isdecimal() or int(label) >= len(endings):
            raise ValueError("its 'label' names no ending. The test split has none: give val")
        context = _without_markup(f"{topic}: {before} {last.capitalize()}")
        return TaskExample(context, [_without_markup(ending) for ending in endings], int(label))


# Each name is a flag of `shardmill evaluate`, and a keyword of `Run.evaluate`.
TASKS: dict[str, type[EvalTask]] = {"lambada": Lambada, "hellaswag": HellaSwag}
_OF_SHARDS = ("loss", "perplexity", "bpb", "split", "tokens", "bytes", "seq_len")


def read_tasks(
    known: Mapping[str, Any], files: Iterable[str], limit: int | None
) -> dict[str, EvalTask]:
    """Those of `TASKS` that `known` has a path for, and multiple-choice `files` by their stems."""
    paths = {name: as_local_path(name, known[name]) for name in TASKS if known.get(name)}
    tasks = {name: TASKS[name](Path(path), limit) for name, path in paths.items()}
    for path in (Path(as_local_path("task", file)) for file in files):
        if path.stem in (*tasks, *_OF_SHARDS):
            raise SettingError(
                f"{named('task')} {path}: another result is called {path.stem}. Rename it", "task"
            )
        tasks[path.stem] = MultipleChoice(path, limit)
    return tasks


def describe_scores(scores: Mapping[str, Any]) -> str:
    formats = {"accuracy": ".2%", "accuracy_norm": ".2%", "perplexity": ",.2f"}
    parts = [f"{key} {scores[key]:{spec}}" for key, spec in formats.items() if key in scores]
    return f"{', '.join(parts)} ({plural(scores['examples'], 'example')})"


def perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def _text(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row.get(key), str):
        raise ValueError(f"it has no text in {key!r}")
    return text


def _without_markup(text: str) -> str:
    """Examples from WikiHow carry tags such as [title] and [step]."""
    sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", sentences).replace("  ", " ")
