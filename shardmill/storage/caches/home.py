"""Says where shardmill keeps what it computes once for each machine.

Where that folder cannot be written, as in a read-only home, a temporary one takes its place. The
caches of libraries move into ours in the same way.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

_TEMPORARY_CACHE_VARIABLE = "SHARDMILL_TEMPORARY_CACHE"


def cache_home() -> Path:
    """Return the folder for all that shardmill caches on this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardmill")
    return Path(os.path.expanduser(os.environ.get("SHARDMILL_CACHE") or default))


def writable_cache(name: str) -> Path:
    """Return a folder of the cache, or a temporary one if the cache cannot be written."""
    if _is_writable(folder := cache_home() / name):
        return folder
    _temporary_cache().mkdir(mode=0o700, exist_ok=True)
    folder = _temporary_cache() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def worker_env() -> dict[str, str]:
    """Return the environment that makes a worker share this process's temporary cache.

    Workers are ended by a kill, so they could not remove temporary caches of their own.
    """
    try:
        return {_TEMPORARY_CACHE_VARIABLE: str(_temporary_cache())}
    except FileNotFoundError:  # the machine has no temporary folder, and most jobs need none
        return {}


def library_cache(name: str, usual: str | os.PathLike[str]) -> str:
    """Return a library's `usual` folder if it can be written, and else one in our cache."""
    return os.fspath(usual if _is_writable(Path(usual)) else writable_cache(name))


def hub_cache(repo: str = "", file: str = "") -> str:
    """Return the cache folder for Hub downloads. A read-only one is used if it has `file`."""
    from huggingface_hub import constants, try_to_load_from_cache

    if file and try_to_load_from_cache(repo, file):
        return constants.HF_HUB_CACHE
    return library_cache("hub", constants.HF_HUB_CACHE)


def move_hub_home() -> None:
    """Point the Hub's libraries elsewhere if they cannot write their logs or read their token."""
    from huggingface_hub import constants

    if (logs := library_cache("xet", constants.HF_XET_CACHE)) != constants.HF_XET_CACHE:
        os.environ["HF_XET_CACHE"] = logs
    try:
        os.stat(constants.HF_TOKEN_PATH)
    except FileNotFoundError:
        pass
    except OSError:
        os.environ["HF_TOKEN_PATH"] = constants.HF_TOKEN_PATH = os.devnull


def _is_writable(folder: Path) -> bool:
    if folder.parts[:1] == ("~",):  # this user has no home
        return False
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


@cache
def _temporary_cache() -> Path:
    """Return the temporary cache's path. It is created on first use, and removed at exit."""
    if inherited := os.environ.get(_TEMPORARY_CACHE_VARIABLE):
        return Path(inherited)
    folder = Path(tempfile.gettempdir(), f"shardmill-{os.urandom(8).hex()}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
