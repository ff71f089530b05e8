"""The options of the stages whose own files import NumPy, which `curate --help` must not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from shardmill.checks import as_function, as_number, wrong_value
from shardmill.errors import SettingError, named
from shardmill.option_groups import InputOptions, ShardOptions
from shardmill.options import Options, option

DEFAULT_SIMILARITY = 0.8
_SPAN_WORDS = 50


def as_shares(setting: str, value: Any) -> dict[str, float]:
    """Return each column's share, from a dict, or from one or more such as "quality:0.1"."""
    items = value.items() if isinstance(value, Mapping) else value
    shares: dict[str, float] = {}
    for item in items if isinstance(value, Mapping | list | tuple) and value else [value]:
        pair = item.rsplit(":", 1) if isinstance(item, str) else item
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
            raise wrong_value(setting, item, "a column with a share, such as quality:0.1")
        if pair[0] in shares:
            raise SettingError(f"{named(setting)} names {pair[0]!r} twice", setting)
        try:
            shares[pair[0]] = as_number(setting, pair[1], at_most=1)
        except SettingError:  # quote it whole, since a URL's secrets are not found in a part of it
            raise wrong_value(setting, item, "a column with a share above 0, up to 1") from None
    return shares


@dataclass(frozen=True)
class ConditionOptions(Options):
    where: str | None = option(
        None,
        """keep only the documents whose columns meet a condition, such as 'lang == "en"'""",
        group="removing",
        metavar="CONDITION",
    )


@dataclass(frozen=True)
class TopOptions(Options):
    top: dict[str, float] | None = option(
        None,
        "keep the documents with the highest values in a column, up to this share of the tokens "
        "that the filters and dedup leave, as in quality:0.1",
        group="removing",
        metavar="COLUMN:SHARE",
        several="repeats",
        check=as_shares,
    )


@dataclass(frozen=True)
class FilterOptions(Options):
    filter: Callable[[str], Any] | None = option(
        None,
        "gets each document's text, and returns whether to keep it",
        only="python",
        check=as_function,
    )


@dataclass(frozen=True)
class DedupOptions(Options):
    dedup: Literal["exact", "near"] | None = option(
        None,
        "remove exact copies of an earlier document or of one in val, or near copies too",
        group="removing",
    )
    similarity: float | None = option(
        None,
        "how alike near copies are at least, as the Jaccard index of their five-word shingles. "
        "Pages that share only a template are kept whatever their score "
        f"(default: {DEFAULT_SIMILARITY})",
        group="removing",
        metavar="J",
        at_most=1,
    )

    def check_conflicts(self) -> None:
        if self.similarity is not None and self.dedup != "near":
            message = f"{named('similarity')} goes with {named('dedup', 'near')}"
            raise SettingError(message, "similarity")


@dataclass(frozen=True)
class ContaminationOptions(InputOptions, ShardOptions):
    """A test set is a file, which the input options say how to read, or it is shards."""

    decontaminate: tuple[Any, ...] | None = option(
        None,
        "remove documents that quote an item of these test sets, which are shards or any files "
        "that prep reads. The input options say how to read those files",
        group="removing",
        metavar="TESTS",
    )

    def check_conflicts(self) -> None:
        if self.decontaminate == ():
            message = f"{named('decontaminate')} is empty: name the files of the test sets"
            raise SettingError(message, "decontaminate")
        for field in fields(InputOptions):
            is_given = field.default is None and getattr(self, field.name) is not None
            if is_given and self.decontaminate is None:
                raise SettingError(
                    f"{named(field.name)} says how to read the files of {named('decontaminate')}",
                    field.name,
                )


@dataclass(frozen=True)
class SpanOptions(Options):
    dedup_spans: int | None = option(
        None,
        f"cut every run of this many words or more ({_SPAN_WORDS} if no number is given) that "
        "occurred earlier or in val, and remove documents of which little is left",
        group="removing",
        metavar="WORDS",
        bare=_SPAN_WORDS,
        at_most=100_000,
    )


@dataclass(frozen=True)
class SampleOptions(Options):
    max_tokens: int | None = option(
        None, "keep a uniform sample of this many train tokens", group="output"
    )
    seed: int = option(
        0, "the seed of the sample and of the shuffle", group="output", allow_zero=True
    )
