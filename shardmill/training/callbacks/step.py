"""What callbacks have in common: the step that they are told of, and running every so often."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from shardmill.training.checkpoint.logs import Entry
from shardmill.training.trainer import Metrics, Trainer


@dataclass(kw_only=True)
class Step:
    """An optimizer step that has just been taken. Each rank has its own, and they agree."""

    number: int
    is_last: bool
    metrics: Metrics = field(default_factory=dict)  # the loss, the rate and so on
    seconds: float = 0.0
    is_stopping: bool = False  # save and stop after this step. A callback may set it
    is_save_overdue: bool = False  # --save-minutes have passed

    # What callbacks leave for later ones.
    scores: Metrics | None = None  # None unless an evaluation was due
    owes_validation: bool = False  # a signal cut an evaluation short, so the next start repeats it
    log_entry: Entry | None = None  # its line of metrics.jsonl, if it has one; first rank only
    is_saved: bool = False

    def is_due(self, every: int | None) -> bool:
        """Return whether this is one of every so many steps, or the last. 0 means never."""
        return every is not None and every > 0 and (self.is_last or self.number % every == 0)


class Callback(Protocol):
    def after_step(self, trainer: Trainer, step: Step) -> None: ...


class Evaluation(ABC):
    """A callback that measures the model every so many steps, and adds to the step's scores."""

    def __init__(self, every: int | None, must_stop: Callable[[], bool]) -> None:
        """`must_stop` says whether any rank has had a signal. All ranks must call it together."""
        self.every, self._must_stop = every, must_stop

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if step.is_due(self.every):
            self.add_scores(trainer, step)

    def add_scores(self, trainer: Trainer, step: Step) -> None:
        """If a signal cuts one evaluation short, the step keeps the scores of none."""
        scores = None if step.owes_validation else self.measure(trainer)
        if scores is None:
            step.scores, step.owes_validation, step.is_stopping = {}, True, True
        else:
            step.scores = (step.scores or {}) | scores

    @abstractmethod
    def measure(self, trainer: Trainer) -> Metrics | None:
        """Return the scores, or None if `must_stop` cut the work short."""
