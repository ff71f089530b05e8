"""The facts that `score` returns, and their summary for people to read."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardmill.calls import Facts
from shardmill.console import plural, printable
from shardmill.ops.score.scorers.base import Scorer
from shardmill.shards.shard_set import ShardSet

_MOST_SAMPLED = 200_000  # about so many documents, from all over the dataset, give a distribution
_PERCENTILES = (10, 25, 50, 75, 90)
_MOST_LABELS = 8


@dataclass(frozen=True)
class ScoredColumn(Facts):
    """One column of `Scored`. It has percentiles if its values are numbers, and else labels."""

    scorer: str
    added: bool  # false if an earlier run had added it
    missing: int  # how many documents have no value
    meaning: str | None = None  # such as "the probability of the label hq"
    percentiles: dict[str, float] | None = None
    labels: dict[str, float] | None = None  # the commonest, each with its share of the documents


@dataclass(frozen=True)
class Scored(Facts):
    """What `score` found in the columns that it was asked for, over val and train together."""

    path: str
    documents: int
    columns: dict[str, ScoredColumn]


def describe(shards: ShardSet, scorers: dict[str, Scorer], added: list[str]) -> Scored:
    reader, names = shards.column_reader, list(scorers)
    step = -(-len(reader) // _MOST_SAMPLED)
    sample: dict[str, list[Any]] = {name: [] for name in names}
    missing = Counter[str]()
    for table in reader.batches(names=names):
        for name in names:
            sample[name] += table[name][: -(-len(table) // step)].to_pylist()
            missing[name] += table[name].null_count
    columns = {
        name: ScoredColumn(
            scorer=scorer.name,
            added=name in added,
            missing=missing[name],
            meaning=scorer.meaning,
            percentiles=_percentiles(sample[name]),
            labels=_labels(sample[name]),
        )
        for name, scorer in scorers.items()
    }
    return Scored(shards.path, len(reader), columns)


def summary_lines(facts: Scored) -> Iterator[str]:
    if any(column.added for column in facts.columns.values()):
        yield f"{facts.path}: scored {plural(facts.documents, 'document')}"
    else:
        yield f"{facts.path} is already scored: {plural(facts.documents, 'document')}"
    for name, column in facts.columns.items():
        yield f"  {name}: {column.meaning + ',' if column.meaning else 'scored'} by {column.scorer}"
        parts = [f"{at}% {_number(value)}" for at, value in (column.percentiles or {}).items()]
        for label, share in (column.labels or {}).items():
            parts.append(f"{printable(label, keep=''):.30} {share:.1%}")
        if column.missing:
            parts.append(f"no value for {plural(column.missing, 'document')}")
        yield f"    {'percentiles: ' if column.percentiles else ''}{', '.join(parts)}"


def _percentiles(values: list[Any]) -> dict[str, float] | None:
    # JSON has no infinity.
    numbers = sorted(each for each in values if type(each) in (int, float) and math.isfinite(each))
    if not numbers:
        return None
    return {str(at): numbers[len(numbers) * at // 100] for at in _PERCENTILES}


def _labels(values: list[Any]) -> dict[str, float] | None:
    counts = Counter(str(each) for each in values if isinstance(each, str | bool))
    commonest = counts.most_common(_MOST_LABELS)
    return {label: count / len(values) for label, count in commonest} or None


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
