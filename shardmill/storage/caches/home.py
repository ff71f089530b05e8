"""The folder for what shardmill works out once on a machine, and keeps.

It also takes the caches of libraries where theirs cannot be written, as in a read-only home.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

_STAND_IN = "SHARDMILL_TEMPORARY_CACHE"


def cache_home() -> Path:
    """Return the folder for all that shardmill caches on this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardmill")
    return Path(os.path.expanduser(os.environ.get("SHARDMILL_CACHE") or default))


def writable_cache(name: str) -> Path:
    """Return a folder of the cache, or a temporary one if the cache cannot be written."""
    if _is_writable(folder := cache_home() / name):
        return folder
    _stand_in().mkdir(mode=0o700, exist_ok=True)
    (folder := _stand_in() / name).mkdir(parents=True, exist_ok=True)
    return folder


def worker_env() -> dict[str, str]:
    """Have a worker share this process's temporary cache. It is killed, so could remove none."""
    try:
        return {_STAND_IN: str(_stand_in())}
    except FileNotFoundError:  # there is no folder for temporary files, which few jobs need
        return {}


def library_cache(name: str, usual: str | os.PathLike[str]) -> str:
    """Return a library's `usual` folder if it can be written, and else one in our cache."""
    return os.fspath(usual if _is_writable(Path(usual)) else writable_cache(name))


def hub_cache(repo: str = "", file: str = "") -> str:
    """Return the folder for the Hub's files. A read-only one still serves a `file` that it has."""
    from huggingface_hub import constants, try_to_load_from_cache

    if file and try_to_load_from_cache(repo, file):
        return constants.HF_HUB_CACHE
    return library_cache("hub", constants.HF_HUB_CACHE)


def move_hub_home() -> None:
    """Move the Hub's token and download logs, where its libraries could not get at them."""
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
def _stand_in() -> Path:
    """Name the temporary cache. It is made on first use, and goes when this process ends."""
    if inherited := os.environ.get(_STAND_IN):
        return Path(inherited)
    folder = Path(tempfile.gettempdir(), f"shardmill-{os.urandom(8).hex()}")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
