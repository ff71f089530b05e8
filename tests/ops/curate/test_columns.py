"""Columns follow their documents through curate, retokenize and convert."""

import pytest

import shardmill
from tests.curating import dataset, sentences, texts

TRAIN, VAL = sentences(900, lengths=(3, 400)), sentences(30, seed=1)


def with_columns(folder, train=TRAIN, val=VAL, **options):
    both = [*train, *val]
    columns = {"head": [text[:20] for text in both], "size": list(map(len, both))}
    return dataset(folder, train, val, columns=columns, **options)


def assert_aligned(folder):
    for split in ("val", "train"):
        rows = [{"head": text[:20], "size": len(text)} for text in texts(folder, split)]
        assert shardmill.open(folder, split).columns().to_pylist() == rows


@pytest.mark.parametrize("shuffle", [False, True])
def test_columns_follow_through_curate(shuffle):
    with_columns("in", [*TRAIN, *TRAIN[::7]], shard_size=700)
    shardmill.curate("in", "out", dedup="exact", shuffle=shuffle, shard_size=90_000)
    assert sorted(texts("out")) == sorted(TRAIN)
    assert_aligned("out")


def test_columns_follow_through_retokenize_and_convert(fitted):
    with_columns("in", TRAIN[:200], shard_size=7000)
    shardmill.retokenize("in", "other", fitted, shard_size=5000)
    assert_aligned("other")
    shardmill.convert("other", "megatron", to="megatron")
    assert_aligned("megatron")


def test_a_slice_has_its_own_rows():
    data = shardmill.open(with_columns("in", TRAIN[:50], shard_size=3000))
    assert data[17:31].columns("size")["size"].to_pylist() == list(map(len, TRAIN[17:31]))
    assert len(data[5:5].columns()) == 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_has_the_columns_of_all_its_sources(shuffle):
    dataset("a", ["one"], columns={"n": [1], "url": ["u"]})
    dataset("b", ["two"], columns={"n": [2.5]})
    dataset("c", ["three"])
    mix = shardmill.curate(["a", "b", "c"], "mix", shuffle=shuffle)
    assert dict(zip(texts("mix"), mix.columns().to_pylist(), strict=True)) == {
        "one": {"n": 1, "url": "u"},
        "two": {"n": 2.5, "url": None},
        "three": {"n": None, "url": None},
    }
    assert shardmill.open("c").columns().shape == (1, 0)
