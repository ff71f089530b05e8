"""A model with its optimizers and data: one step, one validation, one checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.feed.batch import NO_LOSS, Batch
from train.checkpoint import Checkpoint, save_checkpoint
from train.held_out import HeldOut
from train.model import GPT
from train.objective import Objective, Rows
from train.optimizers import (
    SophiaG,
    build_optimizers,
    learning_rate,
    load_optimizer_state,
    optimizer_state,
)
from train.parallel import gradient_sync, replicate, shard_like, shard_parameters, whole
from train.plan import Plan
from train.validation import validate

Metrics = dict[str, Any]


class Trainer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings, self.ranks = plan, plan.settings, plan.ranks
        self.device = plan.ranks.device
        self.step = self.tokens = 0
        self.loader = plan.corpus.loader(self.settings, self.ranks, plan.curriculum)
        self.objective = build_objective(plan)
        self.model = self.objective.model
        self._sharded = self.ranks.size > 1 and self.settings.parallel == "fsdp"
        replicated = self.ranks.size > 1 and not self._sharded
        self._forward = replicate(self.objective) if replicated else self.objective
        self.optimizers = build_optimizers(self.model, self.settings)
        self._scaler = self.device.loss_scaler()
        self._micro_batches: list[Rows] = []
        self.needs_checkpoint = False
        if plan.checkpoint:
            self._restore(plan.checkpoint)
        self._held_out = HeldOut(plan)

    def train_step(self) -> Metrics:
        settings, ranks = self.settings, self.ranks
        self.step += 1
        self.tokens += self.plan.tokens_per_step
        lr = learning_rate(self.step, settings)

        batch = next(self.loader)
        rows = Rows.of(batch, settings.document_mask)
        rows.check_vocabulary(self.plan.config.vocab_size)
        self._micro_batches = rows.cut(ranks.passes(settings.batch_size, settings.micro_batch_size))
        row_targets = (rows.y != NO_LOSS).sum(dim=1)
        targets = int(ranks.sum(row_targets.sum()))

        row_losses = self._accumulate_gradients(targets)[: len(rows)]
        norm = self._clip_gradients()
        losses = self._report_losses(batch, row_losses.double().cpu(), row_targets)
        self._require_finite("loss", losses["loss"])
        if not self._scaler.is_enabled():  # in fp16 an overflow only means a smaller loss scale
            self._require_finite("gradient", norm)

        if targets and math.isfinite(norm):
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        self._scaler.update()
        self.model.zero_grad()

        sophia = self.optimizers[0]
        if isinstance(sophia, SophiaG) and targets and self.step % settings.hessian_every == 0:
            self._estimate_hessian(sophia, targets)
        grad_norm = {"grad_norm": norm} if math.isfinite(norm) else {}
        return losses | {"targets": targets, "lr": lr} | grad_norm

    def _accumulate_gradients(self, targets: int, sample_labels: bool = False) -> Tensor:
        """Backpropagate the mean loss over all `targets` of the step. Returns each row's sum."""
        # Seeding by the step makes dropout resume exactly, with no generator to save.
        torch.manual_seed(int(self._random(self.ranks.rank).integers(2**63)))
        weight = self.ranks.size / max(targets, 1)  # DDP and FSDP average over the ranks
        draws = self._draws() if sample_labels else None
        row_losses = []
        for number, rows in enumerate(self._micro_batches, 1):
            inputs = map(self.device.put, self.objective.inputs(rows))
            with gradient_sync(self._forward, enabled=number == len(self._micro_batches)):
                with self.device.autocast():
                    total, losses = self._forward(*inputs, draws=next(draws) if draws else None)
                self._scaler.scale(total * weight).backward()
            row_losses.append(losses.sum(dim=1))
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        return torch.cat(row_losses)

    def _clip_gradients(self) -> float:
        parameters = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        size = whole(norm).item()
        if 0 < self.settings.clip < size:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, norm)
        return size

    def _report_losses(self, batch: Batch, row_losses: Tensor, row_targets: Tensor) -> Metrics:
        """The step's loss, over all ranks. Tells the curriculum of each row's."""
        table = torch.zeros(3, self.settings.batch_size, dtype=torch.float64)
        columns = row_losses, row_targets, torch.from_numpy(batch.row_source)
        table[:, self.ranks.share(self.settings.batch_size)] = torch.stack(columns)
        nats, targets, source = self.ranks.sum(table).numpy()
        metrics: Metrics = {"loss": nats.sum() / max(targets.sum(), 1)}
        if len(names := self.plan.corpus.names) > 1:
            metrics["source_loss"] = {
                name: nats[source == number].sum() / count
                for number, name in enumerate(names)
                if (count := targets[source == number].sum())
            }
        if curriculum := self.plan.curriculum:
            metrics["phase"] = curriculum.phase_of(self.step - 1) + 1
            # Saving a new selection at once lets the trace find every step's blocks.
            self.needs_checkpoint = curriculum.record(self.step - 1, nats / targets.clip(min=1))
        return metrics

    def _estimate_hessian(self, sophia: SophiaG, targets: int) -> None:
        self._accumulate_gradients(targets, sample_labels=True)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        if whole(torch.nn.utils.get_total_norm(gradients)).isfinite():
            sophia.update_hessian(targets)
        self._scaler.update()
        self.model.zero_grad()

    def _draws(self) -> Iterator[Tensor]:
        """Uniform numbers for each micro-batch. A row gets the same ones on any rank."""
        shape = self.settings.batch_size, self.settings.seq_len
        draws = torch.from_numpy(self._random().random(shape, np.float32))
        row = self.ranks.share(len(draws)).start
        for rows in self._micro_batches:
            yield self.device.put(draws.roll(-row, dims=0)[: len(rows)])
            row += len(rows)

    def _random(self, *more: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.step, len(more), *more])

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            folder = self.plan.folder
            raise ShardmillError(
                f"the {name} is {value} at step {self.step}, so training stopped. Any checkpoint "
                f"in {folder} is from before that.\nTry a lower --lr, or see the batch with "
                f"`python -m train.trace {folder} --step {self.step}`"
            )

    def optimizer_metrics(self) -> Metrics:
        if not isinstance(sophia := self.optimizers[0], SophiaG):
            return {}
        unclipped = sophia.count_unclipped()
        total = float(self.ranks.sum(unclipped)) if self._sharded else unclipped
        return {"unclipped": total / sum(p.numel() for p in self.model.parameters())}

    def validate(self) -> Metrics:
        metrics = self._held_out.measure(self.objective)
        self._require_finite("validation loss", metrics.get("val_loss", 0))
        return metrics

    def loader_state(self) -> Any:
        """Shards have one place for all ranks. Streamed text has one for each."""
        state = self.loader.state_dict()
        return self.ranks.gather(state) if self.settings.text else state

    def save(self, seconds: float) -> None:
        # The last update has not been through a loss yet, and must not replace a good checkpoint.
        probe = validate(self.objective, self._micro_batches[:1], self.device)
        self._require_finite("loss", float(self.ranks.sum(np.array(probe.nats))))
        parts = {
            "model": self.ranks.collect(dict(self.model.named_parameters())),
            "optimizer": self.ranks.collect(optimizer_state(self.model, self.optimizers)),
        }
        if curriculum := self.plan.curriculum:
            arrays = curriculum.state_dict()
            parts["curriculum"] = {name: torch.from_numpy(arrays[name]) for name in arrays}
        state = {
            "step": self.step,
            "tokens": self.tokens,
            "seconds": seconds,
            "model": asdict(self.plan.config),
            "vocabulary": self.plan.corpus.vocabulary,
            "reach": self.plan.reach,
            "settings": self.settings.given(),
            "loader": self.loader_state(),
            "loss_scaler": self._scaler.state_dict(),
        }
        if self.ranks.leads:
            save_checkpoint(self.plan.folder, state, parts, self.settings.keep_checkpoints)
        self.needs_checkpoint = False

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.step, self.tokens = state["step"], state["tokens"]
        self.loader.load_state_dict(state["loader"])
        if state["loss_scaler"]:
            self._scaler.load_state_dict(state["loss_scaler"])
        if curriculum := self.plan.curriculum:
            curriculum.load_state_dict(checkpoint.tensors("curriculum").arrays())
        load_optimizer_state(self.model, self.optimizers, checkpoint.tensors("optimizer"))


def build_objective(plan: Plan) -> Objective:
    """Parameters are sliced before they are filled, so no rank ever holds the whole model."""
    settings, ranks = plan.settings, plan.ranks
    with torch.device("meta"):
        model = GPT(plan.config)
    model.checkpoint_activations = settings.activation_checkpointing
    objective = Objective(model, settings.document_mask)
    if settings.compile:
        objective.compile_parts()
    if ranks.size > 1 and settings.parallel == "fsdp":
        shard_parameters(objective, ranks)
    objective.to_empty(device=ranks.device.place)
    torch.manual_seed(settings.seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if plan.origin:
                values = plan.origin.weights[name]
            else:
                values = model.initialize(name, torch.empty(parameter.shape))
            parameter.copy_(shard_like(parameter, values))
    return objective
