"""Finds the shards that a path means: one file, a folder, a pattern, or a folder's one dataset."""

import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.shards.detect.recorded import (
    from_remote_manifest,
    recorded_shard,
    refuse_unfinished,
    with_own_manifest,
)
from shardmill.shards.formats import (
    FORMATS,
    SHARD_ENDINGS,
    companion_names,
    detect_shard,
    foreign,
    litdata,
    masks,
    side_file_names,
)
from shardmill.shards.formats.base import Shard
from shardmill.shards.manifest.manifest import JOB_FILE, MANIFEST_FILE, META_DIR_SUFFIX, WORK_DIR
from shardmill.shards.manifest.record import read_records
from shardmill.shards.shard_set import ShardSet
from shardmill.split_names import SHARD_SPLIT_WORDS
from shardmill.storage.folder import Folder, Stat, folders_to_read, shown

# A file with no header and no index looks like any binary file, so it must have a name like these.
_RAW_NAME = re.compile(r"[^.]+|.*\.(tok|tokens|raw|dat|\d+|u(int)?(16|32))", re.IGNORECASE)
_TEMPORARY_NAME = re.compile(r"\..*|.*(~|\.(bak|tmp|part|partial|incomplete|crdownload))")
_NUMBERED = re.compile(r"(.*_(?:train|val)_)(\d{6})(\..*)")
_NAMES_SHOWN = 5


def find_shards(
    location: str | os.PathLike[str],
    dtype: str | np.dtype | None = None,
    *,
    descend: bool = True,
    lazily: bool = False,
) -> ShardSet:
    """Return the shards at `location`.

    With `descend`, that may also be a glob pattern, or a folder that holds one dataset. With
    `lazily`, a remote manifest is trusted, and each shard is looked up only when it is first read.
    """
    given = None if dtype is None else _parse_dtype(dtype)
    folder, parent, name = folders_to_read(location)
    if _is_pattern(folder.location):
        if not descend:
            raise ShardmillError(
                f"{shown(parent.path(name))} is a pattern: name the folder, or one shard"
            )
        found = _matching_pattern(parent, name, given, lazily)
    else:
        remote = from_remote_manifest(folder, lazily)
        found = remote or _file_or_folder(folder, parent, name, given, descend)
    if given is not None and given != found.dtype:
        raise ShardmillError(f"{found.path} says that its dtype is {found.dtype}, not {given}")
    if not found.edges[-1]:
        raise ShardmillError(f"{found.path} is empty: it holds no tokens")
    return found


def split_by_name(name: str) -> str:
    """Return the split that a file's name suggests: "val", "test", or else "train"."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in SHARD_SPLIT_WORDS]
    return SHARD_SPLIT_WORDS[words[-1]] if words else "train"


def _is_pattern(location: str) -> bool:
    """Whether a location is a glob. An existing path is not, nor are an IPv6 host's brackets."""
    if os.path.lexists(location) or not glob.has_magic(location):
        return False
    return not re.fullmatch(r"\w+://[^/]*\][^*[]*", location)


def _file_or_folder(
    folder: Folder, parent: Folder, name: str, dtype: np.dtype | None, descend: bool
) -> ShardSet:
    """Read a location as the file `name` in `parent` if there is one, or else as `folder`."""
    prefix = name.removesuffix(".idx")
    if name and parent.stat(f"{prefix}.idx") and _is_only_a_prefix(parent.path(prefix)):
        name = f"{prefix}.bin"  # Megatron's users name a pair by its prefix
    if name and parent.stat(name):
        return ShardSet(parent.path(name), parent, [_single_shard(parent, name, dtype)])
    refuse_unfinished(parent / f"{name}{META_DIR_SUFFIX}")
    if not folder.can_list:
        refuse_unfinished(folder)
    return _in_folder(folder, dtype) or _in_subfolder(folder, dtype, descend)


def _matching_pattern(
    folder: Folder, pattern: str, dtype: np.dtype | None, lazily: bool
) -> ShardSet:
    """Return the shards in `folder` whose names match, which is how llm.c's trainers take them."""
    location = folder.path(pattern)
    if "*" in folder.location and not os.path.lexists(folder.location):
        raise ShardmillError(
            f"{shown(location)}: only a file's name may be a pattern. Give each folder as a source"
        )

    def matches(name: str) -> bool:
        return fnmatch.fnmatchcase(name, pattern)

    found = from_remote_manifest(folder, lazily) or _in_folder(folder, dtype, matches)
    shards = [shard for shard in found.shards if matches(shard.name)] if found else []
    if not shards:
        raise ShardmillError(f"{shown(location)}: no such file or folder, and no shard matches it")
    gap = _first_gap([shard.name for shard in shards])
    if all(shard.split == "val" for shard in shards):  # they open as train, as a single file does
        shards = [replace(shard, split="train") for shard in shards]
    return ShardSet(location, folder, shards, gap, is_pattern=True)


def _is_only_a_prefix(path: str) -> bool:
    """Whether nothing lies at `path`, except perhaps the folder that Megatron caches in."""
    return os.listdir(path) == ["cache"] if os.path.isdir(path) else not os.path.exists(path)


def _parse_dtype(dtype: str | np.dtype) -> np.dtype:
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (np.uint16, np.uint32):
            return np.dtype(dtype)
    raise ShardmillError(f"the dtype of shards is uint16 or uint32, not {dtype!r}")


def _single_shard(folder: Folder, name: str, dtype: np.dtype | None) -> Shard:
    """Return one file as a shard: from its folder's manifest, from its own, or by its content."""
    if foreign.is_index_map(name):
        raise ShardmillError(
            f"{shown(folder.path(name))} is an index map of Megatron or GPT-NeoX, which holds an "
            "order of samples and no tokens. Name the .bin file, or its folder"
        )
    names = (name, *side_file_names(name))
    files = {found: stat for found in names if (stat := folder.stat(found))}
    for record in read_records(folder):
        if record.entry.file == name:
            return replace(recorded_shard(folder, record, files[name]), split="train")
    return with_own_manifest(folder, name, files[name]) or detect_shard(folder, name, files, dtype)


def _in_folder(
    folder: Folder, dtype: np.dtype | None, matches: Callable[[str], bool] | None = None
) -> ShardSet | None:
    """Return a folder's shards, or those whose name `matches`, or None if it has none."""
    files, subfolders = folder.listing()
    if MANIFEST_FILE in files and (records := read_records(folder)):
        shards = [
            recorded_shard(folder, record, files.get(record.entry.file))
            for record in records
            if matches is None or matches(record.entry.file)
        ]
        return ShardSet(folder.location, folder, shards)
    if subfolders:
        refuse_unfinished(folder)

    wanted = [name for name in files if matches is None or matches(name)]
    shards = _detect_shards(folder, wanted, files, subfolders, dtype)
    if not shards:
        return None
    if matches is None:
        _report_unused(folder, [*files, *(f"{name}/" for name in subfolders)], shards)
    found = _as_shard_set(folder, shards)
    _check_side_files(found)
    if found.format == "litdata" and matches is None:
        return replace(found, gap=litdata.first_missing(folder, files))
    return found


def _detect_shards(
    folder: Folder,
    wanted: list[str],
    files: Mapping[str, Stat],
    subfolders: list[str],
    dtype: np.dtype | None,
) -> list[Shard]:
    """Return the shards among the `wanted` files of a folder that has no manifest."""
    meta_dirs = [name for name in subfolders if name.endswith(META_DIR_SUFFIX)]
    with_meta_dir = {name.removesuffix(META_DIR_SUFFIX) for name in meta_dirs}
    for name in with_meta_dir.difference(files, [""]):
        refuse_unfinished(folder / f"{name}{META_DIR_SUFFIX}")

    ours = {
        name: shard
        for name in with_meta_dir.intersection(wanted)
        if (shard := with_own_manifest(folder, name, files[name]))
    }
    mask_files = {mask for name in files if name not in ours for mask in masks.mask_names(name)}
    theirs = [
        name
        for name in wanted
        if name not in ours and name not in mask_files and _holds_tokens(folder, name, files)
    ]
    foreign.refuse_side_arrays(folder, theirs)

    def detect(name: str) -> Shard:
        shard = ours.get(name) or detect_shard(folder, name, files, dtype)
        return replace(shard, split=split_by_name(name))

    return list(folder.each(detect, sorted([*theirs, *ours], key=_natural_order)))


def _check_side_files(found: ShardSet) -> None:
    """Refuse shards of which only some have a loss mask, or only some have an index."""
    shards = found.shards
    masked = [shard for shard in shards if shard.mask_file]
    unmasked = [shard.name for shard in shards if not shard.mask_file]
    if masked and unmasked:
        raise ShardmillError(
            f"in {found.path}, {masked[0].name} has the loss mask {masked[0].mask_file}, and "
            f"{unmasked[0]} has none. Copy that too, or keep each dataset in a folder of its own"
        )
    unindexed = [shard.name for shard in shards if shard.index is None]
    if unindexed and any(shard.index and not shard.record for shard in shards):
        raise ShardmillError(
            f"in {found.path}, {unindexed[0]} lacks the index that others have beside them. "
            "Copy that too, or move theirs away to find all documents by their delimiters"
        )


def _report_unused(folder: Folder, names: list[str], shards: list[Shard]) -> None:
    """Say which of a folder's `names` are not read, and refuse a broken link to a shard."""
    local_names = os.listdir(folder.location) if os.path.isdir(folder.location) else []
    for name in local_names:
        if name.lower().endswith(SHARD_ENDINGS) and not os.path.exists(folder.path(name)):
            raise ShardmillError(f"{shown(folder.path(name))} is a link to a file that is gone")
    used: set[str] = set()
    for shard in shards:
        used.update([shard.name, f"{shard.name}{META_DIR_SUFFIX}/"], shard.side_files)
        used.update(companion_names(shard.name), companion_names(shard.mask_file or shard.name))
    if rest := sorted(name for name in names if name not in used and not name.startswith(".")):
        listed = ", ".join(rest[:_NAMES_SHOWN])
        if len(rest) > _NAMES_SHOWN:
            listed += ", ..."
        say_once(f"{shown(folder.location)}: passed over {listed}")


def _as_shard_set(folder: Folder, shards: list[Shard]) -> ShardSet:
    """Check that the shards are alike, and put val first.

    Test shards are left out, unless there are no others. Then they open as train.
    """
    path = shown(folder.location)
    held_out = [shard.name for shard in shards if shard.split == "test"]
    if 0 < len(held_out) < len(shards):
        say_once(f"{path}: passed over {', '.join(held_out[:3])}, as a test split")
        shards = [shard for shard in shards if shard.split != "test"]
    shards = [replace(s, split="train") if s.split == "test" else s for s in shards]
    for shard in shards:
        if (shard.format, shard.dtype) != (shards[0].format, shards[0].dtype):
            kinds = [f"{s.name} is {s.format} {s.dtype}" for s in (shards[0], shard)]
            raise ShardmillError(
                f"{path} mixes formats, or a file is damaged: {', but '.join(kinds)}. "
                "Keep each dataset in a folder of its own"
            )
    shards.sort(key=lambda shard: shard.split != "val")
    return ShardSet(folder.location, folder, shards, _first_gap([shard.name for shard in shards]))


def _holds_tokens(folder: Folder, name: str, files: Mapping[str, Stat]) -> bool:
    """Whether a file in a folder is taken for a shard, by its name or its first bytes."""
    if _TEMPORARY_NAME.fullmatch(name) or foreign.is_index_map(name):
        return False
    if name.lower().endswith(SHARD_ENDINGS) or foreign.is_mds(name):
        return True
    if any(companion in files and companion != name for companion in companion_names(name)):
        return True
    head = folder.read(name, 0, min(1024, files[name].size))
    if any(head.startswith(format.magic) for format in FORMATS.values()):
        return True
    return bool(head and _RAW_NAME.fullmatch(name)) and not foreign.other_format(head)


def _first_gap(names: list[str]) -> str | None:
    """Return the first name that is missing from a numbered series of shards, if any is."""
    series = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], match[3]].append(int(match[2]))
    for (prefix, suffix), numbers in series.items():
        # Train's numbers may start at 0, at 1, or right after val's. A later start is a gap.
        val = series.get((prefix.removesuffix("train_") + "val_", suffix))
        if val and prefix.endswith("train_") and numbers[0] > val[-1] + 1:
            numbers = [val[-1], *numbers]
        for before, after in itertools.pairwise(numbers):
            if after > before + 1:
                return f"{prefix}{before + 1:06}{suffix}"
    return None


def _in_subfolder(folder: Folder, dtype: np.dtype | None, descend: bool) -> ShardSet:
    """Open the one dataset inside a folder that has no shards itself, or say what is wrong."""
    path = shown(folder.location)
    files, names = folder.listing()
    if not files and not names and not os.path.isdir(folder.location):
        raise ShardmillError(f"{path}: no such file or folder")
    names = [name for name in names if not name.startswith(".")]
    if not (descend and os.path.isdir(folder.location)):
        ours = [name for name in names if (folder / name).stat(MANIFEST_FILE)]
        if ours:
            raise ShardmillError(f"{path} is a folder of datasets. Name one: {', '.join(ours)}")
    found = [name for name in sorted(names) if descend and _is_dataset(folder / name)]
    if len(found) > 1:
        listed = ", ".join(shown(folder.path(name)) for name in found)
        raise ShardmillError(f"{path} holds {len(found)} datasets. Name the one you mean: {listed}")
    for name in found or names:
        refuse_unfinished(folder / name)
    if found and (only := _in_folder(folder / found[0], dtype)):
        say_once(f"using {only.path}, the only dataset in {path}")
        return only
    advice = "Name the subfolder that has them" if names else "Make some with `shardmill prep`"
    raise ShardmillError(f"{path} has no token shards. {advice}")


def _is_dataset(folder: Folder) -> bool:
    """Whether a folder holds shards, or a job that is to write them."""
    files, _ = folder.listing()
    if MANIFEST_FILE in files or (folder / WORK_DIR).stat(JOB_FILE):
        return True
    return any(_holds_tokens(folder, name, files) for name in files)


def _natural_order(name: str) -> list[str | int]:
    """Return a sort key under which shard_2 comes before shard_10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
