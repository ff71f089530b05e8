"""A difference comes with an honest interval, and a leak wins nothing."""

import random
from statistics import stdev

import numpy as np
import pytest

from shardmill.runs.verdicts import judge
from tests.commands import write_jsonl
from tests.studies.helpers import ablate, paragraphs, text_dataset

pytestmark = pytest.mark.usefixtures("inline_studies")
LEARNS = {"steps": 40, "batch_size": 8, "width": 32, "val_every": 99}


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_the_interval_has_the_width_that_tables_of_students_t_give(seeds, t):
    scores = np.random.default_rng(0).normal(size=seeds).tolist()
    difference, (low, high), _ = judge(scores, [1.0] * seeds)
    assert difference == pytest.approx(np.mean(scores) - 1) == (low + high) / 2
    assert (high - low) / 2 == pytest.approx(t * stdev(scores) / seeds**0.5, rel=3e-4)


def test_equal_arms_are_told_apart_one_time_in_twenty_however_much_the_seeds_differ():
    rng, trials = np.random.default_rng(0), 1000
    scores = rng.normal(size=(trials, 2, 3)) + 50 * rng.normal(size=(trials, 1, 3))
    verdicts = [judge(*pair).verdict for pair in scores.tolist()]
    assert 15 <= verdicts.count("better") <= 36 and 15 <= verdicts.count("worse") <= 36


def test_the_words():
    assert judge([1.0, 2.0, 3.0], [1.5, 2.51, 3.49]).verdict == "better"
    assert judge([1.0, 2.0, 3.0], [1.5, 2.51, 3.49], lower_is_better=False).verdict == "worse"
    assert judge([1.0, 2.0], [1.0, 2.0]) == (0, [0, 0], "cannot tell")
    assert judge([1.0], [9.0]) == (-8, None, "cannot tell")


@pytest.mark.soak
def test_a_reshuffled_copy_is_seldom_found_different(data, tmp_path):
    verdicts = []
    for number in range(20):
        texts = random.Random(number).sample(paragraphs("prose")[:300], 300)
        arms = {"first": data / "prose", "copy": text_dataset(tmp_path / f"copy{number}", texts)}
        study = ablate(data, arms, tmp_path / str(number), seed=3 * number, **LEARNS)
        assert study.arms["copy"]["held"]["difference"] != 0
        verdicts.append(study.arms["copy"]["held"]["verdict"])
    print(verdicts)
    assert verdicts.count("cannot tell") >= 17


@pytest.mark.soak
def test_scrambled_words_are_found_worse(data, tmp_path):
    """Only a model that reads past one word can tell, and that takes a while with bytes."""
    rng, texts = random.Random(0), [text.split(" ") for text in paragraphs("prose")[:300]]
    scrambled = [" ".join(rng.sample(words, len(words))) for words in texts]
    arms = {"prose": data / "prose", "scrambled": text_dataset(tmp_path / "data", scrambled)}
    size = {"steps": 600, "batch_size": 16, "width": 64, "layers": 2, "val_every": 999}
    study = ablate(data, arms, tmp_path / "study", **size)
    print(study)
    assert study.arms["scrambled"]["held"]["verdict"] == "worse"


@pytest.mark.slow
def test_an_arm_that_holds_the_held_out_text_is_not_found_better_for_it(data, tmp_path):
    prose, rng = paragraphs("prose"), random.Random(0)
    odd = [" ".join(rng.choices(["xq", "zzk", "qjx", "kzq", "jjz"], k=60)) for _ in range(5)]
    arms = {
        "fair": data / "little",
        "leaky": text_dataset(tmp_path / "leaky", prose[300:330] + odd),
    }
    sets = {"held": write_jsonl(tmp_path / "held.jsonl", prose[330:335] + odd)}

    naive = ablate(data, arms, tmp_path / "study", val_set=sets, keep_val_copies=True, **LEARNS)
    assert naive.arms["leaky"]["held"]["verdict"] == "better"
    study = ablate(data, arms, tmp_path / "study", val_set=sets, **LEARNS)
    assert study.arms["leaky"]["held"]["difference"] > 0
    size = len("".join(prose[330:335]).encode())
    assert study.sets == {"held": {"documents": 5, "bytes": size, "left_out": 5, "shortened": 0}}
