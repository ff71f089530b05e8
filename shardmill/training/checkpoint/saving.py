"""What a run puts into a checkpoint, and the checks that keep a broken one from being saved."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardmill.errors import ShardmillError, named
from shardmill.model.any_model import evaluating
from shardmill.model.device import without_cudnn_attention
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.checkpoint.files import Parts, save_checkpoint, split_state
from shardmill.training.checkpoint.writer import CheckpointWriter
from shardmill.training.config.plan import TrainPlan

_PROBE_TOKENS = 2048


def save_run(
    plan: TrainPlan,
    model: nn.Module,
    optimizers: list[Optimizer],
    progress: dict[str, Any],
    writer: CheckpointWriter,
    wait: bool,
) -> None:
    """Write a checkpoint. `progress` is the part of its state that changes from step to step."""
    ranks = plan.ranks
    writer.wait()
    # All ranks wait, or none.
    wait = wait or bool(ranks.sum(not plan.memory.has_room_for_a_copy))
    parts, rest = split_state(model, optimizers)
    copy = not wait or (plan.module, plan.optimizer) != (None, None)  # theirs may share memory
    parts = {part: ranks.collect(tensors, copy) for part, tensors in parts.items()}
    if plan.curriculum:
        parts["curriculum"] = plan.curriculum.state_dict()
    optional = {
        "init": plan.init_digest,
        "base": plan.base,
        "lineage": plan.lineage,
        "parent": plan.parent,
        "chat": plan.corpus.is_chat,
        "shard_checksums": plan.shard_check.checksums(),
        "val_copies": plan.corpus.copy_search and plan.corpus.copy_search.state_dict(),
        "module": None if plan.module is None else type(plan.module).__name__,
        "transformers": plan.transformers_config,
        "model_state": rest["model_state"],
        "optimizer_state": plan.optimizer and rest["optimizer_state"],
    }
    state = {
        **progress,
        "model": plan.config and asdict(plan.config),
        "vocabulary": plan.corpus.vocabulary,
        "reach": plan.max_seq_len,
        "settings": plan.settings.given(),
        "first_version": plan.first_version,
        "defaults": plan.defaults,
        **plan.mix_history(),
        **{name: value for name, value in optional.items() if value},
    }

    def write(check_lock: Callable[[], None]) -> None:
        _refuse_non_finite(plan, parts, state["step"])
        save_checkpoint(plan.folder, state, parts, plan.settings.keep_checkpoints, check_lock)

    if ranks.is_main:
        state["record"] = plan.record  # it hashes the data, which the other ranks need not read
        writer.start(write)
    if wait:
        writer.wait()


def _refuse_non_finite(plan: TrainPlan, parts: Parts, step: int) -> None:
    """Such a checkpoint could never be trained on from, and would replace one that can.

    A user's own module or optimizer may keep an infinity on purpose, as in a mask.
    """
    for part, is_ours in [("model", plan.module is None), ("optimizer", plan.optimizer is None)]:
        for name, tensor in parts[part].items():
            if not tensor.is_floating_point() or tensor.sum().isfinite():  # which needs no copy
                continue
            if (~tensor.isfinite() if is_ours else tensor.isnan()).any():
                raise ShardmillError(
                    f"the {part}'s {name} is not finite at step {step}, so training stopped and "
                    f"nothing was saved. Any checkpoint in {plan.folder} is from before that.\nTry "
                    f"a lower {named('lr')}"
                )


def probe_loss(plan: TrainPlan, objective: Objective, batch: ModelBatch) -> float:
    """Return a loss of the last update's weights, which have not been through one yet.

    It takes a few tokens and no compiler, since a signal leaves little time.
    """
    device = plan.ranks.device
    x = batch.x[: max(_PROBE_TOKENS // plan.settings.seq_len, 1)]
    x = device.put(x[:, :_PROBE_TOKENS] if plan.config else x[:1])
    with (
        torch.compiler.set_stance("force_eager"),
        without_cudnn_attention(),
        torch.no_grad(),
        evaluating(objective),
        device.autocast(),
    ):
        loss, _ = objective(x, x)
    return float(plan.ranks.sum(loss.item()))
