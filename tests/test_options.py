"""One dataclass gives a command's flags, keywords, checks and help, and errors name settings."""

import inspect
import json
import pickle
from dataclasses import FrozenInstanceError, dataclass
from typing import Literal

import numpy as np
import pytest

from shardmill.calls import Facts, operation
from shardmill.checks import as_choice, as_count, as_number, as_path
from shardmill.cli import table
from shardmill.cli.table import Command
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.option_groups import JobOptions
from shardmill.options import argument, option
from tests.commands import refused, run


@dataclass(frozen=True)
class ToyOptions(JobOptions):
    """Play with some options."""

    path: str = argument("where to play", check=as_path)
    size: int = option(8, "how large")
    share: float | None = option(None, "100% is all", allow_zero=True, below=1)
    mode: Literal["fail", "skip"] = option("fail", "what to do")
    tags: tuple[str, ...] = option((), "some words")
    check_it: bool = option(True, "whether to look")
    source: str | None = option(None, "its origin", flag="--from")
    json: bool = option(False, "print JSON", only="command")


@dataclass(frozen=True)
class Played(Facts):
    size: int
    tags: list[str]
    share: float | None = None


@operation(ToyOptions)
def toy(options):
    """Play.

    >>> toy("here")
    """
    if options.mode == "skip":
        ways = named("size", 9), named("mode", "fail"), named("check_it", False), named("source")
        raise ShardmillError(f"{options.path}: give {', '.join(ways)}")
    return Played(options.size, list(options.tags), options.share)


def print_toy(played, options):
    print(json.dumps(played) if options.json else played.size)


@pytest.fixture(autouse=True)
def in_the_table(monkeypatch):
    for each in (ToyOptions, toy, print_toy):
        monkeypatch.setattr(table, each.__name__, each, raising=False)
    command = Command("play", "cli.table", "ToyOptions", "toy", "print_toy")
    monkeypatch.setitem(table.COMMANDS, "toy", command)


def test_a_call_returns_what_the_command_prints():
    printed = run("shardmill", "toy", "a", "--size", "2k", "--tags", "x", "--tags", "y", "--json")
    facts = toy("a", size="2k", tags=["x", "y"])
    assert json.loads(printed.out) == facts == {"size": 2000, "tags": ["x", "y"]}
    assert facts.size == 2000 and pickle.loads(pickle.dumps(facts)) == facts
    assert toy("a", tags="x", share=0, workers=None) == {"size": 8, "tags": ["x"], "share": 0}
    with pytest.raises(FrozenInstanceError):
        ToyOptions("a").size = 3


def test_help_and_the_signature_follow_the_fields():
    text = " ".join(run("shardmill", "toy", "--help").out.split())
    assert "usage: shardmill toy PATH [options] Play with some options." in text
    for line in ("--size N how large (default: 8)", "--mode fail|skip", "100% is", "--no-check-it"):
        assert line in text
    keywords = "path size share mode tags check_it source workers ray overwrite"
    assert list(inspect.signature(toy).parameters) == keywords.split()
    assert toy.__doc__.index("size: how large") < toy.__doc__.index(">>>")


def test_an_error_spells_settings_as_its_reader_does_and_leaves_the_users_text_alone():
    path = "notes --size 5"
    as_flags = "--size 9, --mode fail, --no-check-it, --from"
    assert refused("shardmill", "toy", path, "--mode", "skip") == f"error: {path}: give {as_flags}"
    with pytest.raises(ShardmillError) as raised:
        toy(path, mode="skip")
    assert str(raised.value) == f'{path}: give size=9, mode="fail", check_it=False, source'


@pytest.mark.parametrize(
    ("setting", "value"), [("size", 0), ("share", 1), ("mode", "x"), ("workers", "-1")]
)
def test_a_wrong_value_carries_its_setting(setting, value):
    with pytest.raises(SettingError, match=f"^{setting}: ") as raised:
        toy("a", **{setting: value})
    assert pickle.loads(pickle.dumps(raised.value)).setting == setting
    message = refused("shardmill", "toy", "a", f"--{setting}", value)
    assert message.startswith(f"error: --{setting}: '{value}' is not")


def test_a_misspelt_keyword_and_one_that_only_the_command_has():
    with pytest.raises(SettingError, match="sise is not a setting: did you mean size"):
        toy("a", sise=3)
    with pytest.raises(SettingError, match="json is not a setting"):
        toy("a", json=True)


def test_counts_numbers_and_choices():
    values = ["100M", "1.5b", "4_096", 1e16, np.int32(7)]
    assert [as_count("n", v) for v in values] == [10**8, 15 * 10**8, 4096, 10**16, 7]
    assert as_count("n", 0, least=0) == as_number("x", "0", allow_zero=True) == 0
    assert as_choice("c", np.str_("a"), [None, "a"]) == "a"
    for check, bad, more in [
        (as_count, [0, -1, 1.5, "1.0001k", True, None, "", float("inf"), "1e999"], {}),
        (as_number, [0, -1, 1, "x", True, None, float("nan"), 10**400], {"below": 1}),
        (as_choice, [True, 1.0, "1", None, np.ones(2)], {"choices": [1, "a"]}),
    ]:
        for value in bad:
            with pytest.raises(SettingError, match=r"^my_key: "):
                check("my_key", value, **more)
