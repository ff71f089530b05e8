"""`fit-classifier`: what it reads, what it fits, and whether its AUC is honest."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import shardmill
from shardmill.ops.classifier import examples, regression
from shardmill.ops.classifier.model import Classifier
from tests.commands import refused, run, write_jsonl
from tests.ops.classifier.test_model import as_texts, counts

pytestmark = pytest.mark.usefixtures("inline_workers")

COMMON = ["the", "of", "and", "to", "in", "is", "was", "for", "it", "with", "as", "on", ".", ","]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts_with(words, count, seed=0):
    rng = random.Random(f"{words} {seed}")
    return [" ".join(rng.choices(COMMON + words.split(), k=20)) for _ in range(count)]


GOOD, BAD = texts_with("river grain flour", 20), texts_with("click buy cheap", 20)


def fit(good, bad, **options):
    return shardmill.fit_classifier(good, bad, "q.model", overwrite=True, **options)


def scores(texts):
    return Classifier.load("q.model").probabilities(as_texts(*texts))


def test_the_command_fits_a_classifier_that_ranks_new_texts():
    flags = ["--good", write_jsonl(Path("a.jsonl"), GOOD), "--out", "q.model"]
    flags += ["--bad", write_jsonl(Path("b.jsonl"), BAD)]
    printed = run("shardmill", "fit-classifier", *flags).out
    facts = json.loads(run("shardmill", "fit-classifier", *flags, "--json").out)
    assert f"AUC {facts['auc']:.3f}" in printed and "good: 20 examples" in printed
    low, high = facts["auc_interval"]
    assert 0.5 < low < 0.95 < facts["auc"] <= high

    good = scores(texts_with("river grain flour", 50, seed=1))
    bad = scores(texts_with("click buy cheap", 50, seed=1))
    assert good.mean() > 0.6 > 0.4 > bad.mean()
    assert len({*good, *bad}) == 100
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "b.jsonl", "q.model"]


def test_the_weights_minimise_the_stated_loss_on_all_examples_of_unequal_sides():
    good, bad = GOOD[:8], texts_with("click buy grain", 60)
    fit(good, bad)
    rows = [counts(text) for text in good + bad]
    buckets = sorted(set().union(*rows))
    x = np.array([[1 + np.log(row[it]) if it in row else 0 for it in buckets] for row in rows])
    x = np.column_stack([x / np.linalg.norm(x, axis=1, keepdims=True), np.ones(len(x))])
    y = np.array([1] * 8 + [0] * 60)
    weights = np.where(y, 60, 8) * 2 / 68  # each side adds up to the harmonic mean of their sizes
    penalty, found = np.diag([0.1] * len(buckets) + [0]), np.zeros(x.shape[1])
    for _ in range(8):  # Newton's method
        p = 1 / (1 + np.exp(-x @ found))
        hessian = x.T * (weights * p * (1 - p)) @ x + penalty
        found -= np.linalg.solve(hessian, x.T @ (weights * (p - y)) + penalty @ found)
    assert scores(good + bad) == pytest.approx(p, abs=0.003)


def test_the_same_texts_give_the_same_bytes_from_any_source(fitted):
    expected = fit(GOOD, BAD)
    contents = Path(expected).read_bytes()
    data = shardmill.prepare(GOOD + BAD, "both", fitted, val_fraction=0)
    shardmill.prepare(GOOD[5:], "rest", fitted, val_fraction=0)
    rows = ({"body": text} for text in reversed(BAD))
    for good, bad, options in [
        (["rest", write_jsonl(Path("first.jsonl"), GOOD[:5])], data[20:], {}),
        ([data[:9], GOOD[9:]], rows, {"text_field": "body"}),
    ]:
        assert fit(good, bad, **options) == expected
        assert Path(expected).read_bytes() == contents


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_number_of_threads():
    rng, before, contents = random.Random(0), torch.get_num_threads(), set()
    texts = [" ".join(map(str, rng.choices(range(10**6), k=2500))) for _ in range(10)]
    for threads in (1, 4):
        torch.set_num_threads(threads)
        try:
            contents.add(Path(fit(texts[:5], texts[5:])).read_bytes())
            assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(before)
    assert len(contents) == 1


def test_copies_and_random_labels_do_not_raise_the_auc():
    good, bad = texts_with("a b c", 150, seed=1), texts_with("a b c", 150, seed=2)
    copies = [text.upper() + "\n" for text in good]
    fitted = fit(good * 2 + copies, bad * 3 + good[:7] + [""])
    assert (fitted.good, fitted.bad) == (150, 150)
    assert fitted.left_out == {
        "good": {"repeated": 300},
        "bad": {"repeated": 300, "also good": 7, "skipped": 1},
    }
    low, high = fitted.auc_interval
    assert 0.3 < low < 0.5 < high < 0.7


def test_the_auc_is_that_of_classifiers_that_did_not_see_the_texts(monkeypatch):
    good, bad = texts_with("river", 10), texts_with("click", 10)
    fitted = fit(good, bad)
    good, bad = (sorted(side, key=examples._key_of) for side in (good, bad))
    good_scores, bad_scores = [], []
    for fold in range(5):
        fit(*([text for text in side if text not in side[fold::5]] for side in (good, bad)))
        good_scores += list(scores(good[fold::5]))
        bad_scores += list(scores(bad[fold::5]))
    assert fitted.auc == pytest.approx(np.greater.outer(good_scores, bad_scores).mean(), abs=0.011)

    monkeypatch.setattr(regression, "_ENOUGH_HELD_OUT", 2)
    first_fold = np.greater.outer(good_scores[:2], bad_scores[:2]).mean()
    assert fit(good, bad).auc == pytest.approx(first_fold)


@pytest.mark.parametrize("limit", [{"MOST_EXAMPLES": 60}, {"MOST_BYTES": 8000}])
def test_a_large_side_is_sampled_from_all_of_it(monkeypatch, capsys, limit):
    for name, value in {**limit, "_BATCH_BYTES": 2000}.items():
        monkeypatch.setattr(examples, name, value)
    kinds = ["aa bb cc", "dd ee ff", "gg hh ii"]
    bad = [text for words in kinds for text in texts_with(words, 300)]
    fitted = fit(GOOD, bad)
    assert 50 <= fitted.bad <= 70
    assert fitted.left_out["bad"] == {"not sampled": 900 - fitted.bad}
    assert "sampled uniformly" in capsys.readouterr().err
    assert (scores(kinds) < scores(["jj kk ll"]) - 0.1).all()
    contents = Path(fitted).read_bytes()
    assert Path(fit(GOOD, bad[::-1])).read_bytes() == contents


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (GOOD[:4], BAD, "good has 4 examples. Give at least 5"),
        (GOOD, [], "bad has 0 examples"),
        (GOOD, BAD[:1] * 9, r"bad has 1 example \(left out: 8 repeated\)"),
        (GOOD, GOOD, "left out: 20 also good"),
        (["missing.jsonl"], BAD, "there is no file 'missing.jsonl'"),
        ([*GOOD, 7], BAD, "good, row 21"),
    ],
)
def test_too_few_examples_and_bad_sources_are_refused(good, bad, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        fit(good, bad)
    assert not Path("q.model").exists()


def test_it_replaces_no_source_and_no_other_file_unasked():
    good, bad = write_jsonl(Path("good/a.jsonl"), GOOD), write_jsonl(Path("b.jsonl"), BAD)
    command = ["shardmill", "fit-classifier", "--good", "good", "--bad", bad, "--out"]
    for source in (good, bad):
        assert "also a source" in refused(*command, source, "--overwrite")
    assert "is a folder" in refused(*command, "good")
    Path("notes").write_text("mine")
    assert "--overwrite" in refused(*command, "notes")
    assert Path("notes").read_text() == "mine"
