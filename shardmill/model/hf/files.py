"""Finds and reads the files of a model in transformers' format, in a folder or on the Hub."""

from pathlib import Path
from typing import Any

from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.model.weights import load_tensors
from shardmill.storage.stores.hub import model_file
from shardmill.tokenizer.loading.lookup import parse_json

WEIGHTS_FILE = "model.safetensors"
_GPT2_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
_WHAT_TO_GIVE = "Give a run, a transformers folder, or a Hub name such as gpt2"


def is_run(path: str | Path) -> bool:
    """Whether `path` is a run or one of its checkpoints, rather than a transformers model."""
    return any(Path(path, name).exists() for name in ("settings.toml", "checkpoints", "state.json"))


class ModelFiles:
    """The files of the model that `name` stands for. A file on the Hub is downloaded on use."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self._repo = self.name
        self._folder: Path | None = None
        self.tokenizer: str | Path = self.name  # what to give `load_tokenizer`

        folder = Path(name).expanduser()
        if name in _GPT2_NAMES and not (folder / "config.json").exists():
            self._repo, self.tokenizer = f"openai-community/{name}", "gpt2"
        elif folder.is_dir():
            self._folder = self.tokenizer = folder
        elif folder.exists():
            raise ShardmillError(f"{name} is a file. {_WHAT_TO_GIVE}")
        elif isinstance(name, Path) or name.startswith((".", "/", "~")):
            raise ShardmillError(f"{name}: no such folder. {_WHAT_TO_GIVE}")

    def read_json(self, file: str, optional: bool = False) -> dict[str, Any] | None:
        """Return a file's contents, or None if there is no such file.

        An `optional` file also gives None if the Hub cannot be reached to ask for it.
        """
        path = self._find(file, optional)
        return parse_json(path.read_bytes(), f"{self.name}/{file}") if path else None

    def read_config(self) -> dict[str, Any]:
        """Return the contents of config.json, which every model must have."""
        config = self.read_json("config.json")
        if config is not None:
            return config
        advice = _WHAT_TO_GIVE
        # The user may have named a folder of runs, whose own names are hard to guess.
        runs = [path for path in self._folder.iterdir() if is_run(path)] if self._folder else []
        if runs:
            newest = max(runs, key=lambda run: run.stat().st_mtime)
            advice = f"Give one inside it: the newest is {newest}"
        raise ShardmillError(f"{self.name} has neither a config.json nor a checkpoint. {advice}")

    def read_weights(self) -> dict[str, Tensor]:
        """Return the tensors by name, from one safetensors file or from several with an index."""
        advice = "copy or download it again"
        if path := self._find(WEIGHTS_FILE):
            return load_tensors(path, advice)
        index = self.read_json(f"{WEIGHTS_FILE}.index.json")
        if index is None:
            raise ShardmillError(
                f"{self.name} has no {WEIGHTS_FILE}, and pickled weights are never read: "
                "load it in transformers and call save_pretrained"
            )
        weights: dict[str, Tensor] = {}
        for part in sorted(set(index.get("weight_map", {}).values())):
            path = self._find(part)
            if path is None:
                raise ShardmillError(f"{self.name} lacks {part}: {advice}")
            weights |= load_tensors(path, advice)
        return weights

    def _find(self, file: str, optional: bool = False) -> Path | None:
        if self._folder is None:
            return model_file(self._repo, file, _WHAT_TO_GIVE, optional)
        path = self._folder / file
        return path if path.is_file() else None
