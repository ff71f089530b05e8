"""The loss that keeps a mixture of experts balanced, as transformers adds it in training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmill.loader.batch import IGNORE_INDEX


class RouterLoss(NamedTuple):
    weight: float
    top_k: int

    @classmethod
    def of(cls, model: nn.Module) -> "RouterLoss | None":
        """Find the settings in a transformers model, which may lie inside the user's own."""
        owners: list[Any] = list(model.modules())
        for owner in owners + [getattr(module, "config", None) for module in owners]:
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if hasattr(owner, name) and hasattr(owner, "num_experts_per_tok"):
                    return cls(getattr(owner, name), owner.num_experts_per_tok)
        return None

    def total(self, output: Any, y: Tensor) -> Tensor | float:
        """Return what to add to the summed cross-entropy of the targets `y`, (B, T).

        The loss counts once for each target, so that a step's mean weighs each pass by its targets.
        """
        if not isinstance(getattr(output, "aux_loss", None), Tensor):
            return 0.0  # the config does not set output_router_logits
        is_target, loss = y != IGNORE_INDEX, output.aux_loss
        if all(layer.ndim == 2 for layer in output.router_logits):  # Doge's routers differ
            is_padding = is_target.flip(1).cumsum(dim=1).flip(1) == 0  # no target follows it
            loss = self._without_padding(output.router_logits, is_padding.flatten())
        return self.weight * loss * is_target.sum()

    def _without_padding(self, router_logits: tuple[Tensor, ...], is_padding: Tensor) -> Tensor:
        """Return the Switch Transformer's loss over all layers' logits, each (B T, experts).

        transformers leaves padding out only if it gets an attention mask, and then it no longer
        keeps documents apart by their positions.
        """
        probabilities = torch.stack(router_logits).softmax(dim=-1).float()  # (layers, B T, experts)
        best = probabilities.topk(self.top_k).indices
        chosen = torch.zeros_like(probabilities).scatter_(-1, best, 1.0)
        shares = (~is_padding / (~is_padding).sum().clamp(min=1))[:, None]
        load, importance = (
            (each.mean(dim=0) * shares).sum(dim=0) for each in (chosen, probabilities)
        )
        return len(load) * (load * importance).sum()
