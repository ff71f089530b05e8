"""`--split-by` chooses val by a field, and a given `--val-fraction` is not the default."""

from pathlib import Path

import pytest
import xxhash

import shardmill
from shardmill.errors import ShardmillError
from tests.commands import refused, run
from tests.curating import texts, write_rows
from tests.datasets import byte_tokenizer


@pytest.fixture(autouse=True)
def in_tmp_path(inline_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_val(key, fraction=0.3):
    return xxhash.xxh3_64_intdigest(key.encode()) < fraction * 2**64


def prepare(source, **options):
    options = {"tokenizer": byte_tokenizer(), "split_by": "site", "val_fraction": 0.3} | options
    return shardmill.prepare(source, "out", **options)


@pytest.mark.parametrize("spell", [int, float, str, "{}.0".format])
def test_the_value_chooses_the_split_however_it_is_spelled(spell):
    rows = [{"text": f"Page {n}.", "site": spell(n % 20)} for n in range(60)]
    assert not prepare(write_rows("rows.jsonl", rows)).columns().column_names
    assert texts("out", "val") == [f"Page {n}." for n in range(60) if is_val(str(n % 20))]


def test_a_row_with_no_value_goes_by_its_text(capsys):
    lacking = [{"site": None}, {"site": ""}, {}]
    rows = [{"text": f"Page {n}.", **lacking[n % 3]} for n in range(30)]
    prepare([*rows, {"text": "Last.", "site": "a"}], columns=["text"])
    keys = {row["text"]: row["text"] for row in rows} | {"Last.": "a"}
    assert texts("out", "val") == [text for text, key in keys.items() if is_val(key)]
    assert "30% for val, or of the text in the 30 rows with no site" in capsys.readouterr().err


def test_a_field_that_chooses_nothing_is_refused():
    with pytest.raises(ShardmillError, match="no row has the field 'site', which split_by"):
        prepare([{"text": "a", "site": None}])
    with pytest.raises(ShardmillError, match="val_tokens is not allowed with split_by"):
        prepare(["a"], val_fraction=None, val_tokens=5)


@pytest.mark.parametrize("stated_by", ["file", "row"])
def test_a_stated_split_needs_a_flag_and_then_stays(stated_by):
    rows = [{"text": f"Page {n}.", "site": f"s{n}"} for n in range(20)]
    if stated_by == "file":
        source = [write_rows("train.jsonl", rows[2:]), write_rows("val.jsonl", rows[:2])]
    else:
        source = [row | {"split": "train" if n > 1 else "val"} for n, row in enumerate(rows)]
    with pytest.raises(ShardmillError, match=r"would choose val, .* ignore_splits.* val_fraction"):
        prepare(source, val_fraction=None)
    prepare(source)
    assert texts("out", "val") == [f"Page {n}." for n in range(20) if n < 2 or is_val(f"s{n}")]


def test_a_recipe_that_holds_out_its_first_shard_takes_a_share_instead():
    rows = [{"text": f"Page {n}.", "site": f"s{n}"} for n in range(400)]
    prepare("fineweb", input=write_rows("rows.jsonl", rows), val_fraction=None)
    assert texts("out", "val") == [f"Page {n}." for n in range(400) if is_val(f"s{n}", 0.01)]


@pytest.mark.parametrize("flags", [([], ["--val-fraction", 0.01]), (["--val-fraction", 0.01], [])])
def test_a_given_fraction_is_not_the_default_for_rows_marked_train(fitted, flags):
    for name, marks in (("marked", {"split": "train"}), ("plain", {})):
        command = ["prep", write_rows(f"{name}.jsonl", [{"text": "a", **marks}]), "--tokenizer"]
        run(*command, fitted, *flags[0])
        assert "already finished" in run(*command, fitted, *flags[0]).out
        if marks:
            assert "--val-fraction was" in refused(*command, fitted, *flags[1])
        else:
            assert "already finished" in run(*command, fitted, *flags[1]).out
    assert len(list(Path("shards").iterdir())) == 2
