"""Tells the data files of a folder from the READMEs, scripts and secrets beside them."""

import glob
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from shardmill.console import plural
from shardmill.errors import ShardmillError
from shardmill.readers.compression import uncompressed
from shardmill.readers.content import FileContent, FileRange, suffix_of
from shardmill.readers.finding.walk import (
    FolderWalk,
    GitIgnore,
    is_hidden,
    is_shard_folder,
    repository_of,
)
from shardmill.readers.formats import (
    FORMATS,
    POINTER_SIZES,
    detect_format,
    format_by_name,
    is_pointer,
)
from shardmill.storage.files import InputFile, glob_root

_README_OR_LICENSE = re.compile(
    r"((?i:readme([-_.][a-z]{2}([-_][a-z]{2})?)?|licen[cs]e([-_.](mit|apache|bsd|gpl|cc))?"
    r"|dataset_card|datasheet|checksums?|(md5|sha\d+)sums?)"
    r"|COPYING|NOTICE|CHANGELOG|CITATION|AUTHORS|CONTRIBUTING)(?i:\.(md|txt|rst|cff))?"
    r"|requirements([-_](dev|test|docs))?\.txt"
)
# The patterns below are for names in lower case.
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|manifest|meta(data)?|stats|statistics|.*config|schema"
    r"|settings|croissant|package(-lock)?)\.json"
    r"|.*\.(warc\.wat|cdxj?)(\.gz)?"  # a crawl's metadata and indexes
)
_LEFTOVER = re.compile(
    r".*(~|\.(bak|tmp|part|incomplete|crdownload|lock|swp|md5|sha\d+|crc))|~\$.*"
    r"|cache-[0-9a-f]{16}.*\.arrow|_success|_(common_)?metadata|_(started|committed)_\d+"
    r"|thumbs\.db|desktop\.ini"
)
_SECRET = re.compile(
    r"(.*\.)?env(\.(local|dev|development|prod|production|staging|test))*"
    r"|.*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(.*[-_.])?(secrets?|credentials)(\.(ya?ml|json|toml|ini|cfg|conf|properties))?"
)
_PRIVATE_KEY = re.compile(rb"\s*-----BEGIN [A-Z ]*PRIVATE KEY")
_LARGEST_KEY = 16_000  # bytes
_IGNORED_MARGIN = 10_000  # by how many bytes git-ignored data may exceed the data that is read
_MEDIA = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|ico|mp[34]|wav|flac|ogg|pdf|bin|pth?|safetensors|onnx|np[yz]|pkl)"
)
_SNAPSHOT = re.compile(r".*/snapshots/[0-9a-f]{40}")  # the top of a repository in the Hub's cache


class Found(NamedTuple):
    """The files that a folder or glob gives, and the paths that it leaves out."""

    root: str  # the folder that was searched, or "" if each file was named
    files: list[InputFile]
    passed_over: list[str]
    ignored: Sequence[InputFile] = ()  # files that git ignores, outside ignored folders


def local_files(source: str) -> Found:
    """Choose the files of a folder or glob, sorted by path."""
    pattern = os.path.expanduser(source)
    is_folder = os.path.isdir(pattern)
    root = os.path.abspath(pattern if is_folder else glob_root(pattern))
    if is_folder and is_shard_folder(os.listdir(root)):
        raise ShardmillError(
            f"{source} holds token shards, not text. "
            "To change their vocabulary, use `shardmill retokenize`"
        )
    if not is_folder and not glob.has_magic(source):
        raise ShardmillError(f"{source}: no such file or folder{_hub_hint(source)}")
    has_extension = not is_folder and not source.endswith("*")

    def find(git: GitIgnore | None) -> Found:
        walk = FolderWalk(git)
        if is_folder:
            walk.enter(root)
        else:
            walk.match(pattern, root)
        files = sorted(walk.files, key=lambda file: file.path)
        if has_extension and not walk.entered:
            chosen = [file for file in files if not _is_secret(file)] or files
        else:
            chosen = _data_files(files, root, source)
        return Found(root, chosen, walk.passed_over + _paths_left_out(chosen, files), walk.ignored)

    repository = repository_of(root)
    found = find(GitIgnore(repository))
    if not found.files and has_extension:
        return find(None)  # git ignores all that the glob matches, yet the user asked for it
    # Projects often have git ignore their corpus. Naming its folder overrides the rules above it.
    is_subfolder = repository != root
    if is_subfolder and all(map(_is_readme_or_license, found.files)):
        found = find(GitIgnore(root))
    ignored_data = list(filter(_is_corpus, found.ignored))
    is_all_data = is_subfolder and not any(map(_is_corpus, found.files))
    is_most_data = _size(ignored_data) > _size(found.files) + _IGNORED_MARGIN
    if ignored_data and found.files and (is_all_data or is_most_data):
        problem = f"git ignores what may be the corpus in {source}"
        raise _ambiguity_error(problem, root, source, ignored_data, found.files)
    return found


def remote_files(files: list[InputFile], root: str, source: str) -> Found:
    """Choose from all the files below a remote folder, by the same rules as for a local one."""
    parts_of = {file: tuple(relative(file.path, root).split("/")) for file in files}
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in parts_of.values():
        for depth, name in enumerate(parts):
            names[parts[:depth]].add(name)
    shard_folders = {folder for folder, entries in names.items() if is_shard_folder(entries)}
    visible = [
        file
        for file, parts in parts_of.items()
        if not any(
            is_hidden(name) or parts[:depth] in shard_folders for depth, name in enumerate(parts)
        )
    ]
    chosen = _data_files(visible, root, source)
    return Found(root, chosen, _paths_left_out(chosen, files))


def relative(path: str, root: str) -> str:
    return path.removeprefix(root).lstrip("/")


def listed(names: Sequence[str], most: int = 5) -> str:
    """Join the first names for a message, and count the others."""
    shown, more = ", ".join(names[:most]), len(names) - most
    return f"{shown} and {plural(more, 'other')}" if more > 0 else shown


def _data_files(files: Sequence[InputFile], root: str, source: str) -> list[InputFile]:
    """Choose the files of rows and the prose beside them. Among code, choose every text file."""
    snapshots = {match[0] for file in files if (match := _SNAPSHOT.match(file.path))}
    if len(snapshots) > len(set(map(posixpath.dirname, snapshots))):
        raise ShardmillError(f"{source} holds several revisions: name one folder in snapshots/")
    roles: dict[str, list[InputFile]] = defaultdict(list)
    # In Dolma's layout, attributes/ holds scores for the files in documents/, and no text.
    dolma = {file.path.rpartition("/documents/")[0] for file in files} - {""}
    for file in files:
        is_scores = file.path.rpartition("/attributes/")[0] in dolma and ".json" in file.path
        roles["other" if is_scores else _role(file)].append(file)
    rows, prose, code = roles["dataset"] + roles["table"], roles["prose"], roles["code"]

    # Little code is just the scripts that came with the rows.
    is_mostly_rows = _size(rows) >= _size(code) and len(rows) >= len(code)
    if rows and (is_mostly_rows or _size(rows) >= 10 * _size(code)):
        chosen = rows + prose
    elif roles["dataset"] or len(code + prose) < 10 * len(rows) or _size(code) < _size(rows):
        raise _ambiguity_error(f"{source} has both data and other files", root, source, rows, code)
    else:
        # A README in a subfolder is a page like any other.
        chosen = prose + code + [it for it in roles["readme"] if not _is_at_top(it, root)]
    # Git LFS pointers may stand for the data, so keep them for the reader to refuse.
    taken = set(chosen + roles["pointer"])
    return [file for file in files if file in taken]


def _ambiguity_error(
    problem: str, root: str, source: str, *choices: list[InputFile]
) -> ShardmillError:
    """Return an error that suggests a glob for each set of files that the user may have meant."""

    def advice(files: list[InputFile]) -> str:
        [(extension, _)] = Counter(_extension(file.path) for file in files).most_common(1)
        alike = [file.path for file in files if _extension(file.path) == extension]
        folder = glob_root(source) if glob.has_magic(source) else source
        pattern = posixpath.join(folder, f"**/*{extension}") if extension else alike[0]
        return f"'{pattern}' for {listed([relative(path, root) for path in alike], 2)}"

    return ShardmillError(
        f"{problem}. Say which to read by naming them, or with a glob in quotes: "
        + ", or ".join(map(advice, choices))
    )


def _extension(path: str) -> str:
    """Return `.json.gz` for c4.json.gz."""
    return path.removeprefix(posixpath.splitext(uncompressed(path))[0])


def _role(file: InputFile) -> str:
    """Classify a file as a format's `role`, or as "code", "readme", "pointer" or "other"."""
    name = posixpath.basename(file.path).lower()
    if _LEFTOVER.fullmatch(name) or _METADATA.fullmatch(name) or _is_secret(file):
        return "other"
    if _is_readme_or_license(file):
        return "readme"
    if file.size in POINTER_SIZES and not file.is_remote and is_pointer(_head(file)):
        return "other" if _MEDIA.fullmatch(name) else "pointer"
    found = format_by_name(name)
    # Looking inside a remote file costs a request, so only do that if it has no real extension.
    if found is None and (not file.is_remote or not suffix_of(name).lstrip(".0123456789")):
        found = detect_format(name, _head(file))
        if found in ("archive", "binary", "wat"):
            return "other"
        if found == "text":
            return "code"
    return FORMATS[found].role if found in FORMATS else "code"


def _is_secret(file: InputFile) -> bool:
    if _SECRET.fullmatch(posixpath.basename(file.path).lower()):
        return True
    if file.is_remote or file.size > _LARGEST_KEY:
        return False
    with open(file.path, "rb", buffering=0) as stream:
        return bool(_PRIVATE_KEY.match(stream.read(100)))


def _is_readme_or_license(file: InputFile) -> bool:
    return bool(_README_OR_LICENSE.fullmatch(posixpath.basename(file.path)))


def _is_corpus(file: InputFile) -> bool:
    return bool(format_by_name(file.path)) and not _is_readme_or_license(file)


def _is_at_top(file: InputFile, root: str) -> bool:
    folder = posixpath.dirname(file.path)
    return folder == root.rstrip("/") or bool(_SNAPSHOT.fullmatch(folder))


def _head(file: InputFile) -> bytes:
    with closing(FileContent(FileRange(0, file, file.size))) as content:
        return content.decompress().decode().head


def _paths_left_out(chosen: list[InputFile], files: list[InputFile]) -> list[str]:
    return [file.path for file in set(files).difference(chosen)]


def _size(files: list[InputFile]) -> int:
    return sum(file.size for file in files)


def _hub_hint(source: str) -> str:
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not os.path.exists(os.path.dirname(source)):
        return f". For a dataset on the Hub, write hf:{source}"
    return ""
