"""The loss of each token of a replayed step, under the weights of a checkpoint near it."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.evals.likelihood import default_batch_tokens
from shardmill.loader.batch import Batch
from shardmill.model.any_model import logits_at
from shardmill.model.device import pick_device
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.checkpoint.reading import nearest_checkpoint
from shardmill.training.config.sections import RowsConfig


def token_losses(
    run: Path, step: int, batches: list[Batch], rows: RowsConfig
) -> Iterator[Tensor] | None:
    """Return each row's losses in turn. If no checkpoint can score them, say so and return None."""
    parts = [ModelBatch.of(batch, rows.document_mask) for batch in batches if len(batch.x)]
    try:
        if (checkpoint := nearest_checkpoint(run, step)) is None:
            raise ShardmillError(f"{run} has no checkpoint yet")
        if checkpoint.state.shape is None and not checkpoint.state.transformers:
            raise ShardmillError(f"{run} does not hold the code of its model")
        model = checkpoint.load_model()
        for part in parts:
            part.check_vocabulary(next(logits_at(model, [[0]], [1])).shape[1])
    except ShardmillError as error:  # the batch is still worth seeing
        say(f"no losses: {error}")
        return None
    remark, saved_at = "", checkpoint.state.step
    if saved_at >= step:
        remark = ", which have trained on this batch"
    elif saved_at == step - 1:
        remark = ", which this step began with"
    say(f"losses are under the weights of step {saved_at:,}{remark}")
    return _by_row(Objective(model), parts, rows.seq_len)


@torch.no_grad()
def _by_row(objective: Objective, parts: list[ModelBatch], seq_len: int) -> Iterator[Tensor]:
    device = pick_device("auto", "fp32")
    objective.to(device.torch_device)
    size = max(default_batch_tokens(device) // seq_len, 1)
    for part in parts:
        for first in range(0, len(part), size):
            yield from objective(**part[first : first + size].map(device.put))[1].cpu()
