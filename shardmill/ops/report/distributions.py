"""Sorts documents into levels by one value, with the same levels for every dataset.

Numbers get a histogram, and bands between quantiles. Texts, and numbers that take only a few
values, get a level for each of their commonest values. Every list here has an item for each
dataset, so that a page can set them side by side.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.calls import Facts
from shardmill.console import brief, plural
from shardmill.ops.examples.excerpts import Excerpt
from shardmill.ops.inspect.info import PERCENTILES
from shardmill.ops.report.sample import Sample, pick

_MOST_VALUES = 10
_BAND_EDGES = (10, 30, 70, 90)  # percentiles
_BINS = 30  # at most
_OUTLIERS = 0.5  # percent at each end, which do not widen a histogram
_LARGEST = 1e300  # so that a difference of two numbers stays finite


class Series(NamedTuple):
    """The values of some rows of a sample. It has no rows if its dataset lacks the value."""

    sample: Sample
    rows: Sequence[int] = ()
    values: Sequence[Any] = ()  # None stands for a missing one
    source: str = ""  # a sentence on where they come from


@dataclass(frozen=True)
class Bin(Facts):
    start: str
    documents: list[int]


@dataclass(frozen=True)
class Level(Facts):
    label: str
    documents: list[int]
    samples: list[list[Excerpt]]
    is_rest: bool = False  # it has the documents that no other level has


@dataclass(frozen=True)
class Distribution(Facts):
    name: str
    sources: list[str]
    counted: list[int]  # how many documents the levels share out
    levels: list[Level]
    bins: list[Bin]  # these two are only for numbers
    percentiles: list[dict[str, float]]


def distribution(name: str, series: list[Series]) -> Distribution | None:
    """Describe one value of the documents, or return None if no dataset has it."""
    if not any(each.rows for each in series):
        return None
    series = [each._replace(values=list(map(_finite, each.values))) for each in series]
    distinct = {value for each in series for value in each.values} - {None}
    bins, percentiles = [], []
    if len(distinct) > _MOST_VALUES and not any(isinstance(value, str) for value in distinct):
        columns = [np.array(each.values, float).clip(-_LARGEST, _LARGEST) for each in series]
        known = [column[~np.isnan(column)] for column in columns]
        levels = _bands(name, series, columns)
        bins, percentiles = _histogram(known), list(map(_percentiles, known))
    else:
        levels = _commonest(name, series)
    if any(None in each.values for each in series):
        members = [[n for n, value in enumerate(each.values) if value is None] for each in series]
        levels.append(_level(name, "no value", series, members, is_rest=True))
    sources, counted = [each.source for each in series], [len(each.rows) for each in series]
    return Distribution(name, sources, counted, levels, bins, percentiles)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _level(
    name: str, label: str, series: list[Series], members: list[list[int]], is_rest: bool = False
) -> Level:
    """Make a level, given for each series the indices of its values there."""
    count = 2 if sum(bool(each.rows) for each in series) == 1 else 1
    samples = []
    for each, own in zip(series, members, strict=True):
        chosen = pick(own, count, seed=name + label) if each.sample.has_text else []
        samples.append([each.sample.excerpt(each.rows[n], {name: each.values[n]}) for n in chosen])
    return Level(label, list(map(len, members)), samples, is_rest)


def _commonest(name: str, series: list[Series]) -> list[Level]:
    """Return a level for each of the commonest values, and one for all the others."""
    shares: dict[Any, float] = {}
    repeated = set()
    for each in series:
        for value, count in Counter(each.values).items():
            if value is not None:
                shares[value] = shares.get(value, 0) + count / len(each.values)
                if count > 1:
                    repeated.add(value)
    shown = sorted(shares, key=lambda value: (-shares[value], str(value)))
    if len(shown) > _MOST_VALUES:
        shown = [value for value in shown if value in repeated][:_MOST_VALUES]
    if not any(isinstance(value, str) for value in shown):
        shown.sort()

    def members(values: set[Any]) -> list[list[int]]:
        return [[n for n, value in enumerate(each.values) if value in values] for each in series]

    labels = _labels(shown)
    levels = [_level(name, labels[value], series, members({value})) for value in shown]
    if others := shares.keys() - shown:
        label = plural(len(others), "other value" if shown else "different value")
        levels.append(_level(name, label, series, members(others), is_rest=True))
    return levels


def _bands(name: str, series: list[Series], columns: list[np.ndarray]) -> list[Level]:
    """Return levels between quantiles of all the datasets together, the lowest first."""
    pooled = np.concatenate(columns)
    edges = np.nanpercentile(pooled, _BAND_EDGES, method="inverted_cdf")
    ranges = zip([-math.inf, *edges], [*edges, math.inf], strict=True)
    bands = (pooled[(low < pooled) & (pooled <= high)] for low, high in ranges)
    ends = [(float(band.min()), float(band.max())) for band in bands if len(band)]
    lows, highs = _labels([low for low, _ in ends]), _labels([high for _, high in ends])
    levels = []
    for low, high in ends:
        label = lows[low] if lows[low] == highs[high] else f"{lows[low]} to {highs[high]}"
        members = [np.flatnonzero((low <= each) & (each <= high)).tolist() for each in columns]
        levels.append(_level(name, label, series, members))
    return levels


def _labels(values: list[Any]) -> dict[Any, str]:
    """Write values briefly, but with enough digits to tell fractions apart."""
    labels = {value: brief(value) or '""' for value in values}
    fractions = {value for value in values if isinstance(value, float)}
    for digits in (6, 9, 17):
        if len({labels[value] for value in fractions}) < len(fractions):
            labels |= {value: f"{value:,.{digits}g}" for value in fractions}
    return labels


def _histogram(columns: list[np.ndarray]) -> list[Bin]:
    """Count numbers in bins of a round width. The two at the ends also take the outliers."""
    pooled = np.concatenate(columns)
    low, high = np.percentile(pooled, [_OUTLIERS, 100 - _OUTLIERS]).tolist()
    if low == high:
        low, high = float(pooled.min()), float(pooled.max())
    least = 1 if np.all(pooled % 1 == 0) else 1 / _LARGEST
    least = max(least, (high - low) / _BINS, abs(high) * 1e-12)
    unit = 10.0 ** math.floor(math.log10(least))
    width = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    decimals = max(-math.floor(math.log10(width)), 0)
    steps = range(math.floor(low / width), math.floor(high / width) + 1)
    starts = [round(step * width, decimals) for step in steps]
    counts = [
        np.bincount(np.searchsorted(starts[1:], column, "right"), minlength=len(starts)).tolist()
        for column in columns
    ]
    form = f",.{decimals}f" if 1e-8 < width < 1e12 else ".4g"
    return [Bin(format(start, form), own) for start, *own in zip(starts, *counts, strict=True)]


def _percentiles(numbers: np.ndarray) -> dict[str, float]:
    if not len(numbers):
        return {}
    found = np.percentile(numbers, list(PERCENTILES.values()), method="inverted_cdf").tolist()
    return dict(zip(PERCENTILES, found, strict=True)) | {"mean": float(numbers.mean())}
