"""Writes checkpoints. `save_checkpoint` makes the files, in a thread of `CheckpointWriter`.

`callbacks/when_to_save.py` decides when.
"""

import json
import os
import shutil
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.errors import ShardmillError, named
from shardmill.model.weights import save_tensors, unique_state
from shardmill.storage.atomic import atomic_folder
from shardmill.training.checkpoint.checksums import write_checksums
from shardmill.training.checkpoint.reading import (
    before_cooldown,
    parameter_names,
    saved_folders,
    state_if_whole,
)
from shardmill.training.checkpoint.state import CheckpointState, Json
from shardmill.training.checkpoint.state_json import STATE_FILE, to_json
from shardmill.training.distributed import Ranks

Parts = dict[str, dict[str, Tensor]]  # the tensors of each safetensors file, by the file's stem

_POLL_SECONDS = 1


@dataclass(kw_only=True)
class CheckpointWriter:
    """Writes one checkpoint at a time, from the first rank. All ranks must call it together."""

    folder: Path
    keep: int
    ranks: Ranks
    has_room_for_a_copy: bool  # of the tensors, in RAM. Without it, training waits for each write
    check_lock: Callable[[], None]  # raises once the folder is no longer this run's
    _done: threading.Event = field(default_factory=threading.Event)
    _errors: list[BaseException] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._done.set()

    def write(
        self,
        state: CheckpointState,
        model: nn.Module,
        optimizers: list[Optimizer],
        more: Parts,
        wait: bool,
    ) -> None:
        """Save the model, the optimizers and `more` tensors. Unless `wait`, return at once."""
        self.wait()
        wait = wait or bool(self.ranks.sum(not self.has_room_for_a_copy))  # on all ranks or none
        # The tensors of the user's own objects may share memory, which safetensors refuses.
        copy = not wait or bool(state.module or state.own_optimizer)
        parts, model_state, optimizer_state = separate_tensors(model, optimizers)
        parts = {part: self.ranks.collect(tensors, copy) for part, tensors in parts.items()}
        state = replace(state, model_state=model_state)
        if state.own_optimizer:  # ours keep nothing but tensors
            state = replace(state, optimizer_state=optimizer_state)
        if self.ranks.is_main:
            self._done.clear()
            threading.Thread(
                target=self._work,
                args=(state, parts | more),
                name="shardmill-checkpoint",
                daemon=True,
            ).start()
        if wait:
            self.wait()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._errors:
            self.check_lock()  # if the folder was taken over, that is the cause to report
            raise self._errors.pop()

    def wait(self) -> None:
        """Wait for the write in many short collectives: NCCL gives up on one after ten minutes."""
        while self.ranks.sum(not self._done.wait(_POLL_SECONDS)):
            pass
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finish the write under way even if the run has failed, but not after a second Ctrl-C."""
        if kind is not KeyboardInterrupt:
            self._done.wait()

    def _work(self, state: CheckpointState, parts: Parts) -> None:
        try:
            self._refuse_non_finite(state, parts)
            save_checkpoint(self.folder, state, parts, self.keep, self.check_lock)
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._done.set()

    def _refuse_non_finite(self, state: CheckpointState, parts: Parts) -> None:
        """Such a checkpoint would be of no use, and would replace a good one.

        The user's own module or optimizer may hold an infinity on purpose, as in a mask.
        """
        for part, is_users in [("model", state.module), ("optimizer", state.own_optimizer)]:
            for name, tensor in parts[part].items():
                if not tensor.is_floating_point() or tensor.sum().isfinite():  # a sum needs no copy
                    continue
                is_bad = tensor.isnan() if is_users else ~tensor.isfinite()
                if is_bad.any():
                    raise ShardmillError(
                        f"the {part}'s {name} is not finite at step {state.step}, so training "
                        f"stopped and nothing was saved. Any checkpoint in {self.folder} is from "
                        f"before that.\nTry a lower {named('lr')}"
                    )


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
    for previous in saved_folders(run)[-2:-1]:
        if (its_state := state_if_whole(previous)) and its_state.is_timed:
            remove(previous)
    kept = before_cooldown(run)
    for old in saved_folders(run)[:-keep]:
        if old != kept:
            remove(old)


def separate_tensors(
    model: nn.Module, optimizers: list[Optimizer]
) -> tuple[Parts, Json | None, list[Json]]:
    """Return all tensors, the rest of the model's state if any, and the rest of each optimizer's.

    An optimizer's tensors get the names PARAMETER:BUFFER, where torch goes by position.
    """
    weights: dict[str, Tensor] = {}
    moments: dict[str, Tensor] = {}
    layouts = []
    for number, optimizer in enumerate(optimizers):
        groups = dict(optimizer.state_dict())
        names = dict(enumerate(parameter_names(model, optimizer)))
        state = {names.get(key, key): own for key, own in groups.pop("state").items()}
        layout = _without_tensors(groups, str(number), moments)
        layouts.append(layout | {"state": _without_tensors(state, "", moments)})
    layout = _without_tensors(unique_state(model), "", weights)
    model_state = None if layout.keys() == weights.keys() else layout
    return {"model": weights, "optimizer": moments}, model_state, layouts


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
