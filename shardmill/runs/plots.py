"""Draws the losses of one run, and the scores of several runs or a study, as PNG images."""

import io
import os
import sys
from typing import Any

import numpy as np

from shardmill.console import byte_size, short
from shardmill.runs.verdicts import Verdict
from shardmill.storage.caches.home import library_cache

Entries = list[dict[str, Any]]  # lines of metrics.jsonl
Bundles = dict[str, list[Entries]]  # by name, a curve for each seed, whose points have a `score`

_MOST_ROWS = 8


def plot_losses(entries: Entries, title: str) -> bytes | None:
    """Plot the training and validation losses. Return None if there are none."""
    trained = [{"mean_loss": entry["loss"]} | entry for entry in entries if entry["step"]]
    validated = [entry for entry in entries if "val_loss" in entry]
    tokens, means = _curve(trained, "mean_loss")
    if not tokens:
        return None
    scored = [entry for entry in entries if "val_set_bpb" in entry]
    figure, (axes, *others) = _figure(2 if scored else 1, share_y=False)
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
    if scored:
        _draw_val_sets(others[0], scored)
    return _png(figure)


def _draw_val_sets(axes: Any, entries: Entries) -> None:
    """Draw each set's scores, as far back as they are of its latest text."""
    latest = entries[-1]["val_set_text"]
    for name, text in latest.items():
        own = [entry for entry in entries if entry["val_set_text"].get(name) == text]
        scores = [entry["val_set_bpb"][name] for entry in own]
        axes.plot([entry["tokens"] for entry in own], scores, marker="o", markersize=4)
    axes.set(xlabel="tokens", ylabel="bits per byte", title="held-out sets", xlim=(0, None))
    axes.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    axes.legend(axes.lines, list(map(_literal, latest)), frameon=False)


def plot_comparison(texts: dict[str, Bundles]) -> bytes:
    """For each validation text, plot the `score` against bytes and against seconds."""
    shown = list(texts.items())[:_MOST_ROWS]
    figure, panels = _figure(2, len(shown))
    for (label, bundles), by_text, by_time in zip(shown, panels[::2], panels[1::2], strict=True):
        _draw_bundles(by_text, bundles, "bytes")
        by_text.set(xlabel="text trained on", ylabel=_literal(label), xlim=(0, None))
        by_text.xaxis.set_major_formatter(lambda size, _: byte_size(size))
        names = _draw_bundles(by_time, bundles, "seconds")
        by_time.set(xlabel="seconds in training steps", xlim=(0, None))
        by_time.xaxis.set_major_formatter("{x:,g}")
        by_time.legend(by_time.lines, names, frameon=False)
    return _png(figure)


def plot_study(curves: dict[str, Bundles], verdicts: dict[str, dict[str, Verdict]]) -> bytes:
    """For each set, plot the arms' scores over time, and their final differences from the first."""
    figure, panels = _figure(2, len(curves), share_y=False)
    for (name, arms), over_time, final in zip(
        curves.items(), panels[::2], panels[1::2], strict=True
    ):
        labels = _draw_bundles(over_time, arms, "tokens")
        over_time.set(xlabel="tokens", ylabel=_literal(f"{name}, bits per byte"), xlim=(0, None))
        over_time.set_title("mean and range of the seeds", fontsize="medium")
        over_time.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
        over_time.legend(over_time.lines, labels, frameon=False)

        final.axvline(0, color="C0", linewidth=1)
        for number, (difference, interval, _) in enumerate(verdicts[name].values()):
            final.plot(difference, number, **_style(number) | {"markersize": 6})
            if interval:
                final.plot(
                    interval,
                    [number] * 2,
                    color=_style(number)["color"],
                    linewidth=8,
                    alpha=0.3,
                    solid_capstyle="butt",
                )
        words = [
            _literal(f"{arm}\n{own.verdict or 'baseline'}") for arm, own in verdicts[name].items()
        ]
        final.set_yticks(range(len(words)), words)
        final.set(xlabel="bits per byte; left is better", ylim=(len(words) - 0.5, -0.5))
        final.set_title("final difference, with its 95% interval", fontsize="medium")
        final.locator_params(axis="x", nbins=5)
    return _png(figure)


def _draw_bundles(axes: Any, bundles: Bundles, over: str) -> list[str]:
    """Draw each bundle's mean as a line, and its range as a band. Return the lines' names.

    Only the points that all its seeds have are drawn, so that each is a mean of the same runs.
    """
    names = []
    for number, (name, seeds) in enumerate(bundles.items()):
        by_tokens = [{entry["tokens"]: entry for entry in own if over in entry} for own in seeds]
        shared = sorted(set.intersection(*map(set, by_tokens)))
        if not shared:
            continue
        places = np.mean([[own[tokens][over] for tokens in shared] for own in by_tokens], axis=0)
        scores = np.array([[own[tokens]["score"] for tokens in shared] for own in by_tokens])
        style = _style(number)
        axes.plot(places, scores.mean(axis=0), **style)
        low, high = scores.min(axis=0), scores.max(axis=0)
        axes.fill_between(places, low, high, color=style["color"], alpha=0.25, linewidth=0)
        names.append(_literal(name))
    return names


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": "os^D"[number // 10 % 4], "markersize": 3}


def _figure(columns: int, rows: int = 1, share_y: bool = True) -> tuple[Any, list[Any]]:
    usual = os.path.expanduser("~/.cache/matplotlib")
    if "matplotlib" not in sys.modules and (folder := library_cache("matplotlib", usual)) != usual:
        os.environ.setdefault("MPLCONFIGDIR", folder)  # or it warns, and lists the fonts each time
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 4 * columns, 1 + 3 * rows), dpi=120, layout="constrained")
    for axes in figure.subplots(
        rows, columns, sharey="row" if share_y else False, squeeze=False
    ).flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, figure.axes


def _curve(entries: Entries, name: str) -> tuple[list[float], list[float]]:
    points = [entry for entry in entries if entry.get(name) is not None]
    return [entry["tokens"] for entry in points], [entry[name] for entry in points]


def _literal(label: str) -> str:
    """Keep matplotlib from reading a label as a formula."""
    return label.replace("$", r"\$")


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
