"""Checkpoints: safetensors and JSON, keyed by parameter name, whatever wrote them.

RUN/checkpoints/step-000100/{model.safetensors, optimizer.safetensors, state.json}
RUN/tokenizer/
"""

import json
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.training.distributed import Ranks

FORMAT_VERSION = 1


class TensorFile:
    """The tensors of one file, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from None
        self.names: list[str] = self._file.keys()

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: self[name].numpy() for name in self.names}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    @property
    def config(self) -> GPTConfig:
        return GPTConfig(**self.state["model"])

    def tensors(self, part: str) -> TensorFile:
        """`part` is model, optimizer or curriculum."""
        return TensorFile(self.path / f"{part}.safetensors")

    def load_model(self) -> GPT:
        with torch.device("meta"):
            model = GPT(self.config)
        weights = self.tensors("model")
        model.load_state_dict({name: weights[name] for name in weights.names}, assign=True)
        return model.eval()


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """The newest checkpoint of a run, or the one that `path` itself names."""
    folder = Path(path).resolve()
    if not (folder / "state.json").is_file():
        if not (saved := _saved(folder)):
            return None
        folder = saved[-1]
    try:
        state = json.loads((folder / "state.json").read_bytes())
        version = state["version"]
    except (OSError, ValueError, KeyError) as error:
        raise _damaged(folder / "state.json", error) from None
    if version > FORMAT_VERSION:
        raise ShardmillError(
            f"{folder} has checkpoint format {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade shardmill"
        )
    return Checkpoint(folder, state)


def is_run(path: str | Path) -> bool:
    """Whether `path` is a run or one of its checkpoints, rather than a transformers model."""
    return any(Path(path, name).exists() for name in ("settings.toml", "checkpoints", "state.json"))


def open_checkpoint(path: str | Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    raise ShardmillError(f"{path} holds no checkpoint: give a folder that `python -m train` wrote")


def save_checkpoint(
    run: Path, state: dict[str, Any], parts: dict[str, dict[str, Tensor]], keep: int = 1
) -> None:
    """Write a checkpoint under a scratch name, rename it, and only then remove older ones."""
    scratch = run / "checkpoints" / "partial"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    for part, tensors in parts.items():
        try:
            save_file(tensors, scratch / f"{part}.safetensors")
        except SafetensorError as error:
            shutil.rmtree(scratch)
            raise ShardmillError(
                f"cannot write a checkpoint in {run} ({error}): make room, then run the same "
                "command to carry on"
            ) from None
    (scratch / "state.json").write_text(json.dumps({"version": FORMAT_VERSION, **state}, indent=1))
    for file in scratch.iterdir():
        shutil.copymode(scratch / "state.json", file)  # safetensors makes its files private
        _flush(file)
    _flush(scratch)
    scratch.rename(scratch.with_name(f"step-{state['step']:06}"))
    _flush(scratch.parent)
    # One that the clock asked for stands in for no other, once there is a newer one.
    for old in filter(_was_by_the_clock, _saved(run)[-2:-1]):
        shutil.rmtree(old.rename(scratch))
    for old in _saved(run)[:-keep]:
        shutil.rmtree(old.rename(scratch))


def _was_by_the_clock(folder: Path) -> bool:
    return bool(open_checkpoint(folder).state.get("by_the_clock"))


def _saved(run: Path) -> list[Path]:
    folders = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(folders, key=lambda path: int(path.name[5:]))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(path: Path, error: Exception) -> ShardmillError:
    return ShardmillError(f"{path} is damaged ({error}): restore it, or remove {path.parent}")


_SECONDS_BETWEEN_LOOKS = 1


class Saver:
    """Only the first rank writes, but all must call `wait` together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._done, self._errors = threading.Event(), list[BaseException]()
        self._done.set()

    def start(self, write: Callable[[], None]) -> None:
        def work() -> None:
            try:
                write()
            except BaseException as error:
                self._errors.append(error)
            finally:
                self._done.set()

        self._done.clear()
        threading.Thread(target=work, name="shardmill-checkpoint", daemon=True).start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._errors:
            raise self._errors.pop()

    def wait(self) -> None:
        """In many short collectives: NCCL gives up on one that takes ten minutes."""
        while self._ranks.sum(not self._done.wait(_SECONDS_BETWEEN_LOOKS)):
            pass
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that fails still gets the checkpoint from before. Only a second Ctrl-C won't."""
        if kind is not KeyboardInterrupt:
            self._done.wait()
