"""A model with its optimizers and data: one step, and one checkpoint."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardmill.console import plural
from shardmill.errors import ShardmillError, named
from shardmill.evals.loss import text_targets
from shardmill.loader.batch import IGNORE_INDEX, Batch
from shardmill.model.gpt import GPT
from shardmill.model.objective import ModelBatch, Objective
from shardmill.model.weights import empty_gpt, load_state, new_gpt, unique_state
from shardmill.training.checkpoint.files import Checkpoint
from shardmill.training.checkpoint.saving import probe_loss, save_run
from shardmill.training.checkpoint.writer import CheckpointWriter
from shardmill.training.config.plan import TrainPlan
from shardmill.training.distributed import full_tensor, gradient_sync, shard_like, sharding_blocks
from shardmill.training.machine import micro_batches
from shardmill.training.optim import build_optimizers, follow_schedule, param_groups, scheduled
from shardmill.training.trials import Trials

Metrics = dict[str, Any]


class Trainer:
    """What a callback gets: `model`, `optimizers`, `step`, `is_main` and `stop()` are public."""

    def __init__(self, plan: TrainPlan, cleanup: ExitStack) -> None:
        self.plan, self.settings, self.ranks = plan, plan.settings, plan.ranks
        self.device, self.is_main = plan.ranks.device, plan.ranks.is_main
        self.step = self.tokens = 0
        self._bytes = 0 if plan.corpus.tokenizer else None  # of the text of all targets so far
        self.needs_checkpoint = self.is_asked_to_stop = False
        self.read_fault: str | None = None  # why this rank could not read its batch
        self.batch: ModelBatch  # this rank's, in the last step
        self.row_losses: np.ndarray  # (global batch), each row's mean in the last step

        self.loader = cleanup.enter_context(plan.corpus.loader(self.ranks, plan.curriculum))
        self.objective, self._wrapped = _build_objective(plan, cleanup)
        self.model: nn.Module = self.objective.model
        self.optimizers = build_optimizers(
            self.model, plan.costs.vocab_size, self.settings, self.ranks, plan.optimizer
        )
        cleanup.enter_context(scheduled(self.optimizers))
        self._recipe = _describe(self.optimizers) if plan.optimizer else None
        self._scaler = self.device.loss_scaler()
        candidates: list[Any] = [*self.optimizers, plan.curriculum]
        self.hooks = [each for each in candidates if hasattr(each, "after_update")]
        if plan.checkpoint:
            self._restore(plan.checkpoint)
        self._trials = Trials(plan, self._wrapped, self.objective, self.optimizers)
        cleanup.callback(self._trials.close)

    def warm_up(self) -> None:
        """Find the micro-batch, and compile now what a signal could not wait for later."""
        self._trials.run()
        self.device.warm_up_allocator()

    def train_step(self, requests: Callable[[], Sequence[bool]]) -> tuple[Metrics, list[bool]]:
        """Returns the metrics, and for each of `requests`, whether any rank has made it."""
        self.step, self.tokens = self.step + 1, self.tokens + self.plan.tokens_per_step
        batch = self._next_batch()
        self.batch = ModelBatch.of(batch, self.settings.document_mask)
        self.batch.check_vocabulary(self.plan.costs.vocab_size)

        row_nats = self.forward_backward(self.batch)
        groups = param_groups(self.optimizers)
        trained = {p for group in groups for p in group["params"] if p.grad is not None}
        parameters = [p for p in self.model.parameters() if p in trained]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])  # type: ignore[misc]
        # The host's one wait for the device.
        metrics, requested = self._measure(batch, row_nats, full_tensor(norm), requests())

        follow_schedule(self.optimizers, self.step, self.settings)
        metrics["lr"] = float(groups[0]["lr"])
        if metrics["targets"] and "grad_norm" in metrics:  # in fp16, an overflow skips the update
            if 0 < self.settings.clip < metrics["grad_norm"]:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, norm)
            self._trials.release()
            for optimizer in self.optimizers:
                optimizer.step()
        self.zero_grad()
        for hook in self.hooks:
            hook.after_update(self, metrics)
        return metrics, requested

    def forward_backward(self, batch: ModelBatch) -> Tensor:
        """Accumulate the gradient of the mean loss over the whole step. Returns each row's sum."""
        while True:
            try:
                return self._accumulate(batch)
            except RuntimeError as error:
                make_way = self._trials.recover(error)
            make_way()

    def _accumulate(self, batch: ModelBatch) -> Tensor:
        # Seeding by the step makes dropout resume exactly, with no generator to save.
        torch.manual_seed(int(self.random(self.ranks.rank).integers(2**63)))
        targets = self.ranks.all_reduce(self.device.put((batch.y != IGNORE_INDEX).sum().double()))
        weight = (self.ranks.world_size / targets.clamp(min=1)).float()  # the ranks take the mean
        parts = micro_batches(batch, self.settings.batch_size, self.settings, self.ranks)
        row_nats = []
        for micro_batch in parts:
            is_last = micro_batch is parts[-1]
            with gradient_sync(self._wrapped, is_last), self.objective.attention_kernels():
                with self.device.autocast():
                    loss, token_losses = self._wrapped(**micro_batch.map(self.device.put))
                self._scaler.scale(loss * weight).backward()
            row_nats.append(token_losses.sum(dim=1))  # (B, T) -> (B)
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        return torch.cat(row_nats)[: len(batch)]

    def zero_grad(self) -> None:
        self._scaler.update()
        self.model.zero_grad()

    def stop(self) -> None:
        """Save and return after this step. One rank's call is enough."""
        self.is_asked_to_stop = True

    def random(self, *more: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.step, len(more), *more])

    def _next_batch(self) -> Batch:
        """A rank that cannot read its rows steps with empty ones, so that all can stop together."""
        try:
            return next(self.loader)
        except ShardmillError as error:
            if self.ranks.world_size == 1:
                raise
            self.read_fault = str(error)
        own = self.ranks.share(self.settings.batch_size)
        x = np.zeros((own.stop - own.start, self.settings.seq_len), np.int64)
        return Batch(x, np.full_like(x, IGNORE_INDEX), [], [], segments=list)

    def _measure(
        self, batch: Batch, row_nats: Tensor, norm: Tensor, requests: Sequence[bool]
    ) -> tuple[Metrics, list[bool]]:
        """All that the host needs of all ranks, in one all-reduce and one copy."""
        rows, own = self.settings.batch_size, self.ranks.share(self.settings.batch_size)
        known = np.zeros((3, rows))  # each row's loss, targets and source
        known[1:, own] = (batch.y != IGNORE_INDEX).sum(dim=1).numpy(), batch.row_source
        shared = self.device.put(
            torch.from_numpy(np.append(known, [self._bytes_of(batch), *requests]))
        )
        shared[own] = row_nats
        values = torch.cat([self.ranks.all_reduce(shared), norm.double()[None]]).cpu().numpy()
        nats, targets, source = values[: 3 * rows].reshape(3, rows)
        self.row_losses = nats / targets.clip(min=1)

        metrics: Metrics = {"step": self.step, "tokens": self.tokens}
        if self._bytes is not None:
            metrics["bytes"] = self._bytes = self._bytes + int(values[3 * rows])
        loss = self.require_finite("loss", nats.sum() / max(targets.sum(), 1))
        metrics["loss"] = loss if targets.any() else math.nan  # 0 would pass for a perfect score
        if len(names := self.plan.corpus.names) > 1:
            metrics["source_loss"] = {
                name: float(nats[source == number].sum() / count)
                for number, name in enumerate(names)
                if (count := targets[source == number].sum())
            }
        metrics["targets"] = int(targets.sum())
        if math.isfinite(values[-1]) or not self._scaler.is_enabled():
            metrics["grad_norm"] = self.require_finite("gradient", values[-1])
        return metrics, (values[3 * rows + 1 : -1] > 0).tolist()

    def _bytes_of(self, batch: Batch) -> int:
        corpus, x, y = self.plan.corpus, batch.x.numpy(), batch.y.numpy()
        if corpus.tokenizer is None:
            return 0
        sources = np.asarray(batch.row_source)
        return sum(
            text_targets(x[sources == n], y[sources == n], corpus.tokenizer, corpus.delimiter(n))[1]
            for n in np.unique(sources[sources >= 0]).tolist()
        )

    def require_finite(self, name: str, value: float) -> float:
        if not math.isfinite(value):
            folder = self.plan.folder
            raise ShardmillError(
                f"the {name} is {value} at step {self.step}, so training stopped. Any checkpoint "
                f"in {folder} is from before that.\nTry a lower {named('lr')}, or see the batch "
                f"with `shardmill trace {folder} {named('step')} {self.step}`"
            )
        return float(value)

    def loader_state(self) -> Any:
        """Shards have one state for all ranks. Streamed text has one for each."""
        state = self.loader.state_dict()
        return self.ranks.gather(state) if self.settings.text else state

    def save(self, writer: CheckpointWriter, notes: dict[str, Any], wait: bool) -> None:
        """Unless `wait`, take a copy and go on while it is written. `notes` join the state."""
        progress = {"step": self.step, "tokens": self.tokens, "bytes": self._bytes}
        own = {"loader": self.loader_state(), "loss_scaler": self._scaler.state_dict()}
        if self._recipe:
            own["optimizer"] = self._recipe
        self.require_finite("loss", probe_loss(self.plan, self.objective, self.batch))
        save_run(self.plan, self.model, self.optimizers, progress | notes | own, writer, wait)
        self.needs_checkpoint = False

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        if (before := state.get("optimizer")) != self._recipe:
            checkpoint.refuse(f"its optimizer was {before}, and is now {self._recipe}")
        self.step, self.tokens = state["step"], state["tokens"]
        if self._bytes is not None:
            self._bytes = state.get("bytes")  # a run that did not count from its start never does
        saved, rows = state["loader"], {"rows": self.tokens // self.settings.seq_len}
        # A stored state may lack "rows", and its steps may have had another batch size.
        self.loader.load_state_dict(
            [rows | each for each in saved] if isinstance(saved, list) else rows | saved
        )
        if state["loss_scaler"]:
            self._scaler.load_state_dict(state["loss_scaler"])
        if curriculum := self.plan.curriculum:
            curriculum.load_state_dict(checkpoint.tensors("curriculum"))
        checkpoint.restore_model(self.model)
        checkpoint.restore_optimizers(self.model, self.optimizers)


def _build_objective(plan: TrainPlan, cleanup: ExitStack) -> tuple[Objective, nn.Module]:
    """The objective, and the module to call for it. `cleanup` leaves a user's model as it came."""
    settings, ranks, model = plan.settings, plan.ranks, plan.module
    with ExitStack() as building:
        shard_rest = building.enter_context(sharding_blocks(ranks)) if plan.is_sharded else None
        if model is None:
            assert plan.config is not None
            torch.manual_seed(settings.seed)
            model = (empty_gpt if plan.init or plan.checkpoint else new_gpt)(plan.config)
    objective = Objective(model)
    if isinstance(model, GPT):
        for name in ("checkpoint_activations", "residual_dtype"):
            cleanup.callback(setattr, model, name, getattr(model, name))
        model.residual_dtype = torch.bfloat16 if ranks.device.precision == "bf16" else None
    if shard_rest:
        shard_rest(objective)
    objective.to(ranks.device.torch_device).train().zero_grad()
    if plan.init and plan.init.model is not model:
        load_state(
            model, unique_state(plan.init.model), f"{named('init')} does not fit", shard_like
        )
    plan.init = None  # or every rank would hold a second model in RAM to the end
    if plan.is_sharded or not ranks.is_distributed:
        return objective, objective
    # Looking for parameters without a gradient costs time, and our own GPT has none.
    options = {"gradient_as_bucket_view": True, "find_unused_parameters": plan.config is None}
    return objective, DistributedDataParallel(objective, **options)  # type: ignore[arg-type]


def _describe(optimizers: list[torch.optim.Optimizer]) -> str:
    """What a resumed run must find unchanged in a user's optimizers."""
    groups = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            facts = [plural(len(group["params"]), "tensor"), f"lr={group['initial_lr']}"]
            facts += [f"{name}={group[name]}" for name in ("eps", "weight_decay") if name in group]
            # Schedules of the user's own may move the momentum, but not its default.
            defaults = optimizer.defaults.items()
            facts += [f"{name}={v}" for name, v in defaults if name in ("betas", "momentum")]
            groups.append(f"{type(optimizer).__name__}({', '.join(facts)})")
    return " and ".join(groups)
