"""From logits to a token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """The steps apply in this order, as in transformers. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `logits`, given one uniform draw from [0, 1) for each."""
        if self.temperature == 0:
            return logits.argmax(dim=1)
        cumulative = self.weights(logits).cumsum(dim=1)
        # In (0, total], so that a token of weight zero is never hit, at either end.
        thresholds = (1 - draws[:, None]) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0]

    def weights(self, logits: Tensor) -> Tensor:
        """Each token's probability relative to the likeliest's, or 0 where it is ruled out."""
        logits = logits.double()  # a running sum over a whole vocabulary loses the tail in fp32
        weights = ((logits - logits.amax(dim=1, keepdim=True)) / self.temperature).exp()
        if self.top_k is not None and self.top_k < weights.shape[1]:
            weights = weights.where(logits >= logits.topk(self.top_k).values[:, -1:], 0)
        if self.top_p < 1:
            ranked, order = weights.sort(dim=1, descending=True, stable=True)
            needed = ranked.cumsum(dim=1) - ranked < self.top_p * ranked.sum(dim=1, keepdim=True)
            weights = weights.scatter(1, order, ranked.where(needed, 0))
        return weights.where(weights >= self.min_p, 0)
