"""The facts that `score` returns, and their summary for people to read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.calls import Facts
from shardmill.console import plural, printable
from shardmill.ops.score.scorers.base import Scorer
from shardmill.shards.shard_set import ShardSet

_MOST_SAMPLED = 200_000  # documents, evenly spaced, from which a distribution is taken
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
    step, position = -(-len(reader) // _MOST_SAMPLED), 0
    samples, missing = [], Counter[str]()
    for table in reader.batches(names=names):
        samples.append(table.take(np.arange(-position % step, len(table), step)))
        missing.update({name: table[name].null_count for name in names})
        position += len(table)
    sample = pa.concat_tables(samples)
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


def _percentiles(values: pa.ChunkedArray) -> dict[str, float] | None:
    if values.type not in (pa.int64(), pa.float64()):
        return None
    numbers = values.drop_null().to_numpy()
    if not len(numbers := numbers[np.isfinite(numbers)]):  # JSON has no infinity
        return None
    found = np.percentile(numbers, _PERCENTILES, method="nearest").tolist()
    return dict(zip(map(str, _PERCENTILES), found, strict=True))


def _labels(values: pa.ChunkedArray) -> dict[str, float] | None:
    if values.type not in (pa.string(), pa.bool_()):
        return None
    counts = Counter(values.drop_null().cast(pa.string()).to_pylist())
    return {label: count / len(values) for label, count in counts.most_common(_MOST_LABELS)}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
