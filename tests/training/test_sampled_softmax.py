"""The sampled softmax: its gradient, the loss that it reports, and which runs get it."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.objective import Objective
from shardmill.model.sampled_softmax import Candidates
from tests.datasets import FIXTURES
from tests.training.runs import column, rewind, train, train_on_ranks

LARGE = {"vocab_size": 32_000, "layers": 1, "width": 8, "heads": 1, "device": "cpu"}
LARGE |= {"peak_tflops": 1, "keep_val_copies": True}
SAMPLED = "--sampled-softmax --vocab-size 2000 --steps 6 --batch-size 5 --peak-tflops 1"


def model_and_batch(**shape):
    torch.manual_seed(0)
    model = shardmill.GPT(
        shardmill.GPTConfig(vocab_size=2500, layers=1, width=16, heads=2, **shape)
    )
    torch.nn.init.normal_(model.head_weight)
    x, y = torch.randint(2500, (2, 4, 48))
    y[1, :16], y[2, 3:], y[3] = -100, -100, -100
    return model, x, y, torch.isin(torch.arange(2500), y)


@pytest.mark.parametrize("shape", [{"tied": False, "softcap": 5.0}, {"tied": True}])
def test_the_gradient_is_that_of_a_softmax_with_weighted_ids(shape):
    model, x, y, is_target = model_and_batch(**shape)
    weights = torch.where(is_target, 1, 16 * (torch.arange(2500) % 16 == 3))
    expected = F.cross_entropy((model(x) + weights.log()).mT, y, reduction="sum")
    found, _ = Objective(model)(x, y, candidates=Candidates.of(is_target, 19))
    torch.testing.assert_close(
        torch.autograd.grad(found, list(model.parameters())),
        torch.autograd.grad(expected, list(model.parameters())),
        atol=1e-3,
        rtol=1e-3,
    )


def test_the_reported_losses_are_the_full_softmaxs_and_cover_every_target_in_turn():
    model, x, y, is_target = model_and_batch(softcap=5.0)
    true = F.cross_entropy(model(x).mT, y, reduction="none").detach()
    turns = [Objective(model)(x, y, candidates=Candidates.of(is_target, n))[1] for n in range(48)]
    torch.testing.assert_close(torch.stack(turns).mean(dim=0), true)
    torch.testing.assert_close(turns[5][0, 5::16], 16 * true[0, 5::16])
    assert all(turn.count_nonzero(dim=1).tolist() == [3, 2, 1, 0] for turn in turns)
    assert not Objective(model)(x[3:], y[3:], candidates=Candidates.of(is_target, 0))[1].any()


def test_a_run_learns_and_resumes_exactly_and_its_micro_batches_change_nothing(tmp_path, prose):
    flags = f"--shards {prose} {SAMPLED} --save-every 3 --keep-checkpoints 9"
    whole = train(tmp_path / "run", flags)
    rewind(tmp_path / "run", 3)
    assert column(train(tmp_path / "run", f"--shards {prose} --peak-tflops 1", "")) == column(whole)

    split = train(tmp_path / "split", f"{flags} --micro-batch-size 2")
    for name in ("loss", "grad_norm", "val_loss"):
        assert column(split, name) == pytest.approx(column(whole, name), rel=1e-4)

    full = train(tmp_path / "full", flags.replace("--sampled", "--no-sampled"))
    assert column(whole, "grad_norm") != pytest.approx(column(full, "grad_norm"), rel=1e-3)
    assert whole[-1]["val_loss"] < whole[0]["loss"] - 0.2
    with pytest.raises(ShardmillError, match="sampled-softmax was True and is now False"):
        train(tmp_path / "run", f"--shards {prose} --no-sampled-softmax")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_two_ranks_match_one_process(tmp_path, prose, parallel):
    flags = f"--shards {prose} {SAMPLED}"
    two = train_on_ranks(tmp_path / "two", f"{flags} --parallel {parallel}")
    alone = train(tmp_path / "alone", flags)
    for name in ("loss", "grad_norm", "val_loss"):
        assert column(two, name) == pytest.approx(column(alone, name), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "is_sampled"),
    [
        ({}, True),
        ({"sampled_softmax": False}, False),
        ({"vocab_size": 4096}, False),
        ({"layers": 12, "width": 768}, False),
        ({"model": "tiny"}, False),
        ({"optimizer": "adamw"}, False),
        ({"curriculum": "lfr"}, False),
    ],
)
def test_it_is_the_default_only_for_the_recipe_with_a_large_head(
    tmp_path, prose, capsys, settings, is_sampled
):
    shardmill.train(prose, out=tmp_path, dry_run=True, **LARGE | settings)
    assert ("softmax   sampled" in "".join(capsys.readouterr())) == is_sampled


def test_it_is_refused_where_it_cannot_work(tmp_path, prose):
    asked = {"out": tmp_path, "sampled_softmax": True, "dry_run": True, "device": "cpu"}
    with pytest.raises(ShardmillError, match="ranks rows by their whole loss"):
        shardmill.train(prose, curriculum="lfr", **asked)
    bigram = torch.nn.Sequential(torch.nn.Embedding(257, 8), torch.nn.Linear(8, 257))
    with pytest.raises(ShardmillError, match="needs shardmill's GPT"):
        shardmill.train(prose, model=bigram, **asked)


def test_a_run_of_format_3_keeps_the_full_softmax_and_its_fine_tune_has_it(tmp_path, capsys):
    stored, data = FIXTURES / "v3-be69836", FIXTURES / "v1/checkpoint/data"
    expected = json.loads((stored / "expected.json").read_text())["losses"]
    shutil.unpack_archive(stored / "run.tar.xz", tmp_path)
    run, flags = tmp_path / "run", f"--shards {data} --val-tokens 64 --peak-tflops 1"
    again = train(tmp_path / "again", f"{flags} --config {run}/settings.toml", "")
    assert column(again) == pytest.approx(expected, abs=1e-3)
    assert column(train(run, flags, "")) == pytest.approx(expected, abs=1e-3)

    for start in (f"--config {run}/settings.toml --seed 1", f"--init {run}"):
        train(tmp_path / "new", f"{flags} {start} --dry-run", "")
    assert "softmax   sampled" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("other", "softmax"),
    [
        ({"lr": 0.1}, "sampled"),
        ({"optimizer": "adamw"}, "full"),
        ({"vocab_size": 257}, "full"),
    ],
)
@pytest.mark.usefixtures("inline_studies")
def test_a_study_samples_only_if_that_suits_every_arm(
    tmp_path, prose, code, capsys, other, softmax
):
    arms = {"first": {}, "other": other}
    shardmill.ablate(arms, shards=prose, val_set=code, out=tmp_path, dry_run=True, **LARGE)
    plan = "".join(capsys.readouterr())
    assert f"loss      {softmax} softmax" in plan and plan.count("softmax") == 1


@pytest.mark.usefixtures("inline_studies")
def test_a_study_of_version_1_gives_new_arms_the_full_softmax(tmp_path, capsys):
    out = shutil.copytree(FIXTURES / "study-v1/study", tmp_path / "study")
    data = {
        "shards": FIXTURES / "v2-c0a1226/dataset/rows",
        "val_set": FIXTURES / "study-v1/held.txt",
    }
    shardmill.ablate({"new": {"vocab_size": 32_000}}, out=out, device="cpu", dry_run=True, **data)
    assert "full softmax" in "".join(capsys.readouterr())
