"""The AdamW optimizer, with a learning rate and weight decay for each group of parameters."""

from torch import nn
from torch.optim import AdamW, Optimizer

from shardmill.training.config.sections import OptimizerConfig
from shardmill.training.distributed import Ranks
from shardmill.training.optim.groups import Group, groups_by_role


def build(
    model: nn.Module, vocab_size: int, config: OptimizerConfig, ranks: Ranks
) -> list[Optimizer]:
    return [adamw(groups_by_role(model, vocab_size, config), config)]


def adamw(groups: list[Group], config: OptimizerConfig) -> AdamW:
    betas = config.betas[0], config.betas[1]
    return AdamW(groups, config.lr, betas, config.adam_eps, fused=True)
