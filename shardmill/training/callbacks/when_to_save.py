"""Decides when to write a checkpoint."""

import time
from collections.abc import Callable
from dataclasses import replace

from shardmill.training.callbacks.logging import Logger
from shardmill.training.callbacks.step import Step
from shardmill.training.checkpoint.run_folder import RunFolder
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.checkpoint.writing import CheckpointWriter, separate_tensors
from shardmill.training.config.run_config import RunConfig
from shardmill.training.data.shard_check import ShardCheck
from shardmill.training.optim.schedule import last_step_at_peak
from shardmill.training.trainer import Trainer


class SaveCheck:
    """Stops a run that cannot save, before it does any more work."""

    def __init__(self, writer: CheckpointWriter) -> None:
        self._writer = writer

    def after_step(self, trainer: Trainer, step: Step) -> None:
        self._writer.check()
        if step.number == 1:  # a state that cannot be saved shows now, and not hours later
            separate_tensors(trainer.model, trainer.optimizers)


class Saver:
    """Saves every so many steps or minutes, before the cooldown, at the end, and on stopping."""

    def __init__(
        self,
        config: RunConfig,
        state: CheckpointState,
        writer: CheckpointWriter,
        folder: RunFolder | None,
        logger: Logger,
        shard_check: ShardCheck,
        has_signal: Callable[[], bool],
    ) -> None:
        """`state` is what a checkpoint holds, but for the parts that change with each step."""
        self._output, self._state = config.output, state
        self._last_at_peak = last_step_at_peak(config.schedule, config.length.steps)
        self._writer, self._folder, self._logger = writer, folder, logger
        self._shard_check, self._has_signal = shard_check, has_signal
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        """Return whether --save-minutes have passed, by this rank's clock."""
        return 0 < 60 * self._output.save_minutes <= time.monotonic() - self._saved_at

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if step.is_last:  # so that the last checkpoint has the shards' checksums
            self._shard_check.finish(must_stop=self._has_signal)

        before_cooldown = step.number == self._last_at_peak
        is_planned = (
            step.is_due(self._output.save_every)
            or step.is_stopping
            or before_cooldown
            or trainer.needs_checkpoint
        )
        if not is_planned and not step.is_save_overdue:
            return
        state = replace(
            self._logger.with_progress(trainer.with_progress(self._state)),
            is_timed=not is_planned,
            owes_validation=step.owes_validation,
            before_cooldown=before_cooldown,
            shard_checksums=self._shard_check.checksums(),
        )
        if self._folder:
            self._folder.note(state)
        trainer.save(self._writer, state, wait=step.is_last or step.is_stopping)
        self._saved_at, step.is_saved = time.monotonic(), True
