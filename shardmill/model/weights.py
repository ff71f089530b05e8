"""Builds a GPT to load weights into, and saves and loads any model's `state_dict`."""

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
    """Turns `nn.init.normal_` off for parameters, since it takes long in a large model."""

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.init.normal_ and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def new_gpt(config: GPTConfig) -> GPT:
    return PlusGPT(config) if isinstance(config, PlusConfig) else GPT(config)


def empty_gpt(config: GPTConfig, device: str = "cpu") -> GPT:
    """Build a GPT without random weights: to load into, or on the meta device, to inspect."""
    with torch.device(device), _SkipRandomInit():
        return new_gpt(config)


def is_unmodified_gpt(model: nn.Module) -> TypeGuard[GPT]:
    """Whether `model` is our GPT without changes, so that its config and weights rebuild it."""

    def layout(model: nn.Module) -> list[Any]:
        modules = [(name, type(m), "forward" in vars(m)) for name, m in model.named_modules()]
        return [modules, {name: value.shape for name, value in unique_state(model).items()}]

    return isinstance(model, GPT) and layout(model) == layout(empty_gpt(model.config, "meta"))


def unique_state(model: nn.Module) -> dict[str, Any]:
    """Return the `state_dict` with a tied weight under its first name only, for safetensors."""
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name, first in _first_names(state).items() if name == first}


def load_state(
    model: nn.Module,
    saved: Mapping[str, Any],
    fault: str,
    convert: Callable[[Tensor, Tensor], Tensor] = lambda own, values: values,
    assign: bool = False,
) -> None:
    """Load a state that `unique_state` returned. If it does not fit, `fault` begins the error.

    `convert` gets the model's tensor and the saved one, and returns what to load. With `assign`,
    the model uses those tensors themselves instead of copies.
    """

    def shape(state: Mapping[str, Any], name: str) -> Any:
        return list(getattr(state[name], "shape", ())) if name in state else "missing"

    state = model.state_dict(keep_vars=True)
    first_names = _first_names(state)
    for name in dict.fromkeys([*first_names.values(), *saved]):
        wanted, found = shape(state, name), shape(saved, name)
        if wanted != found:
            raise ShardmillError(f"{fault}: {name} should be {wanted}, and is {found}")
    loaded = {name: convert(state[name], saved[name]) for name in saved}
    whole_state = {name: loaded[first] for name, first in first_names.items()}
    has_ties = len(loaded) < len(state)  # assigning would untie them
    model.load_state_dict(whole_state, assign=assign and not has_ties)


def load_tensors(path: Path, advice: str) -> dict[str, Tensor]:
    """Memory-map a safetensors file. If it is damaged, the error ends with `advice`."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ShardmillError(f"{path} is damaged ({error}): {advice}") from None


def save_tensors(tensors: Mapping[str, Tensor], path: Path, fault: str) -> None:
    """Write a safetensors file. If that fails, `fault` is the message, with {} for the cause."""
    try:
        save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise ShardmillError(fault.replace("{}", str(error))) from None


def _first_names(state: dict[str, Any]) -> dict[str, str]:
    """Map each name to the first name of the same tensor. They differ only for a tied weight."""
    firsts: dict[int, str] = {}
    return {
        name: firsts.setdefault(id(value), name) if isinstance(value, Tensor) else name
        for name, value in state.items()
    }
