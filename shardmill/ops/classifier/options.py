"""The options of `shardmill fit-classifier` and `shardmill.fit_classifier`."""

from dataclasses import dataclass
from typing import Any

from shardmill.checks import as_path
from shardmill.ops.prepare.options import PathList
from shardmill.option_groups import FittingOptions
from shardmill.options import REQUIRED, option

_SOURCES: dict[str, Any] = {"metavar": "SRC", "several": "words", "from_flag": PathList}


@dataclass(frozen=True)
class FitClassifierOptions(FittingOptions):
    """Fit a classifier that tells good texts from bad ones, and print its held-out AUC.

    It is a linear model of words and pairs of words. `shardmill score` scores documents with it.
    """

    usage = "--good SRC... --bad SRC... --out FILE [options]"
    examples = (
        "shardmill fit-classifier --good wiki.jsonl --bad shards/web --out quality.model",
        "shardmill score shards/web quality=quality.model",
    )

    good: Any = option(
        REQUIRED,
        "the text to score high: any files that prep reads, or token shards. Val and test data "
        "are left out",
        by_position=True,
        **_SOURCES,
    )
    bad: Any = option(
        REQUIRED,
        "the text to score low, such as a whole crawl. A large side is sampled",
        by_position=True,
        **_SOURCES,
    )
    out: str = option(
        REQUIRED, "the classifier's file to write", by_position=True, metavar="FILE", check=as_path
    )
    json: bool = option(False, "print the summary as a JSON object", only="command")
