"""The interface of every store, and the retrying and resuming that the remote ones share."""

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
_OVERRUN = 1 << 15  # a range's last line ends past its stop, and this usually spares a request
_TIDYING_SECONDS = 5


class Denied(ShardmillError):
    """Access is denied, which is also how some stores hide that a file is absent."""


class Store(ABC):
    """Files by their address, which is an absolute path or a URL with all its secrets.

    A range is read whole. It is shorter than was asked for only if the file ends there.
    """

    can_list = True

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
        """Return whether a range can be read without all that stands before it."""
        return True

    # The rest serves outputs, so the web and the Hub go without.

    def read(self, address: str, start: int, stop: int | None) -> bytes:
        """Return a range of whatever is there now, or raise FileNotFoundError."""
        raise read_only_error(address)

    def create(self, address: str, drafts: str | None) -> AbstractContextManager[BinaryIO]:
        """Open a file that gets its name only once it is complete and durable."""
        raise read_only_error(address)

    def create_scratch(self, address: str) -> AbstractContextManager[BinaryIO]:
        """Open a file that may be left partial, for a reader who checks it."""
        return self.create(address, None)

    def create_exclusively(self, address: str, data: bytes) -> None:
        """Write a file, or raise FileExistsError. A store that cannot tell overwrites it."""
        raise read_only_error(address)

    def move(self, address: str, target: str) -> None:
        """Move a file within the store, where it replaces any other at one stroke."""
        raise read_only_error(address)

    def remove(self, address: str) -> None:
        """Remove a file, if it exists."""
        raise read_only_error(address)

    def remove_tree(self, address: str) -> None:
        raise read_only_error(address)

    def remove_if_empty(self, address: str) -> None:  # noqa: B027
        """Remove an empty folder. In an object store, a prefix goes with its last object."""


class RemoteStore(Store):
    """A store behind a network. This class is the only one that applies the retry policy.

    A subclass makes single attempts, which raise TransientError for whatever a retry may cure.
    No OSError may come out of `fetch`, since a reader would take it for damage.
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

    def ask(self, address: str, attempt: Callable[[], T], is_lookup: bool = False) -> T:
        """Return what `attempt` gives, retrying it through an outage.

        A first look-up gives up early on a host that it cannot reach. Once an output has been given
        up on, the job's tidying fails at once, or each of its steps would wait another minute.
        """
        when, message = self._gave_up
        if self._is_output and 0 <= monotonic() - when < _TIDYING_SECONDS:
            raise GaveUp(message)
        retries = Retries(without_secrets(address), is_lookup and not self._has_answered)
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
        """Yield a range, carrying on from the last byte after a failure.

        Most readers find out where to stop only as they read. So requests reach to `likely_stop`,
        and from there on begin small and double, and little is fetched in vain. With neither stop,
        a reader that gets past the first small request is taken to want the rest.
        """
        size = file.size or math.inf
        end = size if stop is None else min(stop, size)
        goal = stop or (likely_stop + _OVERRUN if likely_stop else start)
        retries, largest = Retries(file.path), _LARGEST_REQUEST
        while start < end:
            before = start
            until = int(min(start + min(max(abs(goal - start), _FIRST_REQUEST), largest), end))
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
                goal = goal if stop or likely_stop else file.size
            except TransientError as failure:
                # A reset discards what was buffered, so only a smaller request may get through.
                if not isinstance(failure, StatusError):
                    largest = max((until - before) // 8, _SMALLEST_REQUEST)
                retries.wait_after(failure)


def read_only_error(address: str) -> ShardmillError:
    return ShardmillError(f"{without_secrets(address)}: shards are written to a disk or to s3://")
