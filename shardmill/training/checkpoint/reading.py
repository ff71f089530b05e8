"""Finds and reads checkpoints. Tensors are keyed by parameter name.

So a checkpoint does not depend on the number of ranks, or on whether DDP or FSDP wrote it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from shardmill.console import say_once
from shardmill.errors import ShardmillError, named
from shardmill.model.config import GPTConfig
from shardmill.model.hf.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, load_tensors
from shardmill.training.checkpoint.checksums import CHECKSUMS_FILE, Checksums
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.checkpoint.state_json import STATE_FILE, read_state
from shardmill.training.distributed import shard_like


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
        owners = {name: each for each in optimizers for name in parameter_names(model, each)}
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
            indices = {name: n for n, name in enumerate(parameter_names(model, optimizer))}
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
                states = filter(None, map(saved.get, parameter_names(model, optimizer)))
                if len({frozenset((k, t.dtype) for k, t in own.items()) for own in states}) > 1:
                    raise self.checksums.damaged("optimizer.safetensors", "a tensor is amiss")
        return saved


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _with_tensors(layout: Any, tensors: dict[str, Tensor]) -> Any:
    """Put the tensors back into the JSON from which `writing.py` has taken them."""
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
    saved = saved_folders(folder)
    return saved[-1] if saved else None


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """Open the checkpoint at `checkpoint_folder(path)`, if there is one."""
    if (folder := checkpoint_folder(path)) is None:
        return None
    checksums = checksums_of(folder)
    return Checkpoint(folder, read_state(checksums), checksums)


def open_checkpoint(path: str | Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    raise no_checkpoint(path)


def no_checkpoint(path: str | Path) -> ShardmillError:
    advice, folder = "give a folder that `shardmill train` wrote", Path(path).parent
    if folder.name == "checkpoints" and (kept := saved_folders(folder.parent)):
        advice = f"the run has kept {', '.join(each.name for each in kept)}"
    return ShardmillError(f"{path} holds no checkpoint: {advice}")


def nearest_checkpoint(run: Path, step: int) -> Checkpoint | None:
    """Open the newest checkpoint from before `step`, or else the oldest."""
    saved = saved_folders(run)
    earlier = [folder for folder in saved if _step_of(folder) < step]
    if not saved:
        return None
    return open_checkpoint(earlier[-1] if earlier else saved[0])


def checksums_of(folder: Path) -> Checksums:
    """Return a checkpoint's checksums, with the advice that fits it if it is damaged."""
    saved = saved_folders(folder.parent.parent)
    if folder not in saved[-1:]:
        advice = "use another checkpoint"
    elif len(saved) > 1:
        advice = f"remove {folder} to go back to {saved[-2].name}"
    else:
        advice = f"remove {folder} and train again from the start"
    return Checksums(folder, f"restore it, or {advice}")


def before_cooldown(run: Path) -> Path | None:
    """Return the checkpoint of the last step at the full rate. A longer run can go on from it."""
    for folder in reversed(saved_folders(run)):
        if (state := state_if_whole(folder)) and state.before_cooldown:
            return folder
    return None


def state_if_whole(folder: Path) -> CheckpointState | None:
    try:
        return open_checkpoint(folder).state
    except ShardmillError:  # damage to an older checkpoint must not stop the run
        return None


def saved_folders(run: Path) -> list[Path]:
    """Return the folders of a run's checkpoints, the oldest first."""
    folders = run.glob("checkpoints/step-*")
    return sorted((f for f in folders if f.name.removeprefix("step-").isdigit()), key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
