"""A softmax over part of the vocabulary, for training a small model whose head is most of the work.

The part is all of a step's targets, and every 16th of the other ids. Each of those counts 16 times,
so over 16 steps the softmax's denominator is on average the full one. This loss only gives the
gradient. The loss to report is the full softmax's, on every 16th target.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.fused_loss import head_loss, score_in_place
from shardmill.model.gpt import GPT, soft_cap

STRIDE = 16  # a run resumes exactly only as long as this stays the same
_IDS_AT_ONCE = 2048  # so that their logits fit a CPU's cache


class Candidates(NamedTuple):
    """The part of the vocabulary that one step trains on. All its passes and ranks share it."""

    ids: Tensor  # in rising order
    log_weights: Tensor  # for each, the log of how many ids it stands for
    turn: int  # rises by 1 a step. It chooses the sampled ids and the reported targets

    @classmethod
    def of(cls, is_target: Tensor, turn: int) -> "Candidates":
        """Take the ids that `is_target` marks, (V), and those of the others whose turn it is.

        Random ids would learn more slowly, since some would wait long for their first update.
        """
        is_taken = is_target.clone()
        is_taken[turn % STRIDE :: STRIDE] = True
        ids = is_taken.nonzero()[:, 0]
        return cls(ids, ~is_target[ids] * math.log(STRIDE), turn)


def sampled_loss(
    model: GPT, hidden: Tensor, targets: Tensor, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """Return the summed loss to differentiate, and the losses to report, (B, T).

    Those are the full softmax's at a few targets and 0 elsewhere. They are scaled up, so that a
    row's sum stands for all of its targets.
    """
    is_target = targets != IGNORE_INDEX
    columns = torch.searchsorted(candidates.ids, targets.contiguous()).where(is_target, targets)
    score = partial(score_in_place, log_weights=candidates.log_weights)
    total, _ = head_loss(model, hidden, columns, score, candidates.ids)

    counts = is_target.sum(dim=1, keepdim=True)  # (B, 1)
    first = candidates.turn % counts.clamp(1, STRIDE)  # so that a short row has one too
    is_reported = is_target & ((is_target.cumsum(dim=1) - 1) % STRIDE == first)
    losses = torch.zeros_like(targets, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        losses[is_reported] = _full_losses(model, hidden[is_reported].float(), targets[is_reported])
    return total, losses * counts / is_reported.sum(dim=1, keepdim=True).clamp(min=1)


def _full_losses(model: GPT, hidden: Tensor, targets: Tensor) -> Tensor:
    """Score a few tokens, (N, C). `head_loss` would take longer to copy the head than to use it."""
    weight, cap = model.head_weight.float(), model.config.softcap
    parts = [soft_cap(hidden @ rows.T, cap).logsumexp(dim=1) for rows in weight.split(_IDS_AT_ONCE)]
    return torch.stack(parts).logsumexp(dim=0) - soft_cap((hidden * weight[targets]).sum(1), cap)
