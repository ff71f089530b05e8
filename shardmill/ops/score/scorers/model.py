"""Finds a scorer's model, on a disk or on the Hub, and gives every worker the same one."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError
from shardmill.ops.score.scorers.base import Scorer
from shardmill.storage.checksums import checksum, file_checksum
from shardmill.storage.stores.hub import model_file, model_files

CONFIG_FILE = "config.json"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
_SINGLE_FILES = (".bin", ".ftz", ".model")
_WEIGHTS = re.compile(r"model.*\.safetensors(\.index\.json)?")
_TOKENIZER = re.compile(r".*(token|vocab|merges).*\.(json|txt)|.*\.(model|codes|tiktoken)")
_WHAT_TO_GIVE = (
    "A scorer is language, a file from fit-classifier, or a fastText or transformers classifier"
)


@dataclass(frozen=True)
class Model:
    """The files of a model, which lie in one folder, or in one commit of a Hub repository."""

    given: str  # its path or Hub name, for messages
    root: str  # the folder, or the repository
    files: tuple[str, ...] = ()
    commit: str | None = None
    label: str | None = None  # what the user wrote after a colon
    column: str = ""  # the name of the column that it scores, which may be a label too

    def path(self, file: str | None = None) -> Path:
        """Return where a file is, or the first file. One on the Hub is downloaded."""
        file = file or self.files[0]
        if self.commit is None:
            return Path(self.root, file)
        if (path := model_file(self.root, file, revision=self.commit)) is None:
            raise ShardmillError(f"the Hub model {self.root} has no {file}")
        return path


class ModelScorer(Scorer):
    """A scorer whose digest is that of a model's files and of what is taken from its output."""

    def __init__(self, model: Model, meaning: str, output: str = "") -> None:
        paths = list(map(model.path, model.files))
        self.model, self.meaning = model, meaning
        self._bytes, self._checksum = sum(map(os.path.getsize, paths)), file_checksum(*paths)
        self.digest = checksum(ascii([self._checksum, output]).encode())
        # A local model goes by its last name, so that the manifest is the same wherever it lies.
        local = paths[0] if len(paths) == 1 else paths[0].parent.resolve()
        self.name = model.given if model.commit else local.name
        if model.label is not None:
            self.name += f":{model.label}"

    def checked_path(self) -> Path:
        """In a worker, check that the files are what the driver saw, and return the first."""
        paths = list(map(self.model.path, self.model.files))
        if not all(map(os.path.isfile, paths)) or file_checksum(*paths) != self._checksum:
            raise ShardmillError(
                f"a worker finds {self.model.given} missing or changed. Every node must see the "
                "same model, until the job ends"
            )
        return paths[0]

    def most_workers(self) -> int:
        """Each worker holds a copy of the model, and together they may take half of the memory."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return max(min(usable_cores(), memory // 2 // self._bytes), 1)


def find_model(given: str) -> Model:
    """Find the model of a path or a Hub name, which may end in :LABEL."""
    name, label = given, None
    if ":" in given and not os.path.exists(os.path.expanduser(given)):
        name, _, label = given.rpartition(":")
    path, on_hub = Path(os.path.expanduser(name)), _HUB_NAME.fullmatch(name)
    if path.is_file():
        return Model(name, str(path.absolute().parent), (path.name,), label=label)
    if path.is_dir():
        model, names = Model(name, str(path.absolute()), label=label), os.listdir(path)
    elif on_hub and not os.path.isdir(path.parts[0]):
        commit, names = model_files(on_hub["repo"], on_hub["revision"], _WHAT_TO_GIVE)
        model = Model(name, on_hub["repo"], commit=commit, label=label)
        if on_hub["file"]:
            return replace(model, files=(on_hub["file"],))
    else:
        raise ShardmillError(f"{name}: no such file or folder. {_WHAT_TO_GIVE}")
    return replace(model, files=_files_among(sorted(names), name))


def _files_among(names: list[str], where: str) -> tuple[str, ...]:
    """Return the files of a transformers model, or else the one file that can be a model."""
    weights = list(filter(_WEIGHTS.fullmatch, names))
    if CONFIG_FILE in names and weights:
        tokenizer = (name for name in names if "/" not in name and _TOKENIZER.fullmatch(name))
        return (CONFIG_FILE, *weights, *tokenizer)
    if any(name.startswith("pytorch_model") for name in names):
        raise ShardmillError(
            f"{where} has no model.safetensors, and pickled weights are never read: load it in "
            "transformers and call save_pretrained"
        )
    found = [name for name in names if name.endswith(_SINGLE_FILES)]
    if not found:
        raise ShardmillError(f"{where} holds no model. {_WHAT_TO_GIVE}")
    if len(found) > 1:
        raise ShardmillError(
            f"{where} holds {len(found)} models ({', '.join(found):.200}). Name one, as in "
            f"{os.path.join(where, found[0])}"
        )
    return (found[0],)
