"""`InputFile`, which is one version of a file, and the errors for when a store cannot give it."""

import posixpath
import re
from dataclasses import InitVar, dataclass

from shardmill.errors import ShardmillError
from shardmill.urls import is_url, is_web_url


@dataclass(frozen=True)
class InputFile:
    """One version of a file, described in a way that is safe to show and to store.

    A URL with a password or a signed query is kept in `address`. That is not a field, so it reaches
    workers by pickle but stays out of `asdict`, `repr` and comparisons.
    """

    path: str  # an absolute path, or a URL without its secrets
    size: int  # in bytes; 0 if the server does not say
    version: str  # changes when the file does: a modification time, an ETag or a content hash
    private_url: InitVar[str | None] = None

    def __post_init__(self, private_url: str | None) -> None:
        self.__dict__["_address"] = private_url or self.path

    @property
    def address(self) -> str:
        return self.__dict__["_address"]

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def is_on_hub(self) -> bool:
        return self.path.startswith("hf:")

    @property
    def is_on_web(self) -> bool:
        return self.is_on_hub or is_web_url(self.path)


def changed_error(file: InputFile) -> ShardmillError:
    return ShardmillError(f"{file.path} changed while it was in use. Start again once it is final")


def wrong_length_error(path: str) -> ShardmillError:
    return ShardmillError(
        f"{path}: its store sends more bytes than it lists, as one does that decodes a file with "
        "a Content-Encoding. Store it without that header, or copy it to a disk"
    )


def encoding_error(path: str, encoding: str) -> ShardmillError:
    return ShardmillError(
        f"{path} has Content-Encoding: {encoding}, so it cannot be read in ranges. "
        "Store it without that header, or copy it to a disk"
    )


def check_encoding(path: str, encoding: str) -> None:
    """Refuse a Content-Encoding that the readers cannot detect from the bytes. They detect gzip."""
    if found := re.search(r"\b(br|deflate|compress)\b", encoding.lower()):
        raise encoding_error(path, found[0])


def strong_etag(etag: str) -> str:
    """Normalize an ETag. Proxies add the weak prefix W/, and some listings drop the quotes."""
    bare = etag.removeprefix("W/").strip('"')
    return f'"{bare}"' if bare else ""


def glob_root(pattern: str) -> str:
    """Return the deepest folder of a glob pattern that has no wildcard."""
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])
