"""Rates and decay by role, and the further model."""

import pytest
import torch

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.config import PRESETS
from shardmill.model.decoder import Decoder
from shardmill.model.objective import Objective
from shardmill.training.config.options import Settings
from shardmill.training.plan.learning import choose_learning
from tests.models import logits_of, small_model
from tests.training.runs import column, metrics, rewind, train, train_on_ranks

SHAPE = {"layers": 2, "width": 32, "heads": 2, "seq_len": 32, "batch_size": 8, "device": "cpu"}
ROLES = {
    "matrix": "blocks.0.mlp.up.weight",
    "embedding": "embedding.weight",
    "head": "head.weight",
    "vector": "blocks.0.mlp.up.bias",
}
PLUS = "--model speedrun-plus-tiny"


def groups(shards, out, steps=1, **settings):
    """Each role's group in the optimizers, as it was at each step."""
    seen = []

    def note(trainer, _):
        named = dict(trainer.model.named_parameters())
        own = {p: g for each in trainer.optimizers for g in each.param_groups for p in g["params"]}
        seen.append({role: dict(own[named[name]]) for role, name in ROLES.items()})

    settings = SHAPE | {"bias": True, "val_tokens": 256} | settings
    shardmill.train(shards, out=out, steps=steps, callbacks=[note], **settings)
    return seen


def speedrun(width, rows):
    size = {"width": width, "tokens_per_step": rows * 1024, "steps": 3350}
    return choose_learning(Settings(), preset="speedrun", is_pretrained=False, **size)


def test_the_published_values_hold_at_124m():
    """modded-nanogpt's Muon baseline, as steps: its embedding starts at 1, and ours at 0.02."""
    settings, schedule = speedrun(PRESETS["speedrun"].width, rows=512)
    lr = settings.lr
    assert lr * settings.embedding_lr_mult / 0.02 == pytest.approx(0.7)
    assert lr * settings.head_lr_mult == pytest.approx(0.004)
    assert lr * settings.vector_lr_mult == pytest.approx(0.015)
    assert lr * settings.weight_decay == pytest.approx(1.25e-3)
    assert (settings.betas, settings.adam_eps, schedule.cooldown) == ((0.8, 0.95), 1e-10, 0.7)


def test_the_rate_falls_with_the_width_and_rises_with_the_batch():
    def lr(width, rows):
        return speedrun(width, rows)[0].lr

    assert lr(4 * 768, 512) == lr(768, 128) == lr(768, 512) / 2
    assert lr(768, 2**15) == 2 * lr(768, 512)  # and no further


def test_each_role_has_a_multiple_of_the_given_rate_and_its_own_decay(code, tmp_path):
    (first,) = groups(code, tmp_path, lr=0.01, head_lr_mult=0.5)
    rates = {role: group["lr"] for role, group in first.items()}
    assert rates == pytest.approx(
        {"matrix": 0.01, "embedding": 0.035, "head": 0.005, "vector": 0.0375}
    )
    assert [group["weight_decay"] for group in first.values()] == [0.3125, 0.05, 0.001, 0]
    assert metrics(tmp_path)[0]["lr"] == 0.01


def test_given_decay_and_betas_reach_all_that_they_always_did(code, tmp_path):
    (first,) = groups(code, tmp_path, weight_decay=0.07, betas=(0.5, 0.6))
    assert [group["weight_decay"] for group in first.values()] == [0.07, 0.07, 0.07, 0]
    assert {group.get("betas") for group in first.values()} == {None, (0.5, 0.6)}


def test_other_models_and_optimizers_keep_one_rate(code, tmp_path):
    (first,) = groups(code, tmp_path, optimizer="adamw", lr=0.01, warmup=0)
    assert {group["lr"] for group in first.values()} == {0.01}


def test_muons_momentum_warms_up(code, tmp_path):
    seen = groups(code, tmp_path, steps=4, momentum_warmup=2)
    assert [each["matrix"]["momentum"] for each in seen] == pytest.approx([0.85, 0.9, 0.95, 0.95])


def test_plus_decodes_from_its_cache_as_it_reads_in_one_pass():
    model, texts = small_model("speedrun-plus-tiny"), [[256, 5, 9, 9, 4], [256], [7, 8]]
    decoder = Decoder(model, texts, 32)
    for token in (3, 3, 200):
        expected = torch.stack([logits_of(model, text)[-1] for text in texts])
        torch.testing.assert_close(decoder.logits(), expected, atol=1e-4, rtol=1e-4)
        decoder.append([token] * 3)
        texts = [[*text, token] for text in texts]


def test_plus_is_causal_and_its_bigrams_stay_inside_a_masked_document():
    model, second = small_model("speedrun-plus-tiny"), [256, 1, 2, 3]
    alone = logits_of(model, second)
    torch.testing.assert_close(logits_of(model, second[:2]), alone[:2], atol=1e-4, rtol=1e-4)
    x, positions = torch.tensor([[256, 9, 8, *second]]), torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    nats = Objective(model)(x=x, y=torch.full_like(x, 7), positions=positions)[1]
    torch.testing.assert_close(nats[0, 3:], -alone.log_softmax(1)[:, 7], atol=1e-4, rtol=1e-4)


def test_plus_trains_every_part_resumes_and_generates_but_has_no_export(code, tmp_path):
    flags = f"--shards {code} {PLUS} --steps 8 --save-every 4 --keep-checkpoints 9"
    whole = train(tmp_path, flags)
    early = shardmill.Run(tmp_path / "checkpoints/step-000004").model.state_dict()
    rewind(tmp_path, 4)
    assert column(train(tmp_path, flags)) == column(whole)
    run = shardmill.Run(tmp_path)
    assert not [name for name, now in run.model.state_dict().items() if now.equal(early[name])]
    assert run.generate("def", max_tokens=3, seed=0).startswith("def")
    with pytest.raises(ShardmillError, match="transformers has no class for speedrun-plus"):
        run.export(tmp_path / "export")


@pytest.mark.slow
def test_plus_under_fsdp_with_recomputation_matches_one_process(code, tmp_path):
    flags = f"--shards {code} {PLUS} --steps 4 --document-mask"
    sharded = train_on_ranks(
        tmp_path / "two", f"{flags} --parallel fsdp --activation-checkpointing"
    )
    assert column(sharded) == pytest.approx(column(train(tmp_path / "one", flags)), abs=1e-4)
