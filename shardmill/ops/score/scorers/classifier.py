"""A file from `fit-classifier`, as a scorer. Its texts never become Python strings."""

from functools import cached_property

import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.ops.classifier.model import Classifier
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.score.scorers.model import Model, ModelScorer


class ClassifierScorer(ModelScorer):
    task_tokens = 1 << 22

    def __init__(self, model: Model) -> None:
        if model.label not in (None, "good"):
            raise ShardmillError(
                f"{model.given} always gives the probability of good: leave out :{model.label}"
            )
        super().__init__(model, "the probability of 'good'")

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier.load(self.checked_path())

    def score(self, texts: Texts) -> pa.Array:
        values = self._classifier.probabilities(texts)
        # `pa.array` would import pandas, which takes as long as scoring many megabytes.
        return pa.Array.from_buffers(pa.float64(), len(values), [None, pa.py_buffer(values)])
