"""Which files of a folder are the data, and which only lie beside it."""

import functools
import glob
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.io.files import InputFile, glob_root
from shardmill.io.inputs import local_file
from shardmill.readers.content import FileContent, FileRange, suffix_of
from shardmill.readers.formats import (
    FORMATS,
    POINTER_SIZES,
    UNREADABLE,
    detect_format,
    format_by_name,
    is_pointer,
)
from shardmill.readers.repeats import listed

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors|contributing|requirements"
    r"|dataset_card|datasheet|checksums?|(md5|sha\d+)sums?)([-_.][^.]*)?(\.(md|txt|rst|cff))?"
    r"|_success|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini"
    r"|.*\.(md5|sha\d+|crc)"
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|manifest|meta(data)?|stats|statistics|config|schema"
    r"|croissant|package(-lock)?)\.json"
)
_LEFTOVER = re.compile(
    r".*(~|\.(bak|tmp|part|incomplete|crdownload|lock|swp))|~\$.*|cache-[0-9a-f]{16}.*\.arrow"
)
_TOOL_FOLDERS = ("__pycache__", "__MACOSX", "node_modules", "_delta_log", "_temporary")
_MEDIA = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|ico|mp[34]|wav|flac|ogg|pdf|bin|pth?|safetensors|onnx|np[yz]|pkl)"
)
_SNAPSHOT = re.compile(r".*/snapshots/[0-9a-f]{40}")  # the top of a repository in the Hub's cache


def local_files(source: str) -> list[InputFile]:
    """The file at a path, or the data files of a folder or glob, sorted by path."""
    path = os.path.abspath(os.path.expanduser(source))
    walk = _FolderWalk()
    if source and os.path.isdir(path):
        if _is_shard_folder(os.listdir(path)):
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
    data = files if is_exact else _data_files(files, root)
    others = [file.path for file in set(files).difference(data)]
    _say_passed_over(source, root, walk.passed_over + others)
    return data


class _FolderWalk:
    """Collects the files below local folders."""

    def __init__(self) -> None:
        self.files: list[InputFile] = []
        self.passed_over: list[str] = []
        self.entered: set[str] = set()

    def enter(self, folder: str) -> None:
        real, names = os.path.realpath(folder), sorted(os.listdir(folder))
        if real in self.entered or _is_shard_folder(names):
            self.passed_over.append(folder + "/")
            return
        self.entered.add(real)
        if "dataset_dict.json" in names:
            say(f"{folder}: reading every split. For only one, give its folder")
        if _is_hub_store(f"{folder}/blobs") and len(os.listdir(f"{folder}/snapshots")) > 1:
            say(f"{folder}: reading every revision. For only one, give its folder in snapshots/")
        saved = _saved_dataset_files(folder) if "state.json" in names else None
        for name in names:
            path = os.path.join(folder, name)
            if _is_hidden(name) or (saved is not None and name not in saved):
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

        @functools.cache
        def is_output(folder: str) -> bool:
            return len(folder) > len(root) and (
                _is_shard_folder(os.listdir(folder))
                or _is_hub_store(folder)
                or is_output(os.path.dirname(folder))
            )

        for path in paths:
            if is_output(os.path.dirname(path)):
                self.passed_over.append(path)
            elif "**" not in pattern or not os.path.isdir(path):  # ** lists the files itself
                self._add(path)
        return root

    def _add(self, path: str) -> None:
        if _is_hub_store(path):
            self.passed_over.append(path + "/")
        elif os.path.isdir(path):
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


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _TOOL_FOLDERS


def _is_hub_store(folder: str) -> bool:
    """In the Hub's cache, snapshots/ names the files of blobs/, and refs/ holds no data."""
    parent, name = os.path.split(folder)
    beside = (os.path.join(parent, other) for other in (name, "blobs", "snapshots"))
    return name in ("blobs", "refs") and all(map(os.path.isdir, beside))


def _is_shard_folder(names: Collection[str]) -> bool:
    """Whether a folder with these entries is a dataset of tokens, finished or not."""
    has_shards = any(re.fullmatch(r".*_(train|val)_\d{6}\.bin", name) for name in names)
    return has_shards or any(name.startswith(".shardmill") for name in names)


def _data_files(files: Sequence[InputFile], root: str) -> list[InputFile]:
    roles: dict[str, list[InputFile]] = defaultdict(list)
    # In dolma's layout, attributes/ holds the scores of what is in documents/, and no text.
    dolma = {file.path.rpartition("/documents/")[0] for file in files} - {""}
    for file in files:
        is_scores = file.path.rpartition("/attributes/")[0] in dolma and ".json" in file.path
        roles["other" if is_scores else _role(file)].append(file)
    datasets, tables, prose, code = (roles[k] for k in ("dataset", "table", "prose", "code"))
    data = datasets + tables
    if len(code) > len(data) and _bytes(code) > _bytes(datasets) + _bytes(tables + prose) / 10:
        chosen = code + prose + roles["paperwork"]  # a repository: its data files are fixtures
    elif datasets or len(tables) * 4 > len(prose) or _bytes(tables) > _bytes(prose):
        chosen = data + prose
    elif prose:
        # Deeper in a tree of pages, a README is a page like any other.
        chosen = prose + code
        chosen += [file for file in roles["paperwork"] if not _is_at_top(file, root)]
    else:
        chosen = roles["metadata"] or roles["paperwork"]
    taken = set(chosen + roles["pointer"])  # for the reader to refuse: they may stand for the data
    return [file for file in files if file in taken]


def _is_at_top(file: InputFile, root: str) -> bool:
    folder = posixpath.dirname(file.path)
    return folder == root.rstrip("/") or bool(_SNAPSHOT.fullmatch(folder))


def choose_remote_files(files: list[InputFile], root: str, source: str) -> list[InputFile]:
    """Choose from all the files below a remote folder as from those of a local one."""
    parts_of = {file: tuple(file.path.removeprefix(root).strip("/").split("/")) for file in files}
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in parts_of.values():
        for depth, name in enumerate(parts):
            names[parts[:depth]].add(name)
    outputs = {folder for folder, entries in names.items() if _is_shard_folder(entries)}
    visible = [
        file
        for file, parts in parts_of.items()
        if not any(_is_hidden(name) or parts[:depth] in outputs for depth, name in enumerate(parts))
    ]
    data = _data_files(visible, root)
    _say_passed_over(source, root, [file.path for file in set(files).difference(data)])
    return data


def _say_passed_over(source: str, root: str, paths: Sequence[str]) -> None:
    if paths:
        names = [path.removeprefix(root).lstrip("/") for path in sorted(paths)]
        say(f"{source}: passed over {listed(names)}. To read one, name it as a source")


def _role(file: InputFile) -> str:
    name = posixpath.basename(file.path).lower()
    if _LEFTOVER.fullmatch(name):
        return "other"
    if _METADATA.fullmatch(name):
        return "metadata"
    found = format_by_name(name)
    if found in (None, "text") and _PAPERWORK.fullmatch(name):
        return "other" if name.startswith("_") or not file.size else "paperwork"
    if file.size in POINTER_SIZES and not file.is_remote:
        with FileContent(FileRange(0, file, file.size)) as content:
            if is_pointer(content.decompress().head):
                return "metadata" if _MEDIA.fullmatch(name) else "pointer"
    if found:
        return FORMATS[found].role
    if not file.is_remote or not suffix_of(name).lstrip(".0123456789"):
        with FileContent(FileRange(0, file, file.size)) as content:
            found = detect_format(name, content.decompress().decode().head)
    if found in UNREADABLE:  # but a folder of web archives is refused as what it is
        return "other" if found in ("archive", "binary") else "code"
    return "code" if found in (None, "text") else FORMATS[str(found)].role


def _bytes(files: list[InputFile]) -> int:
    return sum(file.size for file in files)
