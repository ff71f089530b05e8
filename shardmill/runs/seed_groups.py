"""Groups the runs of a comparison that differ only in their seed, and judges the groups."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from shardmill.runs.verdicts import Verdict, judge


class SeedGroup(NamedTuple):
    name: str
    runs: dict[int, int]  # each run's place in the comparison, by its seed

    def of(self, values: Sequence[Any]) -> list[Any]:
        """Pick the group's own from a value for each run."""
        return [values[place] for place in self.runs.values()]


def group_by_seed(
    paths: Sequence[str], keys: Sequence[Hashable], seeds: Sequence[int]
) -> list[SeedGroup]:
    """Group the runs with equal keys. A seed that comes again starts another group."""
    groups: dict[Hashable, dict[int, int]] = {}
    seen = Counter[Hashable]()
    for place, (key, seed) in enumerate(zip(keys, seeds, strict=True)):
        groups.setdefault((key, seen[key, seed]), {})[seed] = place
        seen[key, seed] += 1
    members = [[paths[place] for place in runs.values()] for runs in groups.values()]
    names = [own[0] if len(own) == 1 else _pattern(own) for own in members]
    if len(set(names)) < len(names):
        names = [own[0] if len(own) == 1 else f"{own[0]}, ..." for own in members]
    return list(map(SeedGroup, names, groups.values()))


def judge_groups(
    groups: Sequence[SeedGroup], scores: Sequence[float | None], lower_is_better: bool
) -> list[Verdict | None]:
    """Compare each group with the first. Give None where either lacks the score.

    Equal seeds are paired, and then the others in order. A run with no partner is left out.
    """
    first, verdicts = groups[0], list[Verdict | None]([None])
    for group in groups[1:]:
        if None in first.of(scores) + group.of(scores):
            verdicts.append(None)
            continue
        shared, count = first.runs.keys() & group.runs.keys(), min(len(first.runs), len(group.runs))
        own, baseline = (_in_order(each, shared, scores)[:count] for each in (group, first))
        verdicts.append(judge(own, baseline, lower_is_better=lower_is_better))
    return verdicts


def _pattern(paths: Sequence[str]) -> str:
    """Name some paths by how they all begin, as in runs/raw-*."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return "".join(column[0] for column in columns) + "*"


def _in_order(group: SeedGroup, shared: set[int], scores: Sequence[Any]) -> list[float]:
    seeds = sorted(group.runs, key=lambda seed: (seed not in shared, seed))
    return [scores[group.runs[seed]] for seed in seeds]
