"""Lists the files below a local folder or glob, without hidden files and those that git ignores."""

import functools
import glob
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.readers.formats import format_by_name
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import local_file

_TOOL_FOLDERS = ("__pycache__", "__MACOSX", "node_modules", "_delta_log", "_temporary")


class GitIgnore:
    """The rules of the .gitignore files in `top` and below it."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._rules_in = functools.cache(self._read_rules)
        self.ignores = functools.cache(self._ignores)

    def _ignores(self, path: str, is_folder: bool = False) -> bool:
        """Apply git's rules: deeper .gitignore files win, and an ignored folder hides all in it."""
        if len(path) <= len(self._top):
            return False
        parent = os.path.dirname(path)
        if self.ignores(parent, True):
            return True
        for folder, rules in self._rules_in(parent):
            name = path[len(folder) :].lstrip("/") + ("/" if is_folder else "")
            if (verdict := rules.check_file(name).include) is not None:
                return verdict
        return False

    def _read_rules(self, folder: str) -> list[tuple[str, Any]]:
        """Return the rules that apply in a folder, each with its own folder, the deepest first."""
        found = []
        for path in (Path(folder, ".gitignore"), Path(folder, ".git/info/exclude")):
            if path.is_file():
                from pathspec import GitIgnoreSpec

                lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
                try:
                    found.append((folder, GitIgnoreSpec.from_lines(lines)))
                except ValueError as error:
                    raise ShardmillError(f"{path}: {error}. Fix that line") from None
        is_top = len(folder) <= len(self._top)
        return found if is_top else found + self._rules_in(os.path.dirname(folder))


class FolderWalk:
    """Collects the files below local folders."""

    def __init__(self, git: GitIgnore | None) -> None:
        self.files: list[InputFile] = []
        self.passed_over: list[str] = []  # every path that was left out, for a message
        self.ignored: list[InputFile] = []  # files that git ignores, outside ignored folders
        self.entered: set[str] = set()  # real paths, so that links cannot lead in a circle
        self._git = git

    def enter(self, folder: str) -> None:
        """Add the files below a folder."""
        real, names = os.path.realpath(folder), sorted(os.listdir(folder))
        if real in self.entered or is_shard_folder(names):
            self.passed_over.append(folder + "/")
            return
        self.entered.add(real)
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

    def match(self, pattern: str, root: str) -> None:
        """Add what a glob matches. `root` is the folder in which the pattern begins."""
        paths = sorted({os.path.abspath(path) for path in glob.glob(pattern, recursive=True)})
        if not paths:
            raise ShardmillError(f"no file matches {pattern}")

        @functools.cache
        def is_generated(folder: str) -> bool:
            """Whether a folder is, or is inside, one of shards or the Hub cache's blobs."""
            return len(folder) > len(root) and (
                is_shard_folder(os.listdir(folder))
                or _is_hub_cache_internal(folder)
                or is_generated(os.path.dirname(folder))
            )

        for path in paths:
            if is_generated(os.path.dirname(path)):
                self.passed_over.append(path)
            elif "**" not in pattern or not os.path.isdir(path):  # ** lists the files itself
                self._add(path)

    def _add(self, path: str) -> None:
        is_folder = os.path.isdir(path)
        if _is_hub_cache_internal(path) or (self._git and self._git.ignores(path, is_folder)):
            self.passed_over.append(path + "/" if is_folder else path)
            if os.path.isfile(path):
                self.ignored.append(local_file(path))
        elif is_folder:
            self.enter(path)
        elif os.path.isfile(path):
            self.files.append(local_file(path))
        elif not os.path.exists(path) and format_by_name(path):
            raise ShardmillError(f"{path} is a link to a file that is gone. Fix or remove it")
        else:
            self.passed_over.append(path)


def repository_of(folder: str) -> str:
    """Return the top of the git repository that holds a folder, or else the folder."""
    folders = (Path(folder), *Path(folder).parents)
    return next((str(top) for top in folders if os.path.exists(top / ".git")), folder)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _TOOL_FOLDERS


def is_shard_folder(names: Collection[str]) -> bool:
    """Whether a folder with these entries is a dataset of tokens, finished or not."""
    has_shards = any(re.fullmatch(r".*_(train|val)_\d{6}\.bin", name) for name in names)
    has_columns = all(name in names for name in ("manifest.json", "index", "columns"))
    return has_shards or has_columns or any(name.startswith(".shardmill") for name in names)


def _is_hub_cache_internal(folder: str) -> bool:
    """Whether this is blobs/ or refs/ in the Hub's cache, where snapshots/ has the named files."""
    parent, name = os.path.split(folder)
    beside = (os.path.join(parent, other) for other in (name, "blobs", "snapshots"))
    return name in ("blobs", "refs") and all(map(os.path.isdir, beside))


def _saved_dataset_files(folder: str) -> list[str] | None:
    """Return the data files of a `save_to_disk` folder, without the caches that `map` leaves."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as state:
            return [entry["filename"] for entry in json.load(state)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return None
