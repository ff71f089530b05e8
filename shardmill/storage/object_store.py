"""S3, and any other store that fsspec knows."""

import glob
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.pool import REQUESTS_AT_ONCE
from shardmill.storage.retries import TransientError, retried
from shardmill.urls import without_secrets

_BLOCK_BYTES = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
# Cloudflare's R2 refuses an upload whose parts differ in size.
_S3_OPTIONS = {"fixed_upload_size": True, "use_listings_cache": False}


@contextmanager
def connect(url: str) -> Iterator[tuple[Any, str]]:
    """The fsspec file system of a URL, and the path within it.

    What fails in the block comes out as an OSError with the file's name, or a ShardmillError.
    """
    import fsspec

    scheme, shown = url.partition("://")[0], without_secrets(url)
    is_s3 = scheme in ("s3", "s3a")
    options: dict[str, Any] = {}
    if is_s3:  # botocore allows ten connections, and a keyword replaces the user's own settings
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = _S3_OPTIONS | {"config_kwargs": {"max_pool_connections": REQUESTS_AT_ONCE} | own}
    try:
        store, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        advice = "pip install 'shardmill[s3]'" if is_s3 else error
        raise ShardmillError(f"{shown} needs a driver: {advice}") from None
    try:
        store.invalidate_cache()
        yield store, path
    except OSError as error:
        error.strerror = error.strerror or str(error)
        error.filename = error.filename or shown
        raise
    except Exception as error:
        if type(error).__name__ == "NoCredentialsError":
            raise ShardmillError(
                f"{shown}: no credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY; for a public bucket, set FSSPEC_S3_ANON=true"
            ) from None
        if type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp")):
            raise TransientError(f"{shown}: {error}") from None
        raise


def version_of(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def list_files(url: str) -> list[InputFile]:
    """One file, those that match a glob, or all below a prefix."""

    def ask() -> list[InputFile]:
        with _reading(url) as (store, path):
            if glob.has_magic(path):
                found = store.glob(path, detail=True)
            elif (info := store.info(path))["type"] == "file":
                found = {path: info}
            else:
                found = store.find(path, detail=True)
        # fsspec leaves the user and host out of the paths of some stores, such as SFTP.
        prefix = url[: url.rindex(path)] if path in url else url.partition("://")[0] + "://"
        return [
            InputFile(without_secrets(prefix + name), info["size"], version_of(info), prefix + name)
            for name, info in sorted(found.items())
            if info["type"] == "file" and not name.endswith("/")  # a console's mark for a folder
        ]

    return retried(ask, without_secrets(url), first_contact=True)


def describe(url: str, first_contact: bool = False) -> InputFile | None:
    def ask() -> InputFile | None:
        with _reading(url) as (store, path), suppress(FileNotFoundError, PermissionError):
            if (info := store.info(path))["type"] == "file":
                return InputFile(without_secrets(url), info["size"], version_of(info), url)
        return None

    return retried(ask, without_secrets(url), first_contact)


def list_folder(url: str) -> tuple[dict[str, InputFile], list[str]]:
    """The files and the subfolders under a prefix."""

    def ask() -> tuple[dict[str, dict[str, Any]], list[str]]:
        with _reading(url) as connection:
            return entries_of(*connection)

    files, subfolders = retried(ask, shown := without_secrets(url), first_contact=True)
    return {
        name: InputFile(f"{shown}/{name}", info["size"], version_of(info), f"{url}/{name}")
        for name, info in files.items()
    }, subfolders


def entries_of(store: Any, path: str) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """What a store says of each file under a prefix, and the subfolders."""
    try:
        entries = store.ls(path, detail=True)
    except FileNotFoundError:
        return {}, []
    inside = [(entry["name"][len(path) + 1 :].rstrip("/"), entry) for entry in entries]
    files = {name: entry for name, entry in inside if name and entry["type"] == "file"}
    return files, sorted(name for name, _ in inside if name and name not in files)


def fetch(file: InputFile, start: int, stop: int) -> Iterator[bytes]:
    stop = min(stop, file.size)
    for offset in range(start, stop, _BLOCK_BYTES):
        with _reading(file.address) as (store, path):
            info = None
            try:
                block, info = _read_range(store, path, offset, min(offset + _BLOCK_BYTES, stop))
            finally:  # asked afterwards, so that no byte of a newer file gets through
                store.invalidate_cache(path)
                info = info or store.info(path)
                if (info["size"], version_of(info)) != (file.size, file.version):
                    raise changed_error(file)
        yield block


def _read_range(store: Any, path: str, start: int, stop: int) -> tuple[bytes, dict | None]:
    """The bytes, and from S3 the size and version that came with them, which spares a request."""
    from fsspec.asyn import sync

    if not hasattr(store, "call_s3"):
        return store.cat_file(path, start=start, end=stop), None

    async def get() -> tuple[bytes, dict]:
        bucket, key, version = store.split_path(path)
        where = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
        wanted = f"bytes={start}-{stop - 1}"
        reply = await store._call_s3("get_object", Range=wanted, **where, **store.req_kw)
        with closing(reply["Body"]) as body:
            size = int(reply["ContentRange"].rpartition("/")[2])
            return await body.read(), {"size": size, "ETag": reply["ETag"]}

    return sync(store.loop, get)


@contextmanager
def _reading(url: str) -> Iterator[tuple[Any, str]]:
    """`connect` for inputs. No OSError comes out, since a reader would take it for damage."""
    shown = without_secrets(url)
    try:
        with connect(url) as connection:
            yield connection
    except (ShardmillError, MemoryError):
        raise
    except FileNotFoundError:
        raise ShardmillError(f"{shown}: no such file, folder or bucket") from None
    except PermissionError as error:
        problem = f"access denied ({error.strerror}). Check the credentials"
        raise ShardmillError(f"{shown}: {problem}") from None
    except Exception as error:  # each store's client has exceptions of its own
        reason = getattr(error, "strerror", None) or str(error)
        raise TransientError(" ".join(reason.split())[:200] or type(error).__name__) from None
