"""What Loader and TextLoader share: iteration, prefetch, and a state that keeps step with both."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

from shardmill.io.prefetch import Prefetcher
from shardmill.loader.batch import Batch
from shardmill.loader.plan import Place, Plan, Shape, mixed_plans, read_batches, whole_number
from shardmill.loader.source import Source
from shardmill.loader.state import dump_state, parse_state


class Resumable:
    """An iterable of batches that knows the place of the last one that it handed out.

    The place travels through the prefetcher with its batch, so batches made ahead never count.
    """

    _KIND: ClassVar[str]  # names the format of its state

    def __init__(
        self,
        sources: Sequence[Source],
        shape: Shape,
        settings: Mapping[str, Any],
        epochs: int | None,
        prefetch: int,
        pin_memory: bool,
        position: bool,
        steps_hinted: int = 0,
    ) -> None:
        """`settings` are those that must not change between saving a state and loading it."""
        self._sources, self._shape, self._settings = sources, shape, settings
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        self._depth = whole_number("prefetch", prefetch, 0)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._position, self._steps_hinted = position, steps_hinted
        self._start = Place(0, tuple(source.start for source in sources), (0,) * len(sources))
        self._place, self._ran_out = self._start, False
        self._feed: Prefetcher[tuple[Batch, Place]] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Carry on after the last batch handed out. A loader that ran out starts over."""
        if self._ran_out:
            self._move_to(self._start)
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        if self._feed is None or self._feed.was_forked:
            self._feed = Prefetcher(self._batches(), self._depth)
        try:
            batch, self._place = next(self._feed)
        except BaseException as error:
            # After a failure the next call starts afresh at the same place, and skips nothing.
            self._ran_out = isinstance(error, StopIteration)
            self.close()
            raise
        return batch

    def skip(self, steps: int) -> None:
        """Move on by `steps` batches without making them."""
        self.close()
        place = self._place
        for _, after in itertools.islice(self._plans(place), whole_number("steps", steps, 0)):
            place = after
        self._move_to(place)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as small JSON."""
        return dump_state(self._KIND, self._settings, self._sources, self._place)

    def load_state_dict(self, state: Any) -> None:
        """Carry on from a saved place. The batch size and the weights may have changed."""
        self._move_to(parse_state(state, self._KIND, self._settings, self._sources))

    def close(self) -> None:
        """End the background thread and drop what it made. The loader keeps its place."""
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another process, has the place and makes a thread of its own."""
        return self.__dict__ | {"_feed": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plans(self, place: Place) -> Iterator[tuple[Plan, Place]]:
        return mixed_plans(self._sources, place, self._shape, self._epochs)

    def _batches(self) -> Iterator[tuple[Batch, Place]]:
        # No reference back to self, so that dropping the loader ends its thread at once.
        plans = self._plans(self._place)
        batches = read_batches(self._sources, plans, self._shape, self._steps_hinted)
        if self._position:
            batches = _with_position(batches)
        return _pinned(batches, torch.cuda.current_device()) if self._pin_memory else batches

    def _move_to(self, place: Place) -> None:
        self.close()
        self._place, self._ran_out = place, False


def _with_position(batches: Iterator[tuple[Batch, Place]]) -> Iterator[tuple[Batch, Place]]:
    for batch, place in batches:
        _ = batch.position  # it is kept once made
        yield batch, place


def _pinned(batches: Iterator[tuple[Batch, Place]], device: int) -> Iterator[tuple[Batch, Place]]:
    for batch, place in batches:
        # A new thread starts on GPU 0, where pinning would make a context for every rank.
        with torch.cuda.device(device):
            batch.pin_memory()
        yield batch, place
