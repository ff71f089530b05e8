"""Fits a classifier to good and bad texts, and says how well it tells them apart."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardmill.calls import Facts, operation
from shardmill.checks import as_path
from shardmill.console import byte_size, plural, report
from shardmill.errors import ShardmillError, for_reader, named
from shardmill.ops.classifier.examples import MOST_BYTES, MOST_EXAMPLES, Examples
from shardmill.ops.classifier.options import FitClassifierOptions
from shardmill.ops.fitting import check_out, read_texts, write_out
from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.paths import paths_in
from shardmill.ops.prepare.python_source import PythonSource
from shardmill.readers import ReadOptions
from shardmill.shards.dataset import Dataset
from shardmill.urls import without_secrets

_FEWEST_EXAMPLES = 5  # one for each fold


@dataclass(frozen=True)
class FittedClassifier(Facts):
    """What `fit_classifier` wrote. It also works as the path of that file."""

    path: str
    auc: float  # on held-out examples
    auc_interval: list[float]  # the low and high ends of a 95% interval
    good: int  # the number of examples
    bad: int
    left_out: dict[str, dict[str, int]]  # for "good" and "bad", the other texts by reason

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@operation(FitClassifierOptions)
def fit_classifier(options: FitClassifierOptions) -> FittedClassifier:
    """Fit a linear classifier of words and pairs of words, and write it as one file.

    `good` and `bad` are each a path, a `Dataset`, a list of these, or an iterable of texts. The
    result has the held-out AUC, and can be passed to `score` as the file's path.

    >>> import shardmill
    >>> fitted = shardmill.fit_classifier("corpus", "shards/code", out="prose.model")
    >>> fitted.auc > 0.9
    True
    """
    check_out(options.out)
    with closing(Examples()) as good, closing(Examples()) as bad:
        good.read(_texts(options.good, "good", options, good.left_out))
        _check_enough(good, "good")
        bad.read(_texts(options.bad, "bad", options, bad.left_out), good)
        _check_enough(bad, "bad")

        from shardmill.ops.classifier import regression  # so that bad input does not wait for torch

        auc, interval = regression.cross_validate(good, bad)
        write_out(options.out, regression.fit(good, bad).to_bytes(), options.overwrite)

    fitted = FittedClassifier(
        path=without_secrets(options.out),
        auc=auc,
        auc_interval=interval,
        good=len(good),
        bad=len(bad),
        left_out={"good": dict(+good.left_out), "bad": dict(+bad.left_out)},
    )
    if not options.json:
        report(_summary(fitted))
    return fitted


def print_json(fitted: FittedClassifier, options: FitClassifierOptions) -> None:
    if options.json:
        print(json.dumps(fitted, indent=1))


def _texts(
    source: Any, side: str, options: FitClassifierOptions, tally: Counter[str]
) -> Iterator[str]:
    """Yield the texts of whatever was given for one side."""
    if isinstance(source, Dataset):
        if source.split == "train" and len(source) == len(source.other_split("train")):
            yield from read_texts([source], options, options.out, tally)
        else:  # a slice, or val
            yield from map(source.text, range(len(source)))
    elif paths := paths_in(source):
        yield from read_texts([as_path(side, path) for path in paths], options, options.out, tally)
    elif isinstance(source, list | tuple) and any(isinstance(it, Dataset | list) for it in source):
        for each in source:
            yield from _texts(each, side, options, tally)
    elif not isinstance(source, list | tuple) or source:
        yield from _from_rows(source, side, options, tally)


def _from_rows(
    rows: Any, side: str, options: FitClassifierOptions, tally: Counter[str]
) -> Iterator[str]:
    """Read texts or rows from a Python object, as `prepare` does."""
    for chunk in PythonSource(ReadOptions.from_options(options), PrepareOptions(rows)).chunks():
        batch = chunk.documents().without_splits("val", "test")
        if batch.problems and options.on_error == "fail":
            row, problem = batch.problems[0]
            raise ShardmillError(
                f"{side}, row {chunk.rows_before + row + 1}: {for_reader(problem)}. To go on "
                f"without it, use {named('on_error', 'skip')}"
            )
        tally["skipped"] += sum(batch.skipped.values())
        yield from batch.texts


def _check_enough(examples: Examples, side: str) -> None:
    if len(examples) < _FEWEST_EXAMPLES:
        advice = f"Give at least {_FEWEST_EXAMPLES}, and better hundreds"
        if len(examples) == 1 and not +examples.left_out:
            advice += f". To cut a text file into documents, add {named('separator')}"
        raise ShardmillError(
            f"{named(side)} has {_counts(len(examples), examples.left_out)}. {advice}"
        )


def _counts(examples: int, left_out: dict[str, int]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count)
    return plural(examples, "example") + (f" (left out: {reasons})" if reasons else "")


def _summary(fitted: FittedClassifier) -> str:
    low, high = fitted.auc_interval
    lines = [
        f"{fitted.path}: held-out AUC {fitted.auc:.3f} (95% interval {low:.3f} to {high:.3f})",
        f"  good: {_counts(fitted.good, fitted.left_out['good'])}",
        f"  bad: {_counts(fitted.bad, fitted.left_out['bad'])}",
    ]
    if any("not sampled" in reasons for reasons in fitted.left_out.values()):
        limits = f"{MOST_EXAMPLES:,} examples or about {byte_size(MOST_BYTES)}"
        lines.append(f"  a side is sampled uniformly, up to {limits}")
    if low <= 0.5:
        lines.append("  that may be chance, which gives 0.5: add examples, or check the two sides")
    return "\n".join(lines)
