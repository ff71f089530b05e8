"""The head and the cross-entropy as one operation, a chunk of tokens at a time.

The logits of a batch are far larger than everything else in a small model. Here each chunk's
logits become their own gradient in place and are used at once, so one small buffer serves all.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmill.feed.batch import NO_LOSS
from train.device import tokens_per_chunk, tokens_per_softmax
from train.model import GPT

_ALIGNMENT = 64  # products are much slower on a dimension like 50,257, above all on tensor cores


def score_chunk(
    logits: Tensor, targets: Tensor, softcap: float | None, differentiate: bool
) -> Tensor:
    """Each token's loss. If `differentiate`, `logits` are overwritten with their gradient."""
    scores = logits.float()
    if softcap:
        # c tanh(x / c) is 2c sigmoid(2x / c) - c. Sigmoid is faster, and softmax ignores the c.
        gates = (scores * (2 / softcap)).sigmoid_()
        scores = gates * (2 * softcap)
    probabilities = scores.softmax(dim=1)
    columns = targets.clamp(min=0)[:, None]
    # The target's probability can underflow. The largest one cannot, so go by way of that.
    losses = scores.amax(dim=1) - scores.gather(1, columns)[:, 0] - probabilities.amax(dim=1).log()
    if differentiate:
        gradient = probabilities.scatter_add_(1, columns, scores.new_full(columns.shape, -1))
        if softcap:
            gradient.mul_(gates.addcmul_(gates, gates, value=-1)).mul_(4)
        logits.copy_(gradient)
    return losses.where(targets != NO_LOSS, 0)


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
        # The added rows are zero, so their logits are too, and can stand as their own gradient.
        padded = F.pad(weight.to(hidden.dtype), (0, 0, 0, -vocab_size % _ALIGNMENT))
        if differentiate:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(padded, dtype=weight.dtype)
        size = min(tokens_per_chunk(hidden.device, vocab_size, width), len(hidden))
        at_once = tokens_per_softmax(hidden.device, vocab_size)
        buffer = hidden.new_empty(size, len(padded))
        # Filled in place: a list of small results would pin freed logits all over a CPU's heap.
        each = hidden.new_empty(len(hidden), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states, wanted, losses = hidden[chunk], targets[chunk], each[chunk]
            logits = torch.mm(states, padded.T, out=buffer[: len(states)])
            for first in range(0, len(states), at_once):
                rows = slice(first, first + at_once)
                losses[rows] = score(
                    logits[rows, :vocab_size], wanted[rows], softcap, differentiate
                )
            if differentiate:
                # Masking the narrow side of each product saves a pass over the logits.
                supervised = (wanted != NO_LOSS)[:, None]
                torch.mm(logits, padded, out=hidden_gradient[chunk]).mul_(supervised)
                if logits.dtype == weight_gradient.dtype:
                    weight_gradient.addmm_(logits.T, states * supervised)
                else:
                    weight_gradient += logits.T @ (states * supervised)
        if differentiate:
            ctx.gradients = hidden_gradient, weight_gradient[:vocab_size]
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, weight_gradient = ctx.gradients
        del ctx.gradients  # so that autograd can adopt them rather than copy them
        return hidden_gradient.mul_(scale), weight_gradient.mul_(scale), None, None, None, None


@torch.no_grad()
def sample_targets(model: GPT, hidden: Tensor, draws: Tensor) -> Tensor:
    """A token from the model's own distribution at each position, given uniform `draws`."""
    size = tokens_per_chunk(hidden.device, *model.head_weight.shape)
    chunks = zip(hidden.flatten(0, -2).split(size), draws.flatten().split(size), strict=True)
    sampled = []
    for states, draw in chunks:
        cumulative = model.logits(states).softmax(dim=1).cumsum_(dim=1)
        sampled.append(torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:]))
    return torch.cat(sampled).view(draws.shape)
