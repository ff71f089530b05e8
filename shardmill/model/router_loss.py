"""The load-balancing loss of a mixture of experts, which transformers adds in training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmill.loader.batch import IGNORE_INDEX


class RouterLoss(NamedTuple):
    weight: float  # relative to the cross-entropy
    top_k: int  # how many experts each token goes to

    @classmethod
    def of(cls, model: nn.Module) -> "RouterLoss | None":
        """Find the settings in a transformers model, also one inside the user's own module."""
        owners: list[Any] = list(model.modules())
        for owner in owners + [getattr(module, "config", None) for module in owners]:
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if hasattr(owner, name) and hasattr(owner, "num_experts_per_tok"):
                    return cls(getattr(owner, name), owner.num_experts_per_tok)
        return None

    def total(self, output: Any, y: Tensor) -> Tensor | float:
        """Return what to add to the summed cross-entropy of the targets `y`, (B, T).

        The loss is multiplied by the number of targets. Each micro-batch then counts by its targets
        in the step's mean, as it does for the cross-entropy.
        """
        if not isinstance(getattr(output, "aux_loss", None), Tensor):
            return 0.0  # the config does not set output_router_logits
        is_target, loss = y != IGNORE_INDEX, output.aux_loss
        if all(layer.ndim == 2 for layer in output.router_logits):  # not so in Doge's class
            is_padding = is_target.flip(1).cumsum(dim=1).flip(1) == 0  # no target follows it
            loss = self._without_padding(output.router_logits, is_padding.flatten())
        return self.weight * loss * is_target.sum()

    def _without_padding(self, router_logits: tuple[Tensor, ...], is_padding: Tensor) -> Tensor:
        """Compute the Switch Transformer's loss from each layer's logits, (B T, experts).

        transformers' own loss leaves padding out only if the model gets an attention mask. But
        given such a mask, the model no longer keeps documents apart by their positions.
        """
        probabilities = torch.stack(router_logits).softmax(dim=-1).float()  # (layers, B T, experts)
        best = probabilities.topk(self.top_k).indices
        chosen = torch.zeros_like(probabilities).scatter_(-1, best, 1.0)
        token_weights = (~is_padding / (~is_padding).sum().clamp(min=1))[:, None]
        # For each expert: the share of tokens that go to it, and its mean probability.
        load = (chosen.mean(dim=0) * token_weights).sum(dim=0)
        importance = (probabilities.mean(dim=0) * token_weights).sum(dim=0)
        return len(load) * (load * importance).sum()
