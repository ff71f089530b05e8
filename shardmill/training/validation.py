"""A run's validation: the same rows every time, shared among the ranks, by source."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np

from shardmill.console import say
from shardmill.evals.loss import Score, held_out_loss
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.machine import micro_batches
from shardmill.training.plan import TrainPlan


class Validation:
    def __init__(self, plan: TrainPlan, objective: Objective) -> None:
        self._plan, self._objective = plan, objective
        self._rows = plan.corpus.validation_rows()
        for rows in self._rows.values():
            rows.check_vocabulary(plan.costs.vocab_size)
        is_used = plan.corpus.schedule.is_used
        for number, name in enumerate(plan.corpus.names):
            if not is_used[number] or not plan.ranks.is_main:
                continue
            if number not in self._rows and plan.settings.text:
                say(f"{name} is too small to have held-out rows: raise --val-fraction for some")
            elif number not in self._rows and plan.corpus.has_val_copies(number):
                say(
                    f"{name} gets no validation loss, since the run also trains on all of its val "
                    "documents. To score them all the same, add --keep-val-copies"
                )
            elif number not in self._rows or (self._rows[number].y == IGNORE_INDEX).all():
                say(f"{name} has no target in its held-out rows, so it gets no validation loss")

    def warm_up(self) -> None:
        """Compile now what validation needs, which a signal could not wait for later."""
        for rows in list(self._rows.values())[:1]:
            held_out_loss(self._objective, self._batches(rows)[:1], self._plan.ranks.device)

    def measure(self, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """Each source's loss, and their mean by the first weights. Empty if no row has a target.

        None if `must_stop`, which all ranks ask together before each pass, cut it short.
        """
        corpus, ranks, scores = self._plan.corpus, self._plan.ranks, {}
        for number, rows in self._rows.items():
            batches = takewhile(lambda _: not must_stop(), self._batches(rows))
            text = corpus.tokenizer, corpus.delimiter(number)
            score = held_out_loss(self._objective, batches, ranks.device, *text)
            scores[number] = Score(*ranks.sum(np.array(score)).tolist())
        if must_stop():
            return None
        scores = {number: score for number, score in scores.items() if score.tokens}
        weighted = [np.array(s) * corpus.val_shares[n] / s.tokens for n, s in scores.items()]
        metrics: dict[str, Any] = {}
        if np.any(weighted):
            mean = Score(*np.sum(weighted, axis=0).tolist())
            metrics["val_loss"] = mean.loss
            if mean.text_bytes:
                metrics["val_bpb"] = mean.bits_per_byte
        if scores and len(self._plan.mix.keys) > 1:
            metrics["source_val_loss"] = {corpus.names[n]: s.loss for n, s in scores.items()}
        return metrics

    def _batches(self, rows: ModelBatch) -> list[ModelBatch]:
        settings, ranks = self._plan.settings, self._plan.ranks
        return micro_batches(rows[ranks.share(len(rows))], len(rows), settings, ranks)
