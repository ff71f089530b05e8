"""Checkpoints: safetensors and JSON, keyed by parameter name, whatever wrote them.

RUN/checkpoints/step-000100/{model.safetensors, optimizer.safetensors, state.json}
RUN/tokenizer/
"""

import json
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.errors import ShardmillError
from shardmill.io.atomic import atomic_folder
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.weights import empty_gpt, load_state, save_tensors, unique_state
from shardmill.training.distributed import Ranks, shard_like

FORMAT_VERSION = 1
_POLL_SECONDS = 1


class TensorFile(Mapping[str, Tensor]):
    """The tensors of one file, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from None
        self._names: list[str] = self._file.keys()

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: self[name].numpy() for name in self}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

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
        return GPTConfig(**self.state["model"])

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def max_seq_len(self) -> int:
        """The longest row that the weights have been trained on."""
        return self.state["reach"]

    def tensors(self, part: str) -> TensorFile:
        """`part` is model, optimizer or curriculum."""
        return TensorFile(self.path / f"{part}.safetensors")

    def load_model(self) -> GPT:
        model = empty_gpt(self.config)
        self.restore_model(model, assign=True)
        return model.eval()

    def restore_model(self, model: nn.Module, assign: bool = False) -> None:
        tensors = self.tensors("model")
        saved = _joined(self.state.get("model_state"), tensors) or dict(tensors)
        fault = f"this {type(model).__name__} is not the model that {self.run} saved"
        load_state(model, saved, fault, shard_like, assign)

    def restore_optimizers(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        parameters, tensors = dict(model.named_parameters()), self.tensors("optimizer")
        if layouts := self.state.get("optimizer_state"):
            for optimizer, layout in zip(optimizers, layouts, strict=True):
                state, names = _joined(layout, tensors), _parameter_names(model, optimizer)
                state["state"] = {names.index(name): own for name, own in state["state"].items()}
                optimizer.load_state_dict(state)
            return
        # Ours need no more than their tensors, which FSDP may have to slice.
        owners = {name: each for each in optimizers for name in _parameter_names(model, each)}
        for key in tensors:
            name, _, buffer = key.rpartition(":")
            values = shard_like(parameters[name], tensors[key]).to(
                parameters[name].device, copy=True
            )
            owners[name].state[parameters[name]][buffer] = values


def model_state(model: nn.Module) -> tuple[dict[str, Tensor], Any]:
    """The tensors of the `state_dict`, and if it holds anything else, its layout as JSON."""
    state, tensors = unique_state(model), dict[str, Tensor]()
    layout = _split(state, "", tensors)
    return tensors, None if tensors.keys() == state.keys() else layout


def optimizer_state(
    model: nn.Module, optimizers: list[Optimizer]
) -> tuple[dict[str, Tensor], list[Any]]:
    """The tensors as PARAMETER:BUFFER, and each `state_dict`'s layout. torch's go by position."""
    tensors: dict[str, Tensor] = {}
    layouts = []
    for number, optimizer in enumerate(optimizers):
        state, names = dict(optimizer.state_dict()), _parameter_names(model, optimizer)
        by_name = {names[index]: own for index, own in state.pop("state").items()}
        layouts.append(
            _split(state, str(number), tensors) | {"state": _split(by_name, "", tensors)}
        )
    return tensors, layouts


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


def _joined(layout: Any, tensors: TensorFile) -> Any:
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


def open_checkpoint(path: str | Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    raise ShardmillError(f"{path} holds no checkpoint: give a folder that `shardmill train` wrote")


def save_checkpoint(
    run: Path, state: dict[str, Any], parts: dict[str, dict[str, Tensor]], keep: int = 1
) -> None:
    """Older ones are removed only once the new one is whole."""
    draft = run / "checkpoints" / "partial"
    fault = f"cannot write a checkpoint in {run} ({{}}): make room, then run it again to carry on"
    with atomic_folder(draft.with_name(f"step-{state['step']:06}"), draft):
        for part, tensors in parts.items():
            save_tensors(tensors, draft / f"{part}.safetensors", fault)
        (draft / "state.json").write_text(
            json.dumps({"version": FORMAT_VERSION, **state}, indent=1)
        )
    # One that the clock asked for stands in for no other, once there is a newer one.
    for old in filter(_was_by_the_clock, _saved(run)[-2:-1]):
        shutil.rmtree(old.rename(draft))
    for old in _saved(run)[:-keep]:
        shutil.rmtree(old.rename(draft))


def _was_by_the_clock(folder: Path) -> bool:
    return bool(open_checkpoint(folder).state.get("by_the_clock"))


def _saved(run: Path) -> list[Path]:
    folders = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(folders, key=lambda path: int(path.name[5:]))


def _damaged(path: Path, error: Exception) -> ShardmillError:
    return ShardmillError(f"{path} is damaged ({error}): restore it, or remove {path.parent}")


class CheckpointWriter:
    """Writes in the background, one at a time. All ranks must call `wait` together."""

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
        while self._ranks.sum(not self._done.wait(_POLL_SECONDS)):
            pass
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that fails still gets the checkpoint from before. Only a second Ctrl-C won't."""
        if kind is not KeyboardInterrupt:
            self._done.wait()
