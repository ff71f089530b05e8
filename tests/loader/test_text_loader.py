import gzip
import itertools
import os
import random
from collections import Counter, defaultdict

import hypothesis
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.loader.rows import partitions
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import ReadOptions
from tests.loader.helpers import (
    contents,
    conversation,
    joined,
    runs,
    take,
    through_json,
    tokenizer,
    write_jsonl,
    write_parquet,
)
from tests.servers import http_server

END = 256
TEXTS = [f"<{n}:{'abcdefg'[n % 7] * (n * 7 % 40)}>" for n in range(300)]
packings = st.sampled_from(["concat", "best-fit"])
layouts = st.sampled_from(["parquet", "jsonl", "gzip", "files"])


@pytest.fixture
def small_buffers(monkeypatch):
    """So that a few kilobytes have as many partitions and buffers as a large corpus."""
    monkeypatch.setattr(partitions, "_PARTITION_BYTES", 400)
    monkeypatch.setattr(partitions, "_BUFFER_CHARACTERS", 4000)
    monkeypatch.setattr(partitions, "_CHARACTERS_PER_PARTITION", 500)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The same texts in several layouts."""
    folder = tmp_path_factory.mktemp("text")
    jsonl = write_jsonl(folder / "a.jsonl", [{"text": text} for text in TEXTS])
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(jsonl.read_bytes()))
    (folder / "files").mkdir()
    for number, text in enumerate(TEXTS):
        (folder / "files" / f"{number}.txt").write_text(text)
    return {
        "parquet": write_parquet(folder / "a.parquet", 10, text=TEXTS),
        "jsonl": jsonl,
        "gzip": folder / "a.jsonl.gz",
        "files": folder / "files",
    }


def loader(sources, **more):
    sources = sources if isinstance(sources, dict) else {sources: 1}
    return TextLoader(sources, tokenizer(), **{"seq_len": 24, "batch_size": 6} | more)


def pairs_in(texts):
    return Counter(p for text in texts for p in itertools.pairwise([END, *text.encode(), END]))


def whole_texts(batches):
    return [bytes(x[1:]).decode() for _, _, x, y in runs(batches) if x[0] == y[-1] == END]


@hypothesis.settings(max_examples=40)
@given(layouts, packings, st.integers(1, 3), st.integers(8, 900), st.integers(1, 2))
def test_each_token_is_a_target_once_an_epoch_over_all_ranks(
    corpus, small_buffers, layout, packing, ranks, seq_len, epochs
):
    settings = {"packing": packing, "world_size": ranks, "seq_len": seq_len, "epochs": epochs}
    settings |= {"batch_size": 50, "prefetch": 0}
    found = Counter()
    for rank in range(ranks):
        batches = list(loader(corpus[layout], rank=rank, val_fraction=0, **settings))
        found.update(pair for _, _, x, y in runs(batches) for pair in zip(x, y, strict=True))
    assert found == pairs_in(TEXTS * epochs)


@hypothesis.settings(max_examples=40)
@given(layouts, packings, st.integers(1, 3), st.integers(0, 12), st.sampled_from([50, 700]))
def test_resume_is_exact_at_any_step(corpus, small_buffers, layout, packing, ranks, step, seq_len):
    sources = {corpus[layout]: 3, corpus["jsonl" if layout == "gzip" else "gzip"]: 1}
    settings = {"packing": packing, "rank": ranks - 1, "world_size": ranks, "seq_len": seq_len}
    with loader(sources, **settings) as unbroken, loader(sources, **settings) as resumed:
        take(unbroken, step)
        resumed.load_state_dict(through_json(unbroken.state_dict()))
        assert contents(take(resumed, 3)) == contents(take(unbroken, 3))
        assert resumed.state_dict() == unbroken.state_dict()


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_each_document_has_one_number_across_rows_and_buffers(corpus, small_buffers, packing):
    batches = list(loader(corpus["jsonl"], packing=packing, val_fraction=0, epochs=1))
    tokens = defaultdict(list)
    for _, document, x, _ in runs(batches):
        tokens[document] += x
    assert sorted(tokens) == list(range(len(TEXTS)))
    expected = (sorted([END, *text.encode()]) for text in TEXTS)
    assert sorted(map(sorted, tokens.values())) == sorted(expected)


def test_a_state_at_the_end_goes_on_into_further_epochs(corpus):
    first = loader(corpus["jsonl"], epochs=1, val_fraction=0)
    list(first)
    further = loader(corpus["jsonl"], epochs=2, val_fraction=0)
    further.load_state_dict(first.state_dict())
    assert int((joined(list(further), "y") >= 0).sum()) == pairs_in(TEXTS).total()


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_row_is_full_even_from_one_short_text(tmp_path, ranks):
    (tmp_path / "a.txt").write_text("short")
    batches = take(loader(tmp_path / "a.txt", rank=ranks - 1, world_size=ranks), 5)
    assert (joined(batches, "y") >= 0).all()


def test_held_out_text_is_what_prep_holds_out(corpus):
    def texts(split):
        settings = {"val_fraction": 0.2, "packing": "best-fit", "seq_len": 64, "epochs": 1}
        return sorted(whole_texts(list(loader(corpus["parquet"], split=split, **settings))))

    held_out = sorted(
        text for text in TEXTS if xxhash.xxh3_64_intdigest(text.encode()) < 0.2 * 2**64
    )
    assert texts("val") == held_out != []
    assert texts("train") == sorted(set(TEXTS) - set(held_out))


def test_the_order_is_shuffled_by_seed_and_epoch(corpus, small_buffers):
    def order(seed):
        settings = {"val_fraction": 0, "packing": "best-fit", "seq_len": 64, "epochs": 2}
        texts = whole_texts(list(loader(corpus["jsonl"], seed=seed, **settings)))
        return [TEXTS.index(text) for text in texts]

    numbers = order(0)
    assert numbers == order(0) != order(1)
    assert numbers[:300] != numbers[300:]
    assert max(numbers[:50]) - min(numbers[:50]) > 150


def test_weights_hold_in_every_batch(corpus):
    for batch in take(loader({corpus["jsonl"]: 0.9, corpus["gzip"]: 0.1}, batch_size=20), 10):
        assert int((batch.source == 1).sum()) == 2 * 24


def test_chat_is_masked(tmp_path):
    rows = [{"messages": conversation("Q" * n, "A" * n)} for n in range(1, 20)]
    path = write_jsonl(tmp_path / "chat.jsonl", rows)
    more = {"options": ReadOptions(chat=True), "packing": "concat"}
    y = joined(list(loader(path, val_fraction=0, epochs=1, **more)), "y")
    assert Counter(bytes(y[y >= 0].tolist())) == Counter(b"A" * 190 + b"<|im_end|>" * 19)


def test_a_bad_row_stops_the_loader_or_is_counted(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "fine"}\n{"text": "good"}\n{"text": \n{"text": null}\n')
    with pytest.raises(ShardmillError, match="line 3"):
        next(loader(path))
    take(loader(path, options=ReadOptions(on_error="skip")), 3)
    assert capsys.readouterr().err.count("skipped 2 rows") == 1


def test_an_empty_split_ends_or_is_refused_but_never_spins(corpus):
    assert list(loader(corpus["jsonl"], split="val", val_fraction=0, epochs=1)) == []
    with pytest.raises(ShardmillError, match="no documents in its val split"):
        next(loader(corpus["jsonl"], split="val", val_fraction=0))


def test_the_states_of_all_ranks_fit_only_the_same_world_size(corpus):
    ranks = [loader(corpus["jsonl"], rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.skip(3)
    states = [rank.state_dict() for rank in ranks]
    resumed = loader(corpus["jsonl"], rank=1, world_size=2)
    resumed.load_state_dict(states)
    assert contents(take(resumed, 2)) == contents(take(ranks[1], 2))
    with pytest.raises(ShardmillError, match="same world size, which was 2"):
        loader(corpus["jsonl"]).load_state_dict(states)
    with pytest.raises(ShardmillError, match="rank=0"):
        resumed.load_state_dict(states[0])


def test_changed_text_or_reading_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "one", "title": "1"}])
    state = loader(path).state_dict()
    with pytest.raises(ShardmillError, match="text_field"):
        loader(path, options=ReadOptions(text_field="title")).load_state_dict(state)
    write_jsonl(path, [{"text": "two", "title": "2"}])
    os.utime(path, (0, 0))
    with pytest.raises(ShardmillError, match="different data"):
        loader(path).load_state_dict(state)


def test_a_state_holds_the_encoding_only_if_one_was_given(corpus):
    assert loader(corpus["jsonl"]).state_dict()["settings"]["reading"] == {}
    state = loader(corpus["jsonl"], options=ReadOptions(encoding="cp1252")).state_dict()
    with pytest.raises(ShardmillError, match="cp1252"):
        loader(corpus["jsonl"]).load_state_dict(state)


@pytest.mark.slow
def test_it_fetches_only_a_part_of_a_large_remote_file(tmp_path):
    chance = random.Random(0)
    texts = [chance.randbytes(2000).hex() for _ in range(16_000)]
    path = write_parquet(tmp_path / "a.parquet", 250, text=texts)
    with http_server(tmp_path) as server:
        url = f"{server.url}/a.parquet?key=secret"
        with loader(url, seq_len=4001) as remote:
            assert len(set(whole_texts(take(remote, 3))).intersection(texts)) == 18
            assert "secret" not in str(remote.state_dict())
        assert server.bytes_sent < path.stat().st_size / 10
