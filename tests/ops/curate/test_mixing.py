import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardmill
from tests.commands import contents, manifest, read_llmc, refused, run
from tests.curating import dataset, removed, sentences, texts
from tests.datasets import make_dataset


def source(name, count, longest=200, val=3):
    """Each document is its source's letter throughout, after its number."""
    rng = np.random.default_rng(count)
    documents = [f"{n}".ljust(size, name) for n, size in enumerate(rng.integers(6, longest, count))]
    dataset(name, documents, [f"val {name} {n}" for n in range(val)])
    return documents


def tokens_by_source(path):
    sizes = Counter()
    for text in texts(path):
        sizes[text[-1]] += len(text) + 1
    return sizes


def test_with_no_weights_everything_is_kept_in_order():
    a, b = source("a", 700), source("b", 300)
    before = contents(Path("a"))
    data = shardmill.curate(["a", Path("b")], "out")
    assert texts("out") == a + b and data.split == "train"
    assert texts("out", "val") == texts("a", "val") + texts("b", "val")
    assert data.origin(700) == "input.jsonl, row 1" and not removed("out")
    assert contents(Path("a")) == before
    run("shardmill", "verify", "out")
    shardmill.curate("a", "copy")
    assert contents(Path("copy"), "**/*.bin*") == contents(Path("a"), "**/*.bin*")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_tokens", [None, 30_000])
def test_a_mix_has_its_shares_to_within_one_document(seed, max_tokens):
    sizes = {
        name: sum(map(len, source(name, n))) + n
        for name, n in zip("abc", (900, 400, 600), strict=True)
    }
    weights = dict(zip("abc", np.random.default_rng(seed).uniform(0.2, 1, 3).tolist(), strict=True))
    shardmill.curate(weights, "out", max_tokens=max_tokens, seed=seed)
    shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    total = max_tokens or min(sizes[name] / shares[name] for name in shares)
    found = tokens_by_source("out")
    assert all(-1e-6 <= shares[name] * total - found[name] <= 200 for name in shares)
    assert max_tokens or any(found[name] == sizes[name] for name in shares)
    assert len(texts("out", "val")) == 9 and len(set(texts("out"))) == len(texts("out"))
    counts = manifest(Path("out"))["counts"]
    assert (
        counts["source_documents"] == 1909 == counts["documents"] + counts["removed"]["not sampled"]
    )
    assert counts["source_tokens"] == counts["tokens"] + counts["removed_tokens"]["not sampled"]


def test_shares_apply_after_removals_and_the_error_gives_the_largest_size():
    source("a", 2000)
    b = source("b", 100)
    dataset("twice", b + b)
    command = ["shardmill", "curate", "a:3", "twice:1", "--out", "out", "--dedup", "exact"]
    message = refused(*command, "--max-tokens", "1M")
    largest = int(re.search(r"--max-tokens (\d+)", message)[1])
    assert largest == 4 * sum(len(text) + 1 for text in b) and "twice has" in message
    assert not Path("out").exists()
    refused(*command, "--max-tokens", largest + 1)
    assert re.search(r"25\.\d% of train is twice", run(*command, "--max-tokens", largest).out)
    assert tokens_by_source("out")["b"] == largest // 4


def test_a_source_of_weight_0_gives_only_its_val_and_its_copies_go():
    old, new = sentences(5), sentences(5, 1)
    dataset("old", old, ["held out"]), dataset("new", new + old[:2])
    shardmill.curate(["old:0", "new:1"], "out", dedup="exact")
    assert (texts("out"), texts("out", "val")) == (new, ["held out"])


def test_a_sample_is_uniform_seeded_and_within_a_larger_one():
    documents = source("a", 3000) + source("b", 1000, longest=400)
    samples = {}
    for seed, size in [(0, 100_000), (1, 100_000), (0, 50_000)]:
        data = shardmill.curate(["a", "b"], f"out{seed}{size}", max_tokens=size, seed=seed)
        assert size - 400 <= data.num_tokens <= size
        samples[seed, size] = set(texts(data.path))
    first = samples[0, 100_000]
    assert samples[0, 50_000] < first and len(first & samples[1, 100_000]) < 0.3 * len(first)
    is_in, share = np.array([text in first for text in documents]), len(first) / 4000
    by_length = np.argsort(list(map(len, documents)), kind="stable")
    for chosen in (is_in, is_in[by_length]):
        counts = chosen.reshape(8, -1).sum(axis=1)
        assert np.abs(counts - 500 * share).max() < 4 * (500 * share * (1 - share)) ** 0.5


def test_a_limit_above_an_unweighted_source_keeps_all_and_says_so():
    documents = source("a", 10)
    assert "all are kept" in run("shardmill", "curate", "a", "--out", "o", "--max-tokens", "1B").err
    assert texts("o") == documents


def test_a_sample_goes_on_past_a_long_document_and_a_mix_that_cannot_is_refused():
    source("a", 300)
    dataset("b", [*(f"{n}".ljust(50, "b") for n in range(200)), *["b" * 9000] * 40])
    for seed in range(3):
        shardmill.curate(["a:1", "b:1"], f"out{seed}", max_tokens=10_000, seed=seed)
        assert all(4500 <= size <= 5000 for size in tokens_by_source(f"out{seed}").values())
    dataset("book", ["b" * 50_000])
    message = refused("shardmill", "curate", "a:1", "book:1", "--out", "out")
    assert "book fills only 0 of its" in message and not Path("out").exists()


@pytest.mark.parametrize("sources", ["one two", "one:1 two:1 --shuffle"])
def test_train_never_keeps_a_copy_of_val(sources):
    documents = sentences(200)
    dataset("one", documents[2:] + documents[-1:], documents[:2])
    dataset("two", documents[10:], documents[:10])
    ended = run("shardmill", "curate", *sources.split(), "--out", "out")
    assert [line["document"] for line in removed("out")] == list(range(8))
    assert texts("out", "val") == documents[:2] + documents[:10]
    assert not set(texts("out")) & set(documents[:10])
    assert "exact duplicates of val documents: 8" in ended.out


@pytest.mark.slow
def test_a_shuffled_mix_has_its_shares_in_every_shard():
    source("a", 12_000), source("b", 4000)
    weights = {"a": 0.8, "b": 0.2}
    shardmill.curate(weights, "plain", max_tokens="1M")
    shardmill.curate(weights, "out", max_tokens="1M", shuffle=True, shard_size="100k")
    assert sorted(texts("out")) == sorted(texts("plain")) != texts("out")
    shards = sorted(Path("out").glob("*_train_*.bin"))
    assert len(shards) == 10
    for shard in shards:
        counts = Counter(read_llmc(shard))
        # A shard has about 970 documents, whose lengths vary: the deviation is 0.015.
        assert abs(counts[ord("b")] / (counts[ord("a")] + counts[ord("b")]) - 0.2) < 0.055


def test_a_shuffle_is_uniform_over_the_whole_dataset():
    source("a", 8000)
    data = shardmill.curate("a", "out", shuffle=True)
    order = np.array([int(text.rstrip("a")) for text in texts("out")])
    assert sorted(order) == list(range(8000))
    assert [data.origin(n) for n in range(9)] == [f"input.jsonl, row {n + 1}" for n in order[:9]]
    # Where a document comes from tells nothing of where it goes, or of its neighbour.
    for pairs in ((order, np.arange(8000)), (order, np.roll(order, 1))):
        cells = np.histogram2d(*pairs, bins=10)[0]
        assert 45 < ((cells - 80) ** 2 / 80).sum() < 130  # chi-squared, 81 degrees of freedom
    assert texts("out", "val") == texts("a", "val")


@pytest.mark.slow
def test_every_order_of_three_documents_is_as_likely():
    make_dataset("in", [[0], [1], [2]])
    orders = Counter()
    for seed in range(150):
        data = shardmill.curate("in", f"out{seed}", shuffle=True, seed=seed)
        orders[tuple(int(document[1]) for document in data)] += 1
    assert all(10 <= orders[order] <= 42 for order in itertools.permutations(range(3)))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("a:1 b", "b has no weight"),
        ("a:0 b", "b has no weight"),
        ("a:0 b:0", "every source has weight 0"),
        ("a:-1 b:1", "give a number, 0 or more"),
        ("a:nan b:1", "give a number, 0 or more"),
        ("a:1 b:1 --min-doc-tokens 300", "a has 0 train tokens left"),
        ("a --max-tokens 2", "no train document would be left"),
    ],
)
def test_a_mix_that_cannot_be(sources, message):
    source("a", 5), source("b", 5)
    assert message in refused("shardmill", "curate", *sources.split(), "--out", "out")
    assert not Path("out").exists()
