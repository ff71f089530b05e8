"""`ablate`: what its runs are, what it says, and what a second call does."""

import base64
import json
import os
import re
import shutil
import signal
import time
import tomllib

import pytest
import torch

import shardmill
from shardmill.errors import ShardmillError
from shardmill.jobs.calls import CallWorker
from shardmill.jobs.executors.local import LocalPool
from shardmill.jobs.passes.runner import TaskRunner
from tests.commands import finish, refused, run, start, write_jsonl
from tests.datasets import FIXTURES
from tests.studies.helpers import FLAGS, TINY, ablate, paragraphs, text_dataset, trained_at

pytestmark = pytest.mark.usefixtures("inline_studies")


def settings_of(out, arm, seed=0):
    tables = tomllib.loads((out / f"arms/{arm}/seed-{seed}/settings.toml").read_text())
    return {k: v for name, table in tables.items() if name != "record" for k, v in table.items()}


def command(data, out, *more):
    arms = [f"prose={data}/prose", f"mix={data}/little:1,{data}/code:3"]
    return ["ablate", *arms, "--val-set", data / "held.jsonl", "--out", out, *FLAGS, *more]


@pytest.mark.usefixtures("plots")
def test_the_table_the_json_and_the_report_give_the_scores_of_plain_runs(data, tmp_path):
    out = tmp_path / "study"
    first = run("shardmill", *command(data, out, "--seeds", 2, "--seed", 5, "--json"))
    scores = json.loads(first.out)["arms"]
    mix, sets = {data / "little": 1, data / "code": 3}, {"held": data / "held.jsonl"}
    alone = shardmill.train(mix, out=tmp_path / "alone", seed=6, val_set=sets, **TINY)
    own, baseline = scores["mix"]["held"], scores["prose"]["held"]
    assert own["bpb"][1] == pytest.approx(alone.metrics[-1]["val_set_bpb"]["held"], abs=1e-6)
    assert own["difference"] == pytest.approx((sum(own["bpb"]) - sum(baseline["bpb"])) / 2)
    assert re.search(r"mix: 25.0% little \(\S+ tokens, [\d.]+ epochs\), 75.0% code", first.err)
    assert "4 runs, 1.54K tokens" in first.err

    again = run("shardmill", *command(data, out, "--seeds", 2, "--seed", 5))
    low, high = own["interval"]
    cells = [f"{own['difference']:+.4f}", f"{low:+.4f} to {high:+.4f}", own["verdict"]]
    row = next(line for line in again.out.splitlines() if line.startswith("mix"))
    assert re.split("  +", row)[2:] == cells and "all 4 runs are done" in again.err

    compared = shardmill.compare([out], out=tmp_path / "compare.png")
    [verdict] = compared.verdicts["held bits per byte"].values()  # its first group is the mix
    assert verdict["interval"] == pytest.approx([-high, -low], abs=1e-5)

    run("shardmill", "report", out, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "".join(f"<td>{cell}</td>" for cell in cells) in page
    image = base64.b64decode(re.search(r'src="data:image/png;base64,(.*?)"', page)[1])
    assert image == (out / "results.png").read_bytes() and image.startswith(b"\x89PNG")


def test_names_stay_text_in_the_report(data, tmp_path):
    study = ablate(data, {"<script>$x$": data / "little"}, tmp_path / "study", seeds=1)
    shardmill.report([data / "little", study], out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_the_defaults_are_chosen_once_and_kept_for_later_arms(data, tmp_path):
    free = {"steps": None, "batch_size": None, "seq_len": None, "seeds": 1}
    arms = {"prose": data / "prose", "little": data / "little"}
    plan = ablate(data, arms, tmp_path / "study", dry_run=True, **free)
    alone = [
        ablate(data, {name: arm}, tmp_path / name, dry_run=True, **free).training[name]["tokens"]
        for name, arm in arms.items()
    ]
    assert alone[0] > alone[1] and not (tmp_path / "study").exists()
    assert [own["tokens"] for own in plan.training.values()] == [alone[1]] * 2
    assert 3.5 < plan.training["little"]["epochs"]["little"] <= 4

    ablate(data, {"little": arms["little"]}, tmp_path / "study", **free)
    ablate(data, {"prose": arms["prose"]}, tmp_path / "study", **free)
    ours, theirs = (settings_of(tmp_path / "study", arm) for arm in arms)
    assert {name for name in ours | theirs if ours.get(name) != theirs.get(name)} == {"shards"}

    scarce = {"scarce": text_dataset(tmp_path / "scarce", paragraphs("prose")[:9])}
    with pytest.raises(ShardmillError, match=f"passes over scarce.* give tokens={alone[1]}"):
        ablate(data, scarce, tmp_path / "study", **free)
    assert ablate(data, scarce, tmp_path / "study", dry_run=True, tokens=alone[1], **free).cost[
        "runs"
    ]


def test_a_new_arm_seed_or_set_trains_only_what_is_new_and_scores_as_a_new_study(data, tmp_path):
    out, arms = tmp_path / "study", {"prose": data / "prose"}
    ablate(data, arms, out, seeds=1)
    before = trained_at(out)
    arms["leaky"] = text_dataset(tmp_path / "leaky", paragraphs("prose")[300:335])
    code = write_jsonl(tmp_path / "code.jsonl", paragraphs("code")[:3])
    sets = {"held": data / "held.jsonl", "code": code}
    grown = ablate(data, arms, out, seeds=2, val_set=sets)
    assert before.items() < trained_at(out).items() and len(trained_at(out)) == 4
    assert grown.cost["runs"] == 3 and grown.sets["held"]["left_out"] == 5
    new = ablate(data, arms, tmp_path / "new", seeds=2, val_set=sets)
    assert grown.arms == new.arms


def test_a_change_is_refused_by_name_and_settings_need_not_be_repeated(data, tmp_path):
    out, arms = tmp_path / "study", {"a": data / "prose"}
    first = ablate(data, arms, out, seeds=1, lr=0.01, seed=5)
    before = trained_at(out)
    for changed, settings, message in [
        (arms, {"lr": 0.02}, "lr was 0.01 and is now 0.02"),
        ({"b": data / "code"}, {"steps": 4}, "steps was 3 and is now 4"),
        ({"b": data / "code"}, {"precision": "bf16"}, "precision was fp32 and is now bf16"),
        ({"a": {"shards": data / "prose", "precision": "bf16"}}, {}, "called a: precision was"),
        ({"a": data / "code"}, {}, "another arm called a: its data"),
        ({"a": {"shards": data / "prose", "clip": 2}}, {}, "called a: clip was not set"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            ablate(data, changed, out, seeds=1, **settings)
    moved = {"a": shutil.copytree(data / "prose", tmp_path / "moved")}
    again = shardmill.ablate(moved, val_set=data / "held.jsonl", out=out, seeds=1, device="cpu")
    assert again.arms == first.arms and trained_at(out) == before


def test_arms_of_a_toml_file_may_differ_in_settings_and_keep_the_length(data, tmp_path):
    (tmp_path / "study.toml").write_text(f"""
        shards = "{data}/prose"
        seeds = 1
        val-set = {{ held = "{data}/held.jsonl" }}
        [arms]
        plain = {{}}
        [arms.small-batch]
        batch-size = 2
        lr = 0.003
    """)
    out = tmp_path / "study"
    more = [f"code={data}/code", "--config", tmp_path / "study.toml"]
    assert "from plain" in run("shardmill", "ablate", *more, "--out", out, *FLAGS).out
    plain, code, small = (settings_of(out, arm) for arm in ("plain", "code", "small-batch"))
    assert (plain["steps"], small["steps"], small["lr"]) == (3, 6, 0.003)
    assert small["shards"] == plain["shards"] != code["shards"] and len(trained_at(out)) == 3


def test_data_that_is_replaced_during_a_study_reaches_no_score(data, tmp_path, monkeypatch):
    own = shutil.copytree(data / "little", tmp_path / "own")

    def replace_after_a_run(line):
        if "seed 0" in line:
            shutil.rmtree(own)
            shutil.copytree(data / "code", own)

    monkeypatch.setattr("shardmill.studies.study.say", replace_after_a_run)
    with pytest.raises(ShardmillError, match="seed 1: own changed during the study"):
        ablate(data, {"a": own}, tmp_path / "study", seeds=2, workers=1)


def test_a_runs_own_settings_serve_for_a_study_unless_the_run_is_trained_on(data, tmp_path):
    first = ablate(data, {"a": data / "little"}, tmp_path / "first", seeds=1, lr=0.02)
    folder, sets = tmp_path / "first/arms/a/seed-0", {"held": data / "held.jsonl"}
    like_it = {"config": folder / "settings.toml", "val_set": sets, "seeds": 1, "threads": 1}
    assert shardmill.ablate({"a": {}}, out=tmp_path / "second", **like_it).arms == first.arms
    shardmill.train(out=folder, steps=4)
    with pytest.raises(ShardmillError, match="past its planned 3 steps"):
        ablate(data, {"a": data / "little"}, tmp_path / "first", seeds=1, val_set=data / "code")


def test_a_stored_study_opens_and_trains_nothing_again(tmp_path):
    out = shutil.copytree(FIXTURES / "study-v1/study", tmp_path / "study")
    stored = json.loads((out / "results.json").read_bytes())
    assert shardmill.report(out, tmp_path / "report.html").studies[0].arms == stored["arms"]
    arms = {"a": {}, "b": {"lr": 0.001}}
    own = {
        "shards": FIXTURES / "v2-c0a1226/dataset/rows",
        "val_set": FIXTURES / "study-v1/held.txt",
    }
    again = shardmill.ablate(arms, out=out, seeds=2, device="cpu", **own)
    assert again.arms == stored["arms"] and not trained_at(out)


def test_arms_continue_one_checkpoint(data, tmp_path):
    sets = {"held": data / "held.jsonl"}
    base = shardmill.train(data / "prose", out=tmp_path / "base", val_set=sets, **TINY)
    arms, out = {"little": data / "little", "code": data / "code"}, tmp_path / "study"
    ablate(data, arms, out, init=base, seeds=1)
    for arm in arms:
        start = shardmill.Run(out / f"arms/{arm}/seed-0").metrics[0]
        assert start["val_set_bpb"] == pytest.approx(base.metrics[-1]["val_set_bpb"])
    shardmill.train(out=base.path, steps=4)
    with pytest.raises(ShardmillError, match="its first weights"):
        ablate(data, arms, out, init=base, seeds=1)


def test_a_function_makes_each_runs_model(data, tmp_path):
    def bigram(width):
        return lambda: torch.nn.Sequential(
            torch.nn.Embedding(257, width), torch.nn.Linear(width, 257)
        )

    arms = {"a": {"model": bigram(4)}, "twin": {"model": bigram(4)}, "wide": {"model": bigram(8)}}
    own = {"shards": data / "prose", "layers": None, "width": None, "heads": None, "seeds": 1}
    study = ablate(data, arms, tmp_path / "study", **own)
    assert study.arms["twin"]["held"]["difference"] == 0 != study.arms["wide"]["held"]["difference"]
    with pytest.raises(ShardmillError, match="a function that it is given"):
        ablate(data, {"a": {"model": bigram(5)}}, tmp_path / "study", **own)
    with pytest.raises(ShardmillError, match="give a function that makes one"):
        ablate(data, {"a": {"model": bigram(4)()}}, tmp_path / "other", **own)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a={0}/prose a={0}/code {1}", "two are called a"),
        ("a={0}/prose A={0}/code {1}", "would share a folder"),
        ("a= {1}", "a has no data"),
        ("a={0}/prose:1,{0}/code {1}", "the arm a: .* has no weight"),
        ("a={0}/prose b={0}/nowhere {1}", "the arm b: .*nowhere"),
        ("a={0}/prose", "give --val-set"),
        ("{1}", "give the arms"),
    ],
)
def test_mistakes_are_named(data, tmp_path, words, message):
    words = words.format(data, f"--val-set {data}/held.jsonl").split()
    assert re.search(message, refused("shardmill", "ablate", *words, "--out", tmp_path / "study"))


@pytest.mark.parametrize("name", ["results.json", "settings.toml", "manifest.json"])
def test_a_folder_with_other_results_a_run_or_a_dataset_is_refused(data, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ShardmillError, match="is not a study"):
        ablate(data, {"a": data / "prose"}, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "seed is the same for all arms"),
        ({"init": "gpt2"}, "init is the same for all arms"),
        ({"warm_up": 1}, "warm_up is not a setting: did you mean warmup"),
    ],
)
def test_an_arms_own_settings_are_checked(data, tmp_path, settings, message):
    with pytest.raises(ShardmillError, match=f"the arm a: {message}"):
        ablate(data, {"a": settings}, tmp_path, shards=data / "prose")


@pytest.mark.slow
def test_a_killed_study_on_two_workers_ends_as_an_unbroken_one(data, tmp_path):
    flags = ["--seeds", 2, "--save-every", 1, "--log-every", 1, "--json"]
    out = tmp_path / "killed"
    process = start("shardmill", *command(data, out, "--workers", 2, *flags))
    while not any(out.glob("arms/*/seed-1/checkpoints/step-*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    assert not (out / "results.json").exists()
    resumed, whole = (
        run("shardmill", *command(data, to, *flags)) for to in (out, tmp_path / "whole")
    )
    assert json.loads(resumed.out)["arms"] == json.loads(whole.out)["arms"]


def gpus_seen(_):
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.soak
def test_each_worker_sees_only_its_own_gpu():
    pool = LocalPool(CallWorker(None), ["3", "GPU-8f"])
    try:
        pool.start(pool.capacity)
        runner, seen = TaskRunner(pool), set()
        while len(runner.idle) < 2:
            seen |= set(runner.map(gpus_seen, [()]))
        assert set(runner.map(gpus_seen, [(), ()])) == {"3", "GPU-8f"}
    finally:
        pool.close()
