"""No command drops a flag that is given twice."""

import pytest

from shardmill.cli.parser import Parser
from tests.commands import refused


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("prep a.jsonl --where a --where b", "--where"),
        ("prep --out=a a.jsonl --out b", "--out"),
        ("retokenize a b gpt2 --from gpt2 --from llama", "--from"),
        ("curate a --dedup near --dedup exact", "--dedup"),
        ("evaluate model --shards a --shards b", "--shards"),
        ("train --steps 1 --steps 2", "--steps"),
        ("train --compile --no-compile", "--compile"),
        ("generate model --seed 1 --seed 2", "--seed"),
    ],
)
def test_a_second_value_is_refused(line, flag):
    assert f"{flag} is given twice" in refused("shardmill", *line.split())


def test_the_same_value_twice_and_flags_that_add_up():
    parser = Parser("x")
    parser.add_argument("--out")
    parser.add_argument("--task", nargs="+", action="extend")
    flags = parser.parse_intermixed_args(["--out", "a", "--task", "b", "--out", "a", "--task", "c"])
    assert vars(flags) == {"out": "a", "task": ["b", "c"]}
