"""Formats the results of the benchmarks as a Markdown table."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Row:
    job: str
    ours: str
    peer: str
    theirs: str
    ratio: str


def markdown(rows: Iterable[Row]) -> str:
    lines = ["| Job | shardmill | Beside | Its result | Ratio |", "|---|---|---|---|---|"]
    return "\n".join(lines + [f"| {' | '.join(astuple(row))} |" for row in rows])
