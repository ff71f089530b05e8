"""Keeps a run's loss.png up to date."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from shardmill.console import say
from shardmill.storage.atomic import write_atomically
from shardmill.storage.lock import LockLost
from shardmill.training.callbacks.step import Step
from shardmill.training.checkpoint.logs import Entry
from shardmill.training.checkpoint.run_folder import PLOT_FILE, RunFolder
from shardmill.training.trainer import Trainer

Draw = Callable[[list[Entry], str], bytes | None]  # makes a PNG of the metrics, with this title

_SECONDS_BETWEEN_PLOTS = 120


class LossPlot:
    """Redraws the plot after a checkpoint, though not often, and when the run ends in any way."""

    def __init__(self, folder: RunFolder | None, draw: Draw) -> None:
        self._folder, self._draw = folder, draw
        self._plotted_at = time.monotonic()

    def after_step(self, trainer: Trainer, step: Step) -> None:
        is_due = time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS
        if self._folder and step.is_saved and is_due:
            self._plot(self._folder)

    def close(self) -> None:
        if not self._folder:
            return
        with suppress(LockLost):  # that error is already on its way out
            self._folder.check_lock()
            self._plot(self._folder)
            if (plot := self._folder.path / PLOT_FILE).exists():
                say(f"the losses are plotted in {plot}")

    def _plot(self, folder: RunFolder) -> None:
        self._plotted_at = time.monotonic()
        try:
            image = self._draw(folder.metrics.read(), folder.path.resolve().name)
        except ImportError:
            say("no loss plot: matplotlib is not installed")
            self._plotted_at = math.inf
            return
        if image:
            folder.check_lock()
            write_atomically(folder.path / PLOT_FILE, image)
