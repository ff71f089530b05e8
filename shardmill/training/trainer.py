"""A model with its optimizers and data: one step, one validation, one checkpoint."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.loader.batch import IGNORE_INDEX, Batch
from shardmill.model.device import without_cudnn_attention
from shardmill.model.gpt import GPT
from shardmill.model.objective import Objective, Rows
from shardmill.training.checkpoint import Checkpoint, Saver, save_checkpoint
from shardmill.training.defaults import has_room_for_a_copy
from shardmill.training.distributed import (
    gradient_sync,
    replicate,
    shard_like,
    shard_parameters,
    whole,
)
from shardmill.training.held_out import HeldOut
from shardmill.training.optimizers import (
    SophiaG,
    build_optimizers,
    learning_rate,
    load_optimizer_state,
    optimizer_state,
)
from shardmill.training.plan import Plan

Metrics = dict[str, Any]

_PROBE_TOKENS = 2048


class Trainer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings, self.ranks = plan, plan.settings, plan.ranks
        self.device = plan.ranks.device
        self.step = self.tokens = 0
        self.loader = plan.corpus.loader(self.settings, self.ranks, plan.curriculum)
        self.objective = build_objective(plan)
        self.model = self.objective.model
        self._sharded = self.ranks.is_distributed and self.settings.parallel == "fsdp"
        replicated = self.ranks.is_distributed and not self._sharded
        self._forward = replicate(self.objective) if replicated else self.objective
        self.optimizers = build_optimizers(self.model, self.settings, self.ranks)
        self._scaler = self.device.loss_scaler()
        self._rows: Rows  # of the last step
        self.needs_checkpoint = False
        if plan.checkpoint:
            self._restore(plan.checkpoint)
        self._held_out = HeldOut(plan)
        if self.settings.compile and self.step < self.settings.steps:
            self._held_out.warm_up(self.objective)

    def train_step(self, requests: Callable[[], Sequence[bool]]) -> tuple[Metrics, list[bool]]:
        """Returns the metrics, and for each of `requests`, whether any rank has made it.

        The host waits for the device once, between the backward pass and the update.
        """
        settings = self.settings
        self.step += 1
        self.tokens += self.plan.tokens_per_step
        lr = learning_rate(self.step, settings)

        batch = next(self.loader)
        rows = self._rows = Rows.of(batch, settings.document_mask)
        rows.check_vocabulary(self.plan.config.vocab_size)
        row_losses = self._accumulate_gradients(rows)
        parameters = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])

        table, size, requested = self._fetch(batch, row_losses, whole(norm), requests())
        metrics: Metrics = self._report_losses(*table) | {"lr": lr}
        self._require_finite("loss", metrics["loss"])
        if not self._scaler.is_enabled():  # in fp16 an overflow only means a smaller loss scale
            self._require_finite("gradient", size)

        if (targets := metrics["targets"]) and math.isfinite(size):
            if 0 < settings.clip < size:
                torch.nn.utils.clip_grads_with_norm_(parameters, settings.clip, norm)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        self._scaler.update()
        self.model.zero_grad()

        sophia = self.optimizers[0]
        if isinstance(sophia, SophiaG) and targets and self.step % settings.hessian_every == 0:
            self._accumulate_gradients(rows, sample_labels=True)
            sophia.update_hessian(targets)
            self._scaler.update()
            self.model.zero_grad()
        return metrics | ({"grad_norm": size} if math.isfinite(size) else {}), requested

    def _accumulate_gradients(self, rows: Rows, sample_labels: bool = False) -> Tensor:
        """Backpropagate the mean loss over all targets of the step. Returns each row's sum."""
        # Seeding by the step makes dropout resume exactly, with no generator to save.
        torch.manual_seed(int(self._random(self.ranks.rank).integers(2**63)))
        targets = self.ranks.all_reduce(self.device.put((rows.y != IGNORE_INDEX).sum().double()))
        weight = (self.ranks.size / targets.clamp(min=1)).float()  # DDP and FSDP take the mean
        micro_batches = self.plan.micro_batches(rows, self.settings.batch_size)
        draws = self._draws(micro_batches) if sample_labels else None
        row_losses = []
        for number, part in enumerate(micro_batches, 1):
            inputs = map(self.device.put, self.objective.inputs(part))
            with gradient_sync(self._forward, enabled=number == len(micro_batches)):
                with self.device.autocast():
                    total, losses = self._forward(*inputs, draws=next(draws) if draws else None)
                self._scaler.scale(total * weight).backward()
            row_losses.append(losses.sum(dim=1))
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        return torch.cat(row_losses)[: len(rows)]

    def _fetch(
        self, batch: Batch, row_losses: Tensor, norm: Tensor, requests: Sequence[bool]
    ) -> tuple[np.ndarray, float, list[bool]]:
        """All that the host needs of all ranks, in one transfer.

        That is each row's loss, targets and source; the gradient's norm; and the requests.
        """
        rows, own = self.settings.batch_size, self.ranks.share(self.settings.batch_size)
        known = np.zeros((3, rows))
        known[1:, own] = (batch.y != IGNORE_INDEX).sum(dim=1).numpy(), batch.row_source
        shared = self.device.put(torch.from_numpy(np.append(known, requests)))
        shared[own] = row_losses
        values = self.device.fetch(torch.cat([self.ranks.all_reduce(shared), norm.double()[None]]))
        table, requested = values[: 3 * rows].reshape(3, rows), values[3 * rows : -1] > 0
        return table, float(values[-1]), requested.tolist()

    def _report_losses(self, nats: np.ndarray, targets: np.ndarray, source: np.ndarray) -> Metrics:
        """The step's loss, from each row's. Tells the curriculum of those."""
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
        return metrics | {"targets": int(targets.sum())}

    def _draws(self, micro_batches: list[Rows]) -> Iterator[Tensor]:
        """Uniform numbers for each micro-batch. A row gets the same ones on any rank."""
        shape = self.settings.batch_size, self.settings.seq_len
        draws = torch.from_numpy(self._random().random(shape, np.float32))
        row = self.ranks.share(len(draws)).start
        for rows in micro_batches:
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

    def validate(self, must_stop: Callable[[], bool]) -> Metrics | None:
        """None if it was cut short."""
        metrics = self._held_out.measure(self.objective, must_stop)
        self._require_finite("validation loss", (metrics or {}).get("val_loss", 0))
        return metrics

    def loader_state(self) -> Any:
        """Shards have one place for all ranks. Streamed text has one for each."""
        state = self.loader.state_dict()
        return self.ranks.gather(state) if self.settings.text else state

    def save(self, saver: Saver, notes: dict[str, Any], wait: bool) -> None:
        """Unless `wait`, take a copy and go on while it is written. `notes` join the state."""
        self._check_last_update()
        saver.wait()
        has_room = has_room_for_a_copy(self.settings, self.plan.costs, self.ranks)
        wait = wait or bool(self.ranks.sum(not has_room))  # all ranks wait, or none
        parts = {
            "model": self.ranks.collect(dict(self.model.named_parameters()), copy=not wait),
            "optimizer": self.ranks.collect(optimizer_state(self.model, self.optimizers), not wait),
        }
        if curriculum := self.plan.curriculum:
            arrays = curriculum.state_dict()
            parts["curriculum"] = {name: torch.tensor(arrays[name]) for name in arrays}
        state = {
            "step": self.step,
            "tokens": self.tokens,
            **notes,
            "model": asdict(self.plan.config),
            "vocabulary": self.plan.corpus.vocabulary,
            "reach": self.plan.reach,
            "settings": self.settings.given(),
            "loader": self.loader_state(),
            "loss_scaler": self._scaler.state_dict(),
        }
        if self.ranks.leads:
            keep = self.settings.keep_checkpoints
            saver.start(partial(save_checkpoint, self.plan.folder, state, parts, keep))
        if wait:
            saver.wait()
        self.needs_checkpoint = False

    def _check_last_update(self) -> None:
        """It has not been through a loss yet, and must not replace a good checkpoint.

        On a few tokens and without the compiler, since a signal leaves little time.
        """
        x = self._rows.x[: max(_PROBE_TOKENS // self.settings.seq_len, 1), :_PROBE_TOKENS]
        with torch.compiler.set_stance("force_eager"), without_cudnn_attention(), torch.no_grad():
            self.objective.eval()
            with self.device.autocast():
                total, _ = self.objective(self.device.put(x), self.device.put(x))
            self.objective.train()
        self._require_finite("loss", float(self.ranks.sum(total.item())))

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
    if ranks.device.precision == "bf16":
        model.residual_dtype = torch.bfloat16
    objective = Objective(model, settings.document_mask)
    if settings.compile:
        objective.compile_parts(ranks.device.is_cuda)
    if ranks.is_distributed and settings.parallel == "fsdp":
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
