"""A supervised fastText model, as a scorer. Its values are those of the library's `predict`."""

import importlib.util
from functools import cached_property
from typing import Any

import pyarrow as pa

from shardmill.errors import missing_extra
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.score.scorers.base import BatchFailed
from shardmill.ops.score.scorers.fasttext_file import read_labels
from shardmill.ops.score.scorers.labels import bare, chosen_label, meaning_of
from shardmill.ops.score.scorers.model import Model, ModelScorer


class FastTextScorer(ModelScorer):
    def __init__(self, model: Model) -> None:
        labels = read_labels(model.path(), model.given)
        chosen = chosen_label(model, labels)
        if importlib.util.find_spec("fasttext") is None:
            raise missing_extra(model.given, "fasttext")
        self._label = None if chosen is None else labels[chosen]
        super().__init__(model, meaning_of(labels, chosen), self._label or "")

    @cached_property
    def _fasttext(self) -> Any:
        import fasttext

        return fasttext.load_model(str(self.checked_path()))

    def score(self, texts: Texts) -> pa.Array:
        try:
            values = list(map(self._value, texts.strings()))
        except RuntimeError as error:  # as when a weight is NaN
            raise BatchFailed(f"{self.model.given} is damaged ({error})") from None
        return pa.array(values, pa.float64() if self._label else pa.string())

    def _value(self, text: str) -> float | str | None:
        line, count = text.replace("\n", " "), -1 if self._label else 1
        labels, probabilities = self._fasttext.predict(line, count, on_unicode_error="replace")
        if not labels:  # the model knows nothing in this text
            return None
        if self._label is None:
            return bare(labels[0])
        # A hierarchical softmax leaves out the labels that it finds very unlikely.
        return probabilities[labels.index(self._label)] if self._label in labels else 0.0
