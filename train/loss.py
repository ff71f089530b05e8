"""The head and the cross-entropy as one operation, a chunk of tokens at a time.

The logits of a batch are far larger than everything else in a small model. Here each chunk's
logits become their own gradient in place and are used at once, so one small buffer serves all.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from train.device import tokens_per_chunk
from train.model import GPT

NO_TARGET = -100
_ALIGNMENT = 64  # tensor cores are several times slower on a dimension like 50,257


def score_chunk(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float | None, differentiate: bool
) -> Tensor:
    """Each token's loss. Overwrites `logits`, with their gradient if `differentiate`."""
    scores = logits.float()
    if softcap:
        squashed = scores.div_(softcap).tanh_()
        scores = squashed * softcap
    scores[:, vocab_size:] = -torch.inf
    log_probabilities = torch.log_softmax(scores, dim=1, out=scores)
    columns = targets.clamp(min=0)[:, None]
    losses = -log_probabilities.gather(1, columns)[:, 0]
    if differentiate:
        gradient = log_probabilities.exp_()
        gradient.scatter_add_(1, columns, gradient.new_full(columns.shape, -1))
        if softcap:
            gradient = torch.addcmul(gradient, gradient, squashed.square_(), value=-1, out=squashed)
        logits.copy_(gradient)  # free in fp32, where they are the same tensor
    return losses.where(targets != NO_TARGET, 0)


def head_loss(
    model: GPT, hidden: Tensor, targets: Tensor, score: Callable[..., Tensor] = score_chunk
) -> tuple[Tensor, Tensor]:
    """The summed loss, and each token's own (without gradient; 0 where the target is -100).

    `score` lets the caller pass a compiled `score_chunk`.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    total, losses = _HeadLoss.apply(
        hidden.flatten(0, -2).to(dtype),
        model.head_weight,
        targets.flatten(),
        model.config.softcap,
        score,
        torch.is_grad_enabled(),
    )
    return total, losses.view(targets.shape)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        softcap: float | None,
        score: Callable[..., Tensor],
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        vocab_size, width = weight.shape
        if differentiate:
            hidden_gradient, weight_gradient = torch.empty_like(hidden), torch.zeros_like(weight)
            supervised = (targets != NO_TARGET)[:, None]
        mixed_precision = hidden.dtype != weight.dtype
        if mixed_precision:
            weight = F.pad(weight.to(hidden.dtype), (0, 0, 0, -vocab_size % _ALIGNMENT))
        size = min(tokens_per_chunk(hidden.device, width), len(hidden))
        buffer = hidden.new_empty(size, len(weight))
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states = hidden[chunk]
            logits = torch.mm(states, weight.T, out=buffer[: len(states)])
            losses[chunk] = score(logits, targets[chunk], vocab_size, softcap, differentiate)
            if differentiate:
                # Masking the narrow side of each product saves a pass over the logits.
                hidden_gradient[chunk] = logits @ weight * supervised[chunk]
                states = states * supervised[chunk]
                if mixed_precision:
                    weight_gradient += (logits.T @ states)[:vocab_size]
                else:
                    weight_gradient.addmm_(logits.T, states)
        if differentiate:
            ctx.gradients = hidden_gradient, weight_gradient
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, weight_gradient = ctx.gradients
        del ctx.gradients  # so that autograd can adopt them rather than copy them
        return hidden_gradient.mul_(scale), weight_gradient.mul_(scale), None, None, None, None


@torch.no_grad()
def sample_targets(model: GPT, hidden: Tensor, draws: Tensor) -> Tensor:
    """A token from the model's own distribution at each position, given uniform `draws`."""
    size = tokens_per_chunk(hidden.device, model.config.width)
    chunks = zip(hidden.flatten(0, -2).split(size), draws.flatten().split(size), strict=True)
    sampled = []
    for states, draw in chunks:
        cumulative = model.logits(states).softmax(dim=1).cumsum_(dim=1)
        sampled.append(torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:]))
    return torch.cat(sampled).view(draws.shape)
