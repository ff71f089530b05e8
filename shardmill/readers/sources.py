"""From the sources that a user names to a list of files in a fixed order."""

import glob
import json
import os
import re
from collections.abc import Sequence

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, say
from shardmill.io.files import InputFile, glob_root, is_url, without_secrets
from shardmill.io.inputs import local_file, remote_files
from shardmill.readers.folders import (
    choose_files,
    choose_remote_files,
    is_hidden,
    is_shard_folder,
    say_passed_over,
)
from shardmill.readers.formats import format_by_name
from shardmill.readers.hub import dataset_inputs


def find_inputs(sources: Sequence[str | os.PathLike[str]]) -> list[InputFile]:
    """List the files of each source in turn, those of a folder or glob sorted by path."""
    found = [file for source in sources for file in _files_of(os.fspath(source))]
    unique = list({file.address: file for file in found}.values())
    if len(unique) < len(found):
        say(f"left out {plural(len(found) - len(unique), 'repeat')} of files named more than once")
    return unique


def _files_of(source: str) -> list[InputFile]:
    if source.startswith("hf:"):
        return dataset_inputs(source)
    source = source.removeprefix("file://")
    files = _remote_files(source) if is_url(source) else _local_files(source)
    if not files:
        raise ShardmillError(
            f"{without_secrets(source)} has no files to read. "
            "Give text, JSON, JSONL, CSV, Parquet or Arrow files, or a folder of them"
        )
    return files


def _remote_files(url: str) -> list[InputFile]:
    files, shown = remote_files(url), without_secrets(url)
    is_glob = glob.has_magic(shown)
    if [file.path for file in files] == [shown] or (is_glob and not shown.endswith("*")):
        return files
    return choose_remote_files(files, glob_root(shown) if is_glob else shown.rstrip("/"), shown)


def _local_files(source: str) -> list[InputFile]:
    path = os.path.abspath(os.path.expanduser(source))
    walk = _FolderWalk()
    if source and os.path.isdir(path):
        if is_shard_folder(os.listdir(path)):
            raise ShardmillError(
                f"{source} holds token shards, not text. "
                "To change their vocabulary, use `shardmill retokenize`"
            )
        walk.enter(path)
        root, is_exact = path, False
    elif source and os.path.exists(path):
        return [local_file(path)]
    elif glob.has_magic(source):
        root = walk.match(os.path.expanduser(source))
        is_exact = not walk.entered and not source.endswith("*")
    else:
        raise ShardmillError(f"{source}: no such file or folder{_hint(source)}")
    files = sorted(walk.files, key=lambda file: file.path)
    files, others = (files, []) if is_exact else choose_files(files, root)
    say_passed_over(source, root, walk.passed_over + others)
    return files


class _FolderWalk:
    """Collects the files below local folders."""

    def __init__(self) -> None:
        self.files: list[InputFile] = []
        self.passed_over: list[str] = []
        self.entered: set[str] = set()

    def enter(self, folder: str) -> None:
        real, names = os.path.realpath(folder), sorted(os.listdir(folder))
        if real in self.entered or is_shard_folder(names):
            self.passed_over.append(folder + "/")
            return
        self.entered.add(real)
        if "dataset_dict.json" in names:
            say(f"{folder}: reading every split. For only one, give its folder")
        saved = _saved_dataset_files(folder) if "state.json" in names else None
        for name in names:
            path = os.path.join(folder, name)
            if is_hidden(name) or (saved is not None and name not in saved):
                self.passed_over.append(path)
            else:
                self._add(path)
        for name in set(saved or ()).difference(names):
            raise ShardmillError(
                f"{folder} lacks {name}, which its state.json lists. Copy it again"
            )

    def match(self, pattern: str) -> str:
        """Add what a glob matches. Returns the folder in which the pattern begins."""
        root = os.path.abspath(glob_root(pattern))
        paths = sorted({os.path.abspath(path) for path in glob.glob(pattern, recursive=True)})
        if not paths:
            raise ShardmillError(f"no file matches {pattern}")
        is_output: dict[str, bool] = {}

        def lies_in_output(path: str) -> bool:
            folder = os.path.dirname(path)
            if len(folder) <= len(root):
                return False
            if folder not in is_output:
                is_output[folder] = is_shard_folder(os.listdir(folder)) or lies_in_output(folder)
            return is_output[folder]

        for path in paths:
            if lies_in_output(path):
                self.passed_over.append(path)
            elif "**" not in pattern or not os.path.isdir(path):  # ** lists the files itself
                self._add(path)
        return root

    def _add(self, path: str) -> None:
        if os.path.isdir(path):
            self.enter(path)
        elif os.path.isfile(path):
            self.files.append(local_file(path))
        elif not os.path.exists(path) and format_by_name(path):
            raise ShardmillError(f"{path} is a link to a file that is gone. Mend or remove it")
        else:
            self.passed_over.append(path)


def _saved_dataset_files(folder: str) -> list[str] | None:
    """The data of a `save_to_disk` folder, as opposed to the caches that `map` leaves in it."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as state:
            return [entry["filename"] for entry in json.load(state)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return None


def _hint(source: str) -> str:
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not os.path.exists(os.path.dirname(source)):
        return f". For a dataset on the Hub, write hf:{source}"
    return ""
