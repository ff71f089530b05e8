"""The interface of every store, and the retrying and resuming that all remote stores share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from time import monotonic
from typing import BinaryIO, TypeVar

from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile, wrong_length_error
from shardmill.storage.stores.retries import GaveUp, Retries, StatusError, TransientError
from shardmill.urls import without_secrets

T = TypeVar("T")
Listing = tuple[dict[str, InputFile], list[str]]  # the files by name, and the subfolders

_SMALLEST_REQUEST = 1 << 10
_FIRST_REQUEST = 1 << 18
_LARGEST_REQUEST = 64 << 20
_OVERRUN = 1 << 15  # fetched past `likely_stop`, since a range's last line usually ends after it
_CLEANUP_SECONDS = 5  # after giving up on an output, requests to it fail at once for this long


class Denied(ShardmillError):
    """Access is denied. Some stores also answer this way for a file that does not exist."""


class Store(ABC):
    """Reads and writes files by their address: an absolute path, or a URL with all its secrets.

    A read returns its whole range. It is shorter only if the file ends first.
    """

    can_list = True
    can_write = True

    def join(self, address: str, name: str) -> str:
        return f"{address.removesuffix('/')}/{name}"

    @abstractmethod
    def describe(self, address: str) -> InputFile | None:
        """Return the present version of a file, or None if there is no such file."""

    @abstractmethod
    def list_folder(self, address: str) -> Listing:
        """List a folder. One that does not exist is empty."""

    @abstractmethod
    def stream(
        self, file: InputFile, start: int, stop: int | None, likely_stop: int | None = None
    ) -> Generator[bytes, None, None]:
        """Yield a range of this version of a file. `likely_stop` is a hint for sizing requests."""

    def serves_ranges(self, file: InputFile) -> bool:
        """Whether a range can be read without reading all that comes before it."""
        return True

    # The methods below are for outputs. The web and the Hub are read-only, and do not have them.

    def read(self, address: str, start: int, stop: int | None) -> bytes:
        """Return a range of whatever is there now, or raise FileNotFoundError."""
        raise read_only_error(address)

    def create(self, address: str, drafts: str | None) -> AbstractContextManager[BinaryIO]:
        """Open a file that gets its name only once it is complete and durable."""
        raise read_only_error(address)

    def create_scratch(self, address: str) -> AbstractContextManager[BinaryIO]:
        """Open a file that a crash may leave partial, so its reader must check it."""
        return self.create(address, None)

    def create_exclusively(self, address: str, data: bytes) -> None:
        """Write a new file, or raise FileExistsError. A store that cannot tell overwrites it."""
        raise read_only_error(address)

    def move(self, address: str, target: str) -> None:
        """Move a file within the store, atomically replacing any file at `target`."""
        raise read_only_error(address)

    def remove(self, address: str) -> None:
        """Remove a file, if it exists."""
        raise read_only_error(address)

    def remove_tree(self, address: str) -> None:
        raise read_only_error(address)

    def remove_if_empty(self, address: str) -> None:  # noqa: B027
        """Remove an empty folder. An object store has none, so by default this does nothing."""


class RemoteStore(Store):
    """A store behind a network. This is the only class that applies the retry policy.

    A subclass makes single attempts, and raises TransientError for whatever a retry may cure.
    `fetch` must never raise OSError, which a reader would take for a damaged file.
    """

    def __init__(self, is_output: bool = False) -> None:
        self._is_output, self._has_answered = is_output, False
        self._gave_up = (-math.inf, "")  # when, and with what message

    @abstractmethod
    def find(self, address: str) -> list[InputFile]:
        """Return one file, those that match a glob, or those of a folder, sorted by path."""

    @abstractmethod
    def fetch(self, file: InputFile, start: int, stop: int) -> Iterator[bytes]:
        """Make one attempt at a range. It may end before `stop`, or go on to the file's end."""

    def pinned(self, url: str) -> str:
        """Return an address that stays at the present version, if the store has such addresses."""
        return url

    def ask(self, address: str, attempt: Callable[[], T], is_lookup: bool = False) -> T:
        """Return what `attempt` gives, retrying it through an outage.

        If the store has never answered, a look-up gives up early on a host that it cannot reach.
        Just after giving up on an output, every request fails at once. Otherwise each request of
        the job's clean-up would wait another minute.
        """
        when, message = self._gave_up
        if self._is_output and 0 <= monotonic() - when < _CLEANUP_SECONDS:
            raise GaveUp(message)
        is_first_contact = is_lookup and not self._has_answered
        retries = Retries(without_secrets(address), is_first_contact)
        try:
            while True:
                try:
                    answer = attempt()
                except TransientError as failure:
                    retries.wait_after(failure)
                else:
                    self._has_answered = True
                    return answer
        except GaveUp as error:
            self._gave_up = monotonic(), str(error)
            raise

    def stream(
        self, file: InputFile, start: int, stop: int | None, likely_stop: int | None = None
    ) -> Generator[bytes, None, None]:
        """Yield a range, and resume from the last byte received after a failure.

        Most readers find out where to stop only as they read. So requests reach to `likely_stop`,
        and past it they start small and double, which fetches little in vain. With neither stop,
        a reader that gets past the first small request is taken to want the rest of the file.
        """
        size = file.size or math.inf
        end = size if stop is None else min(stop, size)
        goal = stop or (likely_stop + _OVERRUN if likely_stop else start)
        retries, largest = Retries(file.path), _LARGEST_REQUEST
        while start < end:
            before = start
            length = min(max(abs(goal - start), _FIRST_REQUEST), largest)
            until = int(min(start + length, end))
            try:
                for chunk in self.fetch(file, start, until):
                    if start + len(chunk) > size:
                        raise wrong_length_error(file.path)
                    wanted = chunk[: int(min(end - start, len(chunk)))]
                    start += len(wanted)
                    yield wanted
                    retries.note_progress()
                    if len(wanted) < len(chunk):
                        return
                if not file.size:
                    return
                if start == before:
                    raise TransientError("the server sent nothing")
                largest = min(2 * largest, _LARGEST_REQUEST)
                if not stop and not likely_stop:
                    goal = file.size
            except TransientError as failure:
                # A connection reset discards buffered data, so try a smaller request next.
                if not isinstance(failure, StatusError):
                    largest = max((until - before) // 8, _SMALLEST_REQUEST)
                retries.wait_after(failure)


def read_only_error(address: str) -> ShardmillError:
    return ShardmillError(f"{without_secrets(address)}: shards are written to a disk or to s3://")
