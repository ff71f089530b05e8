"""A sequence classifier of transformers, as a scorer. Only its workers load the library."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.score.scorers.labels import chosen_label, meaning_of
from shardmill.ops.score.scorers.model import CONFIG_FILE, Model, ModelScorer
from shardmill.tokenizer.loading.lookup import parse_json

if TYPE_CHECKING:
    from shardmill.model.hf.sequence_classifier import SequenceClassifier

_WORKERS_PER_GPU = 4


class TransformersScorer(ModelScorer):
    task_tokens = 1 << 15

    def __init__(self, model: Model) -> None:
        config = parse_json(model.path(CONFIG_FILE).read_bytes(), f"{model.given}/{CONFIG_FILE}")
        if "ForSequenceClassification" not in str(config.get("architectures")):
            raise ShardmillError(
                f"{model.given} has no trained head that classifies texts: its class is "
                f"{config.get('architectures')!r:.100}. Give a ForSequenceClassification model"
            )
        self._labels = _labels_in(config)
        self._is_regression = len(self._labels) == 1 or config.get("problem_type") == "regression"
        self._is_multi_label = config.get("problem_type") == "multi_label_classification"
        if len(self._labels) == 1 and model.label is None:
            self._chosen: int | None = 0
        else:
            self._chosen = chosen_label(model, self._labels)

        if not self._is_regression:
            meaning = meaning_of(self._labels, self._chosen)
        elif self._chosen is None:
            raise ShardmillError(
                f"{model.given} predicts several numbers ({', '.join(self._labels):.300}). Name "
                f"one, as in {model.given}:{self._labels[0]:.100}"
            )
        else:
            meaning = "the predicted number"
        super().__init__(model, meaning, str(self._chosen))

    @cached_property
    def _classifier(self) -> "SequenceClassifier":
        from shardmill.model.hf.sequence_classifier import SequenceClassifier

        folder = self.checked_path().parent
        try:
            return SequenceClassifier(folder)
        except ShardmillError as error:
            raise ShardmillError(f"cannot load {self.model.given}: {error}") from None

    def score(self, texts: Texts) -> pa.Array:
        values = [self._value(self._classifier.logits(text)) for text in texts.strings()]
        kind = pa.string() if self._chosen is None else pa.float64()
        return pa.array(values, kind, from_pandas=True)

    def most_workers(self) -> int:
        from shardmill.model.hf.sequence_classifier import count_gpus

        room = super().most_workers()
        return min(room, _WORKERS_PER_GPU * count_gpus() or room)

    def _value(self, logits: np.ndarray | None) -> float | str | None:
        if logits is None:
            return None
        if self._chosen is None:
            return self._labels[logits.argmax()]
        logit = logits[self._chosen]
        if self._is_regression:
            return logit
        rivals = [logit, 0] if self._is_multi_label else logits  # a sigmoid, or a softmax
        return np.exp(logit - np.logaddexp.reduce(rivals))


def _labels_in(config: dict[str, Any]) -> list[str]:
    """Return the names of a model's outputs. A config leaves out those of a plain pair."""
    names = config.get("id2label")
    if not isinstance(names, dict):
        return ["LABEL_0"] if config.get("num_labels") == 1 else ["LABEL_0", "LABEL_1"]
    return [str(names.get(str(number))) for number in range(len(names))]
