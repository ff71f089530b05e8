"""A pattern of shards, and a slice of a dataset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Loader, ShardmillError
from tests.commands import read_llmc, write_llmc
from tests.loader.helpers import DELIMITER, dataset, numbered, runs

DOCUMENTS = numbered(np.random.default_rng(0).integers(1, 40, 60))
BOUND = st.none() | st.integers(-70, 70)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("ours"), DOCUMENTS, val=[[1, 2]], shard_size=100)


@pytest.fixture
def llmc(tmp_path):
    for number, name in enumerate(["web_val_0", "web_train_1", "web_train_2", "code_train_1"]):
        write_llmc(tmp_path / f"{name}.bin", [50256, number, number] * 5)
    return tmp_path


def tokens(data):
    return [token for document in data for token in document.tolist()]


def test_a_pattern_opens_the_shards_that_match_as_one(llmc):
    assert tokens(shardmill.open(llmc / "web_train_*.bin"))[1::3] == [1] * 5 + [2] * 5
    both = shardmill.open(llmc / "web_*.bin", "val")
    assert both.splits == ("val", "train") and tokens(both)[1::3] == [0] * 5
    for split in ("train", "val"):  # as llm.c's trainers name their validation data
        assert tokens(shardmill.open(llmc / "web_val_?.bin", split)) == tokens(both)


def test_a_pattern_takes_some_shards_of_ours_with_their_tokenizer(ours):
    files = sorted(ours.glob("*_train_*[23].bin"))
    loader = Loader(ours / "*_train_*[23].bin", seq_len=1, batch_size=1, epochs=1, shuffle=False)
    expected = [token for file in files for token in read_llmc(file)]
    assert [int(batch.x) for batch in loader] == expected[:-1]
    data = shardmill.open(ours / "*_train_*[23].bin")
    assert data.vocab_size == DELIMITER + 1
    assert {int(document[0]) for document in data} == {DELIMITER}
    assert len(data) == expected.count(DELIMITER)


def test_a_name_that_looks_like_a_pattern_is_taken_as_it_is(tmp_path):
    write_llmc(tmp_path / "web[1]" / "a_train_1.bin", [50256, 7] * 5)
    for path in ("web[1]", "web[1]/a_train_1.bin", "web[1]/*.bin"):
        assert tokens(shardmill.open(tmp_path / path)) == [50256, 7] * 5


def test_patterns_that_cannot_be_read_say_why(llmc):
    with pytest.raises(ShardmillError, match="no shard matches"):
        shardmill.open(llmc / "books_*.bin")
    with pytest.raises(ShardmillError, match="only a file's name may be a pattern"):
        shardmill.open(llmc / "*" / "web_train_1.bin")
    with pytest.raises(ShardmillError, match="is a pattern"):
        shardmill.retokenize(llmc / "web_*.bin", llmc / "out", "gpt2")


@given(BOUND, BOUND, BOUND, BOUND)
def test_a_slice_has_the_documents_that_a_list_would(ours, a, b, c, d):
    part, expected = shardmill.open(ours)[a:b][c:d], DOCUMENTS[a:b][c:d]
    assert [document.tolist()[1:] for document in part] == expected
    assert part.num_tokens == sum(map(len, expected)) + len(expected)
    if expected:
        assert part.origin(0) == f"input.jsonl, row {DOCUMENTS.index(expected[0]) + 1}"


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_a_loader_reads_a_slice_and_nothing_else(ours, packing):
    data, size = shardmill.open(ours), {"seq_len": 50, "batch_size": 4, "packing": packing}
    loader = Loader(data[10:30], epochs=1, **size)
    targets = [token for *_, y in runs(list(loader)) for token in y if 0 <= token != DELIMITER]
    expected = [token for document in DOCUMENTS[10:30] for token in document]
    left_over = (data[10:30].num_tokens - 1) % 50 if packing == "concat" else 0
    assert sorted(targets) == expected[: len(expected) - left_over]
    with pytest.raises(ShardmillError, match="different data"):
        Loader(data[11:30], **size).load_state_dict(loader.state_dict())


def test_a_slice_is_never_taken_for_the_whole(ours, tmp_path):
    part = shardmill.open(ours)[:10]
    for call in [
        lambda: shardmill.train(part, out=tmp_path / "run"),
        lambda: shardmill.retokenize(part, tmp_path / "out", "gpt2"),
        lambda: shardmill.curate(part, tmp_path / "out"),
        lambda: part[::2],
    ]:
        with pytest.raises(ShardmillError, match="a slice of"):
            call()
    with pytest.raises(ShardmillError, match="tokens"):
        Loader(part[:0])
