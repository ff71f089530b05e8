"""Draws the rows of a benchmark table that say "as fast" as a bar chart.

Usage: python -m benchmarks.chart TABLE.md CHART.png
"""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

_ROW = re.compile(r"\| (.+?) \| ([\d.]+) s, .+? \| (.+?) \| ([\d.]+) s, (.+?) \| ([\d.]+x) as fast")


def draw(table: Path, chart: Path) -> None:
    rows = _ROW.findall(table.read_text().replace("`", ""))
    figure = Figure(figsize=(10, 0.55 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for number, (_, ours, peer, theirs, details, ratio) in enumerate(rows):
        scaled = " (scaled)" if "scaled" in details else ""
        bars = (
            (ours, f"shardmill: {ours} s, {ratio} as fast", "#1f6fb2", -0.19),
            (theirs, f"{peer}: {theirs} s{scaled}", "#b8b8b8", 0.19),
        )
        for seconds, label, colour, shift in bars:
            bar = axes.barh(number + shift, float(seconds) / float(theirs), 0.36, color=colour)
            axes.bar_label(bar, [label], padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xlabel="time, as a share of the other tool's", xlim=(0, 2), xticks=[0, 0.5, 1])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, dpi=110)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
