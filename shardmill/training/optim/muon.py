"""The Muon optimizer. It updates matrices of one shape together, and splits that among ranks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardmill.model.device import orthogonalization_dtype
from shardmill.training.config.sections import OptimizerConfig
from shardmill.training.distributed import Ranks, local_tensor
from shardmill.training.optim.adamw import adamw
from shardmill.training.optim.groups import groups_by_role

# How many elements a rank updates at once. This limits temporary memory, and fits one matrix from
# each of GPT-2's 12 layers.
_BATCH_ELEMENTS = 1 << 25


def build(
    model: nn.Module, vocab_size: int, config: OptimizerConfig, ranks: Ranks
) -> list[Optimizer]:
    """Use Muon for the hidden matrices, and AdamW for the embeddings, the head and all else."""
    matrices, *others = groups_by_role(model, vocab_size, config)
    hidden = [p for p in matrices["params"] if p.ndim == 2]
    # Muon takes only matrices. A tensor of more dimensions goes to AdamW, at the matrices' rate.
    over_2d = matrices | {"params": [p for p in matrices["params"] if p.ndim > 2]}
    muon = [Muon(hidden, config.lr, config.weight_decay, ranks=ranks)] if hidden else []
    return [*muon, adamw([over_2d, *others], config)]


class Muon(Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal.

    Updates are scaled to the size of AdamW's, so the two take similar learning rates.
    torch.optim.Muon is not used since it always works in bf16, which is very slow on most CPUs.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._ranks = ranks if ranks and ranks.is_distributed else None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for batch in self._batches([p for p in group["params"] if p.grad is not None]):
                self._update(batch, group)

    def _batches(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yield lists of parameters that have the same shape."""
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for parameter in parameters:
            by_shape.setdefault(parameter.shape, []).append(parameter)
        world_size = self._ranks.world_size if self._ranks else 1
        for shape, equal in by_shape.items():
            size = max(_BATCH_ELEMENTS // shape.numel(), 1) * world_size
            yield from (equal[first : first + size] for first in range(0, len(equal), size))

    def _update(self, batch: list[Any], group: dict[str, Any]) -> None:
        for parameter in batch:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        weights = [local_tensor(parameter) for parameter in batch]
        gradients = [local_tensor(parameter.grad) for parameter in batch]
        momenta = [local_tensor(self.state[parameter]["momentum"]) for parameter in batch]

        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        updates = torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"]))
        if orthogonalization_dtype(updates.device) == torch.bfloat16:  # fp16 lacks the range
            updates = updates.bfloat16()  # (matrices, rows, columns)
        if self._ranks is None:
            updates = orthogonalize(updates)
        elif isinstance(batch[0], DTensor):
            updates = _orthogonalize_slices(updates, len(batch[0]), self._ranks)
        else:
            updates = _orthogonalize_copies(updates, self._ranks)

        size = 0.2 * math.sqrt(max(batch[0].shape))
        updates = updates.contiguous().to(weights[0].dtype)  # foreach is only fast on these
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * size)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix close to 1, with five Newton-Schulz iterations."""
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(orthogonalization_dtype(x.device))
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _orthogonalize_copies(matrices: Tensor, ranks: Ranks) -> Tensor:
    """Orthogonalize under DDP, where every rank has all matrices and works on its share of them."""
    share = math.ceil(len(matrices) / ranks.world_size)
    own = matrices[ranks.rank * share :][:share]
    own = F.pad(own, (0, 0, 0, 0, 0, share - len(own)))
    return ranks.all_gather(orthogonalize(own))[: len(matrices)]


def _orthogonalize_slices(slices: Tensor, rows: int, ranks: Ranks) -> Tensor:
    """Orthogonalize under FSDP, where every rank has only some rows of each matrix.

    The ranks exchange rows so that each has a few whole matrices, and send the results back.
    """
    (count, own_rows, _), world = slices.shape, ranks.world_size
    share, height = math.ceil(count / world), math.ceil(rows / world)
    padded = F.pad(slices, (0, 0, 0, height - own_rows, 0, share * world - count))
    received = ranks.all_to_all(padded.unflatten(0, (world, share)))  # (world, share, height, C)
    done = orthogonalize(received.transpose(0, 1).flatten(1, 2)[:, :rows])  # (share, rows, C)
    done = F.pad(done, (0, 0, 0, height * world - rows)).unflatten(1, (world, height))
    return ranks.all_to_all(done.transpose(0, 1)).flatten(0, 1)[:count, :own_rows]
