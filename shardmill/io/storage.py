"""Files on S3, or in any other store that fsspec knows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.files import InputFile, changed_error, without_secrets
from shardmill.io.retries import Transient

_BLOCK_BYTES = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        return fsspec.url_to_fs(url)
    except ImportError as error:
        way_out = "pip install 'shardmill[s3]'" if scheme.startswith("s3") else error
        raise ShardmillError(f"{scheme}:// needs another package: {way_out}") from None
    except ValueError as error:
        raise ShardmillError(f"{without_secrets(url)}: {error}") from None


def describe(url: str, info: dict[str, Any]) -> InputFile:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return InputFile(without_secrets(url), info["size"], version, url)


def fetch(file: InputFile, start: int, stop: int) -> Iterator[bytes]:
    fs, path = filesystem(file.address)
    for offset in range(start, stop, _BLOCK_BYTES):
        with explained(file.path):
            try:
                block = fs.cat_file(path, start=offset, end=min(offset + _BLOCK_BYTES, stop))
            finally:  # asked afterwards, so that no byte of a newer file gets through
                fs.invalidate_cache(path)
                if describe(file.address, fs.info(path)) != file:
                    raise changed_error(file)
        yield block


@contextmanager
def explained(place: str) -> Iterator[None]:
    """Tell failures that may pass from those that will not."""
    try:
        yield
    except (ShardmillError, MemoryError):
        raise
    except FileNotFoundError:
        raise ShardmillError(f"{place}: no such file, folder or bucket") from None
    except PermissionError as error:
        raise ShardmillError(f"{place}: access denied ({error}). Check the credentials") from None
    except Exception as error:  # each store's client has exceptions of its own
        if type(error).__name__ == "NoCredentialsError":
            raise ShardmillError(
                f"{place}: no credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY; for a public bucket, set FSSPEC_S3_ANON=true"
            ) from None
        raise Transient(" ".join(str(error).split())[:200] or type(error).__name__) from None
