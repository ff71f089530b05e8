"""Clean English web pages by Gopher's, C4's and FineWeb's rules. ../web/ has their measures."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from shardmill.checks import as_number, wrong_value
from shardmill.console import say
from shardmill.errors import SettingError, named
from shardmill.ops.curate.stages.rule import Documents, Measured, Removals, Rule
from shardmill.ops.curate.web.rules import C4, EDITS, GROUPS, RULES, Limits, WebRule
from shardmill.options import Options, option

if TYPE_CHECKING:
    import numpy as np

    from shardmill.ops.curate.corpus import Corpus
    from shardmill.ops.curate.pipeline import Pipeline
    from shardmill.ops.curate.workspace import Block

_Group = Literal["web", "gopher-repetition", "gopher-quality", "c4", "fineweb"]
_OFF = "off"
_NEARLY_ALL = 0.8  # of a source's documents
_BY_REASON = {rule.reason: rule for rule in RULES.values() if rule.reason != EDITS}


def _as_thresholds(setting: str, given: Any) -> dict[str, float | str]:
    """Return each rule's new limit or _OFF, from a dict or from words such as "min_words=20"."""
    items = [given] if isinstance(given, str) else given
    if isinstance(items, Mapping):
        pairs = list(items.items())
    elif isinstance(items, list | tuple) and all("=" in str(item) for item in items):
        pairs = [tuple(str(item).split("=", 1)) for item in items]
    else:
        raise wrong_value(setting, given, "NAME=VALUE, such as min_words=20 or min_words=off")
    thresholds: dict[str, float | str] = {}
    for name, value in pairs:
        rule = _rule_named(setting, str(name))
        limit = _as_limit(setting, rule, value)
        if thresholds.setdefault(rule.name, limit) != limit:
            raise SettingError(f"{named(setting)} gives {rule.name} two values", setting)
    return thresholds


def _rule_named(setting: str, name: str) -> WebRule:
    if rule := RULES.get(name.replace("-", "_")):
        return rule
    close = difflib.get_close_matches(name, RULES)
    advice = f"Did you mean {' or '.join(close)}?" if close else f"They are {', '.join(RULES)}"
    raise SettingError(f"{wrong_value(setting, name, 'a rule')}. {advice}", setting)


def _as_limit(setting: str, rule: WebRule, value: Any) -> float | str:
    if value is None or (isinstance(value, str) and value == _OFF):
        return _OFF
    is_fraction = isinstance(rule.limit, float)
    try:
        limit = as_number(setting, value, allow_zero=True, at_most=1 if is_fraction else 1e15)
    except SettingError:
        expected = "a fraction from 0 to 1" if is_fraction else "a number of 0 or more"
        raise wrong_value(setting, value, f"a limit for {rule.name}: {expected}, or off") from None
    return int(limit) if limit.is_integer() else limit


@dataclass(frozen=True)
class WebRuleOptions(Options):
    rules: tuple[_Group, ...] | None = option(
        None,
        "remove documents that do not read as English prose; code and other languages fail too. "
        f"web is FineWeb's pipeline, which is all of these groups: {', '.join(GROUPS)}. "
        "c4 also cuts lines and citations out of the documents that stay",
        group="removing",
        metavar="GROUP",
    )
    thresholds: Any = option(
        None,
        "change the limits of some rules, or turn them off, as in min_words=20 min_stop_words=off. "
        "removed.jsonl names each document's rule",
        group="removing",
        metavar="NAME=VALUE",
        several="words",
        check=_as_thresholds,
    )

    def check_conflicts(self) -> None:
        for name in self.thresholds or ():
            if (group := RULES[name].group) not in self.groups:
                problem = f"{named('thresholds')} sets {name}, whose group is not on"
                raise SettingError(f"{problem}: add {group} to {named('rules')}", "thresholds")

    @property
    def groups(self) -> list[str]:
        """The groups that are on, in the order in which they run."""
        return [group for group in GROUPS if {group, "web"} & set(self.rules or ())]

    @property
    def changed(self) -> dict[str, float | str]:
        """The thresholds that differ from the table's, in its order."""
        given = self.thresholds or {}
        return {
            rule.name: given[rule.name]
            for rule in RULES.values()
            if given.get(rule.name, rule.limit) != rule.limit
        }

    @property
    def limits(self) -> Limits:
        usual = {rule.name: rule.limit for rule in RULES.values() if rule.group in self.groups}
        limits = usual | self.changed
        return {name: limit for name, limit in limits.items() if not isinstance(limit, str)}


class WebRules(Rule):
    reasons = tuple(_BY_REASON)
    kernel_file = "counting"

    def __init__(self, options: WebRuleOptions, corpus: "Corpus") -> None:
        self.groups, self.limits, self.is_on = options.groups, options.limits, bool(options.groups)
        if self.is_on:
            changed = [f"{name}={limit}" for name, limit in options.changed.items()]
            self.settings = {"rules": self.groups, "thresholds": changed or None}
        if C4 in self.groups:
            self.edit_reason = "boilerplate lines and citations"

    def run(self, pipeline: "Pipeline") -> None:
        """Name any source that loses nearly everything, which a mix's totals would hide."""
        sources = pipeline.workspace.corpus.sources
        groups = list(map(pipeline.workspace.train_blocks_of, range(len(sources))))
        before = list(map(pipeline.kept_documents, groups))
        super().run(pipeline)
        for shards, blocks, judged in zip(sources, groups, before, strict=True):
            if (removed := judged - pipeline.kept_documents(blocks)) > _NEARLY_ALL * judged:
                say(
                    f"{named('rules')} removed {removed:,} of {judged:,} documents of "
                    f"{shards.path}. The rules are for English prose: curate code or other "
                    "languages without them, and mix the results"
                )

    def judge(self, documents: Documents) -> Removals:
        from shardmill.ops.curate.web import measures  # so that the driver does not wait for numba

        groups, limits = self.groups, self.limits
        if documents.block.split.name == "val":
            # No rule may stop the edit of a val document, since a near copy might pass that rule.
            groups = [C4]
            limits = {name: limits[name] for name in limits if RULES[name].reason == EDITS}
        broken, values, edited = measures.judge(documents.utf8, groups, limits)
        documents.edit(self.edit_reason, edited)
        return {RULES[name].reason: Measured(flags, values) for name, flags in broken.items()}

    def details(self, block: "Block", rows: "np.ndarray") -> list[dict[str, Any]]:
        lines = []
        for verdict, value in rows[["verdict", "value"]].tolist():
            name = _BY_REASON[block.workspace.reasons[verdict]].name
            limit = self.limits[name]
            lines.append({"rule": name, "value": _rounded(value, limit), "limit": limit})
        return lines


def _rounded(value: float, limit: float) -> float:
    """Shorten a value, unless it would then seem to be within its limit."""
    if value.is_integer():
        return int(value)
    return round(value, 4) if abs(value - limit) > 1e-4 else value
