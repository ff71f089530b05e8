"""Tasks and samples while a run trains."""

import json
import os
import signal

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.evals.likelihood import TokenizedTask
from shardmill.evals.tasks import choosing
from shardmill.evals.tasks.examples import ChoiceExample
from shardmill.evals.tasks.task import harness_task
from tests.references import prose as paragraphs
from tests.training.runs import column, metrics, train, train_on_ranks


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """More than a batch of each, by the keyword of `evaluate`."""
    folder, words = tmp_path_factory.mktemp("tasks"), " ".join(paragraphs(40)).split()
    some = [words[n : n + 5] for n in range(0, 400, 5)]
    rows = {
        "lambada": [{"text": " ".join(each)[:30]} for each in some],
        "hellaswag": [
            {"activity_label": "A", "ctx_a": w[0], "ctx_b": "", "endings": w[1:], "label": n % 4}
            for n, w in enumerate(some)
        ],
        "task": [{"question": w[0], "choices": w[1:], "answer": n % 4} for n, w in enumerate(some)],
    }
    for name, examples in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return {name: folder / f"{name}.jsonl" for name in rows}


@pytest.fixture(scope="module")
def flags(code, tasks):
    files = " ".join(f"--{name} {path}" for name, path in tasks.items())
    every = "--eval-every 3 --sample-every 2 --save-every 1 --keep-checkpoints 9"
    return f"--shards {code} --steps 4 {files} --sample-prompt def if class {every}"


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    train(out := tmp_path_factory.mktemp("alone"), flags)
    return out


def assert_same_scores(found, expected):
    assert found == {name: pytest.approx(scores, rel=1e-3) for name, scores in expected.items()}


def test_they_follow_their_schedules_and_equal_what_the_checkpoint_gives(alone, tasks):
    entries = metrics(alone)
    assert [entry["step"] for entry in entries if "tasks" in entry] == [3, 4]
    assert [entry["step"] for entry in entries if "samples" in entry] == [2, 4]
    third = shardmill.Run(alone / "checkpoints/step-000003")
    assert_same_scores(entries[2]["tasks"], third.evaluate(**tasks))
    for sample in entries[3]["samples"]:
        again = shardmill.Run(alone).generate(sample["prompt"], max_tokens=100, seed=0)
        assert sample["prompt"] + sample["text"] == again


def test_they_do_not_change_what_is_learned(code, tasks, tmp_path):
    flags = f"--shards {code} --steps 3 --dropout 0.2"
    evals = f"--task {tasks['task']} --eval-limit 3 --eval-every 1 --sample-every 2"
    watched = train(tmp_path / "watched", f"{flags} {evals}")
    assert column(watched) == column(train(tmp_path / "plain", flags))
    assert watched[0]["tasks"]["task"]["examples"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_share_them_and_get_the_same(alone, flags, tmp_path, parallel):
    shared, expected = train_on_ranks(tmp_path, f"{flags} --parallel {parallel}"), metrics(alone)
    assert_same_scores(shared[-1]["tasks"], expected[-1]["tasks"])
    assert shared[-1]["samples"] == expected[-1]["samples"]
    assert column(shared, "bytes") == column(expected, "bytes")


def interrupt_while_scoring(run, flags, monkeypatch):
    def score(*arguments, real=TokenizedTask.score):
        monkeypatch.setattr(TokenizedTask, "score", real)
        os.kill(os.getpid(), signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(TokenizedTask, "score", score)
    with pytest.raises(KeyboardInterrupt):
        train(run, flags)


def test_scores_that_ctrl_c_cut_short_are_made_up_for(alone, flags, tmp_path, monkeypatch):
    interrupt_while_scoring(tmp_path, flags, monkeypatch)
    assert metrics(tmp_path)[-1]["step"] == 3 and "tasks" not in metrics(tmp_path)[-1]
    resumed = train(tmp_path, flags)
    assert [entry.get("tasks") for entry in resumed] == [e.get("tasks") for e in metrics(alone)]


def test_the_plan_announces_scores_that_the_last_step_owes(flags, tmp_path, monkeypatch, capsys):
    interrupt_while_scoring(tmp_path, f"{flags} --steps 1", monkeypatch)
    capsys.readouterr()
    assert "tasks" in train(tmp_path, f"{flags} --steps 1")[-1]
    assert "no step is left" not in capsys.readouterr().err


def test_a_bad_task_is_refused_before_anything_is_written(code, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text('{"question": "a", "choices": ["b", "c"]}')
    for flags, message in [
        (f"--task {bad}", "bad.jsonl, line 1 is in no layout of a task"),
        (f"--lambada {tmp_path}/gone", "there is no .*gone"),
        ("--eval-every 5", "--eval-every needs --lambada, --hellaswag or --task"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            train(tmp_path / "run", f"--shards {code} --steps 2 {flags}")
    assert not (tmp_path / "run").exists()


def test_a_finished_run_says_where_to_get_scores_and_samples(code, tasks, tmp_path, capsys):
    flags = f"--shards {code} --steps 2"
    before = train(tmp_path, flags)
    assert train(tmp_path, f"{flags} --task {tasks['task']} --sample-prompt def") == before
    said = capsys.readouterr().err
    assert "use `shardmill evaluate`" in said and "use `shardmill generate`" in said


def test_a_run_stores_a_named_task_by_its_name(tmp_path, code, monkeypatch):
    examples = [ChoiceExample("Is it", ["yes", "no"])]
    monkeypatch.setattr(
        choosing, "read_hub_task", lambda name, *_: harness_task(name, examples, 1, 0)
    )
    entries = train(tmp_path / "run", f"--shards {code} --steps 1 --task piqa")
    assert list(entries[-1]["tasks"]) == ["piqa"]
    assert 'task = ["piqa"]' in (tmp_path / "run/settings.toml").read_text()
