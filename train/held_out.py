"""A run's validation: the same rows every time, shared among the ranks, by source."""

from dataclasses import astuple
from typing import Any

import numpy as np

from shardmill.console import say
from train.objective import Objective, Rows
from train.plan import Plan
from train.validation import Score, validate


class HeldOut:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rows = plan.corpus.validation_rows(plan.settings)
        for rows in self._rows.values():
            rows.check_vocabulary(plan.config.vocab_size)
        for number, name in enumerate(plan.corpus.names):
            if plan.corpus.shares[number] and number not in self._rows and plan.ranks.leads:
                say(f"{name} is too small to have held-out rows: raise --val-fraction for some")
        self._byte_lengths = None
        if tokenizer := plan.corpus.tokenizer:
            spare_ids = plan.config.vocab_size - tokenizer.vocab_size
            self._byte_lengths = np.pad(tokenizer.byte_lengths, (0, spare_ids))

    def measure(self, objective: Objective) -> dict[str, Any]:
        """Each source's loss, and their mean by weight. Nothing if no row has a target."""
        corpus = self._plan.corpus
        scores = {number: self._score(objective, rows) for number, rows in self._rows.items()}
        scores = {number: score for number, score in scores.items() if score.tokens}
        if not scores:
            return {}
        weighted = [np.array(astuple(s)) * corpus.shares[n] / s.tokens for n, s in scores.items()]
        mean = Score(*np.sum(weighted, axis=0).tolist())
        metrics: dict[str, Any] = {"val_loss": mean.loss}
        if mean.text_bytes:
            metrics["val_bpb"] = mean.bits_per_byte
        if len(corpus.names) > 1:
            metrics["source_val_loss"] = {corpus.names[n]: s.loss for n, s in scores.items()}
        return metrics

    def _score(self, objective: Objective, rows: Rows) -> Score:
        ranks = self._plan.ranks
        passes = ranks.passes(len(rows), self._plan.settings.micro_batch_size)
        batches = rows[ranks.share(len(rows))].cut(passes)
        score = validate(objective, batches, ranks.device, self._byte_lengths)
        return Score(*ranks.sum(np.array(astuple(score))).tolist())
