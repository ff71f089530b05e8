"""The stages of curation, and the table that lists them in the order in which they run.

A `Stage` (base.py) removes documents for reasons that it names. A `Rule` (rule.py) is a stage that
judges each document by itself, and takes only a few lines to write. The other stages compare
documents with each other or with test sets, in several passes.

A stage's flags and keywords are the fields of its options class. `curate --help` imports that
class, so its module must not import NumPy. A rule keeps it in its own file. The stages that need
NumPy have theirs in options.py.
"""

from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, NamedTuple

from shardmill.options import Options


class StageSpec(NamedTuple):
    """Names a stage and its options, each as "module:Class" in this folder."""

    stage: str
    options: str = ""

    def stage_type(self) -> Any:
        return resolve_name(f"{__name__}.{self.stage}")

    def options_type(self) -> type[Options]:
        return resolve_name(f"{__name__}.{self.options}") if self.options else Options

    def own_options(self, options: Options) -> Options:
        """Pick this stage's options out of all of curate's."""
        kind = self.options_type()
        return kind(**{field.name: getattr(options, field.name) for field in fields(kind)})


STAGES = (
    StageSpec("fragments:Fragments"),
    StageSpec("condition:Condition", "options:ConditionOptions"),
    StageSpec("lengths:Lengths", "lengths:LengthOptions"),
    StageSpec("python_filter:Filter", "options:FilterOptions"),
    StageSpec("web:WebRules", "web:WebRuleOptions"),
    StageSpec("exact:ExactCopies", "options:DedupOptions"),
    StageSpec("near:NearCopies", "options:DedupOptions"),
    StageSpec("contamination:Contamination", "options:ContaminationOptions"),
    StageSpec("top:Top", "options:TopOptions"),
    StageSpec("spans:RepeatedSpans", "options:SpanOptions"),
    StageSpec("sampling:Sample", "options:SampleOptions"),
)
