"""Scores the held-out sets of `--val-set` during training."""

from collections.abc import Callable
from itertools import takewhile

from shardmill.evals.val_set_loss import TokenizedValSet
from shardmill.training.callbacks.step import Evaluation
from shardmill.training.trainer import Metrics, Trainer


class ValSetScores(Evaluation):
    """The ranks take turns at each set's batches."""

    def __init__(
        self, sets: dict[str, TokenizedValSet], every: int, must_stop: Callable[[], bool]
    ) -> None:
        super().__init__(every, must_stop)
        self._sets = sets

    def measure(self, trainer: Trainer) -> Metrics | None:
        ranks, scores = trainer.ranks, {}
        batch_tokens = trainer.passes.micro_batch_size * trainer.config.rows.seq_len
        for name, val_set in self._sets.items():
            groups = val_set.groups(batch_tokens)
            groups += [([], 1)] * (-len(groups) % ranks.world_size)  # all make as many passes
            own = takewhile(lambda _: not self._must_stop(), groups[ranks.rank :: ranks.world_size])
            with trainer.passes.eagerly():
                scores[name] = ranks.sum(val_set.score(trainer.objective, own, ranks.device)).item()
        if self._must_stop():
            return None
        trainer.require_finite("loss on a held-out set", sum(scores.values()))
        texts = {name: val_set.checksum for name, val_set in self._sets.items()}
        return {"val_set_bpb": scores, "val_set_text": texts}
