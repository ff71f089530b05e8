"""Which files of a folder are the data, and which only lie beside it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from shardmill.io.console import plural, say
from shardmill.io.files import InputFile
from shardmill.readers.content import FileContent, FileRange, suffix_of
from shardmill.readers.formats import FORMATS, UNREADABLE, detect_format, format_by_name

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
_NAMES_SHOWN = 5


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _TOOL_FOLDERS


def is_shard_folder(names: Collection[str]) -> bool:
    """Whether a folder with these entries is a dataset of tokens, finished or not."""
    has_shards = any(re.fullmatch(r".*_(train|val)_\d{6}\.bin", name) for name in names)
    return has_shards or any(name.startswith(".shardmill") for name in names)


def choose_files(files: Sequence[InputFile], root: str) -> tuple[list[InputFile], list[str]]:
    """The files of a folder to read, and the paths of the others."""
    roles: dict[str, list[InputFile]] = defaultdict(list)
    for file in files:
        roles[_role(file)].append(file)
    datasets, tables, prose, code = (roles[k] for k in ("dataset", "table", "prose", "code"))
    data = datasets + tables
    if len(code) > len(data) and _bytes(code) > _bytes(datasets) + _bytes(tables + prose) / 10:
        chosen = code + prose + roles["paperwork"]  # a repository: its data files are fixtures
    elif datasets or len(tables) * 4 > len(prose) or _bytes(tables) > _bytes(prose):
        chosen = data + prose
    elif prose:
        # Deeper in a tree of pages, a README is a page like any other.
        chosen = prose + code
        chosen += [f for f in roles["paperwork"] if posixpath.dirname(f.path) != root.rstrip("/")]
    else:
        chosen = roles["metadata"] or roles["paperwork"]
    taken = set(chosen)
    return [f for f in files if f in taken], [f.path for f in files if f not in taken]


def choose_remote_files(files: list[InputFile], root: str, source: str) -> list[InputFile]:
    """Choose from all the files below a remote folder as from those of a local one."""
    parts_of = {file: tuple(file.path.removeprefix(root).strip("/").split("/")) for file in files}
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in parts_of.values():
        for depth, name in enumerate(parts):
            names[parts[:depth]].add(name)
    outputs = {folder for folder, entries in names.items() if is_shard_folder(entries)}
    visible = [
        file
        for file, parts in parts_of.items()
        if not any(is_hidden(name) or parts[:depth] in outputs for depth, name in enumerate(parts))
    ]
    data, _ = choose_files(visible, root)
    say_passed_over(source, root, [file.path for file in set(files).difference(data)])
    return data


def say_passed_over(source: str, root: str, paths: Sequence[str]) -> None:
    if paths:
        names = [path.removeprefix(root).lstrip("/") for path in sorted(paths)[:_NAMES_SHOWN]]
        more = f" and {plural(len(paths) - len(names), 'other')}" if paths[_NAMES_SHOWN:] else ""
        say(f"{source}: passed over {', '.join(names)}{more}. To read one, name it as a source")


def _role(file: InputFile) -> str:
    name = posixpath.basename(file.path).lower()
    if _LEFTOVER.fullmatch(name):
        return "other"
    if _METADATA.fullmatch(name):
        return "metadata"
    found = format_by_name(name)
    if found in (None, "text") and _PAPERWORK.fullmatch(name):
        return "other" if name.startswith("_") or not file.size else "paperwork"
    if found:
        return FORMATS[found].role
    if not file.is_remote or not suffix_of(name).lstrip(".0123456789"):
        with FileContent(FileRange(0, file, file.size)) as content:
            found = detect_format(name, content.decompress().decode().head)
    if found in UNREADABLE:
        return "other"
    return "code" if found in (None, "text") else FORMATS[str(found)].role


def _bytes(files: list[InputFile]) -> int:
    return sum(file.size for file in files)
