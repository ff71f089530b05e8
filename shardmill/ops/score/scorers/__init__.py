"""A scorer gives each text of a batch a value: a number, a label, true or false, or none.

Each kind is one file with a subclass of `Scorer` (base.py), and `load_scorer` chooses among them.
Those that have a model share model.py, which finds its files, and labels.py, which says what
label's probability is the score.
"""

from dataclasses import replace
from typing import Any

from shardmill.ops.classifier.model import is_classifier
from shardmill.ops.score.options import LANGUAGE
from shardmill.ops.score.scorers.base import Scorer
from shardmill.ops.score.scorers.classifier import ClassifierScorer
from shardmill.ops.score.scorers.fasttext import FastTextScorer
from shardmill.ops.score.scorers.function import FunctionScorer
from shardmill.ops.score.scorers.language import LanguageScorer
from shardmill.ops.score.scorers.model import CONFIG_FILE, find_model
from shardmill.ops.score.scorers.transformers import TransformersScorer


def load_scorer(column: str, given: Any) -> Scorer:
    """Return the scorer that the user gave for a column, or say why it cannot be used."""
    if callable(given):
        return FunctionScorer(column, given)
    if given == LANGUAGE:
        return LanguageScorer()
    model = replace(find_model(given), column=column)
    if CONFIG_FILE in model.files and len(model.files) > 1:
        return TransformersScorer(model)
    if is_classifier(model.path()):
        return ClassifierScorer(model)
    return FastTextScorer(model)
