"""Learn-Focus-Review (arXiv 2409.06131): see every row, then spend more time on the hardest.

A row is a window of `seq_len` tokens of the data. The paper calls it a block.
"""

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
from shardmill.training.config.sections import OrderConfig
from shardmill.training.data.corpus import Corpus


@dataclass(frozen=True)
class Phase:
    share: float  # of the rows, hardest first. A phase over all of them records their losses
    passes: int

    def batches(self, pool_batches: int) -> int:
        """Return the batches of one pass: a whole number, so that no row repeats to fill one."""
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
    """Gives the rows of each step, by the losses that they had before.

    It works on the largest random pool of rows whose phases fit in `max_steps`.
    """

    def __init__(
        self, specs: Sequence[str], rows: int, batch_size: int, seed: int, max_steps: int | None
    ) -> None:
        self._phases, self._batch_size, self._seed = parse_phases(specs), batch_size, seed
        self._pool_batches = rows // batch_size
        if not self._pool_batches:
            raise ShardmillError(f"the data has only {rows} rows: lower {named('batch_size')}")
        if max_steps is not None:
            sizes = range(1, self._pool_batches + 1)
            self._pool_batches = bisect.bisect(sizes, max_steps, key=lambda n: self._starts(n)[-1])
        if not self._pool_batches:
            raise ShardmillError(
                f"{named('lfr_phases')} need {named('steps')} {self._starts(1)[-1]} or more"
            )
        *self._first_steps, self.steps = self._starts(self._pool_batches)
        self.pool_size = self._pool_batches * batch_size
        self._pool = Permutation(rows, seed, 0)
        # Both go by a row's index in the pool, and checkpoints hold both.
        self._losses = np.zeros(self.pool_size, np.float32)
        self._selections: dict[int, np.ndarray] = {}

    def __call__(self, step: int) -> np.ndarray:
        """Return the rows of a step. Steps count from 0 here."""
        return self._pool[self._indices(step)]

    def phase_of(self, step: int) -> int:
        return bisect.bisect(self._first_steps, step) - 1

    def record(self, step: int, losses: np.ndarray) -> bool:
        """Note each row's mean loss. Return whether that chose the rows of a new phase."""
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
        # Saving a new selection at once lets the trace find every step's rows.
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
            raise ShardmillError(f"the run has not chosen the rows of step {step + 1} yet")
        return self._selections[number][indices]


def make_curriculum(
    order: OrderConfig, corpus: Corpus, batch_size: int, max_steps: int | None
) -> LearnFocusReview | None:
    if order.curriculum != "lfr":
        return None
    assert corpus.rows is not None
    if len(corpus.sizes) > 1 or corpus.rows.packing != "concat":
        raise ShardmillError(
            f"{named('curriculum', 'lfr')} needs one source of shards, and "
            f"{named('packing', 'concat')}"
        )
    rows = (corpus.sizes[0] - 1) // corpus.rows.seq_len
    return LearnFocusReview(order.lfr_phases, rows, batch_size, order.seed, max_steps)
