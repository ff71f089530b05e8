"""Which files of a source are held out, by their names."""

import os

import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, list_inputs
from tests.readers.reading import jsonl, write


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def splits(folder, names, *sources, **options):
    for name in names.split():
        write(folder / name, jsonl(["a"]) if ".json" in name else "some words")
    listing = list_inputs(sources or ["."], ReadOptions(**options))
    return {os.path.relpath(it.path): listing.splits.get(it, "train") for it in listing.files}


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train.en train.de", "dev.en dev.de", "test2016.en"),
        ("Stories-train.txt", "Stories-VALID.txt", "StoriesTest.txt"),
        ("c4-train.00000-of-01024.json", "c4-validation.00000-of-00008.json", ""),
        ("d/train-0-of-1-2a9c0b7e11f3d4c5.jsonl", "d/dev-0-of-1-ffe1a2b3c4d5e6f7.jsonl", ""),
        ("train_sft-0.jsonl", "", "test_sft-0.jsonl"),
        ("en/train/a.txt en/train/b.md", "en/dev/a.txt", "en/test/deep/a.md"),
        ("split=train/0.jsonl", "split=eval/0.jsonl", "split=test/0.jsonl"),
        ("web.jsonl", "quiz_val.jsonl", "held-out.jsonl quiz/testset.jsonl"),
        ("input.txt", "val.txt", "input_test.txt"),
        ("train.txt train.md", "", "test.txt"),
        ("contest.jsonl interval.jsonl latest/a.jsonl device.jsonl", "", ""),
        ("a.txt turing-test.txt test-driven-design.md dev/guide.md lib/test.rst", "", ""),
        ("a.txt b.txt c.txt d.txt train.py test.py eval.yaml", "", ""),
        ("a.py b.py test/input.txt", "", ""),
        ("StoriesV2-train.txt", "Stories-valid.txt", "stories.char.test.txt"),
        ("d/a.txt d/b.txt", "d/val/d.txt", "d/test/c.txt"),
        ("validation.md test/a.md g/training.md g/evaluation.md g/testing.md", "", ""),
        ("a.py b.py c.py train.txt", "", "test.txt"),
        ("val/0.jsonl val/1.jsonl", "", ""),
    ],
    ids=range(21),
)
def test_a_folders_splits(tmp_path, train, val, test):
    names = {"train": train, "val": val, "test": test}
    expected = {name: split for split in names for name in names[split].split()}
    assert splits(tmp_path, " ".join(expected)) == expected
    assert splits(tmp_path, "", "**/*") == expected
    assert splits(tmp_path, "", ignore_splits=True) == dict.fromkeys(expected, "train")


@pytest.mark.parametrize(
    ("names", "sources"),
    [
        ("a.jsonl blood-test-results.jsonl", []),
        ("val.jsonl test.jsonl", []),
        ("test.jsonl train.jsonl", ["test.jsonl", "train.jsonl"]),
        ("d/test/a.txt d/train/a.txt", ["d/test", "d/train"]),
        ("d/test/a.txt d/train/a.txt", ["d/test/a.txt", "./d/train/a.txt"]),
        ("corpus.jsonl test.jsonl", ["corpus.jsonl", "test.jsonl"]),
        ("train.jsonl dev_matched.jsonl", ["dev_matched.jsonl", "train.jsonl"]),
        ("train.txt test_clean.txt", []),
        ("forum_cars.jsonl forum_web_dev.jsonl", []),
    ],
    ids=range(9),
)
def test_doubt_names_the_flag(tmp_path, names, sources):
    with pytest.raises(ShardmillError, match="ignore_splits=True"):
        splits(tmp_path, names, *sources)
    assert set(splits(tmp_path, names, *sources, ignore_splits=True).values()) == {"train"}


def test_a_file_that_is_named_is_read_as_asked(tmp_path):
    names = "d/train.jsonl d/val.jsonl d/test.jsonl"
    assert splits(tmp_path, names, "d/test.jsonl") == {"d/test.jsonl": "train"}
    assert splits(tmp_path, names, "d/val*.jsonl") == {"d/val.jsonl": "train"}
    assert splits(tmp_path, names, "d", "d/test.jsonl")["d/test.jsonl"] == "train"
    assert splits(tmp_path, names, "d/train.jsonl", "d/val.jsonl")["d/val.jsonl"] == "val"
    assert splits(tmp_path, names, "d/*.jsonl")["d/test.jsonl"] == "test"
