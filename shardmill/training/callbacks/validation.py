"""A run's validation: the same text every time, shared among the ranks, by source."""

import json
from collections.abc import Callable
from itertools import chain, compress, takewhile
from typing import Any

import numpy as np
import xxhash

from shardmill.console import say
from shardmill.errors import named
from shardmill.evals.loss import Score, held_out_loss
from shardmill.evals.rows import ROW_ENDS, cut_rows, stack
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.loader.schedule import as_shares
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.config.plan import TrainPlan
from shardmill.training.data.val_text import BYTES_PER_TOKEN
from shardmill.training.data.val_windows import val_windows
from shardmill.training.machine import micro_batches


class Validation:
    def __init__(self, plan: TrainPlan, objective: Objective) -> None:
        self._plan, self._objective = plan, objective
        # By the source's number: its rows, and a checksum of their text.
        self._rows, self._texts = dict[int, ModelBatch](), dict[int, str]()
        corpus = plan.corpus
        for number in compress(range(len(corpus.names)), corpus.schedule.is_used):
            rows = val_windows(corpus, number) if plan.first_version <= 2 else self._read(number)
            if rows is not None and (rows.y != IGNORE_INDEX).any():
                rows.check_vocabulary(plan.costs.vocab_size)
                self._rows[number] = rows
            elif plan.ranks.is_main:
                say(f"{corpus.names[number]} gets no validation loss, since {self._lack(number)}")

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
        metrics = self._mean({n: score for n, score in scores.items() if corpus.val_shares[n]})
        if len(self._plan.mix.keys) > 1:
            by_source: dict[str, dict[int, Any]] = {
                "source_val_loss": {n: score.loss for n, score in scores.items()},
                "source_val_bpb": {n: s.bits_per_byte for n, s in scores.items() if s.text_bytes},
                "source_val_text": {n: text for n, text in self._texts.items() if n in scores},
            }
            for key, values in by_source.items():
                if values:
                    metrics[key] = {corpus.names[n]: value for n, value in values.items()}
        return metrics

    def _mean(self, scores: dict[int, Score]) -> dict[str, Any]:
        """Return the figures of the whole mix, and a checksum of its texts with their shares."""
        if not scores:
            return {}
        shares = as_shares([self._plan.corpus.val_shares[number] for number in scores])
        weighted = [
            np.array(s) * w / s.tokens for s, w in zip(scores.values(), shares, strict=True)
        ]
        mean = Score(*np.sum(weighted, axis=0).tolist())
        metrics: dict[str, Any] = {"val_loss": mean.loss}
        if mean.text_bytes:
            metrics["val_bpb"] = mean.bits_per_byte
        if texts := [self._texts[number] for number in scores if number in self._texts]:
            # Shares are of tokens, so in another vocabulary they weigh the texts otherwise.
            mix = sorted(zip(texts, np.round(shares, 9).tolist(), strict=True))
            whole = json.dumps([mix, self._plan.corpus.vocabulary]).encode()
            metrics["val_text"] = xxhash.xxh3_64_hexdigest(whole) if len(mix) > 1 else texts[0]
        return metrics

    def _read(self, source: int) -> ModelBatch | None:
        settings, corpus = self._plan.settings, self._plan.corpus
        text = corpus.val_text(source, BYTES_PER_TOKEN * settings.val_tokens)
        self._texts[source], delimiter = text.identity, corpus.delimiter(source)
        end = ROW_ENDS[settings.packing]
        stretches = (cut_rows(each, delimiter, settings.seq_len, end) for each in text.stretches)
        rows = [row for row in chain(*stretches) if (row.y != IGNORE_INDEX).any()]
        return stack(rows, settings.seq_len, settings.document_mask) if rows else None

    def _lack(self, source: int) -> str:
        if self._plan.corpus.has_val_copies(source):
            return (
                f"the run also trains on all of its val documents: {named('keep_val_copies')} "
                "scores them"
            )
        if self._plan.settings.text:
            return (
                f"it is too small to have held-out targets: raise {named('val_fraction')} for some"
            )
        return "its held-out rows have no target"

    def _batches(self, rows: ModelBatch) -> list[ModelBatch]:
        settings, ranks = self._plan.settings, self._plan.ranks
        return micro_batches(rows[ranks.share(len(rows))], len(rows), settings, ranks)
