"""Validation: the loss on the same held-out text each time, for each source and for the mix."""

import json
from collections.abc import Callable
from itertools import chain, compress, takewhile

import numpy as np
import xxhash

from shardmill.console import plural, say
from shardmill.errors import named
from shardmill.evals.loss import Score, held_out_loss
from shardmill.evals.rows import cut_rows, stack
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.loader.schedule import as_shares
from shardmill.model.objective import ModelBatch
from shardmill.training.callbacks.step import Evaluation
from shardmill.training.checkpoint.state import Legacy
from shardmill.training.config.run_config import RunConfig
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.val_copies import CopySearch
from shardmill.training.data.val_text import BYTES_PER_TOKEN
from shardmill.training.data.val_windows import val_windows
from shardmill.training.trainer import Metrics, Trainer


class Validation(Evaluation):
    """Reads its rows once. The ranks share them at each validation."""

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        copies: CopySearch | None,
        legacy: Legacy,
        must_stop: Callable[[], bool],
        is_main: bool,
    ) -> None:
        super().__init__(config.output.val_every, must_stop)
        self._config, self._corpus, self._copies = config, corpus, copies
        # The mean goes by the shares that the run began with, so that it keeps its meaning.
        self._shares = config.mix.first_shares
        self._rows: dict[int, ModelBatch] = {}  # by the source's number
        self._texts: dict[int, str] = {}  # a checksum of each source's text
        self._copied_rows: dict[int, int] = {}  # how many val rows of streamed text were left out
        for source in compress(range(len(corpus.names)), config.mix.schedule.is_used):
            if legacy.validates_on_loader_rows:
                share, val_tokens = self._shares[source], config.output.val_tokens
                rows = val_windows(corpus, source, share, val_tokens, copies)
            else:
                rows = self._read(source)
            if is_main and self._copied_rows.get(source):
                count = plural(self._copied_rows[source], "val row")
                say(f"{corpus.names[source]}: leaving out {count} that the run also trains on")
            if rows is not None and (rows.y != IGNORE_INDEX).any():
                rows.check_vocabulary(config.costs.vocab_size)
                self._rows[source] = rows
            elif is_main:
                say(f"{corpus.names[source]} gets no validation loss, since {self._why(source)}")

    def measure(self, trainer: Trainer) -> Metrics | None:
        """Return each source's loss, and their mean. That is nothing if no row has a target."""
        corpus, ranks, scores = self._corpus, trainer.ranks, {}
        for source, rows in self._rows.items():
            own = trainer.passes.split(rows[ranks.share(len(rows))], len(rows), ranks)
            batches = takewhile(lambda _: not self._must_stop(), own)
            score = held_out_loss(
                trainer.objective, batches, ranks.device, corpus.tokenizer, corpus.delimiter(source)
            )
            scores[source] = Score(*ranks.sum(np.array(score)).tolist())
        if self._must_stop():
            return None
        scores = {source: score for source, score in scores.items() if score.tokens}
        metrics = self._mean({n: score for n, score in scores.items() if self._shares[n]})
        trainer.require_finite("validation loss", metrics.get("val_loss", 0))
        if len(self._config.mix.whole.keys) > 1:
            metrics |= self._by_source(scores)
        return metrics

    def _mean(self, scores: dict[int, Score]) -> Metrics:
        """Return the figures of the whole mix, and a checksum of its texts with their shares."""
        if not scores:
            return {}
        shares = as_shares([self._shares[source] for source in scores])
        pairs = zip(scores.values(), shares, strict=True)
        weighted = [np.array(score) * share / score.tokens for score, share in pairs]
        mean = Score(*np.sum(weighted, axis=0).tolist())
        metrics: Metrics = {"val_loss": mean.loss}
        if mean.text_bytes:
            metrics["val_bpb"] = mean.bits_per_byte
        if texts := [self._texts[source] for source in scores if source in self._texts]:
            # Shares count tokens, so in another vocabulary they weigh the texts differently.
            mix = sorted(zip(texts, np.round(shares, 9).tolist(), strict=True))
            whole = json.dumps([mix, self._corpus.vocabulary]).encode()
            metrics["val_text"] = xxhash.xxh3_64_hexdigest(whole) if len(mix) > 1 else texts[0]
        return metrics

    def _by_source(self, scores: dict[int, Score]) -> Metrics:
        names = self._corpus.names
        metrics = {
            "source_val_loss": {names[n]: score.loss for n, score in scores.items()},
            "source_val_bpb": {
                names[n]: s.bits_per_byte for n, s in scores.items() if s.text_bytes
            },
            "source_val_text": {names[n]: text for n, text in self._texts.items() if n in scores},
        }
        return {key: values for key, values in metrics.items() if values}

    def _read(self, source: int) -> ModelBatch | None:
        layout, size = self._config.rows, BYTES_PER_TOKEN * self._config.output.val_tokens
        text = self._corpus.val_text(source, size, self._copies)
        self._texts[source], self._copied_rows[source] = text.identity, text.copies
        delimiter, packing = self._corpus.delimiter(source), layout.packing
        stretches = (cut_rows(each, delimiter, layout.seq_len, packing) for each in text.stretches)
        rows = [row for row in chain(*stretches) if (row.y != IGNORE_INDEX).any()]
        return stack(rows, layout.seq_len, layout.document_mask) if rows else None

    def _why(self, source: int) -> str:
        """Return why a source has nothing to validate on."""
        if self._copied_rows.get(source) or (self._copies and self._copies.has_copies(source)):
            keep = named("keep_val_copies", True)
            return f"the run also trains on all of its val documents: {keep} scores them"
        if self._config.sources.text:
            return (
                "it is too small to have held-out targets, or all its rows say train: "
                f"raise {named('val_fraction')}"
            )
        return "its held-out rows have no target"
