"""Says in the summary which input a job never read, because it stopped at --max-tokens."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from shardmill.console import byte_size, plural
from shardmill.errors import named
from shardmill.jobs.tasks import STOPPED_IN
from shardmill.shards.manifest.manifest import Manifest
from shardmill.storage.folder import shown

_PLACES_NAMED = 8


def unread_lines(manifest: Manifest) -> list[str]:
    """Return the summary's lines, or none if the job read all of its input."""
    reached = manifest.counts.get(STOPPED_IN)  # how many inputs it began
    if not reached:
        return []
    paths = [entry["path"] for entry in manifest.inputs]
    sizes = [entry["size"] for entry in manifest.inputs]
    line = f"{named('max_tokens')} was reached in {shown(paths[reached - 1])}"
    total = sum(sizes)
    if not total:  # the size is not known
        return [f"{line}, and the rest was never read"]
    unread = max(total - manifest.counts["input_bytes"], sum(sizes[reached:]))
    lines = [f"{line}: about {unread / total:.0%} of the input ({byte_size(unread)}) is left out"]
    if places := _unread_places(paths[:reached], paths[reached:]):
        listed = ", ".join(places[:_PLACES_NAMED])
        if len(places) > _PLACES_NAMED:
            listed += f" and {len(places) - _PLACES_NAMED:,} more"
        files = f"{len(paths) - reached:,} of {plural(len(paths), 'file')}"
        lines.append(f"never reached {files}: {listed}")
    return lines


def _unread_places(read: Sequence[str], unread: Sequence[str]) -> list[str]:
    """Name the folders of which no file was read, and then the other unread files."""
    partly_read = {folder for path in read for folder in _folders_above(path)}
    files, paths_by_folder = [], defaultdict(list)
    for path in unread:
        if untouched := [folder for folder in _folders_above(path) if folder not in partly_read]:
            paths_by_folder[untouched[0]].append(path)
        else:
            files.append(path)
    # Name the deepest folder that holds all of a group's files.
    folders = [_folders_above(posixpath.commonprefix(p))[-1] for p in paths_by_folder.values()]
    return [shown(place) for place in folders + files]


def _folders_above(path: str) -> list[str]:
    """Return ["/", "/a/"] for "/a/b"."""
    return [path[: at + 1] for at, character in enumerate(path) if character == "/"]
