"""The AdamW optimizer, with a learning rate and weight decay for each group of parameters."""

from torch import nn
from torch.optim import AdamW, Optimizer

from shardmill.training.config.options import Settings
from shardmill.training.distributed import Ranks
from shardmill.training.optim.groups import Group, groups_by_role


def build(model: nn.Module, vocab_size: int, settings: Settings, ranks: Ranks) -> list[Optimizer]:
    return [adamw(groups_by_role(model, vocab_size, settings), settings)]


def adamw(groups: list[Group], settings: Settings) -> AdamW:
    betas = settings.betas[0], settings.betas[1]
    return AdamW(groups, settings.lr, betas, settings.adam_eps, fused=True)
