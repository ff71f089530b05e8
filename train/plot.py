"""The loss plot of a run."""

import io
from pathlib import Path
from typing import Any

from shardmill.console import short
from shardmill.store.atomic import write_atomically


def plot_losses(entries: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    trained = [entry for entry in entries if entry["targets"]]
    validated = [entry for entry in entries if "val_loss" in entry]
    if not trained:
        return
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(*_curve(trained, "loss"), color="0.65", linewidth=1, label="train")
    if validated:
        axes.plot(*_curve(validated, "val_loss"), marker="o", markersize=4, label="validation")
        for source in validated[-1].get("source_val_loss", {}):
            points = [entry | entry.get("source_val_loss", {}) for entry in validated]
            label = f"validation, {source}".replace("$", r"\$")
            axes.plot(*_curve(points, source), linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="tokens", ylabel="loss (nats per token)", xlim=(0, None))
    axes.set_title(path.resolve().parent.name, parse_math=False)
    axes.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(path, image.getvalue())


def _curve(entries: list[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    points = [entry for entry in entries if name in entry]
    return [entry["tokens"] for entry in points], [entry[name] for entry in points]
