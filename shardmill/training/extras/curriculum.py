"""Learn-Focus-Review (arXiv 2409.06131): see every block, then spend more time on the hardest."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmill.errors import ShardmillError, named
from shardmill.loader.order import Permutation
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import Corpus

DEFAULT_PHASES = ("1:1", "0.5:1", "1:1", "0.3:5")


@dataclass(frozen=True)
class Phase:
    share: float  # of the blocks, hardest first; a phase over all of them records their losses
    passes: int

    def batches(self, pool_batches: int) -> int:
        """One pass is a whole number of batches, so that no block is repeated to fill one."""
        return max(1, round(self.share * pool_batches))


def parse_phases(specs: Sequence[str]) -> list[Phase]:
    phases = []
    for spec in specs:
        share, _, passes = spec.partition(":")
        try:
            phase = Phase(float(share), int(passes or 1))
        except ValueError:
            phase = Phase(0, 0)
        if not 0 < phase.share <= 1 or phase.passes < 1:
            raise ShardmillError(
                f"{named('lfr_phases')}: {spec!r} is not SHARE:PASSES, such as 0.3:5"
            )
        phases.append(phase)
    if phases[0].share != 1:
        raise ShardmillError(
            f"{named('lfr_phases')} must start with a share of 1, to learn the losses"
        )
    return phases


class LearnFocusReview:
    """The order of blocks (rows of the data), as a function of the step and of past losses.

    It works on the largest random pool of blocks whose phases fit in `max_steps`.
    """

    def __init__(
        self, specs: Sequence[str], blocks: int, batch_size: int, seed: int, max_steps: int | None
    ) -> None:
        self._phases, self._batch_size, self._seed = parse_phases(specs), batch_size, seed
        self._pool_batches = blocks // batch_size
        if not self._pool_batches:
            raise ShardmillError(f"the data has only {blocks} blocks: lower {named('batch_size')}")
        if max_steps is not None:
            sizes = range(1, self._pool_batches + 1)
            self._pool_batches = bisect.bisect(sizes, max_steps, key=lambda n: self._starts(n)[-1])
        if not self._pool_batches:
            raise ShardmillError(
                f"{named('lfr_phases')} need {named('steps')} {self._starts(1)[-1]} or more"
            )
        *self._first_steps, self.steps = self._starts(self._pool_batches)
        self.pool_size = self._pool_batches * batch_size
        self._pool = Permutation(blocks, seed, 0)
        # Both count by index in the pool, and both are part of a checkpoint.
        self._losses = np.zeros(self.pool_size, np.float32)
        self._selections: dict[int, np.ndarray] = {}

    def __call__(self, step: int) -> np.ndarray:
        """The blocks of a step, counted from 0."""
        return self._pool[self._indices(step)]

    def phase_of(self, step: int) -> int:
        return bisect.bisect(self._first_steps, step) - 1

    def record(self, step: int, losses: np.ndarray) -> bool:
        """Note each block's mean loss. True if this ended a phase and chose the next's blocks."""
        number, following = self.phase_of(step), self.phase_of(step + 1)
        if self._phases[number].share == 1:
            self._losses[self._indices(step)] = losses
        if following == number or self._phases[following].share == 1:
            return False
        size = self._phases[following].batches(self._pool_batches) * self._batch_size
        self._selections[following] = np.sort(np.argsort(-self._losses, kind="stable")[:size])
        return True

    def after_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        metrics["phase"] = self.phase_of(trainer.step - 1) + 1
        # Saving a new selection at once lets the trace find every step's blocks.
        trainer.needs_checkpoint = self.record(trainer.step - 1, trainer.row_losses)

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {"losses": self._losses} | {f"phase.{n}": i for n, i in self._selections.items()}
        return {name: torch.tensor(values) for name, values in arrays.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        arrays = {name: values.numpy().copy() for name, values in state.items()}
        self._losses = arrays.pop("losses")
        self._selections = {int(name.removeprefix("phase.")): arrays[name] for name in arrays}

    def _starts(self, pool_batches: int) -> list[int]:
        lengths = (phase.passes * phase.batches(pool_batches) for phase in self._phases)
        return [0, *itertools.accumulate(lengths)]

    def _indices(self, step: int) -> np.ndarray:
        number = self.phase_of(step)
        phase = self._phases[number]
        batches = phase.batches(self._pool_batches)
        batch = (step - self._first_steps[number]) % batches
        # Each pass takes its shuffle from the step at which it began.
        order = Permutation(batches * self._batch_size, self._seed, 1 + step - batch)
        indices = order[batch * self._batch_size + np.arange(self._batch_size)]
        if phase.share == 1:
            return indices
        if number not in self._selections:
            raise ShardmillError(f"the run has not chosen the blocks of step {step + 1} yet")
        return self._selections[number][indices]


def make_curriculum(settings: Settings, corpus: Corpus) -> LearnFocusReview | None:
    if settings.curriculum != "lfr":
        return None
    if len(sizes := corpus.sizes) > 1 or settings.packing != "concat":
        raise ShardmillError(
            f"{named('curriculum', 'lfr')} needs one source of shards, and "
            f"{named('packing', 'concat')}"
        )
    tokens = settings.tokens or (settings.epochs or 0) * sizes[0]
    limit = int(tokens / (settings.batch_size * settings.seq_len)) if tokens else settings.steps
    blocks = (sizes[0] - 1) // settings.seq_len
    return LearnFocusReview(settings.lfr_phases, blocks, settings.batch_size, settings.seed, limit)
