"""Turns likelihoods into a verdict for each example, and those into scores with standard errors."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmill.console import plural
from shardmill.evals.tasks.task import EvalTask


class Likelihood(NamedTuple):
    """How likely a model finds one alternative of an example."""

    log_probability: float  # of the tokens by which it is ranked
    tokens: int  # how many those are
    ending_log_probability: float  # of the whole ending. Under CORE's rules, that may differ
    is_greedy: bool  # every scored token is the model's first choice
    context_characters: int  # characters of the context that share a token with the ending


@dataclass(frozen=True)
class ExampleResult:
    """How a model did on one example. A field that does not apply to its kind is None."""

    example: int  # its place among the examples of its file, from 0
    correct: bool
    correct_norm: bool | None  # the verdict of `accuracy_norm`
    answer: int | None  # the index of the right alternative
    predicted: int | None  # the index of the model's
    log_probabilities: list[float]  # of each alternative's ranked tokens, in nats
    bits: float  # what the right answer costs the model
    bytes: int  # the right answer's size in UTF-8, with the white space before it


def judge(task: EvalTask, index: int, likelihoods: Sequence[Likelihood]) -> ExampleResult:
    """Return the result of a task's example, given the likelihood of each of its pairs."""
    example, pairs = task.examples[index], task.pairs(index)
    totals = [each.log_probability for each in likelihoods]
    predicted = correct_norm = None
    if example.kind != "completion":
        by_token = [_per(each.log_probability, each.tokens, math.nan) for each in likelihoods]
        predicted = _best(by_token if task.scoring == "core" else totals)
    if example.kind == "multiple choice" and task.scoring == "harness":
        by_character = [
            _per(each.log_probability, len(choice) and len(choice) + each.context_characters)
            for each, (_, choice) in zip(likelihoods, example.pairs(), strict=True)
        ]
        correct_norm = _best(by_character) == example.answer
    right, (prompt, ending) = likelihoods[example.answer], pairs[example.answer]
    return ExampleResult(
        example=task.numbers[index],
        correct=right.is_greedy if predicted is None else predicted == example.answer,
        correct_norm=correct_norm,
        answer=None if predicted is None else example.answer,
        predicted=predicted,
        log_probabilities=totals,
        bits=-right.ending_log_probability / math.log(2),
        bytes=len((prompt[len(prompt.rstrip()) :] + ending).encode()),
    )


def task_scores(task: EvalTask, results: Sequence[ExampleResult]) -> dict[str, Any]:
    """Return the scores over these results, each followed by its standard error."""
    ones = [1] * len(results)
    estimates = {"accuracy": _ratio([each.correct for each in results], ones)}
    if results[0].correct_norm is not None:
        estimates["accuracy_norm"] = _ratio([bool(each.correct_norm) for each in results], ones)
    if task.examples[0].kind == "completion":
        loss, error = _ratio([-each.log_probabilities[0] for each in results], ones)
        estimates["perplexity"] = perplexity(loss), error and error * perplexity(loss)
    estimates["bpb"] = _ratio([each.bits for each in results], [each.bytes for each in results])
    scores: dict[str, Any] = {}
    for metric, (value, error) in estimates.items():
        scores |= {metric: value, f"{metric}_stderr": error}
    return scores | {"examples": len(results), "shots": len(task.shots[0])}


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Format one task's scores as a line of text."""
    formats = {"accuracy": ".2%", "accuracy_norm": ".2%", "perplexity": ",.2f", "bpb": ".4f"}
    parts = [f"{key} {with_error(scores, key, it)}" for key, it in formats.items() if key in scores]
    amount = plural(scores["examples"], "example")
    if scores.get("shots"):
        amount += f", {plural(scores['shots'], 'shot')}"
    return f"{', '.join(parts)} ({amount})"


def with_error(scores: Mapping[str, Any], metric: str, spec: str) -> str:
    """Format a score, with its standard error if it has one."""
    value, error = format(scores[metric], spec), scores.get(f"{metric}_stderr")
    return value if error is None else f"{value} ± {error:{spec}}"


def perplexity(loss: float) -> float:
    """Return exp(loss), or infinity if that would overflow."""
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def _per(total: float, count: int, if_empty: float = -math.inf) -> float:
    return total / count if count else if_empty


def _best(values: list[float]) -> int:
    """Return the first index of the largest. A NaN wins only if it is first, as in nanochat."""
    return values.index(max(values))


def _ratio(amounts: Sequence[float], sizes: Sequence[int]) -> tuple[float, float | None]:
    """Return sum(amounts) / sum(sizes), and its standard error over examples by the delta method.

    With sizes of 1, those are the mean and its usual error. One example has no error.
    """
    count, ratio = len(sizes), sum(amounts) / sum(sizes)
    if count == 1:
        return ratio, None
    residuals = (amount - ratio * size for amount, size in zip(amounts, sizes, strict=True))
    return ratio, math.hypot(*residuals) * math.sqrt(count / (count - 1)) / sum(sizes)
