"""The trainer: a model with its optimizers and its data, which takes one step at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.evals.loss import text_targets
from shardmill.loader.batch import IGNORE_INDEX, Batch
from shardmill.model.any_model import evaluating
from shardmill.model.device import without_cudnn_attention
from shardmill.model.objective import ModelBatch
from shardmill.model.sampled_softmax import STRIDE, Candidates
from shardmill.training.build import (
    OwnOptimizer,
    build_objective,
    build_optimizers,
    describe_optimizers,
)
from shardmill.training.checkpoint.reading import Checkpoint
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.checkpoint.writing import CheckpointWriter
from shardmill.training.config.run_config import RunConfig
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks, full_tensor, gradient_sync
from shardmill.training.extras.curriculum import make_curriculum
from shardmill.training.memory import Passes
from shardmill.training.optim.schedule import follow_schedule, keeping_peak_rates, param_groups
from shardmill.training.plan.start import StartingModel
from shardmill.training.trials import Trials

Metrics = dict[str, Any]

_PROBE_TOKENS = 2048


class Trainer:
    """What a callback gets. `model`, `optimizers`, `step`, `is_main` and `stop()` are public."""

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        start: StartingModel,
        *,
        ranks: Ranks,
        folder: Path,
        own_optimizer: OwnOptimizer | None,
        cleanup: ExitStack,
    ) -> None:
        self.config, self.ranks, self._corpus, self._folder = config, ranks, corpus, folder
        self.device, self.is_main = ranks.device, ranks.is_main
        self.is_sharded = ranks.is_distributed and config.machine.parallel == "fsdp"
        self.step = self.tokens = 0
        self._bytes = 0 if corpus.tokenizer else None  # the text of all targets so far
        self.needs_checkpoint = self.is_asked_to_stop = False
        self.read_fault: str | None = None  # why this rank could not read its batch
        self.batch: ModelBatch  # this rank's rows in the last step
        self.row_losses: np.ndarray  # each row's mean loss in the last step, over all ranks

        batch_size = config.length.batch_size
        self._curriculum = make_curriculum(config.order, corpus, batch_size, config.length.steps)
        self.loader = corpus.loader(config.mix.schedule, batch_size, ranks, self._curriculum)
        cleanup.enter_context(self.loader)

        self.objective, self._wrapped = build_objective(
            start, config.shape, config.order.seed, ranks, self.is_sharded, cleanup
        )
        self.model: nn.Module = self.objective.model
        self.optimizers = build_optimizers(
            self.model, config.optimizer, own_optimizer, config.costs.vocab_size, ranks
        )
        cleanup.enter_context(keeping_peak_rates(self.optimizers))
        self._own_optimizer = None if config.optimizer else describe_optimizers(self.optimizers)
        self._scaler = self.device.loss_scaler()
        # Sophia and the curriculum have work to do after each update.
        candidates: list[Any] = [*self.optimizers, self._curriculum]
        self.hooks = [each for each in candidates if hasattr(each, "after_update")]

        if start.checkpoint:
            self._restore(start.checkpoint)
        self._trials = Trials(config, ranks, self.objective, self._wrapped, self.optimizers)
        cleanup.callback(self._trials.close)

    @property
    def passes(self) -> Passes:
        """How a step's passes are run, as the trials have found that they can be."""
        return self._trials.passes

    def find_micro_batch_and_compile(self) -> None:
        """Do both before the first step, since a signal could not wait for the compiler."""
        self._trials.run()
        self.device.warm_up_allocator()

    def train_step(self, requests: Callable[[], Sequence[bool]]) -> tuple[Metrics, list[bool]]:
        """Take one optimizer step. Return its metrics, and which `requests` any rank has made."""
        self.step, self.tokens = self.step + 1, self.tokens + self.config.tokens_per_step
        batch = self._next_batch()
        self.batch = ModelBatch.of(batch, self.config.rows.document_mask)
        self.batch.check_vocabulary(self.config.costs.vocab_size)

        row_nats = self.forward_backward(self.batch)
        groups = param_groups(self.optimizers)
        trained = {p for group in groups for p in group["params"] if p.grad is not None}
        parameters = [p for p in self.model.parameters() if p in trained]
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])  # type: ignore[misc]
        # The host's one wait for the device.
        metrics, requested = self._measure(batch, row_nats, full_tensor(norm), requests())

        follow_schedule(self.optimizers, self.step, self.config)
        metrics["lr"] = float(groups[0]["lr"])
        if metrics["targets"] and "grad_norm" in metrics:  # in fp16, an overflow skips the update
            if 0 < self.config.schedule.clip < metrics["grad_norm"]:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.config.schedule.clip, norm)
            self._trials.release()
            for optimizer in self.optimizers:
                optimizer.step()
        self.zero_grad()
        for hook in self.hooks:
            hook.after_update(self, metrics)
        return metrics, requested

    def forward_backward(self, batch: ModelBatch) -> Tensor:
        """Accumulate the gradient of the mean loss over the whole step. Return each row's sum."""
        while True:
            try:
                return self._accumulate(batch)
            except RuntimeError as error:
                fall_back = self._trials.recover(error)
            fall_back()

    def _accumulate(self, batch: ModelBatch) -> Tensor:
        # Seeding by the step makes dropout resume exactly, with no generator to save.
        torch.manual_seed(int(self.random(self.ranks.rank).integers(2**63)))
        targets = self.ranks.all_reduce(self.device.put((batch.y != IGNORE_INDEX).sum().double()))
        weight = (self.ranks.world_size / targets.clamp(min=1)).float()  # the ranks take the mean
        parts = self.passes.split(batch, self.config.length.batch_size, self.ranks)
        candidates, row_nats = self._candidates(batch), []
        for micro_batch in parts:
            is_last = micro_batch is parts[-1]
            with gradient_sync(self._wrapped, is_last), self.objective.attention_kernels():
                with self.device.autocast():
                    tensors = micro_batch.map(self.device.put)
                    loss, token_losses = self._wrapped(**tensors, candidates=candidates)
                self._scaler.scale(loss * weight).backward()
            row_nats.append(token_losses.sum(dim=1))  # (B, T) -> (B)
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        return torch.cat(row_nats)[: len(batch)]

    def _candidates(self, batch: ModelBatch) -> Candidates | None:
        """Choose a sampled softmax's ids for the whole step, so that its split changes nothing."""
        if not self.config.loss.sampled_softmax or batch.draws is not None:
            return None
        counts = batch.y[batch.y != IGNORE_INDEX].bincount(minlength=self.config.costs.vocab_size)
        is_target = self.ranks.all_reduce(self.device.put(counts)) > 0
        return Candidates.of(is_target, self.config.order.seed % STRIDE + self.step)

    def zero_grad(self) -> None:
        self._scaler.update()
        self.model.zero_grad()

    def stop(self) -> None:
        """Save and return after this step. One rank's call is enough."""
        self.is_asked_to_stop = True

    def random(self, *more: int) -> np.random.Generator:
        """Return a generator that depends only on the seed, the step and `more`."""
        return np.random.default_rng([self.config.order.seed, self.step, len(more), *more])

    def _next_batch(self) -> Batch:
        """A rank that cannot read its rows steps with empty ones, so that all can stop together."""
        try:
            return next(self.loader)
        except ShardmillError as error:
            if self.ranks.world_size == 1:
                raise
            self.read_fault = str(error)
        own = self.ranks.share(self.config.length.batch_size)
        x = np.zeros((own.stop - own.start, self.config.rows.seq_len), np.int64)
        return Batch(x, np.full_like(x, IGNORE_INDEX), [], [], segments=list)

    def _measure(
        self, batch: Batch, row_nats: Tensor, norm: Tensor, requests: Sequence[bool]
    ) -> tuple[Metrics, list[bool]]:
        """Gather the step's metrics and the ranks' requests, in one all-reduce and one copy."""
        rows = self.config.length.batch_size
        own = self.ranks.share(rows)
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
        if len(names := self._corpus.names) > 1:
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
        """Return the bytes of text that the batch's targets stand for."""
        corpus, x, y = self._corpus, batch.x.numpy(), batch.y.numpy()
        if corpus.tokenizer is None:
            return 0
        sources = np.asarray(batch.row_source)
        return sum(
            text_targets(x[sources == n], y[sources == n], corpus.tokenizer, corpus.delimiter(n))[1]
            for n in np.unique(sources[sources >= 0]).tolist()
        )

    def require_finite(self, name: str, value: float) -> float:
        if not math.isfinite(value):
            folder = self._folder
            raise ShardmillError(
                f"the {name} is {value} at step {self.step}, so training stopped. Any checkpoint "
                f"in {folder} is from before that.\nTry a lower {named('lr')}, or see the batch "
                f"with `shardmill trace {folder} --step {self.step}`"
            )
        return float(value)

    def with_progress(self, state: CheckpointState) -> CheckpointState:
        """Return `state` with the trainer's own part of it up to date. Every rank must call it."""
        loader = self.loader.state_dict()
        if self.config.sources.text:  # shards have one state for all ranks, and text one for each
            loader = self.ranks.gather(loader)
        return replace(
            state,
            step=self.step,
            tokens=self.tokens,
            text_bytes=self._bytes,
            loader=loader,
            loss_scaler=self._scaler.state_dict(),
            own_optimizer=self._own_optimizer,
            settings=state.settings.replaced(**self.passes._asdict()),
        )

    def save(self, writer: CheckpointWriter, state: CheckpointState, wait: bool) -> None:
        """Write a checkpoint. Unless `wait`, take a copy and go on while that is written."""
        self.require_finite("loss", self._probe_loss())
        more = {"curriculum": self._curriculum.state_dict()} if self._curriculum else {}
        writer.write(state, self.model, self.optimizers, more, wait)
        self.needs_checkpoint = False

    def _probe_loss(self) -> float:
        """Return a loss under the newest weights, which no step has used yet.

        It takes a few tokens and no compiler, since a signal leaves little time.
        """
        x = self.batch.x[: max(_PROBE_TOKENS // self.config.rows.seq_len, 1)]
        x = self.device.put(x[:, :_PROBE_TOKENS] if self.config.shape else x[:1])
        with (
            torch.compiler.set_stance("force_eager"),
            without_cudnn_attention(),
            torch.no_grad(),
            evaluating(self.objective),
            self.device.autocast(),
        ):
            loss, _ = self.objective(x, x)
        return float(self.ranks.sum(loss.item()))

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        if state.own_optimizer != self._own_optimizer:
            checkpoint.refuse(
                f"its optimizer was {state.own_optimizer}, and is now {self._own_optimizer}"
            )
        self.step, self.tokens = state.step, state.tokens
        if self._bytes is not None:
            self._bytes = state.text_bytes  # a run that did not count from its start never does
        self.loader.load_state_dict(state.loader)
        if state.loss_scaler:
            self._scaler.load_state_dict(state.loss_scaler)
        if self._curriculum:
            self._curriculum.load_state_dict(checkpoint.tensors("curriculum"))
        checkpoint.restore_model(self.model)
        checkpoint.restore_optimizers(self.model, self.optimizers)
