"""The loss of each token of a replayed step, under the weights of a checkpoint near it."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.evals.likelihood import usual_batch_tokens
from shardmill.loader.batch import Batch
from shardmill.model.any_model import logits_at
from shardmill.model.device import pick_device
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.checkpoint.files import nearest_checkpoint
from shardmill.training.config.options import Settings


def token_losses(
    run: Path, step: int, batches: list[Batch], settings: Settings
) -> Iterator[Tensor] | None:
    """Row by row, (T). None, with the reason said, if no checkpoint can score them."""
    parts = [ModelBatch.of(batch, settings.document_mask) for batch in batches if len(batch.x)]
    try:
        if (checkpoint := nearest_checkpoint(run, step)) is None:
            raise ShardmillError(f"{run} has no checkpoint yet")
        if checkpoint.state["model"] is None and not checkpoint.state.get("transformers"):
            raise ShardmillError(f"{run} does not hold the code of its model")
        model = checkpoint.load_model()
        for part in parts:
            part.check_vocabulary(next(logits_at(model, [[0]], [1])).shape[1])
    except ShardmillError as error:  # the batch is still worth seeing
        say(f"no losses: {error}")
        return None
    if checkpoint.step >= step:
        remark = ", which have trained on this batch"
    else:
        remark = ", which this step began with" * (checkpoint.step == step - 1)
    say(f"losses are under the weights of step {checkpoint.step:,}{remark}")
    return _by_row(Objective(model), parts, settings.seq_len)


@torch.no_grad()
def _by_row(objective: Objective, parts: list[ModelBatch], seq_len: int) -> Iterator[Tensor]:
    device = pick_device("auto", "fp32")
    objective.to(device.torch_device)
    size = max(usual_batch_tokens(device) // seq_len, 1)
    for part in parts:
        for first in range(0, len(part), size):
            yield from objective(**part[first : first + size].map(device.put))[1].cpu()
