import itertools
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import Loader, ShardmillError, stream
from tests.datasets import make_dataset
from tests.loader.helpers import (
    contents,
    conversation,
    joined,
    runs,
    take,
    tokenizer,
    write_parquet,
)

END = 256
some_texts = st.lists(st.text(max_size=30), min_size=1, max_size=20)


def examples_of(items):
    return stream.shift(stream.tokenize(items, tokenizer()))


def batches_of(examples, seq_len=16, batch_size=4, packing="concat"):
    return stream.collate(stream.pack(examples, seq_len, packing), batch_size)


def trained_text(batches):
    y = joined(batches, "y")
    return bytes(y[(y >= 0) & (y != END)].tolist()).decode()


def test_read_gives_whole_rows_for_each_epoch(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", file=["a", "b"], stars=[1, 2])
    rows = [{"file": "a", "stars": 1}, {"file": "b", "stars": 2}]
    assert list(stream.read(path)) == rows
    assert list(stream.read(path, epochs=2)) == rows * 2
    assert take(stream.read(path, epochs=None), 10) == rows * 5


def test_read_takes_a_list_of_files_in_the_order_given(tmp_path):
    table = write_parquet(tmp_path / "a.parquet", text=["one", "two"])
    (text := tmp_path / "b.txt").write_text("three")
    found = [row["text"] for row in stream.read([str(text), table], epochs=2)]
    assert found == ["three", "one", "two"] * 2
    assert list(stream.read(tmp_path.glob("*.txt"))) == [{"text": "three"}]


def test_read_refuses_a_list_that_it_cannot_read_whole_and_in_order(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path in paths:
        path.write_text("\n")
    for source, message in [
        ([], "at least one file"),
        ([*paths, tmp_path / "gone.txt"], "gone.txt"),
        (set(paths), "sorted"),
        ([{"text": "a row"}], "not dict"),
        (dict.fromkeys(paths, 0.5), "not dict"),
        (paths, "that list of files has no rows"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            next(stream.read(source, epochs=None))


def test_read_cuts_text_at_a_separator(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo")
    assert list(stream.read(tmp_path / "a.txt", separator="\n\n")) == [
        {"text": "one"},
        {"text": "two"},
    ]


def test_read_refuses_a_missing_file_at_once_and_does_not_spin_on_an_empty_one(tmp_path):
    with pytest.raises(ShardmillError, match="no such file"):
        stream.read(tmp_path / "gone.parquet")
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(ShardmillError, match="no rows"):
        next(stream.read(tmp_path / "empty.jsonl", epochs=None))


def test_read_takes_an_encoding_and_its_errors_name_keywords(tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    assert list(stream.read(tmp_path / "a.txt", encoding="cp1252")) == [{"text": "café"}]
    with pytest.raises(ShardmillError, match=r"^encoding: 'hex' is not"):
        stream.read(tmp_path / "a.txt", encoding="hex")
    with pytest.raises(ShardmillError, match="with encoding") as raised:
        next(stream.read(tmp_path / "a.txt"))
    assert "--" not in str(raised.value)


def test_format_leaves_out_none():
    assert list(stream.format(range(5), lambda n: str(n) if n % 2 else None)) == ["1", "3"]


def test_shuffle_is_seeded_lossless_and_bounded():
    first, again, other = (list(stream.shuffle(range(500), 50, seed=s)) for s in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == list(range(500)) != first
    assert all(item < at + 50 for at, item in enumerate(first))


@settings(max_examples=100)
@given(some_texts, st.integers(1, 20), st.integers(1, 5), st.sampled_from(["concat", "best-fit"]))
def test_every_token_comes_out_once_with_its_target(texts, seq_len, batch_size, packing):
    batches = list(batches_of(examples_of(texts), seq_len, batch_size, packing))
    expected = Counter(
        (number, *pair)
        for number, text in enumerate(texts)
        for pair in itertools.pairwise([END, *text.encode(), END])
    )
    found = Counter(
        (document, *pair) for _, document, x, y in runs(batches) for pair in zip(x, y, strict=True)
    )
    assert found == expected
    assert all(batch.x.shape == (batch_size, seq_len) for batch in batches)
    assert (joined(batches, "y") == -100).equal(joined(batches, "document") == -1)


def test_concat_gives_the_rows_of_the_loader(tmp_path):
    texts = [f"document {n} " * (n % 5) + "." for n in range(40)]
    path = make_dataset(tmp_path, [list(text.encode()) for text in texts], tokenizer=tokenizer())
    loader = Loader(path, seq_len=16, batch_size=4, shuffle=False)
    assert contents(take(batches_of(examples_of(texts)), 10)) == contents(take(loader, 10))


def test_concat_takes_no_more_examples_than_a_row_needs():
    examples = iter(list(examples_of(["ab", "cde", "f"])))
    assert [len(part) for part in next(stream.pack(examples, 7)).examples] == [3, 4]
    assert next(examples).document == 2


def test_best_fit_keeps_short_documents_whole():
    texts = ["x" * (n % 15) for n in range(3000)]
    batches = list(batches_of(examples_of(texts), packing="best-fit"))
    assert sorted(document for _, document, _, _ in runs(batches)) == list(range(3000))


def test_only_the_assistant_is_trained_on():
    batches = list(batches_of(examples_of([conversation("Question?", "Answer."), "Plain."])))
    assert trained_text(batches) == "Answer.<|im_end|>Plain."


def test_mask_takes_loss_off_and_survives_packing():
    examples = stream.mask(examples_of(["a1b2", "3c"]), lambda example: example.y >= ord("a"))
    assert trained_text(list(batches_of(examples, seq_len=3))) == "abc"


def test_sample_counts_tokens_once_they_are_known():
    long, short = (examples_of(itertools.repeat("x" * size)) for size in (39, 3))
    batches = take(batches_of(stream.sample([long, short], [9, 1]), seq_len=100, batch_size=10), 5)
    for batch in batches:
        assert abs(int((batch.source == 1).sum()) - 100) <= 8


def test_sample_counts_other_items_one_each():
    mixed = take(stream.sample([itertools.repeat("long text"), itertools.repeat("b")], [3, 1]), 400)
    assert all(mixed[at : at + 4].count("b") == 1 for at in range(0, 400, 4))


def test_a_dry_stream_does_not_end_the_mix(capsys):
    assert sorted(stream.sample([range(2), range(2, 50)], [1, 1])) == list(range(50))
    assert capsys.readouterr().err.count("stream 0 of the mix ran dry") == 1


def test_prefetch_hands_over_every_item_and_then_the_error():
    def failing():
        yield from range(5)
        raise KeyError("boom")

    ahead = stream.prefetch(failing(), depth=3)
    assert take(ahead, 5) == list(range(5))
    with pytest.raises(KeyError, match="boom"):
        next(ahead)


def test_prefetch_works_ahead_by_its_depth_and_ends_its_thread():
    made, is_ahead, before = [], threading.Event(), set(threading.enumerate())

    def counting():
        for number in itertools.count():
            made.append(number)
            if number == 3:
                is_ahead.set()
            yield number

    ahead = stream.prefetch(counting(), depth=3)
    assert next(ahead) == 0
    assert is_ahead.wait(10)
    ahead.close()
    assert made == [0, 1, 2, 3]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: stream.tokenize([{"text": "a"}], tokenizer()), "use format"),
        (lambda: stream.tokenize(["a", [{"role": "user"}]], tokenizer()), "item 1 is a conv"),
        (lambda: stream.shift(["text"]), "after tokenize"),
        (lambda: stream.pack(stream.tokenize(["a"], tokenizer()), 8), "after shift"),
        (lambda: stream.collate(examples_of(["a"]), 2), "after pack"),
        (lambda: stream.pack([], 8, "tight"), "concat, best-fit"),
        (lambda: stream.mask(examples_of(["abc"]), lambda _: [True]), "each of its 4 targets"),
        (lambda: stream.pack([stream.Example(np.arange(2), np.arange(3))], 2), "equally long"),
        (lambda: stream.sample([[1], [2]], [1]), "a weight for each"),
        (lambda: stream.sample([[1]], [-1]), "weight of stream 0"),
    ],
)
def test_mistakes_are_named(stages, message):
    with pytest.raises(ShardmillError, match=message):
        list(stages())
