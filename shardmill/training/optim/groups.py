"""Groups a model's parameters by role. Each role has its own learning rate and weight decay."""

from typing import Any

from torch import Tensor, nn

from shardmill.model.gpt import GPT
from shardmill.training.config.sections import OptimizerConfig

Group = dict[str, Any]


def groups_by_role(model: nn.Module, vocab_size: int, config: OptimizerConfig) -> list[Group]:
    """Return the groups of matrices, embeddings, the head and vectors, in that order.

    An embedding that is tied to the head counts as the head.
    """
    groups: dict[str, Group] = {
        role: {"params": [], "lr": multiple * config.lr, "weight_decay": decay}
        for role, multiple, decay in [
            ("matrix", 1.0, config.weight_decay),
            ("embedding", config.embedding_lr_mult, config.embedding_decay),
            ("head", config.head_lr_mult, config.head_decay),
            ("vector", config.vector_lr_mult, config.weight_decay if config.decay_all else 0.0),
        ]
    }
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    roles = dict.fromkeys(tables, "embedding") | dict.fromkeys(_heads(model, vocab_size), "head")
    for parameter in model.parameters():
        if parameter.requires_grad:
            role = "vector" if parameter.ndim < 2 else roles.get(parameter, "matrix")
            groups[role]["params"].append(parameter)
    return list(groups.values())


def _heads(model: nn.Module, vocab_size: int) -> list[Tensor]:
    """Find the weight of the model's output head."""
    if isinstance(model, GPT) and isinstance(model.head, nn.Linear | None):
        return [model.head_weight]
    # In any other model, the head can be recognised only by its size. If no layer has a matrix of
    # that size, `forward` must use the embedding as the head.
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    held = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    heads: list[Tensor] = [p for p in held if p.ndim > 1 and vocab_size in p.shape]
    return heads or [p for p in model.parameters() if vocab_size in p.shape]
