"""Where a study's runs train: one on each GPU, on shares of the cores, or on a Ray cluster."""

import os
from collections.abc import Callable

import torch

from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError
from shardmill.jobs.calls import CallWorker
from shardmill.jobs.executors import Pool
from shardmill.jobs.executors.local import LocalPool
from shardmill.jobs.executors.ray import RayPool
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.studies.options import StudyOptions
from shardmill.studies.worker import ArmPlan


class Machines:
    """A pool that starts with one worker, to plan. The plans say how many more it can hold."""

    def __init__(self, options: StudyOptions, on_tick: Callable[[], None]) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
            raise ShardmillError("a study starts its own process for each GPU: leave torchrun out")
        self._options, handler = options, CallWorker(None)
        uses_gpus = options.device != "cpu"
        self._pool: Pool
        if options.ray:
            self._pool = RayPool(handler, options.ray, {}, options.threads or 1, uses_gpus)
        else:
            self._pool = LocalPool(handler, _visible_gpus() if uses_gpus else [])
        self.runner, self._started = TaskRunner(self._pool, on_tick), 0
        self.grow_to(1)

    def share(self, runs: int, plans: list[ArmPlan]) -> tuple[int, int]:
        """Return how many of a study's runs train at once, and the CPU threads of each."""
        options, room = self._options, self._pool.capacity
        if not (options.ray or plans[0].is_cuda):
            room = min(room // (options.threads or 1), *(plan.runs_in_memory for plan in plans))
        workers = max(min(options.workers or room, runs), 1)
        own_cores = 1 if options.ray else max(usable_cores() // workers, 1)
        return workers, options.threads or own_cores

    def grow_to(self, workers: int) -> None:
        if workers > self._started:
            self._pool.start(workers - self._started)
            self._started = workers

    def close(self) -> None:
        self._pool.close()


def _visible_gpus() -> list[str]:
    """Return each GPU as CUDA_VISIBLE_DEVICES names it."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))
