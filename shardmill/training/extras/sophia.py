"""SophiaG, and the extra pass that estimates its Hessian."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.training.config.sections import OptimizerConfig
from shardmill.training.distributed import Ranks, full_tensor, local_tensor
from shardmill.training.optim.groups import groups_by_role


def build(
    model: nn.Module, vocab_size: int, config: OptimizerConfig, ranks: Ranks
) -> list[Optimizer]:
    groups = groups_by_role(model, vocab_size, config)
    return [SophiaG(groups, config.lr, config.betas, config.sophia_rho, config.weight_decay)]


class SophiaG(Optimizer):
    """Divides momentum by an estimate of the Hessian's diagonal, and clips each coordinate to 1.

    The stored Hessian is already multiplied by the tokens of each estimate, since those may vary.
    """

    def __init__(
        self, params: Any, lr: float, betas: tuple[float, ...], rho: float, weight_decay: float
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "rho": rho, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, parameter, gradient, state in self._each_parameter():
            state["momentum"].lerp_(gradient, 1 - group["betas"][0])
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(self._ratio(group, state).clamp_(-1, 1), alpha=group["lr"])

    @torch.no_grad()
    def update_hessian(self, tokens: int) -> None:
        """Call with the gradients of the mean loss on `tokens` labels sampled from the model.

        If they overflowed, nothing changes. The device decides that, so the host need not wait.
        """
        entries = list(self._each_parameter())
        norm = torch.nn.utils.get_total_norm([gradient for _, _, gradient, _ in entries])
        is_finite = full_tensor(norm).isfinite()
        for group, _, gradient, state in entries:
            beta = group["betas"][1]
            old, gradient = local_tensor(state["hessian"]), local_tensor(gradient)
            new = (old * beta).addcmul_(gradient, gradient, value=(1 - beta) * tokens)
            old.copy_(new.where(is_finite, old))

    def after_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Now and then, go through the step's batch again with labels sampled from the model."""
        config = trainer.config
        if metrics["targets"] and trainer.step % config.optimizer.hessian_every == 0:
            # Draw for the whole batch, so that a row gets the same draws on any rank.
            shape = config.length.batch_size, config.rows.seq_len
            draws = trainer.random().random(shape, np.float32)
            own = torch.from_numpy(draws[trainer.ranks.share(len(draws))])
            trainer.forward_backward(replace(trainer.batch, draws=own))
            self.update_hessian(metrics["targets"])
            trainer.zero_grad()

    def logged_metrics(self, trainer: Any) -> dict[str, Any]:
        """Return the share of coordinates whose update is not clipped, by which to tune rho."""
        unclipped = self.count_unclipped()
        total = float(trainer.ranks.sum(unclipped)) if trainer.is_sharded else unclipped
        return {"unclipped": total / sum(p.numel() for g in self.param_groups for p in g["params"])}

    def count_unclipped(self) -> int:
        """Count this rank's coordinates whose update is below the limit."""
        counts = (
            (local_tensor(self._ratio(group, state)).abs() < 1).sum()
            for group in self.param_groups
            for state in map(self.state.get, group["params"])
            if state
        )
        return int(sum(counts))

    @staticmethod
    def _ratio(group: dict[str, Any], state: dict[str, Tensor]) -> Tensor:
        return state["momentum"] / (group["rho"] * state["hessian"] + 1e-15)

    def _each_parameter(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor, dict[str, Tensor]]]:
        """Yield (group, parameter, gradient, state). The state's buffers start at zero."""
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                    state["hessian"] = torch.zeros_like(parameter)
                yield group, parameter, parameter.grad, state
