"""What a job that stopped at --max-tokens never reached."""

import posixpath
from collections.abc import Sequence

from shardmill.console import byte_size, plural
from shardmill.errors import named
from shardmill.jobs.tasks import STOPPED_IN
from shardmill.shards.manifest.manifest import Manifest
from shardmill.storage.folder import shown

_PLACES_NAMED = 8


def unread_lines(manifest: Manifest) -> list[str]:
    """For the summary. Empty if the job read all of its input."""
    if not (reached := manifest.counts.get(STOPPED_IN)):
        return []
    paths = [entry["path"] for entry in manifest.inputs]
    sizes = [entry["size"] for entry in manifest.inputs]
    line = f"{named('max_tokens')} was reached in {shown(paths[reached - 1])}"
    if not (total := sum(sizes)):
        return [f"{line}, and the rest was never read"]
    unread = max(total - manifest.counts["input_bytes"], sum(sizes[reached:]))
    lines = [f"{line}: about {unread / total:.0%} of the input ({byte_size(unread)}) is left out"]
    if places := _places(paths[:reached], paths[reached:]):
        more = f" and {len(places) - _PLACES_NAMED:,} more" * (len(places) > _PLACES_NAMED)
        files = f"{len(paths) - reached:,} of {plural(len(paths), 'file')}"
        lines.append(f"never reached {files}: {', '.join(places[:_PLACES_NAMED])}{more}")
    return lines


def _places(read: Sequence[str], unread: Sequence[str]) -> list[str]:
    """The unread files, with a folder for all of its own where none of them was read."""
    begun = {folder for path in read for folder in _folders(path)}
    groups: dict[str, list[str]] = {}
    for path in unread:
        top = next((folder for folder in _folders(path) if folder not in begun), path)
        groups.setdefault(top, []).append(path)
    places = [
        top if top == paths[0] else posixpath.commonprefix(paths).rpartition("/")[0] + "/"
        for top, paths in groups.items()
    ]
    return [shown(place) for place in sorted(places, key=lambda place: not place.endswith("/"))]


def _folders(path: str) -> list[str]:
    return [path[: at + 1] for at, character in enumerate(path) if character == "/"]
