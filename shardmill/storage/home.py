"""The folder for what shardmill works out once on a machine, and keeps."""

import contextlib
import os
import tempfile
from functools import cache
from pathlib import Path


def cache_home() -> Path:
    """Return the folder for all that shardmill caches on this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardmill"
    return Path(os.environ.get("SHARDMILL_CACHE") or default)


def writable_cache(name: str) -> Path:
    """Return a folder of the cache, or a temporary one if the cache cannot be written."""
    folder = cache_home() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.path.isdir(folder) and os.access(folder, os.W_OK):
        return folder
    return Path(_temporary_root().name)


@cache
def _temporary_root() -> tempfile.TemporaryDirectory:
    """Stands in for a cache that cannot be written, until the process ends."""
    return tempfile.TemporaryDirectory(prefix="shardmill-")
