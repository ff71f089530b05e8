"""From a path to the shards that it means."""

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
from shardmill.shards.formats.base import Shard, check_length
from shardmill.shards.manifest.manifest import (
    JOB_FILE,
    MANIFEST_FILE,
    META_DIR_SUFFIX,
    WORK_DIR,
    read_manifest,
)
from shardmill.shards.manifest.record import ShardRecord, records_of
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import refuse_unfinished
from shardmill.storage.folder import Folder, Stat, folders_to_read, is_remote, shown

# With no header, no index and no such ending, a file of tokens is like any other binary file.
_RAW_NAME = re.compile(r"[^.]+|.*\.(tok|tokens|raw|dat|\d+|u(int)?(16|32))", re.IGNORECASE)
_TEMPORARY_NAME = re.compile(r"\..*|.*(~|\.(bak|tmp|part|partial|incomplete|crdownload))")
_NUMBERED = re.compile(r"(.*_(?:train|val)_)(\d{6})(\..*)")
_SPLITS = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val")
_NAMES_SHOWN = 5


def find_shards(
    location: str | os.PathLike[str],
    dtype: str | np.dtype | None = None,
    *,
    descend: bool = True,
    lazily: bool = False,
) -> ShardSet:
    """A shard or a folder of shards. With `descend`, also a pattern or a folder of datasets.

    `lazily` takes a remote manifest at its word, so that a shard is checked when it is first read.
    """
    given = None if dtype is None else _parse_dtype(dtype)
    folder, parent, name = folders_to_read(location)
    is_literal = os.path.lexists(folder.location) or not glob.has_magic(folder.location)
    if not is_literal and not re.fullmatch(r"\w+://[^/]*\][^*[]*", folder.location):  # not IPv6
        found = _matching(parent, name, given, descend, lazily)
    else:
        found = _by_manifest(folder, lazily) or _named(folder, parent, name, given, descend)
    if given is not None and given != found.dtype:
        raise ShardmillError(f"{found.path} says that its dtype is {found.dtype}, not {given}")
    if not found.edges[-1]:
        raise ShardmillError(f"{found.path} is empty: it holds no tokens")
    return found


def split_by_name(name: str) -> str:
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS]
    return _SPLITS[words[-1]] if words else "train"


def _named(
    folder: Folder, parent: Folder, name: str, dtype: np.dtype | None, descend: bool
) -> ShardSet:
    prefix = name.removesuffix(".idx")
    if name and parent.stat(f"{prefix}.idx") and _is_only_a_prefix(parent.path(prefix)):
        name = f"{prefix}.bin"  # Megatron's users name a pair by its prefix
    if name and parent.stat(name):
        return ShardSet(parent.path(name), parent, [_single_shard(parent, name, dtype)])
    refuse_unfinished(parent / f"{name}{META_DIR_SUFFIX}")
    if not folder.can_list:
        refuse_unfinished(folder)
    return _in_folder(folder, dtype) or _in_subfolder(folder, dtype, descend)


def _by_manifest(folder: Folder, lazily: bool) -> ShardSet | None:
    """A remote dataset of ours, with no listing."""
    if not is_remote(folder.location) or (folder.can_list and not lazily):
        return None
    if folder.location.endswith(SHARD_ENDINGS) or not (manifest := read_manifest(folder)):
        return None
    records = records_of(manifest, folder)
    shards = [_recorded_shard(folder, r, Stat(r.entry.bytes, "")) for r in records]
    return ShardSet(folder.location, folder, shards)


def _matching(
    folder: Folder, pattern: str, dtype: np.dtype | None, is_allowed: bool, lazily: bool
) -> ShardSet:
    """The shards of one folder whose names match, as llm.c's trainers take them."""
    location = folder.path(pattern)
    if not is_allowed:
        raise ShardmillError(f"{shown(location)} is a pattern: name the folder, or one shard")
    if "*" in folder.location and not os.path.lexists(folder.location):
        raise ShardmillError(
            f"{shown(location)}: only a file's name may be a pattern. Give each folder as a source"
        )

    def matches(name: str) -> bool:
        return fnmatch.fnmatchcase(name, pattern)

    found = _by_manifest(folder, lazily) or _in_folder(folder, dtype, matches)
    shards = [shard for shard in found.shards if matches(shard.name)] if found else []
    if not shards:
        raise ShardmillError(f"{shown(location)}: no such file or folder, and no shard matches it")
    gap = _first_gap([shard.name for shard in shards])
    if all(shard.split == "val" for shard in shards):  # as a single file does
        shards = [replace(shard, split="train") for shard in shards]
    return ShardSet(location, folder, shards, gap, is_pattern=True)


def _is_only_a_prefix(path: str) -> bool:
    """Megatron makes a folder of a pair's prefix, for its cache of index maps."""
    return os.listdir(path) == ["cache"] if os.path.isdir(path) else not os.path.exists(path)


def _parse_dtype(dtype: str | np.dtype) -> np.dtype:
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (np.uint16, np.uint32):
            return np.dtype(dtype)
    raise ShardmillError(f"the dtype of shards is uint16 or uint32, not {dtype!r}")


def _single_shard(folder: Folder, name: str, dtype: np.dtype | None) -> Shard:
    if foreign.is_index_map(name):
        raise ShardmillError(
            f"{shown(folder.path(name))} is an index map of Megatron or GPT-NeoX, which holds an "
            "order of samples and no tokens. Name the .bin file, or its folder"
        )
    names = (name, *side_file_names(name))
    files = {found: stat for found in names if (stat := folder.stat(found))}
    if manifest := read_manifest(folder):
        for record in records_of(manifest, folder):
            if record.entry.file == name:
                return replace(_recorded_shard(folder, record, files[name]), split="train")
    shard = _with_own_manifest(folder, name, files[name])
    return shard or detect_shard(folder, name, files, dtype)


def _with_own_manifest(folder: Folder, name: str, stat: Stat) -> Shard | None:
    meta_dir = folder / f"{name}{META_DIR_SUFFIX}"
    if manifest := read_manifest(meta_dir):
        record = next(records_of(manifest, meta_dir))
        return replace(_recorded_shard(folder, record, stat), name=name)
    refuse_unfinished(meta_dir)
    return None


def _recorded_shard(folder: Folder, record: ShardRecord, stat: Stat | None) -> Shard:
    entry, manifest = record.entry, record.manifest
    path = shown(folder.path(entry.file))
    if manifest.shard_format not in FORMATS:
        raise ShardmillError(
            f"{shown(record.meta_dir.path(MANIFEST_FILE))} was written by a newer shardmill, by "
            "its shard_format: upgrade to read it"
        )
    if stat is None:
        raise ShardmillError(f"{path} is missing: the manifest lists it. Copy or make it again")
    check_length(path, stat.size, entry.bytes, "the manifest", "bytes")
    dtype = np.dtype(manifest.dtype)
    offset = entry.bytes - entry.tokens * dtype.itemsize
    layout = (manifest.shard_format, dtype, entry.tokens, offset, entry.split)
    return Shard(entry.file, stat, *layout, index=record, record=record)


def _in_folder(
    folder: Folder, dtype: np.dtype | None, is_wanted: Callable[[str], bool] | None = None
) -> ShardSet | None:
    files, subfolders = folder.listing()
    if MANIFEST_FILE in files and (manifest := read_manifest(folder)):
        records = [
            r for r in records_of(manifest, folder) if not is_wanted or is_wanted(r.entry.file)
        ]
        shards = [_recorded_shard(folder, r, files.get(r.entry.file)) for r in records]
        return ShardSet(folder.location, folder, shards)
    if subfolders:
        refuse_unfinished(folder)
    meta_dirs = [name for name in subfolders if name.endswith(META_DIR_SUFFIX)]
    with_meta_dir = {name.removesuffix(META_DIR_SUFFIX) for name in meta_dirs}
    for name in with_meta_dir.difference(files, [""]):
        refuse_unfinished(folder / f"{name}{META_DIR_SUFFIX}")

    wanted = list(filter(is_wanted, files))
    ours = {
        name: _with_own_manifest(folder, name, files[name]) for name in with_meta_dir & {*wanted}
    }
    mask_files = {mask for name in files if not ours.get(name) for mask in masks.mask_names(name)}
    theirs = [
        name
        for name in wanted
        if not ours.get(name) and name not in mask_files and _holds_tokens(folder, name, files)
    ]
    foreign.refuse_side_arrays(folder, theirs)
    names = sorted([*theirs, *filter(ours.get, ours)], key=_natural_order)
    detected = folder.each(lambda n: ours.get(n) or detect_shard(folder, n, files, dtype), names)
    shards = [replace(shard, split=split_by_name(shard.name)) for shard in detected]
    if not shards:
        return None
    if not is_wanted:
        _report_unused(folder, [*files, *(f"{name}/" for name in subfolders)], shards)
    found = _as_one_stream(folder, shards)
    _check_side_files(found)
    if found.format == "litdata" and not is_wanted:
        return replace(found, gap=litdata.first_missing(folder, files))
    return found


def _check_side_files(found: ShardSet) -> None:
    """An index or a mask serves only if every shard has one."""
    shards = found.shards
    unmasked = [shard.name for shard in shards if not shard.mask_file]
    if masked := [shard for shard in shards if shard.mask_file and unmasked]:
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
    for name in os.listdir(folder.location) if os.path.isdir(folder.location) else ():
        if name.lower().endswith(SHARD_ENDINGS) and not os.path.exists(folder.path(name)):
            raise ShardmillError(f"{shown(folder.path(name))} is a link to a file that is gone")
    used: set[str] = set()
    for shard in shards:
        used.update([shard.name, f"{shard.name}{META_DIR_SUFFIX}/"], shard.side_files)
        used.update(companion_names(shard.name), companion_names(shard.mask_file or shard.name))
    if rest := sorted(name for name in names if name not in used and not name.startswith(".")):
        listed = ", ".join(rest[:_NAMES_SHOWN]) + ", ..." * (len(rest) > _NAMES_SHOWN)
        say_once(f"{shown(folder.location)}: passed over {listed}")


def _as_one_stream(folder: Folder, shards: list[Shard]) -> ShardSet:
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
    series = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], match[3]].append(int(match[2]))
    for (prefix, suffix), numbers in series.items():
        # Train goes on from val, and is numbered from 0, from 1, or from where val ends.
        val = series.get((prefix.removesuffix("train_") + "val_", suffix))
        if val and prefix.endswith("train_") and numbers[0] > val[-1] + 1:
            numbers = [val[-1], *numbers]
        for before, after in itertools.pairwise(numbers):
            if after > before + 1:
                return f"{prefix}{before + 1:06}{suffix}"
    return None


def _in_subfolder(folder: Folder, dtype: np.dtype | None, descend: bool) -> ShardSet:
    path, (files, names) = shown(folder.location), folder.listing()
    if not files and not names and not os.path.isdir(folder.location):
        raise ShardmillError(f"{path}: no such file or folder")
    names = [name for name in names if not name.startswith(".")]
    if not (descend and os.path.isdir(folder.location)) and (
        ours := [name for name in names if (folder / name).stat(MANIFEST_FILE)]
    ):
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
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
