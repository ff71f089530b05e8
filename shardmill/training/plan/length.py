"""Chooses the batch size and the number of steps."""

import bisect
import math
from dataclasses import dataclass

from shardmill.console import short
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import make_schedule
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import LossConfig
from shardmill.training.costs import Costs
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks

_CPU_RUN_BUDGET_FLOPS = 8e12  # all the work of a default run: a minute or two on two cores
_SAMPLED_LENGTH = 1.25  # a sampled softmax gets this many times the tokens, to end no worse
# Tokens to train on, for each parameter outside the embedding tables and the head.
_TOKENS_PER_PARAMETER = 20
_TOKENS_PER_PARAMETER_BY_DEPTH = 8.5  # which gives nanochat's 5.8B tokens at depth 24
MOST_EPOCHS = 4  # beyond this, repeated data teaches little
_FEWEST_STEPS = 10

# nanochat's rule for the batch: 512K tokens in a run of 1.32B, and a power of the run's length.
_KNOWN_BATCH, _KNOWN_RUN, _BATCH_EXPONENT = 2**19, 1.32e9, 0.383
_STEPS_OF_A_SHORT_RUN = 250  # a short run gets a smaller batch, so as to have this many steps
_CPU_BATCH, _SMALLEST_GPU_BATCH, _LARGEST_GPU_BATCH = 2048, 2**14, 2**19  # in tokens


@dataclass(frozen=True, kw_only=True)
class RunLength:
    """Works out a run's batch and steps from its settings, its model and the size of its data."""

    known: Settings
    seq_len: int
    costs: Costs
    loss: LossConfig
    ranks: Ranks
    corpus: Corpus
    weights: list[float]

    def batch_size(self) -> int:
        """Choose the rows of a step by the run's length, and not by the number of ranks."""
        world_size = self.ranks.world_size
        if self.known.batch_size is None:
            run_tokens = self._tokens_asked_for()
            tokens = self._batch_tokens(run_tokens)
            if not self.known.has_length:
                tokens = min(tokens, run_tokens / _FEWEST_STEPS)
            return max(power_of_two_below(tokens / self.seq_len), world_size)
        if self.known.batch_size < world_size:
            raise SettingError(
                f"{named('batch_size')} counts all ranks' rows: give {world_size} or more",
                "batch_size",
            )
        return self.known.batch_size

    def steps(self, batch_size: int, saved: CheckpointState | None) -> tuple[int, str | None]:
        """Return the number of steps, and the reason for it if no length was given."""
        known, per_step = self.known, batch_size * self.seq_len
        if known.steps:
            return known.steps, None
        if not known.has_length:  # a resumed run always has one
            return self._default_steps(per_step)
        steps = math.ceil((known.tokens or known.epochs * self.corpus.epoch_tokens) / per_step)
        if saved and saved.tokens != saved.step * per_step:  # its steps had another batch size
            left = (known.tokens or steps * per_step) - saved.tokens
            steps = max(saved.step + math.ceil(left / per_step), 1)
        return steps, None

    def _default_steps(self, per_step: int) -> tuple[int, str]:
        wanted = max(int(self._tokens_for_model()), _FEWEST_STEPS * per_step)
        tokens = self._tokens_for_data(wanted)
        reason = "the default for this model"
        if tokens < wanted:
            reason = f"the default {short(wanted)} tokens would repeat the data too often"
        return max(tokens // per_step, 1), reason

    def _tokens_asked_for(self) -> float:
        """Return the run's length. Where that depends on the batch, return the default length."""
        known = self.known
        if known.tokens or known.epochs:
            return known.tokens or known.epochs * self.corpus.epoch_tokens
        tokens = self._tokens_for_model()
        if known.depth and known.steps:
            return tokens
        if not known.depth and not self.ranks.device.is_cuda:
            tokens = max(tokens, _FEWEST_STEPS * _CPU_BATCH)
        return self._tokens_for_data(int(tokens))

    def _tokens_for_model(self) -> float:
        """Return how many tokens the model should see, if there were data enough."""
        if self.known.depth:
            return _TOKENS_PER_PARAMETER_BY_DEPTH * self.costs.hidden_parameters
        if self.ranks.device.is_cuda:
            return _TOKENS_PER_PARAMETER * self.costs.hidden_parameters
        tokens = _CPU_RUN_BUDGET_FLOPS / self.costs.flops_per_token
        return _SAMPLED_LENGTH * tokens if self.loss.sampled_softmax else tokens

    def _tokens_for_data(self, wanted: int) -> int:
        """Return the longest run, up to `wanted` tokens, that repeats no source too often."""

        def repeats_too_often(tokens: int) -> bool:
            schedule = make_schedule(self.weights, self.known.mix_schedule or (), tokens)
            drawn = zip(schedule.tokens_until(tokens), self.corpus.sizes, strict=True)
            return any(own > MOST_EPOCHS * size for own, size in drawn)

        if self.known.init:  # a fine-tune makes one pass at most
            wanted = min(wanted, self.corpus.epoch_tokens)
        # A longer run only repeats more, so a binary search finds how many of the lengths from 1 to
        # `wanted` are short enough. That count is also the longest of them.
        return bisect.bisect(range(1, wanted + 1), False, key=repeats_too_often)

    def _batch_tokens(self, run_tokens: float) -> float:
        if not self.ranks.device.is_cuda and not self.known.depth:
            return _CPU_BATCH
        best = _KNOWN_BATCH * (max(run_tokens, 1) / _KNOWN_RUN) ** _BATCH_EXPONENT
        tokens = min(2 ** round(math.log2(best)), run_tokens / _STEPS_OF_A_SHORT_RUN)
        if self.known.depth:
            return max(tokens, _CPU_BATCH)
        return min(max(tokens, _SMALLEST_GPU_BATCH), _LARGEST_GPU_BATCH)


def power_of_two_below(number: float) -> int:
    """Round down to a power of two, and to no less than 1."""
    return 2 ** int(math.log2(max(number, 1)))
