"""Writes checkpoints in the background while training goes on."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from shardmill.errors import ShardmillError, named
from shardmill.training.checkpoint.files import Parts, SplitState, save_checkpoint
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.distributed import Ranks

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

    def write(self, state: CheckpointState, split: SplitState, more: Parts, wait: bool) -> None:
        """Save the model, the optimizers and `more` tensors. Unless `wait`, return at once."""
        self.wait()
        wait = wait or bool(self.ranks.sum(not self.has_room_for_a_copy))  # on all ranks or none
        # The tensors of the user's own objects may share memory, which safetensors refuses.
        copy = not wait or bool(state.module or state.own_optimizer)
        parts = {part: self.ranks.collect(tensors, copy) for part, tensors in split.parts.items()}
        state = replace(
            state,
            model_state=split.model_state,
            optimizer_state=split.optimizer_state if state.own_optimizer else None,
        )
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
