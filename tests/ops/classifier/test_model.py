"""A classifier's scores, against a plain statement of them, and its file."""

import gzip
import json
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

import shardmill
from shardmill.ops.classifier.features import features_of
from shardmill.ops.classifier.model import Classifier, is_classifier
from shardmill.ops.curate.workspace import Texts
from tests.commands import refused
from tests.datasets import FIXTURES

STORED = FIXTURES / "classifier-v1"


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "stored.model"
    path.write_bytes(gzip.decompress((STORED / "quality.model.gz").read_bytes()))
    return path


def as_texts(*texts):
    return Texts.join([text.encode(errors="surrogateescape") for text in texts])


def counts(text):
    """The count of each bucket that a text hits."""
    return {entry >> 8: entry & 255 for entry in features_of(as_texts(text)).entries.tolist()}


def test_a_stored_classifier_gives_the_scores_that_it_gave(model, tmp_path, fitted, inline_workers):
    expected = json.loads((STORED / "expected.json").read_bytes())
    data = shardmill.prepare(list(expected), tmp_path / "data", fitted, val_fraction=0)
    shardmill.score(data, {"quality": model})
    assert data.columns()["quality"].to_pylist() == pytest.approx(list(expected.values()), 1e-9)


def test_the_features_count_words_marks_line_ends_and_their_pairs():
    rng = random.Random(0)
    pieces = ["mill", "Mill", "9", "ß", "SS", "Мука", " ", "  ", "\n", "\r\n", ",", "(", "水", "車"]
    for _ in range(200):
        text = "".join(rng.choices(pieces, k=rng.randrange(15)))
        words = re.findall(r"[^\W水車]+|\S|\n", text.casefold())
        expected = Counter([*words, *zip([None, *words], words, strict=False)])
        assert sorted(counts(text).values()) == sorted(expected.values()), text


def test_case_spaces_and_forms_do_not_count_but_order_does():
    assert counts("Große  MÜHLE ｘ\udcff.") == counts("grosse mu\u0308hle x.")
    assert counts("water mill") != counts("mill water")


def test_a_score_is_the_logistic_of_the_weights_times_scaled_log_counts(model):
    texts = ["the mill, the mill, the river", "buy now!!! " * 400, "", " ", "水車"]
    stored = safetensors.numpy.load_file(model)
    expected = []
    for text in texts:
        values = {bucket: 1 + math.log(count) for bucket, count in counts(text).items()}
        total = sum(value * float(stored["weights"][bucket]) for bucket, value in values.items())
        logit = total / (math.hypot(*values.values()) or 1) + float(stored["bias"][0])
        expected.append(1 / (1 + math.exp(-logit)))
    assert Classifier.load(model).probabilities(as_texts(*texts)) == pytest.approx(expected)


def test_huge_texts_get_the_same_scores_alone_as_in_a_batch(model):
    classifier = Classifier.load(model)
    texts = ["x" * 3_000_000, "the mill", "\u2057" * 500_000, " ".join(map(str, range(400_000)))]
    alone = [classifier.probabilities(as_texts(text))[0] for text in texts]
    assert classifier.probabilities(as_texts(*texts)).tolist() == alone
    assert all(0 < score < 1 for score in alone)
    assert len(classifier.probabilities(as_texts())) == 0


def test_no_flipped_byte_or_cut_goes_unnoticed(model):
    whole = model.read_bytes()
    weights = Classifier.load(model).weights
    for at in [*range(8 + whole[0]), 5000, len(whole) - 1]:
        flipped = whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]
        model.write_bytes(flipped)
        with pytest.raises(shardmill.ShardmillError, match=r"damaged|is not a file that"):
            Classifier.load(model)
    model.write_bytes(whole[: weights.nbytes])
    assert is_classifier(model)
    with pytest.raises(shardmill.ShardmillError, match="damaged"):
        Classifier.load(model)


def test_a_foreign_or_newer_file_is_named_as_such(model, tmp_path, fitted, inline_workers):
    foreign = tmp_path / "foreign.safetensors"
    safetensors.numpy.save_file({"weights": np.zeros(3)}, foreign)
    assert not any(map(is_classifier, [foreign, tmp_path, tmp_path / "missing"]))
    with pytest.raises(
        shardmill.ShardmillError, match="not a file that `shardmill fit-classifier`"
    ):
        Classifier.load(foreign)

    model.write_bytes(model.read_bytes().replace(b'version\\": 1', b'version\\": 2'))
    data = shardmill.prepare(["One text."], tmp_path / "data", fitted)
    assert "newer shardmill" in refused("shardmill", "score", data.path, f"quality={model}")
