"""What `Loader` and `TextLoader` share: iteration, prefetch, and a state in step with both."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

from shardmill.io.prefetch import Prefetcher
from shardmill.loader.batch import Batch
from shardmill.loader.mixing import BatchPlan, LoaderState, RowSource, plan_batches
from shardmill.loader.reading import Batches, BatchShape, check_int, local_plans, read_batches
from shardmill.loader.state import dump_state, parse_state


class BaseLoader:
    """An iterable of batches that knows its state after the last one that it handed out.

    The state travels through the prefetcher with its batch, so batches made ahead never count.
    """

    _KIND: ClassVar[str]  # names the format of its saved state

    def __init__(
        self,
        sources: Sequence[RowSource],
        shape: BatchShape,
        settings: Mapping[str, Any],
        epochs: int | None,
        prefetch: int,
        pin_memory: bool,
        position: bool,
        read_ahead_steps: int = 0,
    ) -> None:
        """`settings` are those that must not change between saving a state and loading it."""
        self._sources, self._shape, self._settings = sources, shape, settings
        self._epochs = None if epochs is None else check_int("epochs", epochs, 1)
        self._depth = check_int("prefetch", prefetch, 0)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._position, self._read_ahead_steps = position, read_ahead_steps
        self._start = LoaderState(0, tuple(s.start for s in sources), (0,) * len(sources))
        self._state, self._ran_out = self._start, False
        self._prefetcher: Prefetcher[tuple[Batch, LoaderState]] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Carry on after the last batch handed out. A loader that ran out starts over."""
        if self._ran_out:
            self._move_to(self._start)
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        if self._prefetcher is None or self._prefetcher.was_forked:
            self._prefetcher = Prefetcher(self._batches(), self._depth)
        try:
            batch, self._state = next(self._prefetcher)
        except BaseException as error:
            # After a failure the next call starts afresh from the same state, and skips nothing.
            self._ran_out = isinstance(error, StopIteration)
            self.close()
            raise
        return batch

    def skip(self, steps: int) -> None:
        """Move on by `steps` batches without making them."""
        self.close()
        last = deque(itertools.islice(self._plans(), check_int("steps", steps, 0)), maxlen=1)
        self._move_to(last[0].state if last else self._state)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last batch handed out, as small JSON."""
        return dump_state(self._state, self._KIND, self._sources, self._settings)

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        self._move_to(parse_state(state, self._KIND, self._sources, self._settings))

    def close(self) -> None:
        """End the background thread and drop what it made. The loader keeps its state."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another process, has the state and makes a thread of its own."""
        return self.__dict__ | {"_prefetcher": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plans(self) -> Iterator[BatchPlan]:
        size = self._shape.batch_size, self._shape.seq_len
        return plan_batches(self._sources, self._state, *size, self._epochs)

    def _batches(self) -> Batches:
        # No reference back to self, so that dropping the loader ends its thread at once.
        plans = local_plans(self._sources, self._plans(), self._shape, self._read_ahead_steps)
        device = torch.cuda.current_device() if self._pin_memory else None
        return read_batches(self._sources, plans, self._shape, self._position, device)

    def _move_to(self, state: LoaderState) -> None:
        self.close()
        self._state, self._ran_out = state, False
