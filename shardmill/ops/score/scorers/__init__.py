"""A scorer gives each text of a batch a value: a number, a label, true or false, or none.

Each kind is one file with a subclass of `Scorer` (base.py), and `load_scorer` chooses among them.
"""

from typing import Any

from shardmill.errors import ShardmillError
from shardmill.ops.score.options import LANGUAGE
from shardmill.ops.score.scorers.base import Scorer
from shardmill.ops.score.scorers.function import FunctionScorer
from shardmill.ops.score.scorers.language import LanguageScorer


def load_scorer(column: str, given: Any) -> Scorer:
    """Return the scorer that the user gave for a column, or say why it cannot be used."""
    if callable(given):
        return FunctionScorer(column, given)
    if given == LANGUAGE:
        return LanguageScorer()
    raise ShardmillError(f"{given} is no scorer")
