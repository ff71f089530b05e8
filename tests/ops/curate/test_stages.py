"""A new rule takes one file, and one row in the table of stages."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import shardmill
import shardmill.ops.curate as package
from shardmill.ops.curate import stages
from tests.commands import contents, manifest, refused, run
from tests.curating import dataset, removed, texts

DIGITS = '''
"""Remove documents that are largely digits."""

from dataclasses import dataclass

from shardmill.ops.curate.stages.rule import Documents, Removals, Rule
from shardmill.options import Options, option


@dataclass(frozen=True)
class DigitOptions(Options):
    max_digit_share: float | None = option(
        None, "remove documents with a larger share of digits", group="removing", at_most=1
    )


class Digits(Rule):
    reasons = ("only digits", "too many digits")

    def judge(self, documents: Documents) -> Removals:
        texts, limit = documents.texts, self.options.max_digit_share
        return {
            "only digits": [text.isdigit() for text in texts],
            "too many digits": [sum(map(str.isdigit, text)) > limit * len(text) for text in texts],
        }
'''
CURATE = ["shardmill", "curate", "in", "--out", "out"]


@pytest.fixture
def add_the_rule(tmp_path, monkeypatch):
    def add():
        (tmp_path / "rules").mkdir()
        (tmp_path / "rules/digits.py").write_text(DIGITS)
        monkeypatch.setattr(stages, "__path__", [*stages.__path__, str(tmp_path / "rules")])
        row = stages.StageSpec("digits:Digits", "digits:DigitOptions")
        monkeypatch.setattr(stages, "STAGES", (*stages.STAGES[:3], row, *stages.STAGES[3:]))
        importlib.import_module("shardmill.ops.curate.curate")
        for name in ("options", "curate"):  # they read the table when they are imported
            monkeypatch.delitem(sys.modules, f"shardmill.ops.curate.{name}")
            monkeypatch.delattr(package, name)

    dataset("in", ["plain", "a1234", "2024", "page 7", "plain", "9"], ["1234"])
    return add


def test_a_rule_gets_a_flag_a_keyword_counts_reports_and_examples(add_the_rule):
    add_the_rule()
    assert "--max-digit-share X" in run("shardmill", "curate", "--help").out
    assert "--max-digit-share: '2' is not" in refused(*CURATE, "--max-digit-share", 2)
    flags = ["--min-doc-tokens", 3, "--dedup", "exact", "--max-digit-share"]
    dry = run(*CURATE, *flags, 0.5, "--dry-run").out
    assert re.search(r"too many digits\n  goes +in, train document 1: 'a1234'", dry)

    assert "removed 1 too many digits (14.3%), 6 tokens" in run(*CURATE, *flags, 0.5).out
    assert (texts("out"), texts("out", "val")) == (["plain", "page 7"], ["1234"])
    reasons = ["too many digits", "only digits", "exact duplicate", "too short"]
    assert [line["reason"] for line in removed("out")] == reasons
    assert manifest(Path("out"))["counts"]["removed"] == dict.fromkeys(reasons, 1)
    assert "--max-digit-share was 0.5, not 0.1" in refused(*CURATE, *flags, 0.1)

    shardmill.curate("in", "called", min_doc_tokens=3, dedup="exact", max_digit_share=0.5)
    assert contents(Path("called")) == contents(Path("out"))


def test_a_rule_that_is_off_changes_no_byte(add_the_rule):
    shardmill.curate("in", "before", dedup="exact")
    add_the_rule()
    shardmill.curate("in", "after", dedup="exact")
    assert contents(Path("after")) == contents(Path("before"))
