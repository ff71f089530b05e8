"""What `Loader` and `TextLoader` share: iteration, prefetch, and a state in step with both."""

import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch.utils.data import IterableDataset

from shardmill.errors import SettingError
from shardmill.loader import frameworks as callers
from shardmill.loader.batch import Batch
from shardmill.loader.mixing import BatchPlan, LoaderState, RowSource, plan_batches
from shardmill.loader.reading import Batches, BatchShape, check_int, local_plans, read_batches
from shardmill.loader.schedule import MixSchedule
from shardmill.loader.state import dump_state, parse_state
from shardmill.prefetch import Prefetcher


class BaseLoader(IterableDataset[Batch]):
    """An iterable of batches that knows its state after the last one that it handed out.

    The state travels through the prefetcher with its batch, so batches made ahead never count.
    """

    _KIND: ClassVar[str]  # names the format of its saved state

    def __init__(
        self,
        sources: Sequence[RowSource],
        schedule: MixSchedule,
        shape: BatchShape,
        settings: Mapping[str, Any],
        epochs: int | None,
        prefetch: int,
        pin_memory: bool,
        position: bool,
        read_ahead_steps: int = 0,
        step_rows: int | None = None,
        *,
        given_packing: str | None,
    ) -> None:
        """`settings` are those that must not change between saving a state and loading it.

        A state brings its own `continue_conversations`, and its packing unless one was given.
        `step_rows` counts the rows of all ranks, where `shape` has only this one's.
        """
        if schedule.changes and epochs is not None:
            raise SettingError("a mix_schedule goes on for ever, so leave out epochs=")
        self._schedule, self._step_rows = schedule, step_rows or shape.batch_size
        self._sources, self._shape, self._settings = sources, shape, settings
        self._given_packing = given_packing
        self._epochs = None if epochs is None else check_int("epochs", epochs, 1)
        self._depth = check_int("prefetch", prefetch, 0)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._position, self._read_ahead_steps = position, read_ahead_steps
        cursors = tuple(source.start for source in sources)
        self._start = LoaderState(0, cursors, (0,) * len(sources), schedule.shares_at(0), 0)
        self._state, self._ran_out = self._start, False
        self._before_reserve: LoaderState | None = None  # if the last batch is only held in reserve
        self._saves_next_pass = False  # once it has run out
        self._prefetcher: Prefetcher[tuple[Batch, LoaderState]] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Carry on after the last batch handed out. A loader that ran out starts over."""
        if self._ran_out:
            self._move_to(self._start)
        caller = sys._getframe().f_back
        if message := callers.misuse(self, caller):
            return _failing(message)
        if loop := callers.lightning_loop(caller):
            self.join(loop.rank, loop.world_size, "Lightning")
            if not loop.is_training:  # the sanity check and limit_val_batches stop in the middle
                return iter(self.from_start().__next__, None)
            order = repr([self._settings, *(source.fingerprint for source in self._sources)])
            if self.is_endless and not self._state.step and loop.began_earlier(order):
                return _failing(
                    "this Loader would repeat the batches of an earlier epoch, which had the same "
                    "data and seed: keep one Loader and return it from train_dataloader, or give "
                    "each its own seed="
                )
            return self._with_reserve(loop.fetches_ahead)
        # That one starts a new pass after loading such a state, and would find it empty.
        self._saves_next_pass |= callers.is_stateful_dataloader(caller)
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        if self._before_reserve:
            self._move_to(self._before_reserve)
        if self._prefetcher is None or self._prefetcher.was_forked:
            self._check_before_reading()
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
        self._move_to(self._before_reserve or self._state)
        last = deque(itertools.islice(self._plans(), check_int("steps", steps, 0)), maxlen=1)
        self._move_to(last[0].state if last else self._state)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last batch handed out, as small JSON."""
        is_over = self._ran_out and self._saves_next_pass
        state = self._start if is_over else self._before_reserve or self._state
        return dump_state(state, self._KIND, self._sources, self._settings)

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        asked = {**self._settings, "packing": self._given_packing, "continue_conversations": None}
        parsed, settings = parse_state(state, self._KIND, self._sources, asked, self._step_rows)
        if settings != self._settings:
            self._repack(settings)
        if not self._schedule.changes:  # so that a source with no weight now may be left out next
            parsed = parsed.with_shares(self._start.shares, self._shape.seq_len)
        self._move_to(parsed)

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

    # The rest serves the package itself, and may change.

    @property
    def shape(self) -> BatchShape:
        return self._shape

    @property
    def is_endless(self) -> bool:
        return self._epochs is None

    @property
    def packs_conversations_by_default(self) -> bool:
        return self._given_packing is None and self._settings["packing"] == "best-fit"

    @property
    def shares_rows(self) -> bool:
        return self._settings["packing"] != "one-per-row"

    def join(self, rank: int, world_size: int, framework: str) -> None:
        """Read this rank's rows from now on, unless the loader was given a `world_size`."""
        self._shape = self._shape.joined(rank, world_size, framework)
        self.close()  # what it made ahead may have the rows of all ranks
        for source in self._sources:
            source.quiet |= rank != 0

    def continue_conversations(self) -> None:
        """Let a long conversation go on in further rows, where best-fit would give it only one."""
        self._repack({**self._settings, "continue_conversations": True})

    def silence(self) -> None:
        """Do not print what the rows leave out of conversations, because the caller shows that."""
        for source in self._sources:
            source.quiet = True

    def from_start(self) -> Self:
        """A copy before its first batch, for one pass of validation."""
        fresh = copy.copy(self)
        fresh._move_to(self._start)
        return fresh

    def _check_before_reading(self) -> None:
        """Refuse what a framework or a loaded state could have settled, and did not."""

    def _repack(self, settings: Mapping[str, Any]) -> None:
        self.close()
        how = settings["packing"], settings["continue_conversations"]
        self._sources = tuple(source.repacked(*how) for source in self._sources)
        self._settings = settings

    def _with_reserve(self, fetches_ahead: Callable[[], bool]) -> Iterator[Batch]:
        """For a caller that may use each batch only once it has the next."""
        before = self._before_reserve or self._state
        if (batch := next(self, None)) is None:  # it resumes at the end of a pass
            self._move_to(before := self._start)
            batch = next(self, None)
        while batch is not None:
            self._before_reserve = before if fetches_ahead() else None
            yield batch
            self._before_reserve, before = None, self._state
            batch = next(self, None)

    def _plans(self) -> Iterator[BatchPlan]:
        size = self._shape.batch_size, self._shape.seq_len, self._epochs, self._step_rows
        return plan_batches(self._sources, self._schedule, self._state, *size)

    def _batches(self) -> Batches:
        # No reference back to self, so that dropping the loader ends its thread at once.
        plans = local_plans(self._sources, self._plans(), self._shape, self._read_ahead_steps)
        device = torch.cuda.current_device() if self._pin_memory else None
        return read_batches(self._sources, plans, self._shape, self._position, device)

    def _move_to(self, state: LoaderState) -> None:
        self.close()
        self._state, self._ran_out, self._before_reserve = state, False, None


def _failing(message: str) -> Iterator[Batch]:
    """It fails at the first `next`, since Lightning buries an error of `iter` under its own."""
    yield from ()
    raise SettingError(message)
