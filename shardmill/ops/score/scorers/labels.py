"""Decides which label's probability is a classifier's score."""

from collections.abc import Sequence

from shardmill.console import printable
from shardmill.errors import ShardmillError
from shardmill.ops.score.scorers.model import Model

# Of two labels, a high score plainly stands for one of these.
_GOOD = ("hq", "good", "high", "high_quality", "positive", "pos", "yes", "true", "keep")
_ONE_AND_ZERO = (("1", "0"), ("label_1", "label_0"))  # the second pair is transformers'


def bare(label: str) -> str:
    """Return a label without fastText's prefix."""
    return label.removeprefix("__label__")


def chosen_label(model: Model, labels: Sequence[str]) -> int | None:
    """Return the number of the label to score, or None to give each text's likeliest label."""
    names = list(map(bare, labels))
    listed = printable(", ".join(names), keep="")
    if model.label is not None:
        if bare(model.label) not in names:
            raise ShardmillError(
                f"{model.given} has no label {model.label!r}. It has {listed:.300}"
            )
        return names.index(bare(model.label))
    if len(names) != 2:
        return None
    spelled = [name.lower().replace("-", "_").replace(" ", "_") for name in names]
    ones = [one for one, zero in _ONE_AND_ZERO if zero in spelled]
    for plain in ([model.column.lower()], _GOOD, ones):
        found = [number for number, name in enumerate(spelled) if name in plain]
        if len(found) == 1:
            return found[0]
    raise ShardmillError(
        f"{model.given} has two labels: {listed:.300}. Name the one whose probability is the "
        f"score, as in {model.given}:{printable(names[0], keep=''):.100}"
    )


def meaning_of(labels: Sequence[str], chosen: int | None) -> str:
    if chosen is None:
        return f"the likeliest of {len(labels):,} labels"
    return f"the probability of {bare(labels[chosen])!r:.100}"
