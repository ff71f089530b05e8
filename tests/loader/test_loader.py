"""What the rows hold: each token once, its target, its mask and its document."""

import itertools
import re
from collections import Counter

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Loader, ShardmillError
from tests.datasets import make_dataset
from tests.loader.helpers import (
    DELIMITER,
    contents,
    dataset,
    joined,
    numbered,
    runs,
    take,
    through_json,
    tokenizer,
)

lengths = st.lists(st.integers(1, 60), min_size=1, max_size=20)
packings = st.sampled_from(["concat", "best-fit"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("data"), numbered([7, 30, 2, 11] * 20), shard_size=300)


def one_epoch(data, ranks=1, **settings):
    settings |= {"epochs": 1, "world_size": ranks, "prefetch": 0}
    loaders = [Loader(data, rank=rank, **settings) for rank in range(ranks)]
    steps = zip(*loaders, strict=True)  # so every rank must make as many steps
    return loaders[0].sources[0], [batch for step in steps for batch in step]


@hypothesis.settings(max_examples=100)
@given(lengths, packings, st.integers(1, 40), st.integers(1, 4), st.integers(4, 40), st.randoms())
def test_every_token_is_a_target_once_an_epoch_over_all_ranks(
    tmp_path_factory, lengths, packing, seq_len, ranks, batch_size, chance
):
    documents = numbered(lengths)
    path = dataset(tmp_path_factory.mktemp("d"), documents, shard_size=chance.randint(50, 400))
    settings = {"packing": packing, "seq_len": seq_len, "batch_size": batch_size}
    source, batches = one_epoch(path, ranks, seed=chance.randrange(99), **settings)

    expected = [
        (number, *pair)
        for number, document in enumerate(documents)
        for pair in itertools.pairwise([DELIMITER, *document, DELIMITER])
    ]
    found = [(n, *pair) for _, n, x, y in runs(batches) for pair in zip(x, y, strict=True)]
    assert Counter(found) == Counter(expected[: len(expected) - source.remainder])
    assert source.remainder <= (seq_len if packing == "concat" else 0)
    assert (joined(batches, "y") == -100).equal(joined(batches, "document") == -1)


@given(lengths, packings, st.integers(1, 40), st.randoms(use_true_random=True))
def test_masks_survive_packing(tmp_path_factory, lengths, packing, seq_len, chance):
    documents = numbered(lengths)
    masks = [[chance.randint(0, 1) for _ in document] for document in documents]
    path = dataset(tmp_path_factory.mktemp("d"), documents, masks=masks, shard_size=200)
    is_trained = list(itertools.chain(*masks))
    following = dict(pair for document in documents for pair in itertools.pairwise(document))
    for _, number, x, y in runs(one_epoch(path, packing=packing, seq_len=seq_len)[1]):
        targets = [documents[number][0] if t == DELIMITER else following.get(t) for t in x]
        assert y == [t if t is not None and is_trained[t] else -100 for t in targets]


@given(lengths, st.integers(2, 40))
def test_best_fit_cuts_only_documents_longer_than_a_row(tmp_path_factory, lengths, seq_len):
    path = dataset(tmp_path_factory.mktemp("d"), numbered(lengths))
    _, batches = one_epoch(path, packing="best-fit", seq_len=seq_len)
    pieces = Counter(number for _, number, _, _ in runs(batches))
    assert pieces == {number: -(-(length + 1) // seq_len) for number, length in enumerate(lengths)}


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_many_documents_keep_their_numbers_and_pack_tightly(tmp_path, packing):
    sizes = np.random.default_rng(0).lognormal(2.3, 1, 4000).astype(int) + 1
    path = dataset(tmp_path, [[n] * size for n, size in enumerate(sizes)], shard_size=20_000)
    source, batches = one_epoch(path, packing=packing, seq_len=64, batch_size=1)
    x, document = joined(batches, "x"), joined(batches, "document")
    is_text = (document >= 0) & (x != DELIMITER)
    assert x[is_text].equal(document[is_text])
    assert int((document >= 0).sum()) == sizes.sum() + len(sizes) - source.remainder
    assert (document < 0).float().mean() < 0.01


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize("cut", [(0, 0), (3, 0), (0, 4), (3, 4)])
@pytest.mark.parametrize("side", ["before", "after"])
def test_bare_tokens_with_fragments_at_the_ends(tmp_path, packing, cut, side):
    documents = numbered([9, 30, 2, 11, 17] * 8)
    marked = ([DELIMITER, *d] if side == "before" else [*d, DELIMITER] for d in documents)
    tokens = list(itertools.chain(*marked))
    tokens = tokens[cut[0] : len(tokens) - cut[1]]
    np.array(tokens, np.uint16).tofile(tmp_path / "train.bin")
    data = shardmill.open(tmp_path / "train.bin", dtype="uint16", delimiter=DELIMITER)
    source, batches = one_epoch(data, packing=packing, seq_len=16)

    pairs = Counter(pair for _, _, x, y in runs(batches) for pair in zip(x, y, strict=True))
    assert max(pairs.values()) == 1
    assert pairs.keys() <= set(itertools.pairwise([*tokens, DELIMITER]))
    never_targets = Counter(tokens) - Counter(y for _, y in pairs)
    assert never_targets.total() == source.remainder
    assert not any(DELIMITER in x[1:] for _, _, x, _ in runs(batches))


def test_a_batch_of_known_tokens(tmp_path):
    path = dataset(tmp_path, [[1, 2], [3, 4, 5, 6], [7]])
    _, batches = one_epoch(path, packing="best-fit", seq_len=6, batch_size=2, shuffle=False)
    d = DELIMITER
    assert contents(batches) == {
        "x": [[d, 3, 4, 5, 6, 0], [d, 1, 2, d, 7, 0]],
        "y": [[3, 4, 5, 6, d, -100], [1, 2, d, 7, d, -100]],
        "document": [[1, 1, 1, 1, 1, -1], [0, 0, 0, 2, 2, -1]],
        "source": [[0, 0, 0, 0, 0, -1], [0, 0, 0, 0, 0, -1]],
        "position": [[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 1, 0]],
    }
    assert batches[0].x.dtype == batches[0].y.dtype == torch.int64
    assert batches[0].x.is_contiguous() and batches[0].y.is_contiguous()


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_ids_above_16_bits(tmp_path, packing):
    path = make_dataset(tmp_path, [list(range(65_530, 65_540))], tokenizer=tokenizer(66_000))
    _, batches = one_epoch(path, packing=packing, seq_len=10, batch_size=1, shuffle=False)
    assert batches[0].y.tolist() == [list(range(65_530, 65_540))]


def test_each_seed_and_epoch_has_an_order_of_its_own(path):
    def orders(seed):
        loader = Loader(path, seq_len=8, batch_size=1, seed=seed, epochs=2)
        ids = [int(batch.row_id[0]) for batch in loader]
        return tuple(ids[: len(ids) // 2]), tuple(ids[len(ids) // 2 :])

    assert orders(0) == orders(0)
    assert len({*orders(0), *orders(1)}) == 4
    assert all(sorted(order) == list(range(len(order))) for order in orders(0))


def test_a_finite_loader_can_be_gone_through_again_and_an_endless_one_goes_on(path):
    finite = Loader(path, seq_len=8, epochs=1)
    assert contents(list(finite)) == contents(list(finite))
    endless, unbroken = Loader(path, seq_len=8), Loader(path, seq_len=8)
    assert contents(take(endless, 2) + take(endless, 3)) == contents(take(unbroken, 5))


def test_an_injected_order_chooses_the_rows(path):
    ids, asked = [[5, 0, 9, 5], [2, 3], []], []

    def order(step):
        asked.append(step)
        return np.array(ids[step], int)

    loader = Loader(path, seq_len=8, batch_size=4, order=order)
    first = next(loader)
    assert asked == [0]
    tokens = np.concatenate([shardmill.open(path)[n] for n in range(10)])
    assert first.x.tolist() == [tokens[8 * n : 8 * n + 8].tolist() for n in ids[0]]
    assert [batch.row_id.tolist() for batch in loader] == [[2, 3, -1, -1]]


def test_a_shard_cut_short_while_in_use_is_an_error_that_skips_nothing(tmp_path):
    path = dataset(tmp_path, numbered([50] * 10))
    expected = contents(take(Loader(path, seq_len=8), 1))
    loader, shard = Loader(path, seq_len=8), next(path.glob("*train*.bin"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:1100])
    with pytest.raises(ShardmillError, match="shorter than it should be"):
        next(loader)
    shard.write_bytes(whole)
    assert contents([next(loader)]) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 0}, "seq_len: 0 is not"),
        ({"batch_size": 2.5}, "batch_size: 2.5 is not"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"batch_size": 2, "world_size": 3}, "at least 3"),
        ({"packing": "bestfit"}, "concat, best-fit"),
        ({"epochs": 0}, "epochs: 0 is not"),
        ({"order": lambda _: np.array([10**9])}, "row ids from 0 to"),
        ({"order": lambda _: np.array([0]), "packing": "best-fit"}, "concat packing"),
    ],
)
def test_mistakes_are_named(path, settings, message):
    with pytest.raises(ShardmillError, match=message):
        next(Loader(path, **settings))


def test_shards_of_no_known_vocabulary_point_to_open(tmp_path):
    np.arange(2000, dtype="<u2").tofile(tmp_path / "train.bin")
    with pytest.raises(ShardmillError, match=r"with shardmill\.open's tokenizer="):
        Loader(tmp_path / "train.bin").sources[0].data.text(0)


def test_a_batch_takes_the_keywords_of_the_manual():
    x = np.zeros((2, 4), np.int64)
    batch = shardmill.Batch(x, x, row_sources=[0], row_ids=[7], segments=list)
    assert batch.row_id.tolist() == [7, -1]


def test_a_path_is_never_split_at_a_colon(path):
    with pytest.raises(ShardmillError, match=re.escape(f"{path}:2")):
        Loader(f"{path}:2")


@pytest.mark.parametrize("seed", [2**127 + 1, np.int64(7), torch.tensor(7)])
def test_any_integer_is_a_seed_and_is_saved_exactly(path, seed):
    assert through_json(Loader(path, seed=seed).state_dict())["settings"]["seed"] == int(seed)
