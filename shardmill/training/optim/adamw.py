"""AdamW, and which parameters decay."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from shardmill.training.config import Settings
from shardmill.training.distributed import Ranks


def build(model: nn.Module, vocab_size: int, settings: Settings, ranks: Ranks) -> list[Optimizer]:
    return [adamw(model.parameters(), settings)]


def adamw(parameters: Iterable[Tensor], settings: Settings) -> AdamW:
    groups, betas = decay_groups(parameters, settings), (settings.betas[0], settings.betas[1])
    return AdamW(groups, settings.lr, betas, weight_decay=settings.weight_decay, fused=True)


def decay_groups(parameters: Iterable[Tensor], settings: Settings) -> list[dict[str, Any]]:
    """Matrices decay. Biases and gains do only with --decay-all."""
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    for parameter in parameters:
        if parameter.requires_grad:
            groups[parameter.ndim < 2 and not settings.decay_all]["params"].append(parameter)
    return groups
