"""CORE's rules, beside a plain program that runs the model on each whole text."""

import json
import random

import numpy as np
import pytest

import shardmill
from shardmill.evals.tasks import core
from tests import commands
from tests.datasets import byte_tokenizer
from tests.loader.helpers import write_jsonl
from tests.models import logits_of, make_run, small_model

CONTEXT, DELIMITER = 96, 256
MODEL = small_model(context=CONTEXT)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), MODEL, byte_tokenizer())


def made_up(kind, count):
    generator = random.Random(0)

    def words(count):
        """They often begin or end alike, but none is the start of another."""
        sizes = (generator.randrange(6) for _ in range(count))
        return [f"{''.join(generator.choices('ab', k=size))}." for size in sizes]

    def row(gold):
        text, ending = words(2)
        if kind == "completion":
            return {"context": f" {text}\n", "continuation": ending}
        if kind == "schema":
            return {
                "context_options": [f"A{text}", f"Bb{text}"],
                "continuation": ending,
                "gold": gold,
            }
        return {"query": f"{text} ", "choices": [*words(2), "abc."], "gold": gold}

    return [row(n % 2) for n in range(count)]


def alternatives(row, separator):
    if "context" in row:
        return [(row["context"].strip() + separator, row["continuation"])]
    if "query" in row:
        return [(row["query"] + separator, choice) for choice in row["choices"]]
    return [(context + separator, row["continuation"]) for context in row["context_options"]]


def expected_result(rows, index, shots, separator=" "):
    """Return the index of the best alternative, each one's total, and the right ending's bits."""
    others = random.Random(1234 + index).sample(rows[:index] + rows[index + 1 :], shots)
    opening = "".join(
        "".join(alternatives(o, separator)[o.get("gold", 0)]) + "\n\n" for o in others
    )
    row, pairs = rows[index], alternatives(rows[index], separator)
    texts = [[DELIMITER, *(opening + context + ending).encode()] for context, ending in pairs]
    same = [len(set(column)) == 1 for column in zip(*texts, strict=False)]
    same_from_end = [len(set(column)) == 1 for column in zip(*map(reversed, texts), strict=False)]
    ranked, bits = [], []
    for text, (context, ending) in zip(texts, pairs, strict=True):
        read = text[-CONTEXT:]
        each = logits_of(MODEL, read[:-1]).log_softmax(1)[range(len(read) - 1), read[1:]].numpy()
        count = len(ending) + len(context) - len(context.rstrip())
        bits.append(-each[-count:].sum() / np.log(2))
        if "query" in row:
            count = len(text) - same.index(False)
        elif "context_options" in row:
            count = same_from_end.index(False)
        ranked.append(each[-count:])
    best = np.argmax([each.mean() for each in ranked])
    return best, [each.sum() for each in ranked], bits[row.get("gold", 0)]


def assert_same(path, rows, shots, separator=" "):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == len(rows)
    for index, line in enumerate(lines):
        best, totals, bits = expected_result(rows, index, shots, separator)
        assert line.get("predicted", 0) == best
        assert [*line["log_probabilities"], line["bits"]] == pytest.approx(
            [*totals, bits], rel=1e-4
        )
    return lines


@pytest.mark.parametrize("shots", [0, 2, 9])  # nine make most texts too long
@pytest.mark.parametrize("kind", ["choice", "schema", "completion"])
def test_each_example_is_scored_by_cores_rules(run, tmp_path, kind, shots):
    task = write_jsonl(tmp_path / "task.jsonl", rows := made_up(kind, 16))
    results = tmp_path / "results.jsonl"
    shardmill.evaluate(run, task=task, shots=shots, scoring="core", limit=12, per_example=results)
    assert_same(results, rows[:12], shots)


@pytest.fixture
def bundle(tmp_path):
    """Two of CORE's tasks."""
    for name, kind in [("reading_comprehension/boolq", "choice"),
                       ("language_understanding/winograd_wsc", "schema")]:  # fmt: skip
        (path := tmp_path / f"bundle/eval_data/{name}.jsonl").parent.mkdir(parents=True)
        write_jsonl(path, made_up(kind, 13))
    return tmp_path / "bundle"


def test_a_task_of_core_is_shuffled_and_has_its_own_shots_and_separator(run, bundle, tmp_path):
    (bundle / "eval_data/language_understanding/winograd_wsc.jsonl").unlink()
    shardmill.evaluate(run, core=bundle / "eval_data", per_example=tmp_path / "results.jsonl")
    rows = made_up("choice", 13)
    random.Random(1337).shuffle(shuffled := list(rows))
    lines = assert_same(tmp_path / "results.jsonl", shuffled, 10, "\nAnswer: ")
    assert [rows[line["example"]] for line in lines] == shuffled


def test_missing_tasks_are_named_and_leave_no_core(run, bundle):
    found = shardmill.evaluate(run, core=bundle)["core"]
    assert found["score"] is None and found["incomplete"] == ["winograd", "boolq"]
    assert len(found["missing"]) == 20 and "squad" in found["missing"]
    ended = commands.run("evaluate", run, "--core", bundle)
    assert "no CORE, since these tasks are missing: hellaswag_zeroshot, jeopardy" in ended.out
    assert not any(line.startswith("CORE") for line in ended.out.splitlines())
    assert "there will be no CORE" in ended.err


def test_core_is_the_mean_above_chance_of_whole_tasks_only(run, bundle, monkeypatch):
    small = {name: core.CORE_TASKS[name]._replace(examples=13) for name in ("winograd", "boolq")}
    monkeypatch.setattr(core, "CORE_TASKS", small)
    found = shardmill.evaluate(run, core=bundle)["core"]
    winograd, boolq = found["tasks"].values()
    expected = ((winograd["accuracy"] - 0.5) / 0.5 + (boolq["accuracy"] - 0.62) / 0.38) / 2
    error = np.hypot(winograd["accuracy_stderr"] / 0.5, boolq["accuracy_stderr"] / 0.38) / 2
    assert (found["score"], found["score_stderr"]) == pytest.approx((expected, error))
    assert "partial_mean" not in found
    printed = commands.run("evaluate", run, "--core", bundle).out
    assert printed.endswith(f"\nCORE       {expected:.4f} ± {error:.4f} (2 tasks)\n")
    assert shardmill.evaluate(run, core=bundle, limit=12)["core"]["score"] is None
