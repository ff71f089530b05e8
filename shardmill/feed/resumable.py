"""What Loader and TextLoader share: iteration, prefetch, and a state that keeps step with both."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import torch

from shardmill.errors import ShardmillError
from shardmill.feed.batch import Batch
from shardmill.feed.prefetch import Prefetcher

Place = TypeVar("Place")

STATE_VERSION = 1


def whole_number(name: str, value: Any, least: int) -> int:
    """An argument as a Python int, which JSON can hold where NumPy's cannot."""
    if not hasattr(value, "__index__") or value < least:
        raise ShardmillError(f"{name} is {value!r}: give a whole number, {least} or more")
    return operator.index(value)


class Shape:
    """The size of a step, and which rows of it are one rank's."""

    def __init__(self, seq_len: int, batch_size: int, rank: int, world_size: int) -> None:
        self.seq_len = whole_number("seq_len", seq_len, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.rank = whole_number("rank", rank, 0)
        self.world_size = whole_number("world_size", world_size, 1)
        if rank >= world_size:
            raise ShardmillError(f"rank {rank} must be below world_size, which is {world_size}")
        if batch_size < world_size:
            raise ShardmillError(
                f"batch_size {batch_size} leaves some of {world_size} ranks without a row. "
                f"It counts the rows of all ranks: make it at least {world_size}"
            )
        self.own = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)
        self.rows = self.own.stop - self.own.start


class Resumable(ABC, Generic[Place]):
    """An iterable of batches that knows the place of the last one that it handed out.

    The place travels through the prefetcher with its batch, so batches made ahead never count.
    """

    def __init__(self, start: Place, prefetch: int, pin_memory: bool) -> None:
        self._start = self._place = start
        self._depth = whole_number("prefetch", prefetch, 0)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._feed: Prefetcher[tuple[Batch, Place]] | None = None
        self._ran_out = False

    @abstractmethod
    def _batches(self, place: Place) -> Iterator[tuple[Batch, Place]]:
        """Each batch from `place` on, with the place after it."""

    def __iter__(self) -> Iterator[Batch]:
        """Carry on after the last batch handed out. A loader that ran out starts over."""
        if self._ran_out:
            self._move_to(self._start)
        try:
            while (batch := next(self, None)) is not None:
                yield batch
        finally:
            if self._feed is not None:
                self._feed.pause()

    def __next__(self) -> Batch:
        if self._feed is None:
            batches = self._batches(self._place)
            if self._pin_memory:
                batches = _pinned(batches, torch.cuda.current_device())
            self._feed = Prefetcher(batches, self._depth)
        try:
            batch, self._place = next(self._feed)
        except BaseException as error:
            # After a failure the next call starts afresh at the same place, and skips nothing.
            self._ran_out = isinstance(error, StopIteration)
            self.close()
            raise
        return batch

    def close(self) -> None:
        """End the background thread and drop what it made. The loader keeps its place."""
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.pause()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _move_to(self, place: Place) -> None:
        self.close()
        self._place, self._ran_out = place, False


def _pinned(batches: Iterator[tuple[Batch, Place]], device: int) -> Iterator[tuple[Batch, Place]]:
    for batch, place in batches:
        # A new thread starts on GPU 0, where pinning would make a context for every rank.
        with torch.cuda.device(device):
            batch.pin_memory()
        yield batch, place


def state_header(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"kind": kind, "version": STATE_VERSION, "settings": dict(settings)}


def check_state(state: Any, kind: str, settings: Mapping[str, Any]) -> None:
    """Refuse a state from another kind of loader, a later release or other settings."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ShardmillError(f"this is not the state of a {kind}: pass what its state_dict() gave")
    if state["version"] > STATE_VERSION:
        raise ShardmillError(
            f"the loader state has version {state['version']}, and this release reads up to "
            f"{STATE_VERSION}: upgrade shardmill"
        )
    for name, value in settings.items():
        if (saved := state["settings"][name]) != value:
            raise ShardmillError(
                f"the loader state was saved with {name}={saved!r}, not {value!r}: "
                f"use {saved!r}, or start afresh without the state"
            )


@contextmanager
def reading_state() -> Iterator[None]:
    """Turn a missing or mistyped field into a message."""
    try:
        yield
    except ShardmillError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ShardmillError(
            f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
        ) from error
