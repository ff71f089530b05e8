"""A run's resolved config. `plan/resolve.py` makes it once, and nothing changes it later."""

from dataclasses import dataclass

from shardmill.model.config import GPTConfig
from shardmill.training.config.mix import MixHistory
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import (
    DataConfig,
    EvalsConfig,
    LengthConfig,
    LossConfig,
    MachineConfig,
    ModelConfig,
    OptimizerConfig,
    OrderConfig,
    OutputConfig,
    RowsConfig,
    ScheduleConfig,
    SourcesConfig,
    StorageConfig,
    TextConfig,
)
from shardmill.training.costs import Costs
from shardmill.training.memory import Memory


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Every choice that makes up a run. A None in it means "does not apply", never "not yet"."""

    # The sections of `sections.py`.
    sources: SourcesConfig
    data: DataConfig
    rows: RowsConfig
    text: TextConfig
    model: ModelConfig
    length: LengthConfig
    loss: LossConfig
    optimizer: OptimizerConfig | None  # None for the user's own optimizer
    schedule: ScheduleConfig
    order: OrderConfig
    machine: MachineConfig
    storage: StorageConfig
    output: OutputConfig
    evals: EvalsConfig

    # What was worked out along the way.
    shape: GPTConfig | None  # None for a module that is not our GPT
    mix: MixHistory
    costs: Costs
    memory: Memory
    run_tokens: int  # by the last step, counting earlier starts that had another batch size
    length_reason: str | None  # why the run has this length, if none was given

    settings: Settings  # the sections and the shape as one flat list, which the run's files store

    @property
    def tokens_per_step(self) -> int:
        return self.length.batch_size * self.rows.seq_len

    @property
    def flops_per_token(self) -> int:
        """The arithmetic of training on a token."""
        costs = self.costs
        return costs.sampled_flops_per_token if self.loss.sampled_softmax else costs.flops_per_token
