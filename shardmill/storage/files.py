"""One version of a file, and the ways in which a store may fail to give that version."""

import posixpath
import re
from dataclasses import InitVar, dataclass

from shardmill.errors import ShardmillError
from shardmill.urls import is_url, is_web_url


@dataclass(frozen=True)
class InputFile:
    """A file to read, described in a way that is safe to show and to store.

    A URL with a password or a signed query is kept in `address`, which is not a field: it
    reaches workers by pickle, but stays out of `asdict`, `repr` and comparisons.
    """

    path: str  # absolute, or a URL
    size: int  # 0 also when a server does not tell
    version: str  # whatever shows a change: modification time, ETag or content hash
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
    """Refuse bytes in an encoding that the readers would not recognise, as they do gzip."""
    if found := re.search(r"\b(br|deflate|compress)\b", encoding.lower()):
        raise encoding_error(path, found[0])


def strong_etag(etag: str) -> str:
    """Return an ETag in one form. Proxies make it weak, and some listings drop its quotes."""
    bare = etag.removeprefix("W/").strip('"')
    return f'"{bare}"' if bare else ""


def glob_root(pattern: str) -> str:
    """The folder in which a glob begins."""
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])
