"""The checks of settings, and how messages name them."""

from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from shardmill.console import say
from shardmill.errors import (
    SettingError,
    ShardmillError,
    as_choice,
    as_count,
    as_number,
    names_keywords,
)


@names_keywords({"--from": "src"})
def fail(message, out=None, size=None, chat=False, on_error: Literal["fail", "skip"] = "fail"):
    say(message())
    raise ShardmillError(message())


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Set --size 100, --size 1.5M, or --size.", 'Set size=100, size="1.5M", or size.'),
        ("Add --chat (--from is wrong)", "Add chat=True (src is wrong)"),
        ("--chat: 3 is bad. Use --on-error skip", 'chat: 3 is bad. Use on_error="skip"'),
        ("gpt2's --size isn't 'a --size b'", "gpt2's size isn't 'a --size b'"),
        ("""KeyError("it's --out") at b'\\' --out'""", None),
        ("Run `shardmill prep --chat` or --unknown", None),
        ("--out.jsonl, --out/a, --out-of-date, a--out and /--out", None),
        ("in/notes --out of date.txt, line 3: --out", "in/notes --out of date.txt, line 3: out"),
        ("gone --size 5: no such file. Set --size", "gone --size 5: no such file. Set size"),
    ],
)
def test_flags_become_keywords_but_not_in_what_is_the_users(
    message, reworded, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/notes --out of date.txt").touch()
    with pytest.raises(ShardmillError) as raised:
        fail(lambda: message, out=[Path("gone --size 5")])
    say(message)
    assert str(raised.value) == (reworded or message)
    assert capsys.readouterr().err.splitlines() == [reworded or message, message]


def test_counts_numbers_and_choices():
    values = ["100M", "1.5b", "4_096", 1e16, np.int32(7)]
    assert [as_count("n", v) for v in values] == [10**8, 15 * 10**8, 4096, 10**16, 7]
    assert as_count("n", 0, least=0) == as_number("x", "0", zero=True) == 0
    assert as_choice("c", np.str_("a"), [None, "a"]) == "a"
    for check, bad, more in [
        (as_count, [0, -1, 1.5, "1.0001k", True, None, "", float("inf"), "1e999"], {}),
        (as_number, [0, -1, 1, "x", True, None, float("nan"), 10**400], {"below": 1}),
        (as_choice, [True, 1.0, "1", None, np.ones(2)], {"choices": [1, "a"]}),
    ]:
        for value in bad:
            with pytest.raises(SettingError, match=r"^--my-key: "):
                check("my_key", value, **more)
