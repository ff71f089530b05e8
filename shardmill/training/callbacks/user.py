"""Calls the functions that the user passed as `callbacks`."""

from collections.abc import Callable, Sequence

from shardmill.training.callbacks.step import Step
from shardmill.training.distributed import Ranks
from shardmill.training.trainer import Metrics, Trainer


class UserCallbacks:
    """A function may use the model as it likes, and the next step will not notice."""

    def __init__(
        self, functions: Sequence[Callable[[Trainer, Metrics], object]], ranks: Ranks
    ) -> None:
        self._functions = functions
        self._any_rank_has_one = bool(ranks.sum(len(functions)))

    def after_step(self, trainer: Trainer, step: Step) -> None:
        if not self._any_rank_has_one:
            return
        with trainer.passes.eagerly():
            for function in self._functions:
                function(trainer, step.metrics | (step.scores or {}))
        if not trainer.model.training:
            trainer.model.train()
        trainer.model.zero_grad()
        if trainer.ranks.sum(trainer.is_asked_to_stop) and not step.is_last:
            step.is_stopping = True
