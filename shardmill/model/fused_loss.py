"""Computes the output head and the cross-entropy in one operation, a chunk of tokens at a time.

In a small model, the logits of a batch take far more memory than everything else. Here each chunk's
logits are overwritten by their own gradient, which is used at once, so one small buffer is enough.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.device import (
    accumulate_matmul,
    matmul_dtype,
    tokens_per_chunk,
    tokens_per_softmax,
)
from shardmill.model.gpt import GPT, Linear, soft_cap

_ALIGNMENT = 64  # the vocabulary is padded to a multiple: matmuls are slow at sizes like 50,257


def score_in_one_kernel(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float | None, differentiate: bool
) -> Tensor:
    """Return each token's loss. If `differentiate`, overwrite `logits` with their gradient.

    This version is meant to be compiled for a GPU. It finds the padding and the targets by
    comparing column numbers. Slicing the padding off would prevent vectorised loads, and a gather
    or scatter would need a buffer in fp32.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    is_target = columns == targets[:, None]
    scores = logits.float()
    if softcap:
        gates = (scores * (2 / softcap)).sigmoid()  # see score_in_place
        scores = gates * (2 * softcap)
    scores = scores.where(columns < vocab_size, -torch.inf)
    largest = scores.amax(dim=1, keepdim=True)
    total = (scores - largest).exp().sum(dim=1, keepdim=True)
    losses = (largest + total.log())[:, 0] - scores.where(is_target, 0).sum(dim=1)
    if differentiate:
        gradient = (scores - largest).exp() / total - is_target.float()
        logits.copy_(gradient * (4 * gates * (1 - gates)) if softcap else gradient)
    return losses.where(targets != IGNORE_INDEX, 0)


def score_in_place(
    logits: Tensor,
    targets: Tensor,
    vocab_size: int,
    softcap: float | None,
    differentiate: bool,
    log_weights: Tensor | None = None,
) -> Tensor:
    """Do as `score_in_one_kernel` does, in the fewest passes, which is faster when not compiled.

    `log_weights` are added to the logits after the softcap, for a sampled softmax.
    """
    # The padding's logits are zero, which is also their gradient, so they are left as they are.
    logits = logits[:, :vocab_size]
    scores = logits.float()
    if softcap:
        # c tanh(x / c) is 2c sigmoid(2x / c) - c. Sigmoid is faster, and softmax ignores the c.
        gates = (scores * (2 / softcap)).sigmoid_()
        scores = gates * (2 * softcap)
    if log_weights is not None:
        scores += log_weights
    probabilities = scores.softmax(dim=1)
    columns = targets.clamp(min=0)[:, None]
    # The target's probability can underflow. The largest cannot, so the loss is derived from that.
    losses = scores.amax(dim=1) - scores.gather(1, columns)[:, 0] - probabilities.amax(dim=1).log()
    if differentiate:
        gradient = probabilities.scatter_add_(1, columns, scores.new_full(columns.shape, -1))
        if softcap:
            gradient.mul_(gates.addcmul_(gates, gates, value=-1)).mul_(4)
        logits.copy_(gradient)
    return losses.where(targets != IGNORE_INDEX, 0)


def can_fuse(model: nn.Module) -> TypeGuard[GPT]:
    """Whether `head_loss` equals the cross-entropy of `model(ids)`. After edits it may not."""
    if not isinstance(model, GPT) or not model.fused_loss:
        return False
    head = model.head
    has_own_methods = any(
        getattr(getattr(model, name), "__func__", None) is not vars(GPT)[name]
        for name in ("forward", "logits")
    )
    has_plain_head = head is None or (type(head) in (Linear, nn.Linear) and head.bias is None)
    has_hooks = any(m and (m._forward_hooks or m._forward_pre_hooks) for m in (model, head))
    return has_plain_head and not has_own_methods and not has_hooks


def head_loss(
    model: GPT,
    hidden: Tensor,
    targets: Tensor,
    score: Callable[..., Tensor] = score_in_place,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed loss, and each token's loss, which has no gradient and is 0 if ignored.

    `score` is `score_in_place` or `score_in_one_kernel`, compiled or not. With `ids`, only those
    rows of the head are used, and `targets` are places in `ids`.
    """
    total, losses = _HeadLoss.apply(
        hidden.flatten(0, -2).to(matmul_dtype(hidden)),
        model.head_weight if ids is None else model.head_weight.index_select(0, ids),
        targets.flatten(),
        model.config.softcap,
        score,
        torch.is_grad_enabled(),
    )
    return total, losses.view(targets.shape)


def _rounded(weight: Tensor, dtype: torch.dtype, softcap: float | None) -> Tensor:
    """Return the head's weight in `dtype`.

    A pretrained GPT-2's logits lie near -100, where bf16 rounds to 0.5. Subtracting the mean row
    moves them near 0. Without a softcap, that changes neither the loss nor any gradient.
    """
    if dtype != weight.dtype and not softcap:
        weight = weight - weight.mean(dim=0)
    return weight.to(dtype)


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients during the forward pass, so that `backward` only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # (B T, C)
        weight: Tensor,  # (V, C)
        targets: Tensor,  # (B T)
        softcap: float | None,
        score: Callable[..., Tensor],
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        vocab_size, width = weight.shape
        padded = F.pad(_rounded(weight, hidden.dtype, softcap), (0, 0, 0, -vocab_size % _ALIGNMENT))
        if differentiate:
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(padded, dtype=weight.dtype)
        size = min(tokens_per_chunk(hidden.device, vocab_size, width), len(hidden))
        at_once = tokens_per_softmax(hidden.device, vocab_size)
        buffer = hidden.new_empty(size, len(padded))
        # This is filled in place, since a list of small tensors would fragment a CPU's heap.
        each = hidden.new_empty(len(hidden), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states, wanted, losses = hidden[chunk], targets[chunk], each[chunk]
            logits = torch.mm(states, padded.T, out=buffer[: len(states)])
            for first in range(0, len(states), at_once):
                rows = slice(first, first + at_once)
                losses[rows] = score(logits[rows], wanted[rows], vocab_size, softcap, differentiate)
            if differentiate:
                # Zero ignored tokens in the (tokens, C) tensors, to save a pass over the logits.
                supervised = (wanted != IGNORE_INDEX)[:, None]
                torch.mm(logits, padded, out=hidden_gradient[chunk]).mul_(supervised)
                accumulate_matmul(weight_gradient, logits.T, states * supervised)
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
    """Sample a token at each position, (B, T), without holding all the logits at once."""
    size = tokens_per_chunk(hidden.device, *model.head_weight.shape)
    chunks = zip(hidden.flatten(0, -2).split(size), draws.flatten().split(size), strict=True)
    cap = model.config.softcap
    weight = _rounded(model.head_weight, matmul_dtype(hidden), cap)
    sampled = [sample(soft_cap(F.linear(part, weight).float(), cap), u) for part, u in chunks]
    return torch.cat(sampled).view(draws.shape)


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample a token from each row of `logits`, (..., V), given uniform `draws`, (...)."""
    cumulative = logits.detach().softmax(dim=-1).cumsum_(dim=-1)
    return torch.searchsorted(cumulative, draws[..., None] * cumulative[..., -1:])[..., 0]
