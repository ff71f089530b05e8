"""Checkpoints: safetensors and JSON, keyed by parameter name, whatever wrote them.

RUN/checkpoints/step-000100/{model.safetensors, optimizer.safetensors, state.json, checksums.json}
RUN/tokenizer/
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.console import say_once
from shardmill.errors import ShardmillError, named
from shardmill.model.config import GPTConfig, config_from
from shardmill.model.hf.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, load_tensors, save_tensors, unique_state
from shardmill.storage.atomic import atomic_folder
from shardmill.training.checkpoint.checksums import (
    CHECKSUMS_FILE,
    Checksums,
    shape_fault,
    write_checksums,
)
from shardmill.training.distributed import shard_like

FORMAT_VERSION = 3
STATE_FILE = "state.json"
# What every reader needs of it.
_FIELDS = {
    "step": int,
    "model": dict | None,
    "vocabulary": str | None,
    "reach": int,
    "settings": dict,
}

Parts = dict[str, dict[str, Tensor]]  # the tensors of each file, by its stem


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    checksums: Checksums

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    @property
    def config(self) -> GPTConfig:
        if self.state["model"] is None:
            raise ShardmillError(
                f"{self.run} holds the weights of a {self.state['module']}, and not its code. "
                f'In Python, open it with `shardmill.Run("{self.run}", model=...)`'
            )
        return config_from(self.state["model"])

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def vocabulary(self) -> str | None:
        return self.state["vocabulary"]

    @property
    def max_seq_len(self) -> int:
        """The longest row that the weights have been trained on."""
        return self.state["reach"]

    def tensors(self, part: str) -> dict[str, Tensor]:
        """`part` is model, optimizer or curriculum. Only a file that is used is checked."""
        name = f"{part}.safetensors"
        self.checksums.require(name)
        # Mapped first, since a run that is under way may remove it while it is being checked.
        tensors = load_tensors(self.path / name, self.checksums.advice)
        self.checksums.check(name)
        if not self.checksums.by_name:
            say_once(f"{self.path} has no {CHECKSUMS_FILE}, so changed weights would go unseen")
        return tensors

    def load_model(self) -> nn.Module:
        if description := self.state.get("transformers"):
            return load_class(read_config(description), self.tensors("model"))
        model = empty_gpt(self.config)
        self.restore_model(model, assign=True)
        return model.eval()

    def restore_model(self, model: nn.Module, assign: bool = False) -> None:
        tensors = self.tensors("model")
        saved = _joined(self.state.get("model_state"), tensors) or tensors
        fault = f"this {type(model).__name__} is not the model that {self.run} saved"
        load_state(model, saved, fault, shard_like, assign)

    def restore_optimizers(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        parameters, tensors = dict(model.named_parameters()), self.tensors("optimizer")
        saved: dict[str, dict[str, Any]] = {}  # each parameter's state
        if layouts := self.state.get("optimizer_state"):
            for optimizer, layout in zip(optimizers, layouts, strict=True):
                state_dict = _joined(layout, tensors)
                indices = {name: n for n, name in enumerate(_parameter_names(model, optimizer))}
                by_index = {indices.get(key, key): own for key, own in state_dict["state"].items()}
                optimizer.load_state_dict(state_dict | {"state": by_index})
                saved |= state_dict["state"]
        else:  # ours keep nothing but tensors
            for key, values in tensors.items():
                name, _, buffer = key.rpartition(":")
                saved.setdefault(name, {})[buffer] = values
            for optimizer in () if self.checksums.by_name else optimizers:
                states = filter(None, map(saved.get, _parameter_names(model, optimizer)))
                if len({frozenset((k, t.dtype) for k, t in own.items()) for own in states}) > 1:
                    raise self.checksums.damaged("optimizer.safetensors", "a tensor is amiss")
        # torch's loading casts tensors to the parameter's type, garbles text and slices nothing.
        owners = {name: each for each in optimizers for name in _parameter_names(model, each)}
        for name in sorted(saved.keys() & parameters.keys()):
            if name not in owners:
                self.refuse(f"it trained {name}, which no optimizer has now")
            state = owners[name].state[parameter := parameters[name]]
            for key, value in saved[name].items():
                if isinstance(value, Tensor):
                    device = state.get(key, parameter).device
                    value = shard_like(parameter, value).to(device, copy=True)
                state[key] = value

    def refuse(self, changes: str) -> NoReturn:
        raise ShardmillError(
            f"{self.run} has other settings: {changes}.\nChange them back, or give another "
            f"{named('out')} (with the run as {named('init')}, to keep its weights)"
        )


def split_state(model: nn.Module, optimizers: list[Optimizer]) -> tuple[Parts, dict[str, Any]]:
    """The tensors of their `state_dict`s, by file, and the rest as entries of state.json.

    An optimizer's are named PARAMETER:BUFFER, where torch goes by position.
    """
    weights, moments, layouts = dict[str, Tensor](), dict[str, Tensor](), []
    for number, optimizer in enumerate(optimizers):
        groups = dict(optimizer.state_dict())
        names = dict(enumerate(_parameter_names(model, optimizer)))
        state = {names.get(key, key): own for key, own in groups.pop("state").items()}
        layouts.append(_split(groups, str(number), moments) | {"state": _split(state, "", moments)})
    layout = _split(unique_state(model), "", weights)
    rest = {"optimizer_state": layouts, "model_state": layout.keys() != weights.keys() and layout}
    return {"model": weights, "optimizer": moments}, rest


def _parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _split(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"$tensor": key}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {n: _split(v, f"{key}:{n}" if key else n, tensors) for n, v in value.items()}
    if isinstance(value, list | tuple):
        items = [_split(item, f"{key}:{n}", tensors) for n, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, str | int | float | np.number | None):
        return value.item() if isinstance(value, np.number) else value
    raise ShardmillError(
        f"a checkpoint cannot hold {key}, a {type(value).__name__}: nothing is pickled, so keep "
        "each state_dict to tensors, numbers, strings, lists and dicts"
    )


def _joined(layout: Any, tensors: dict[str, Tensor]) -> Any:
    match layout:
        case {"$tensor": key}:
            return tensors[key].clone()
        case {"$tuple": items}:
            return tuple(_joined(items, tensors))
        case dict():
            return {name: _joined(value, tensors) for name, value in layout.items()}
        case list():
            return [_joined(item, tensors) for item in layout]
    return layout


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """The newest checkpoint of a run, or the one that `path` itself names."""
    folder = Path(path).resolve()
    if not (folder / STATE_FILE).is_file():
        if not (saved := _saved(folder)):
            return None
        folder = saved[-1]
    checksums = Checksums(folder, _way_out(folder))
    state = checksums.read_json(STATE_FILE, FORMAT_VERSION)
    checksums.check(STATE_FILE)
    if fault := _state_fault(state):
        raise checksums.damaged(STATE_FILE, fault)
    return Checkpoint(folder, upgrade(state), checksums)


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Fill in what the state of an earlier format leaves unsaid.

    `first_version` is the format that the run began in, by whose rules it goes on.
    """
    if state["version"] <= 2:
        return state | {"first_version": state["version"], "defaults": state.get("derived", [])}
    return state


def nearest_checkpoint(run: Path, step: int) -> Checkpoint | None:
    """The newest from before `step`, or else the oldest."""
    saved = _saved(run)
    chosen = [each for each in saved if int(each.name[5:]) < step][-1:] or saved[:1]
    return open_checkpoint(chosen[0]) if chosen else None


def _way_out(folder: Path) -> str:
    saved = _saved(folder.parent.parent)
    if folder not in saved[-1:]:
        return "restore it, or use another checkpoint"
    if len(saved) > 1:
        return f"restore it, or remove {folder} to go back to {saved[-2].name}"
    return f"restore it, or remove {folder} and train again from the start"


def _state_fault(state: dict[str, Any]) -> str | None:
    """For a checkpoint with no checksums."""
    own = {"module": str} if state.get("model") is None else {}
    if fault := shape_fault(state, _FIELDS | own):
        return fault
    if absent := [name for name in _FIELDS if name not in state]:
        return f'it has no "{absent[0]}"'
    try:
        config_from(state["model"] or {})
    except (TypeError, ValueError) as error:
        return str(error)
    return shape_fault(state["settings"], {"seq_len": int})


def open_checkpoint(path: str | Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    advice, folder = "give a folder that `shardmill train` wrote", Path(path).parent
    if folder.name == "checkpoints" and (kept := _saved(folder.parent)):
        advice = f"the run has kept {', '.join(each.name for each in kept)}"
    raise ShardmillError(f"{path} holds no checkpoint: {advice}")


def save_checkpoint(
    run: Path,
    state: dict[str, Any],
    parts: Parts,
    keep: int = 1,
    check_lock: Callable[[], None] = lambda: None,
) -> None:
    """Older ones are removed only once the new one is whole."""

    def remove(folder: Path) -> None:
        check_lock()
        shutil.rmtree(folder.rename(draft))

    # A name of its own, which a run that has taken over the folder cannot be using.
    draft = run / "checkpoints" / f"partial-{os.urandom(4).hex()}"
    fault = f"cannot write a checkpoint in {run} ({{}}): make room, then run it again to carry on"
    for stale in list(draft.parent.glob("partial*")):
        remove(stale)
    check_lock()
    with atomic_folder(draft.with_name(f"step-{state['step']:06}"), draft):
        for part, tensors in parts.items():
            save_tensors(tensors, draft / f"{part}.safetensors", fault)
            check_lock()
        (draft / STATE_FILE).write_text(json.dumps({"version": FORMAT_VERSION, **state}, indent=1))
        write_checksums(draft)
        check_lock()
    # One that the clock asked for stands in for no other, once there is a newer one.
    for old in _saved(run)[-2:-1]:
        if _is_marked(old, "by_the_clock"):
            remove(old)
    kept = before_cooldown(run)
    for old in _saved(run)[:-keep]:
        if old != kept:
            remove(old)


def before_cooldown(run: Path) -> Path | None:
    """The checkpoint of the last step at the full rate, from which a longer run can go on."""
    return next((each for each in _saved(run)[::-1] if _is_marked(each, "before_cooldown")), None)


def _is_marked(folder: Path, note: str) -> bool:
    with contextlib.suppress(ShardmillError):  # damage to an older one must not stop the run
        return bool(open_checkpoint(folder).state.get(note))
    return False


def _saved(run: Path) -> list[Path]:
    folders = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(folders, key=lambda path: int(path.name[5:]))
