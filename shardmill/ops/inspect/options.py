"""The options of info, show, search and verify."""

import re
from dataclasses import dataclass
from typing import Any

from shardmill.checks import as_path_or_dataset, as_run, as_text, wrong_value
from shardmill.errors import SettingError, named
from shardmill.option_groups import WORKERS_HELP, ShardOptions
from shardmill.options import argument, option

_PATH_HELP = "a dataset, or one shard"


def as_datasets(setting: str, value: Any) -> Any:
    """Return a path or a `Dataset`, or a list of them."""
    if isinstance(value, list | tuple):
        return [as_path_or_dataset(setting, each) for each in value]
    return as_path_or_dataset(setting, value)


def as_documents(setting: str, value: Any) -> int | slice:
    """Return a document's number, or a range of numbers from text such as "10:20"."""
    match = re.fullmatch(r"\s*([-+]?\d+)\s*|(-?\d+)?:(-?\d+)?", str(value))
    if not match:
        raise wrong_value(setting, value, "a number, or text such as '10:20'")
    number, start, stop = (None if group is None else int(group) for group in match.groups())
    return slice(start, stop) if number is None else number


def as_phrase(setting: str, value: Any) -> str:
    has_surrogates = re.search("[\ud800-\udfff]", as_text(setting, value))
    if not value or has_surrogates:
        problem = "is empty, or is not UTF-8: give a phrase to look for"
        raise SettingError(f"{named(setting)} {problem}", setting)
    return value


@dataclass(frozen=True)
class InfoOptions(ShardOptions):
    """Print a dataset's format, vocabulary, counts and document lengths."""

    path: Any = argument(
        f"{_PATH_HELP}. Several are shown side by side",
        several="words",
        check=as_datasets,
        from_flag=lambda paths: paths[0] if len(paths) == 1 else paths,
    )
    json: bool = option(False, "print a JSON object, or a list of several", only="command")


@dataclass(frozen=True)
class ShowOptions(ShardOptions):
    """Print documents as text, with their origins and columns.

    [[ ]] marks what a chat model learns, and [- -] what curate cut.
    """

    path: Any = argument(_PATH_HELP, check=as_path_or_dataset)
    doc: int | slice | None = option(
        None,
        "a document's number, where 0 is the first (the default) and -1 the last; "
        "or a range A:B, which leaves out B",
        metavar="N",
        check=as_documents,
    )
    sample: int | None = option(None, "pick N documents at random, from all or from that range")
    seed: int | None = option(None, "the same seed picks the same sample", allow_zero=True)
    split: str | None = option(None, "train (the default) or val")
    tokens: bool = option(False, "mark where each token ends")
    removed: str | None = option(
        None,
        "quote ten of the documents that curate removed or edited for this reason or rule, "
        "or those among them that --doc and --sample choose",
        metavar="REASON",
    )

    def check_conflicts(self) -> None:
        if self.seed is not None and self.sample is None:
            raise SettingError(f"{named('seed')} goes with {named('sample')}", "seed")
        for setting in ("split", "tokens"):
            if self.removed is not None and getattr(self, setting):
                raise SettingError(f"{named(setting)} does not go with {named('removed')}", setting)


@dataclass(frozen=True)
class SearchOptions(ShardOptions):
    """Find a phrase in shards, and the steps at which a run trained on it."""

    path: Any = argument(_PATH_HELP, check=as_path_or_dataset)
    text: str = argument("the phrase, wherever its tokens begin and end", check=as_phrase)
    ignore_case: bool = option(False, "let any letter be upper or lower case")
    run: str | None = option(
        None, "also give the steps at which this run trained on each hit", check=as_run
    )
    workers: int | None = option(None, WORKERS_HELP)
    json: bool = option(False, "print a JSON object for each hit, one to a line", only="command")


@dataclass(frozen=True)
class VerifyOptions(ShardOptions):
    """Check a dataset's sizes, headers, checksums, ids and index, and name what is damaged."""

    path: Any = argument(_PATH_HELP, check=as_path_or_dataset)
    upgrade: bool = option(False, "then add block checksums in place, if the dataset has none")
