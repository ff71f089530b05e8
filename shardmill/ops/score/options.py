"""The options of `shardmill score` and `shardmill.score`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmill.checks import as_local_path, as_path_or_dataset, wrong_value
from shardmill.errors import SettingError
from shardmill.option_groups import JobOptions
from shardmill.options import argument, option

LANGUAGE = "language"

_WORDS_OF_CONDITIONS = ("and", "or", "not", "in", "is", "true", "false", "null", "none")


def as_scorers(setting: str, value: Any) -> dict[str, Any]:
    """Return each column's scorer by its name, from a dict or from words such as NAME=SCORER."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        words = value if isinstance(value, list | tuple) else [value]
        pairs = [_name_and_scorer(setting, word) for word in words]
    if not pairs:
        raise wrong_value(setting, value, "a dict of at least one name and its scorer")
    scorers = {}
    for name, scorer in pairs:
        is_word = isinstance(name, str) and re.fullmatch(r"[^\W\d]\w*", name)
        if not is_word or name.lower() in _WORDS_OF_CONDITIONS:
            expected = "a name that curate's conditions can use, such as quality or edu_2"
            raise wrong_value(setting, name, expected)
        if name in scorers:
            raise SettingError(f"the column {name} is given twice: use two names", setting)
        if not callable(scorer) and not (isinstance(scorer, str | os.PathLike) and scorer):
            raise wrong_value(setting, scorer, "language, a model or a function")
        scorers[name] = scorer if callable(scorer) else as_local_path(setting, scorer)
    return scorers


def _name_and_scorer(setting: str, word: Any) -> tuple[str, str]:
    if word == LANGUAGE:
        return LANGUAGE, LANGUAGE
    if not isinstance(word, str) or "=" not in word:
        raise wrong_value(setting, word, "a name with its scorer, such as quality=quality.model")
    name, _, scorer = word.partition("=")
    return name, scorer


@dataclass(frozen=True)
class ScoreOptions(JobOptions):
    """Add a column to every document of val and train, in place. No shard changes.

    curate then chooses documents by it, with --where or --top. After an interruption, the same
    command resumes.
    """

    usage = "DATA NAME=SCORER... [options]"
    examples = (
        "shardmill score shards/web lang=language quality=quality.model",
        "shardmill score shards/web edu=HuggingFaceFW/fineweb-edu-classifier",
        "shardmill score shards/web english=lid.176.ftz:en",
    )

    path: Any = argument("a dataset", metavar="DATA", check=as_path_or_dataset)
    scorers: Any = argument(
        "each new column's name, and its scorer: language, a file from fit-classifier, or a "
        "fastText or transformers classifier by its path or Hub name. MODEL:LABEL gives the "
        "probability of that label",
        metavar="NAME=SCORER",
        several="words",
        check=as_scorers,
    )
    tokenizer: Any = option(None, "the dataset's vocabulary, if it does not name one")
    json: bool = option(False, "print a JSON object", only="command")
    overwrite: bool = option(False, "replace a column of the same name", group="running")
