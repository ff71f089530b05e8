"""A model's `state_dict`, out of it and into it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig, PlusConfig
from shardmill.model.gpt import GPT
from shardmill.model.plus import PlusGPT


class _SkipRandomInit(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.init.normal_ and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def new_gpt(config: GPTConfig) -> GPT:
    return PlusGPT(config) if isinstance(config, PlusConfig) else GPT(config)


def empty_gpt(config: GPTConfig, device: str = "cpu") -> GPT:
    """A GPT whose weights are about to be loaded, or on the meta device, only looked at."""
    with torch.device(device), _SkipRandomInit():
        return new_gpt(config)


def is_stock(model: nn.Module) -> TypeGuard[GPT]:
    """Whether `model` is a GPT that its config and weights alone would rebuild."""

    def layout(model: nn.Module) -> list[Any]:
        modules = [(name, type(m), "forward" in vars(m)) for name, m in model.named_modules()]
        return [modules, {name: value.shape for name, value in unique_state(model).items()}]

    return isinstance(model, GPT) and layout(model) == layout(empty_gpt(model.config, "meta"))


def unique_state(model: nn.Module) -> dict[str, Any]:
    """The `state_dict`, with a tied weight under its first name only, as safetensors needs."""
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name, first in _first_names(state).items() if name == first}


def load_state(
    model: nn.Module,
    saved: Mapping[str, Any],
    fault: str,
    convert: Callable[[Tensor, Tensor], Tensor] = lambda own, values: values,
    assign: bool = False,
) -> None:
    """Load what `unique_state` gave. `fault` opens the message if it does not fit."""

    def shape(state: Mapping[str, Any], name: str) -> Any:
        return list(getattr(state[name], "shape", ())) if name in state else "missing"

    state = model.state_dict(keep_vars=True)
    first_names = _first_names(state)
    for name in dict.fromkeys([*first_names.values(), *saved]):
        if (wanted := shape(state, name)) != (found := shape(saved, name)):
            raise ShardmillError(f"{fault}: {name} should be {wanted}, and is {found}")
    loaded = {name: convert(state[name], saved[name]) for name in saved}
    is_tied = len(loaded) < len(state)  # assigning would untie
    model.load_state_dict(
        {n: loaded[first] for n, first in first_names.items()}, assign=assign and not is_tied
    )


def load_tensors(path: Path, advice: str) -> dict[str, Tensor]:
    """Mapped into memory, so each is read when it is used. `advice` is for a damaged file."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ShardmillError(f"{path} is damaged ({error}): {advice}") from None


def save_tensors(tensors: Mapping[str, Tensor], path: Path, fault: str) -> None:
    """`fault` is the message if that fails, with {} for the cause."""
    try:
        save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise ShardmillError(fault.replace("{}", str(error))) from None


def _first_names(state: dict[str, Any]) -> dict[str, str]:
    firsts: dict[int, str] = {}
    return {
        name: firsts.setdefault(id(value), name) if isinstance(value, Tensor) else name
        for name, value in state.items()
    }
