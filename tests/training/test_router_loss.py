"""A mixture of experts' balancing loss, against the loss that transformers itself gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import shardmill
from shardmill.model.objective import Objective
from tests.models import DECODER

EXPERTS = {
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8, "aux_loss_coef": 0.5},
}


def experts(kind="mixtral", asks=True):
    torch.manual_seed(0)
    options = DECODER | EXPERTS[kind] | {"num_experts_per_tok": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, output_router_logits=asks, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def theirs(model, x, y, **more):
    return model(x, labels=y, shift_labels=y.contiguous(), use_cache=False, **more)


@pytest.mark.parametrize(
    ("kind", "asks"), [*((kind, True) for kind in EXPERTS), ("mixtral", False)]
)
def test_prompts_count_and_padding_does_not(kind, asks):
    model = experts(kind, asks)
    x, y = torch.randint(260, (2, 3, 16))
    is_real = torch.arange(16) < torch.tensor([[16], [9], [0]])
    y[~is_real], y[:, :4] = -100, -100
    expected = theirs(model, x[:2], y[:2], attention_mask=is_real[:2].long())
    found = Objective(model)(x, y)[0] / (y >= 0).sum()
    assert (expected.aux_loss is not None) == asks
    torch.testing.assert_close(found, expected.loss)
    gradients = (torch.autograd.grad(loss, model.parameters()) for loss in (found, expected.loss))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert Objective(model)(x, torch.full_like(y, -100))[0] == 0


def test_a_step_takes_the_mean_of_its_passes_and_logs_only_cross_entropy(tmp_path, code):
    model = experts()
    reference, size = copy.deepcopy(model), {"seq_len": 16, "batch_size": 4}
    plain = {"steps": 1, "clip": 0, "warmup": 0, "schedule": "constant", "micro_batch_size": 2}
    sgd = torch.optim.SGD(model.parameters(), 1.0)
    run = shardmill.train(code, out=tmp_path, model=model, optimizer=sgd, **size, **plain)

    batch = next(shardmill.Loader(code, **size))
    outputs = [
        theirs(reference, *rows) for rows in zip(batch.x.split(2), batch.y.split(2), strict=True)
    ]
    (sum(output.loss for output in outputs) / 2).backward()
    for ours, start in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours, start - start.grad, atol=1e-5, rtol=1e-4)
    logits = torch.cat([output.logits for output in outputs]).flatten(0, 1)
    assert run.metrics[-1]["loss"] == pytest.approx(
        F.cross_entropy(logits, batch.y.flatten()).item()
    )
