"""Builds the model on its device, for DDP or FSDP if need be, and builds its optimizers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardmill.console import plural
from shardmill.errors import SettingError, named
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.objective import Objective
from shardmill.model.weights import empty_gpt, load_state, new_gpt, unique_state
from shardmill.training.config.sections import OptimizerConfig
from shardmill.training.distributed import Ranks, shard_like, sharding_blocks
from shardmill.training.extras import sophia
from shardmill.training.optim import adamw, muon
from shardmill.training.optim.schedule import param_groups
from shardmill.training.plan.start import StartingModel

Optimizers = Optimizer | Sequence[Optimizer]
OwnOptimizer = Optimizers | Callable[[nn.Module], Optimizers]

_BUILDERS = {"muon": muon.build, "adamw": adamw.build, "sophia": sophia.build}


def build_objective(
    start: StartingModel,
    shape: GPTConfig | None,
    seed: int,
    ranks: Ranks,
    is_sharded: bool,
    cleanup: ExitStack,
) -> tuple[Objective, nn.Module]:
    """Return the model with its loss, and the module to call for that: itself, or DDP around it.

    `cleanup` undoes what is set on the user's own GPT.
    """
    model = start.module
    with ExitStack() as building:
        shard_rest = building.enter_context(sharding_blocks(ranks)) if is_sharded else None
        if model is None:
            assert shape is not None
            torch.manual_seed(seed)
            model = empty_gpt(shape) if start.init or start.checkpoint else new_gpt(shape)
    objective = Objective(model)
    if isinstance(model, GPT):
        for name in ("checkpoint_activations", "residual_dtype"):
            cleanup.callback(setattr, model, name, getattr(model, name))
        model.residual_dtype = torch.bfloat16 if ranks.device.precision == "bf16" else None
    if shard_rest:
        shard_rest(objective)
    objective.to(ranks.device.torch_device).train().zero_grad()
    if start.init and start.init.model is not model:
        fault = f"{named('init')} does not fit"
        load_state(model, unique_state(start.init.model), fault, shard_like)
    start.init = None  # or every rank would hold a second model in RAM to the end

    if is_sharded or not ranks.is_distributed:
        return objective, objective
    # Looking for parameters without a gradient costs time, and our own GPT has none.
    return objective, DistributedDataParallel(
        objective, gradient_as_bucket_view=True, find_unused_parameters=shape is None
    )


def build_optimizers(
    model: nn.Module,
    config: OptimizerConfig | None,
    own: OwnOptimizer | None,
    vocab_size: int,
    ranks: Ranks,
) -> list[Optimizer]:
    """Build ours from `config`, or else make and check the user's `own`."""
    if config:
        return _BUILDERS[config.optimizer](model, vocab_size, config, ranks)

    def refusal(problem: str) -> SettingError:
        return SettingError(f"{named('optimizer')} {problem}", "optimizer")

    # A class of torch.optim is callable too, but it takes parameters and not a model.
    is_torch_class = getattr(own, "__module__", "").startswith("torch.optim")
    made = own(model) if callable(own) and not is_torch_class else own
    optimizers: list[Any] = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise refusal(
            "takes a name, a torch optimizer, or a function from the model to one or to a list "
            f"of them. This is {made!r:.60}"
        )
    parameters = [p for group in param_groups(optimizers) for p in group["params"]]
    if not set(parameters) <= set(model.parameters()):
        raise refusal("has parameters that are not the model's: give a function")
    if len(set(parameters)) < len(parameters):
        raise refusal("would update a parameter twice: give a tied one only once")
    if any(group.get("lr") is None for group in param_groups(optimizers)):
        raise refusal("needs an lr in each group, for the schedule to scale")
    return optimizers


def describe_optimizers(optimizers: list[Optimizer]) -> str:
    """Describe the user's optimizers. Checkpoints store this, and a resume must find the same."""
    groups = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            facts = [plural(len(group["params"]), "tensor"), f"lr={group['initial_lr']}"]
            facts += [f"{name}={group[name]}" for name in ("eps", "weight_decay") if name in group]
            # The user's own schedule may move a group's momentum, but not its default.
            defaults = optimizer.defaults.items()
            facts += [f"{name}={v}" for name, v in defaults if name in ("betas", "momentum")]
            groups.append(f"{type(optimizer).__name__}({', '.join(facts)})")
    return " and ".join(groups)
