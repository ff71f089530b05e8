"""Which optimizer takes which parameters, their state and schedule, and SophiaG."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from shardmill.model.gpt import GPT
from shardmill.training.checkpoint import TensorFile
from shardmill.training.config import Settings
from shardmill.training.distributed import Ranks, local_part, shard_like, whole
from shardmill.training.muon import Muon


def build_optimizers(model: GPT, settings: Settings, ranks: Ranks) -> list[Optimizer]:
    """One optimizer, or Muon for the blocks' matrices and AdamW for the rest."""
    for_muon, decayed, undecayed = [], [], []
    for name, parameter in model.named_parameters():
        if settings.optimizer == "muon" and parameter.ndim == 2 and name.startswith("blocks"):
            for_muon.append(parameter)
        elif parameter.ndim == 2 or settings.decay_all:
            decayed.append(parameter)
        else:
            undecayed.append(parameter)
    lr, decay, betas = settings.lr, settings.weight_decay, (settings.betas[0], settings.betas[1])
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    if settings.optimizer == "sophia":
        return [SophiaG(groups, lr, betas, settings.sophia_rho, decay)]
    adamw = AdamW(groups, lr, betas, weight_decay=decay, fused=True)
    return [Muon(for_muon, lr, decay, ranks=ranks), adamw] if for_muon else [adamw]


def optimizer_state(model: GPT, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    """Every buffer, as PARAMETER:BUFFER. torch's own state goes by position, which may change."""
    return {
        f"{name}:{buffer}": values
        for name, parameter in model.named_parameters()
        for optimizer in optimizers
        for buffer, values in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(model: GPT, optimizers: list[Optimizer], saved: TensorFile) -> None:
    owners = {p: o for o in optimizers for group in o.param_groups for p in group["params"]}
    for entry in saved.names:
        name, buffer = entry.split(":")
        parameter = model.get_parameter(name)
        owners[parameter].state[parameter][buffer] = shard_like(parameter, saved[entry]).clone()


def learning_rate(step: int, settings: Settings) -> float:
    """The rate of a step, counted from 1. It reaches its floor just after the last step."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    done = (step - 1 - settings.warmup) / (settings.steps - settings.warmup)
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * done)) / 2
    elif settings.schedule == "linear":
        height = 1 - done
    elif settings.schedule == "cooldown":
        height = min(1.0, (1 - done) / settings.cooldown)
    else:
        height = 1.0
    return settings.lr * (settings.final_lr + (1 - settings.final_lr) * height)


class SophiaG(Optimizer):
    """Momentum over an estimate of the Hessian's diagonal, clipped to 1 in each coordinate.

    The stored Hessian includes the factor n, the tokens of each estimate, since n may vary.
    """

    def __init__(
        self, params: Any, lr: float, betas: tuple[float, float], rho: float, weight_decay: float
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
        is_finite = whole(torch.nn.utils.get_total_norm([entry[2] for entry in entries])).isfinite()
        for group, _, gradient, state in entries:
            beta = group["betas"][1]
            old, gradient = local_part(state["hessian"]), local_part(gradient)
            new = (old * beta).addcmul_(gradient, gradient, value=(1 - beta) * tokens)
            old.copy_(new.where(is_finite, old))

    def count_unclipped(self) -> int:
        """How many of this rank's coordinates take a step below the limit."""
        counts = (
            (local_part(self._ratio(group, state)).abs() < 1).sum()
            for group in self.param_groups
            for state in map(self.state.get, group["params"])
            if state
        )
        return int(sum(counts))

    @staticmethod
    def _ratio(group: dict[str, Any], state: dict[str, Tensor]) -> Tensor:
        return state["momentum"] / (group["rho"] * state["hessian"] + 1e-15)

    def _each_parameter(self) -> Iterator[tuple[dict[str, Any], Tensor, Tensor, dict[str, Tensor]]]:
        """(group, parameter, gradient, state), where the state's buffers start at zero."""
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                    state["hessian"] = torch.zeros_like(parameter)
                yield group, parameter, parameter.grad, state
