"""Draws the losses of one run, and the scores of several, as PNG images."""

import io
import os
import sys
from typing import Any

from shardmill.console import byte_size, short
from shardmill.storage.caches.home import library_cache

Entries = list[dict[str, Any]]  # lines of metrics.jsonl

_MOST_ROWS = 8


def plot_losses(entries: Entries, title: str) -> bytes | None:
    """Plot the training and validation losses. Return None if there are none."""
    trained = [{"mean_loss": entry["loss"]} | entry for entry in entries if entry["step"]]
    validated = [entry for entry in entries if "val_loss" in entry]
    tokens, means = _curve(trained, "mean_loss")
    if not tokens:
        return None
    figure, (axes,) = _figure(1)
    axes.plot(tokens, means, color="0.55", linewidth=1, label="train")
    if any(entry.get("max_loss") not in (None, entry["mean_loss"]) for entry in trained):
        worst = _curve(trained, "max_loss")
        axes.plot(*worst, color="tab:red", alpha=0.4, linewidth=0.8, label="train, worst step")
    if validated:
        axes.plot(*_curve(validated, "val_loss"), marker="o", markersize=4, label="validation")
        for source in validated[-1].get("source_val_loss", {}):
            points = [entry | entry.get("source_val_loss", {}) for entry in validated]
            label = _literal(f"validation, {source}")
            axes.plot(*_curve(points, source), linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="tokens", ylabel="loss (nats per token)", xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    axes.legend(frameon=False)
    return _png(figure)


def plot_comparison(texts: dict[str, dict[str, Entries]]) -> bytes:
    """For each validation text, plot every run's `score` against bytes and against seconds."""
    shown = list(texts.items())[:_MOST_ROWS]
    figure, panels = _figure(2, len(shown))
    for (label, runs), by_text, by_time in zip(shown, panels[::2], panels[1::2], strict=True):
        names = []
        for number, (name, entries) in enumerate(runs.items()):
            style = {
                "color": f"C{number % 10}",
                "marker": "os^D"[number // 10 % 4],
                "markersize": 3,
            }
            if entries:
                by_text.plot(*_curve(entries, "score", "bytes"), **style)
                by_time.plot(*_curve(entries, "score", "seconds"), **style)
                names.append(_literal(name))
        by_text.set(xlabel="text trained on", ylabel=_literal(label), xlim=(0, None))
        by_text.xaxis.set_major_formatter(lambda size, _: byte_size(size))
        by_time.set(xlabel="seconds in training steps", xlim=(0, None))
        by_time.xaxis.set_major_formatter("{x:,g}")
        by_time.legend(by_time.lines, names, frameon=False)
    return _png(figure)


def _figure(columns: int, rows: int = 1) -> tuple[Any, list[Any]]:
    usual = os.path.expanduser("~/.cache/matplotlib")
    if "matplotlib" not in sys.modules and (folder := library_cache("matplotlib", usual)) != usual:
        os.environ.setdefault("MPLCONFIGDIR", folder)  # or it warns, and lists the fonts each time
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 4 * columns, 1 + 3 * rows), dpi=120, layout="constrained")
    for axes in figure.subplots(rows, columns, sharey="row", squeeze=False).flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, figure.axes


def _curve(entries: Entries, name: str, over: str = "tokens") -> tuple[list[float], list[float]]:
    points = [entry for entry in entries if entry.get(name) is not None and over in entry]
    return [entry[over] for entry in points], [entry[name] for entry in points]


def _literal(label: str) -> str:
    """Keep matplotlib from reading a label as a formula."""
    return label.replace("$", r"\$")


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
