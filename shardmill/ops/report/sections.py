"""Gathers the facts of each section of a report."""

import re
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.calls import Facts
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.examples.curated import Curated
from shardmill.ops.examples.examples import EXAMPLES_OF_A_REASON, Example, spread
from shardmill.ops.report.distributions import Distribution, Series, distribution
from shardmill.ops.report.sample import Sample, pick
from shardmill.ops.score.options import LANGUAGE
from shardmill.ops.score.scorers.language import LanguageScorer
from shardmill.shards.open import OpenedShards
from shardmill.storage.folder import shown

_DOCUMENTS_IDENTIFIED = 1000
_EXAMPLE_CHARACTERS = 480
_LANGUAGE_NAME = re.compile(r"(?i)(.*\.)?lang(uage)?")
_URL_NAME = re.compile(r"(?i)(.*[._-])?ur[li]")
_HOST = re.compile(r"\s*(?:\w+://)?(?:[^/?#]*@)?(?:www\.)?(\[[^\]]*\]|[^/:?#\s]+)")


@dataclass(frozen=True)
class Reason(Facts):
    name: str
    documents: int
    tokens: int  # that were removed, or cut
    examples: list[Example]


@dataclass(frozen=True)
class Removals(Facts):
    """What curate did to make one dataset."""

    sources: list[str]
    source_documents: int
    source_tokens: int
    condition: str | None  # of --where
    removed: list[Reason]  # in the order of the stages
    edited: list[Reason]
    problems: list[str]  # why some examples are missing


def lengths(samples: list[Sample]) -> Distribution | None:
    """Sort the documents by their tokens. The page takes its chart from `Info`, which is exact."""
    series = [Series(each, range(len(each)), each.lengths.tolist()) for each in samples]
    found = distribution("tokens", series)
    return found and replace(found, bins=[], percentiles=[each.info.lengths for each in samples])


def languages(samples: list[Sample]) -> Distribution | None:
    return distribution("language", list(map(_languages, samples)))


def domains(samples: list[Sample]) -> Distribution | None:
    return distribution("domain", list(map(_domains, samples)))


def columns(samples: list[Sample]) -> list[Distribution]:
    """Describe every column, except the one that `languages` describes."""
    names = (name for each in samples for name in each.column_entries if name != _language_in(each))
    found = (
        distribution(name, [_column(each, name) for each in samples])
        for name in dict.fromkeys(names)
    )
    return [each for each in found if each]


def removals(opened: OpenedShards, all_opened: list[OpenedShards]) -> Removals | None:
    curated = Curated(opened, [each.shards for each in all_opened if each is not opened])
    manifest, counts = opened.shards.manifest, curated.counts
    if manifest is None or "train_sources" not in counts:
        return None
    totals = curated.edited | curated.removed
    wanted = {reason: spread(total, EXAMPLES_OF_A_REASON) for reason, total in totals.items()}
    examples = list(curated.examples(wanted, _EXAMPLE_CHARACTERS))

    def reasons(documents: dict[str, int], tokens: dict[str, int]) -> list[Reason]:
        return [
            Reason(name, count, tokens[name], [each for each in examples if each.reason == name])
            for name, count in documents.items()
        ]

    return Removals(
        sources=[shown(source["path"]) for source in counts["train_sources"]],
        source_documents=counts["source_documents"],
        source_tokens=counts["source_tokens"],
        condition=manifest.settings.get("where"),
        removed=reasons(curated.removed, counts["removed_tokens"]),
        edited=reasons(curated.edited, counts.get("cut_tokens", {})),
        problems=curated.problems,
    )


def _column(sample: Sample, name: str) -> Series:
    if name not in sample.columns.column_names:
        return Series(sample)
    entry, source = sample.column_entries[name], "A field of the input."
    if "scorer" in entry:
        when = ", before curate edited some documents" if entry.get("before_edits") else ""
        source = f"Scored by {entry['scorer']['name']}{when}."
    return Series(sample, range(len(sample)), sample.columns[name].to_pylist(), source)


def _languages(sample: Sample) -> Series:
    """Read the languages from a column, or else identify those of some documents."""
    if name := _language_in(sample):
        return _column(sample, name)._replace(source=f"From the column {name}.")
    if not sample.has_text:
        return Series(sample)
    rows = pick(range(len(sample)), _DOCUMENTS_IDENTIFIED)
    found = LanguageScorer().score(Texts.join([text.encode() for text in sample.texts(rows)]))
    return Series(sample, rows, found.to_pylist(), "Identified by py3langid.")


def _language_in(sample: Sample) -> str | None:
    """Return the name of the column of languages. One that `score` made comes before a field."""
    names, entries = _text_columns(sample), sample.column_entries
    scored = [name for name in names if entries[name].get("scorer", {}).get("name") == LANGUAGE]
    return next(iter([*scored, *filter(_LANGUAGE_NAME.fullmatch, names)]), None)


def _domains(sample: Sample) -> Series:
    """Take the hosts from a column that is named as URLs are, or whose first value is one."""
    names = _text_columns(sample)
    by_value = [name for name in names if re.match("https?://", _first_value(sample, name))]
    if not (name := next(iter([*filter(_URL_NAME.fullmatch, names), *by_value]), None)):
        return Series(sample)
    urls = _column(sample, name)
    hosts = [
        found[1] if (found := _HOST.match((url or "").lower())) else None for url in urls.values
    ]
    return urls._replace(values=hosts, source=f"From the column {name}.")


def _first_value(sample: Sample, name: str) -> str:
    return sample.columns[name].drop_null()[0].as_py()


def _text_columns(sample: Sample) -> list[str]:
    """Return the names of the columns that hold any text."""
    table = sample.columns
    names = [field.name for field in table.schema if field.type == pa.string()]
    return [name for name in names if table[name].null_count < len(table)]
