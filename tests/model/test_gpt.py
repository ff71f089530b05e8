from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

from shardmill.model.config import PRESETS, GPTConfig
from shardmill.model.device import pick_device
from shardmill.model.document_mask import document_mask
from shardmill.model.fused_loss import (
    head_loss,
    sample_targets,
    score_in_one_kernel,
    score_in_place,
)
from shardmill.model.gpt import GPT
from shardmill.model.objective import Objective
from shardmill.model.weights import empty_gpt
from shardmill.training.costs import costs_of_config

SMALL = {"vocab_size": 67, "context": 32, "layers": 2, "width": 32, "heads": 4}
OPTIONS = {
    "gpt2": {},
    "rope": {"positions": "rope"},
    "grouped-query": {"kv_heads": 2},
    "multi-query": {"kv_heads": 1, "head_size": 16},
    "rms": {"norm": "rms", "bias": False},
    "bare-norms": {"norm_weights": False, "embedding_norm": True},
    "swiglu": {"activation": "swiglu"},
    "relu2": {"activation": "relu2"},
    "qk-norm": {"qk_norm": True, "positions": "rope"},
    "untied": {"tied": False, "softcap": 5.0},
    "dropout": {"dropout": 0.1},
    "speedrun": vars(PRESETS["speedrun"]),
}
every_option = pytest.mark.parametrize("option", OPTIONS)


def build(option):
    torch.manual_seed(0)
    return GPT(GPTConfig(**OPTIONS[option] | SMALL))


def scrambled(option):
    """Large random weights everywhere, so that no path through the model is switched off."""
    model = build(option).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def count_parameters(config):
    return sum(parameter.numel() for parameter in empty_gpt(config, "meta").parameters())


@pytest.mark.parametrize("name", PRESETS)
def test_preset_builds_and_is_counted_without_memory(name):
    assert (
        count_parameters(PRESETS[name])
        == costs_of_config(PRESETS[name], 1, pick_device("cpu")).parameters
    )


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-medium", 354_823_168),
        ("gpt2-large", 774_030_080),
        ("gpt2-xl", 1_557_611_200),
    ],
)
def test_gpt2_has_the_published_size(name, published):
    assert count_parameters(PRESETS[name]) == published


@pytest.mark.parametrize(
    "name", [name for name in PRESETS if name[-1] in "mb" and "2-" not in name]
)
def test_preset_is_the_size_that_its_name_says(name):
    size = name.split("-")[1]
    named = float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]]
    assert count_parameters(PRESETS[name]) == pytest.approx(named, rel=0.025)


@every_option
def test_option_learns_and_moves_every_parameter(option):
    model = build(option)
    before = [parameter.clone() for parameter in model.parameters()]
    tokens = torch.randint(67, (4, 17))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    for _ in range(25):
        loss = Objective(model)(tokens[:, :-1], tokens[:, 1:])[0] / 64
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 1.5  # from ln(67) = 4.2
    assert not any(map(torch.equal, before, model.parameters()))


@every_option
@pytest.mark.parametrize("masked", [False, True])
def test_no_position_sees_a_later_token(option, masked):
    model, tokens = scrambled(option), torch.randint(66, (2, 12))
    positions = torch.arange(12).expand(2, 12) if masked else None
    for place in (1, 6, 11):
        changed = tokens.clone()
        changed[:, place] = 66
        same = (
            (model(tokens, None, positions) == model(changed, None, positions))
            .all(dim=2)
            .all(dim=0)
        )
        assert same.tolist() == [True] * place + [False] * (12 - place)


@every_option
def test_packed_document_has_the_logits_of_the_document_alone(option):
    model, lengths = scrambled(option), [5, 1, 17, 9]
    tokens = torch.randint(67, (1, 32))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = model(tokens, position_ids=positions)
    alone = [model(document) for document in tokens.split(lengths, dim=1)]
    torch.testing.assert_close(packed, torch.cat(alone, dim=1), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_agrees_with_the_dense_mask():
    model, tokens = scrambled("grouped-query"), torch.randint(67, (2, 32))
    positions = torch.stack([torch.arange(32) % 7, torch.arange(32) % 20])
    flex, dense = (
        model.hidden_states(tokens, positions, document_mask(positions, on)) for on in (True, False)
    )
    torch.testing.assert_close(flex, dense, atol=1e-4, rtol=0)


@every_option
def test_the_fused_path_gives_the_loss_and_gradients_of_the_plain_one(option):
    model, (x, y) = scrambled(option), torch.randint(67, (2, 3, 32))
    y[:, ::5] = -100
    plain, fused = model(x, targets=y), Objective(model)(x, y)[0] / (y >= 0).sum()
    assert "HeadLoss" in str(fused.grad_fn.next_functions)
    found, expected = (
        [loss, *torch.autograd.grad(loss, model.parameters())] for loss in (fused, plain)
    )
    torch.testing.assert_close(found, expected)


def test_activation_checkpointing_keeps_less_and_changes_no_gradient():
    def backward(checkpointing):
        model, kept = scrambled("dropout").train(), []
        model.checkpoint_activations = checkpointing
        tokens = torch.randint(67, (2, 32))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            total, _ = Objective(model)(tokens, tokens)
        total.backward()
        return [p.grad for p in model.parameters()], sum(tensor.numel() for tensor in kept)

    (plain, all_kept), (recomputed, few_kept) = backward(False), backward(True)
    torch.testing.assert_close(recomputed, plain)
    assert few_kept < all_kept / 5


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize(("vocab_size", "tokens"), [(64, 1), (67, 600), (5003, 300)])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("score", [score_in_place, score_in_one_kernel])
def test_fused_loss_equals_cross_entropy(softcap, vocab_size, tokens, bf16, score):
    torch.manual_seed(0)
    model = GPT(replace(GPTConfig(**SMALL), vocab_size=vocab_size, softcap=softcap))
    torch.nn.init.normal_(model.head_weight, std=0.5)
    hidden = torch.randn(1, tokens, 32, requires_grad=True)
    targets = torch.randint(vocab_size, (1, tokens))
    targets[:, 1::3] = -100
    logits = hidden[0].double() @ model.head_weight.double().T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    expected = F.cross_entropy(logits, targets[0], reduction="none")
    with torch.autocast("cpu", enabled=bf16):
        total, each = head_loss(model, hidden, targets, score)

    def results(total, each):
        return each, *torch.autograd.grad(0.5 * total, [hidden, model.head_weight])

    for ours, theirs in zip(
        results(total, each[0]), results(expected.sum(), expected), strict=True
    ):
        assert (ours - theirs).norm() <= theirs.norm() * (0.02 if bf16 else 1e-5)


def test_logits_near_minus_100_are_not_rounded_coarsely_in_bf16():
    torch.manual_seed(0)
    model, hidden = GPT(GPTConfig(**SMALL)), torch.randn(1, 64, 32)
    model.head_weight.data.normal_(std=0.1)[:, 0] = -1  # as a pretrained GPT-2's rows share a part
    hidden[..., 0], targets = 100, torch.randint(67, (1, 64))
    logits = model.logits(hidden)
    expected = F.cross_entropy(logits[0], targets[0], reduction="none")
    assert logits.max() < -90
    with torch.autocast("cpu"):
        torch.testing.assert_close(model.logits(hidden), logits)
        assert (head_loss(model, hidden, targets)[1][0] - expected).abs().max() < 0.02


@pytest.mark.parametrize("length", [100, 128, 700, 1024])
def test_block_mask_lists_the_blocks_that_torchs_own_does(length):
    starts = torch.rand(6, length, generator=torch.Generator().manual_seed(0))
    starts = starts < torch.tensor([0, 0.001, 0.003, 0.01, 0.1, 1])[:, None]
    index = torch.arange(length)
    ours = document_mask(index - (index * starts).cummax(dim=1).values, flex=True)
    theirs = create_block_mask(ours.mask_mod, 6, None, length, length, device="cpu")
    for found, expected in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        assert torch.equal(found, expected) if torch.is_tensor(found) else found == expected


def test_block_mask_of_long_rows_takes_little_memory():
    with torch.profiler.profile(profile_memory=True) as profile:
        document_mask(torch.arange(32_768).expand(2, -1) % 5000, flex=True)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10e6


@pytest.mark.parametrize("score", [score_in_place, score_in_one_kernel])
def test_loss_is_right_for_a_target_whose_probability_underflows(score):
    model, hidden = scrambled("gpt2"), 100 * torch.randn(1, 4, 32)
    logits = model.logits(hidden)
    expected = F.cross_entropy(logits[0], logits[0].argmin(dim=1), reduction="none")
    assert expected.min() > 200
    torch.testing.assert_close(
        head_loss(model, hidden, logits.argmin(dim=2), score)[1][0], expected
    )


def test_sampled_targets_follow_the_models_own_distribution():
    model, hidden = scrambled("untied"), torch.randn(1, 1, 32)
    draws = torch.linspace(0, 0.9999, 10_000)[None]
    sampled = sample_targets(model, hidden.expand(1, 10_000, 32), draws)
    shares = sampled[0].bincount(minlength=67) / 10_000
    torch.testing.assert_close(shares, model.logits(hidden)[0, 0].softmax(0), atol=3e-4, rtol=0)
