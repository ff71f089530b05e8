"""Finding, reading and writing checkpoints. Tensors are keyed by parameter name.

So a checkpoint does not depend on the number of ranks, or on whether DDP or FSDP wrote it.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.console import say_once
from shardmill.errors import ShardmillError, named
from shardmill.model.config import GPTConfig
from shardmill.model.hf.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, load_tensors, save_tensors, unique_state
from shardmill.storage.atomic import atomic_folder
from shardmill.training.checkpoint.checksums import CHECKSUMS_FILE, Checksums, write_checksums
from shardmill.training.checkpoint.state import FORMAT_VERSION, CheckpointState
from shardmill.training.checkpoint.state_json import from_json, to_json
from shardmill.training.distributed import shard_like

STATE_FILE = "state.json"

Parts = dict[str, dict[str, Tensor]]  # the tensors of each safetensors file, by the file's stem


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose state has been read. Its tensors are read, and checked, on demand."""

    path: Path
    state: CheckpointState
    checksums: Checksums

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    @property
    def shape(self) -> GPTConfig:
        if self.state.shape is None:
            raise ShardmillError(
                f"{self.run} holds the weights of a {self.state.module}, and not its code. "
                f'In Python, open it with `shardmill.Run("{self.run}", model=...)`'
            )
        return self.state.shape

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Return the tensors of "model", "optimizer" or "curriculum"."""
        name = f"{part}.safetensors"
        self.checksums.require(name)
        # Map the file before checking it, since a run that is under way may remove it meanwhile.
        tensors = load_tensors(self.path / name, self.checksums.advice)
        self.checksums.check(name)
        if not self.checksums.by_name:
            say_once(f"{self.path} has no {CHECKSUMS_FILE}, so changed weights would go unseen")
        return tensors

    def load_model(self) -> nn.Module:
        """Build the model, with its weights."""
        if self.state.transformers:
            return load_class(read_config(self.state.transformers), self.tensors("model"))
        model = empty_gpt(self.shape)
        self.restore_model(model, assign=True)
        return model.eval()

    def restore_model(self, model: nn.Module, assign: bool = False) -> None:
        """Load the weights into an existing model."""
        saved = self.tensors("model")
        if self.state.model_state:
            saved = _with_tensors(self.state.model_state, saved)
        fault = f"this {type(model).__name__} is not the model that {self.run} saved"
        load_state(model, saved, fault, shard_like, assign)

    def restore_optimizers(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        if self.state.optimizer_state:
            saved = self._load_own_optimizers(model, optimizers, self.state.optimizer_state)
        else:
            saved = self._read_buffers(model, optimizers)
        # Set each value by hand. torch's loading casts tensors to the parameter's type, garbles
        # strings, and does not slice tensors for FSDP.
        parameters = dict(model.named_parameters())
        owners = {name: each for each in optimizers for name in _parameter_names(model, each)}
        for name in sorted(saved.keys() & parameters.keys()):
            if name not in owners:
                self.refuse(f"it trained {name}, which no optimizer has now")
            parameter = parameters[name]
            state = owners[name].state[parameter]
            for key, value in saved[name].items():
                if isinstance(value, Tensor):
                    device = state.get(key, parameter).device
                    value = shard_like(parameter, value).to(device, copy=True)
                state[key] = value

    def refuse(self, changes: str) -> NoReturn:
        """Refuse to resume from this checkpoint, because of these changes to its run."""
        raise ShardmillError(
            f"{self.run} has other settings: {changes}.\nChange them back, or give another "
            f"{named('out')} (with the run as {named('init')}, to keep its weights)"
        )

    def _load_own_optimizers(
        self, model: nn.Module, optimizers: list[Optimizer], layouts: list[dict[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        """Load each `state_dict` of the user's optimizers, and return every parameter's state."""
        tensors = self.tensors("optimizer")
        saved: dict[str, dict[str, Any]] = {}
        for optimizer, layout in zip(optimizers, layouts, strict=True):
            state_dict = _with_tensors(layout, tensors)
            indices = {name: n for n, name in enumerate(_parameter_names(model, optimizer))}
            by_index = {indices.get(key, key): own for key, own in state_dict["state"].items()}
            optimizer.load_state_dict(state_dict | {"state": by_index})
            saved |= state_dict["state"]
        return saved

    def _read_buffers(
        self, model: nn.Module, optimizers: list[Optimizer]
    ) -> dict[str, dict[str, Any]]:
        """Return every parameter's state in our optimizers, which keep nothing but tensors."""
        saved: dict[str, dict[str, Any]] = {}
        for key, values in self.tensors("optimizer").items():
            *name, buffer = key.split(":")
            saved.setdefault(":".join(name), {})[buffer] = values
        if not self.checksums.by_name:  # then at least check that all have the same buffers
            for optimizer in optimizers:
                states = filter(None, map(saved.get, _parameter_names(model, optimizer)))
                if len({frozenset((k, t.dtype) for k, t in own.items()) for own in states}) > 1:
                    raise self.checksums.damaged("optimizer.safetensors", "a tensor is amiss")
        return saved


class SplitState(NamedTuple):
    """The `state_dict`s of a model and its optimizers, as tensors and as JSON for the rest."""

    parts: Parts
    model_state: dict[str, Any] | None  # None if the model's state is nothing but tensors
    optimizer_state: list[dict[str, Any]]


def split_state(model: nn.Module, optimizers: list[Optimizer]) -> SplitState:
    """An optimizer's tensors get the names PARAMETER:BUFFER, where torch goes by position."""
    weights: dict[str, Tensor] = {}
    moments: dict[str, Tensor] = {}
    layouts = []
    for number, optimizer in enumerate(optimizers):
        groups = dict(optimizer.state_dict())
        names = dict(enumerate(_parameter_names(model, optimizer)))
        state = {names.get(key, key): own for key, own in groups.pop("state").items()}
        layout = _without_tensors(groups, str(number), moments)
        layouts.append(layout | {"state": _without_tensors(state, "", moments)})
    layout = _without_tensors(unique_state(model), "", weights)
    model_state = None if layout.keys() == weights.keys() else layout
    return SplitState({"model": weights, "optimizer": moments}, model_state, layouts)


def _parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _without_tensors(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON. Move each tensor in it to `tensors`, and leave its key behind."""
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"$tensor": key}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {
            name: _without_tensors(item, f"{key}:{name}" if key else name, tensors)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_without_tensors(item, f"{key}:{n}", tensors) for n, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, str | int | float | np.number | None):
        return value.item() if isinstance(value, np.number) else value
    raise ShardmillError(
        f"a checkpoint cannot hold {key}, a {type(value).__name__}: nothing is pickled, so keep "
        "each state_dict to tensors, numbers, strings, lists and dicts"
    )


def _with_tensors(layout: Any, tensors: dict[str, Tensor]) -> Any:
    """Undo `_without_tensors`."""
    match layout:
        case {"$tensor": key}:
            return tensors[key].clone()
        case {"$tuple": items}:
            return tuple(_with_tensors(items, tensors))
        case dict():
            return {name: _with_tensors(value, tensors) for name, value in layout.items()}
        case list():
            return [_with_tensors(item, tensors) for item in layout]
    return layout


def checkpoint_folder(path: str | Path) -> Path | None:
    """Return the folder of a run's newest checkpoint, or `path` if that is a checkpoint itself."""
    folder = Path(path).resolve()
    if (folder / STATE_FILE).is_file():
        return folder
    saved = _saved_folders(folder)
    return saved[-1] if saved else None


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """Open the checkpoint at `checkpoint_folder(path)`, if there is one."""
    if (folder := checkpoint_folder(path)) is None:
        return None
    checksums = checksums_of(folder)
    stored = checksums.read_json(STATE_FILE, FORMAT_VERSION)
    checksums.check(STATE_FILE)
    try:
        return Checkpoint(folder, from_json(CheckpointState, stored), checksums)
    except ValueError as error:
        raise checksums.damaged(STATE_FILE, error) from None


def open_checkpoint(path: str | Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    raise no_checkpoint(path)


def no_checkpoint(path: str | Path) -> ShardmillError:
    advice, folder = "give a folder that `shardmill train` wrote", Path(path).parent
    if folder.name == "checkpoints" and (kept := _saved_folders(folder.parent)):
        advice = f"the run has kept {', '.join(each.name for each in kept)}"
    return ShardmillError(f"{path} holds no checkpoint: {advice}")


def nearest_checkpoint(run: Path, step: int) -> Checkpoint | None:
    """Open the newest checkpoint from before `step`, or else the oldest."""
    saved = _saved_folders(run)
    earlier = [folder for folder in saved if _step_of(folder) < step]
    if not saved:
        return None
    return open_checkpoint(earlier[-1] if earlier else saved[0])


def checksums_of(folder: Path) -> Checksums:
    """Return a checkpoint's checksums, with the advice that fits it if it is damaged."""
    saved = _saved_folders(folder.parent.parent)
    if folder not in saved[-1:]:
        advice = "use another checkpoint"
    elif len(saved) > 1:
        advice = f"remove {folder} to go back to {saved[-2].name}"
    else:
        advice = f"remove {folder} and train again from the start"
    return Checksums(folder, f"restore it, or {advice}")


def save_checkpoint(
    run: Path,
    state: CheckpointState,
    parts: Parts,
    keep: int = 1,
    check_lock: Callable[[], None] = lambda: None,
) -> None:
    """Write a checkpoint. Once it is whole, remove all but the newest `keep`."""
    # The draft's name is random, so that a run which has taken over the folder cannot be using it.
    draft = run / "checkpoints" / f"partial-{os.urandom(4).hex()}"

    def remove(folder: Path) -> None:
        check_lock()
        shutil.rmtree(folder.rename(draft))  # so that a half-removed one never looks whole

    fault = f"cannot write a checkpoint in {run} ({{}}): make room, then run it again to carry on"
    for stale in list(draft.parent.glob("partial*")):
        remove(stale)
    check_lock()
    with atomic_folder(draft.with_name(f"step-{state.step:06}"), draft):
        for part, tensors in parts.items():
            save_tensors(tensors, draft / f"{part}.safetensors", fault)
            check_lock()
        (draft / STATE_FILE).write_text(json.dumps(to_json(state), indent=1))
        write_checksums(draft)
        check_lock()

    # Delete the previous timed checkpoint. It does not count towards --keep-checkpoints.
    for previous in _saved_folders(run)[-2:-1]:
        if (its_state := _state_if_whole(previous)) and its_state.is_timed:
            remove(previous)
    kept = before_cooldown(run)
    for old in _saved_folders(run)[:-keep]:
        if old != kept:
            remove(old)


def before_cooldown(run: Path) -> Path | None:
    """Return the checkpoint of the last step at the full rate. A longer run can go on from it."""
    for folder in reversed(_saved_folders(run)):
        if (state := _state_if_whole(folder)) and state.before_cooldown:
            return folder
    return None


def _state_if_whole(folder: Path) -> CheckpointState | None:
    try:
        return open_checkpoint(folder).state
    except ShardmillError:  # damage to an older checkpoint must not stop the run
        return None


def _saved_folders(run: Path) -> list[Path]:
    """Return the folders of a run's checkpoints, the oldest first."""
    folders = run.glob("checkpoints/step-*")
    return sorted((f for f in folders if f.name.removeprefix("step-").isdigit()), key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
