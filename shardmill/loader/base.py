"""What `Loader` and `TextLoader` share: iteration, prefetching, saving and resuming."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from shardmill.checks import as_count
from shardmill.errors import SettingError
from shardmill.loader import frameworks
from shardmill.loader.batch import Batch
from shardmill.loader.mixing import BatchPlan, plan_batches
from shardmill.loader.reading import read_batches
from shardmill.loader.rows.source import RowSource
from shardmill.loader.schedule import MixSchedule
from shardmill.loader.settings import BatchShape, RowSettings
from shardmill.loader.state import LoaderState, dump_state, parse_state
from shardmill.prefetch import Prefetcher


class BaseLoader(IterableDataset[Batch]):
    """An iterable of batches that knows its state after the last batch that it handed out.

    Each batch passes through the prefetch thread together with the state that follows it. So the
    batches that were made ahead never count as used.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        schedule: MixSchedule,
        settings: RowSettings,
        shape: BatchShape,
        *,
        global_rows: int,
        given_packing: str | None,
        epochs: int | None,
        prefetch: int,
        read_ahead: int,
        pin_memory: bool,
        position: bool,
    ) -> None:
        """Take the parts that a subclass has built. `Loader` documents the user's arguments.

        `global_rows` counts a batch's rows over all ranks, since for text `shape` has only this
        rank's. If `given_packing` is None, the user chose none, so a loaded state decides.
        """
        if schedule.changes and epochs is not None:
            raise SettingError("a mix_schedule goes on for ever, so leave out epochs=", "epochs")
        self.sources, self._schedule, self._settings = sources, schedule, settings
        self.shape, self._global_rows = shape, global_rows
        self._given_packing = given_packing
        self._epochs = None if epochs is None else as_count("epochs", epochs)
        self._prefetch, self._read_ahead = as_count("prefetch", prefetch, least=0), read_ahead
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._with_position = position

        self._state = self._start = LoaderState(
            step=0,
            cursors=tuple(source.start for source in sources),
            served=(0,) * len(sources),
            shares=schedule.shares_at(0),
            rows=0,
        )
        self._ran_out = False
        # Lightning takes each batch one step early. Until it uses the batch, this state counts.
        self._state_before_unused_batch: LoaderState | None = None
        # Whether, once the loader has run out, `state_dict` describes the start of the next pass.
        self._saves_next_pass = False
        self._prefetcher: Prefetcher[tuple[Batch, LoaderState]] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Carry on after the last batch handed out. A loader that has run out starts over."""
        if self._ran_out:
            self._move_to(self._start)
        caller = sys._getframe().f_back
        if message := frameworks.misuse(self, caller):
            return _failing(message)
        if loop := frameworks.lightning_loop(caller):
            return self._iterate_for_lightning(loop)
        if frameworks.is_stateful_dataloader(caller):
            # It starts a new pass after it loads a final state, and would find that pass empty.
            self._saves_next_pass = True
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        if self._state_before_unused_batch:
            self._move_to(self._state_before_unused_batch)
        if self._prefetcher is None or self._prefetcher.was_forked:
            self._prefetcher = Prefetcher(self._batches(), self._prefetch)
        try:
            batch, self._state = next(self._prefetcher)
        except BaseException as error:
            # After a failure, the next call restarts from the same state, so no batch is skipped.
            self._ran_out = isinstance(error, StopIteration)
            self.close()
            raise
        return batch

    def skip(self, steps: int) -> None:
        """Move on by `steps` batches without reading their tokens."""
        state = self._state_after_used_batches
        self._move_to(state)
        for plan in itertools.islice(self._plans(), as_count("steps", steps, least=0)):
            state = plan.state
        self._move_to(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last batch handed out, as a small dict that JSON can hold."""
        is_at_next_pass = self._ran_out and self._saves_next_pass
        state = self._start if is_at_next_pass else self._state_after_used_batches
        return dump_state(state, self._settings, self.sources)

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        resumed, settings = parse_state(
            state, self._settings, self._given_packing, self.sources, self._global_rows
        )
        if settings != self._settings:
            self._use_settings(settings)
        if not self._schedule.changes:
            # Take the new weights at once, so that the next state saved has them, even with no
            # batch between. A source may be left out only if its saved weight is 0.
            resumed = resumed.with_shares(self._start.shares, limit=settings.seq_len)
        self._move_to(resumed)

    def close(self) -> None:
        """End the prefetch thread and drop the batches that it made. The loader keeps its state."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the thread out of a copy or a pickle, which starts a thread of its own."""
        return self.__dict__ | {"_prefetcher": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The members below are for shardmill's own trainer and adapters, and may change.

    @property
    def is_endless(self) -> bool:
        return self._epochs is None

    @property
    def packs_conversations_by_default(self) -> bool:
        """Whether the loader chose best-fit by itself, which it does for conversations."""
        return self._given_packing is None and self._settings.packing == "best-fit"

    @property
    def shares_rows(self) -> bool:
        """Whether a row may hold more than one document."""
        return self._settings.packing != "one-per-row"

    def take_rank(self, rank: int, world_size: int, framework: str) -> None:
        """Read this rank's rows from now on, unless the user gave the loader a `world_size`."""
        self.shape = self.shape.with_rank(rank, world_size, framework)
        self.close()  # the batches that were made ahead may hold the rows of all ranks
        if rank != 0:
            self.silence()

    def continue_conversations(self) -> None:
        """Let a long conversation go on in further rows, where best-fit would give it only one."""
        self._use_settings(replace(self._settings, continue_conversations=True))

    def silence(self) -> None:
        """Do not print what the rows leave out of conversations."""
        for source in self.sources:
            source.quiet = True

    def from_start(self) -> Self:
        """Return a copy that begins at the first batch, as for one pass of validation."""
        fresh = copy.copy(self)
        fresh._move_to(self._start)
        return fresh

    @property
    def _state_after_used_batches(self) -> LoaderState:
        return self._state_before_unused_batch or self._state

    def _plans(self) -> Iterator[BatchPlan]:
        return plan_batches(
            self.sources,
            self._schedule,
            self._state,
            seq_len=self.shape.seq_len,
            batch_size=self.shape.batch_size,
            global_rows=self._global_rows,
            epochs=self._epochs,
        )

    def _batches(self) -> Iterator[tuple[Batch, LoaderState]]:
        # The iterator must not refer to `self`, so that dropping the loader ends its thread.
        return read_batches(
            self.sources,
            self._plans(),
            self.shape,
            read_ahead=self._read_ahead,
            with_position=self._with_position,
            pin_for_gpu=torch.cuda.current_device() if self._pin_memory else None,
        )

    def _use_settings(self, settings: RowSettings) -> None:
        self.close()
        self.sources = tuple(source.with_settings(settings) for source in self.sources)
        self._settings = settings

    def _move_to(self, state: LoaderState) -> None:
        self.close()
        self._state, self._ran_out, self._state_before_unused_batch = state, False, None

    def _iterate_for_lightning(self, loop: frameworks.LightningLoop) -> Iterator[Batch]:
        self.take_rank(loop.rank, loop.world_size, "Lightning")
        if not loop.is_training:
            # Use a fresh copy, because the sanity check and limit_val_batches stop in mid-pass.
            return iter(self.from_start().__next__, None)
        order = repr([self._settings, *(source.fingerprint for source in self.sources)])
        if self.is_endless and self._state.step == 0 and loop.began_earlier(order):
            return _failing(
                "this Loader would repeat the batches of an earlier epoch, which had the same "
                "data and seed: keep one Loader and return it from train_dataloader, or give "
                "each its own seed="
            )
        return self._track_unused_batch(loop.fetches_ahead)

    def _track_unused_batch(self, fetches_ahead: Callable[[], bool]) -> Iterator[Batch]:
        """Yield batches to a caller that may use each one only after it has fetched the next."""
        before = self._state_after_used_batches
        batch = next(self, None)
        if batch is None:  # the loaded state was at the end of a pass
            before = self._start
            self._move_to(before)
            batch = next(self, None)
        while batch is not None:
            self._state_before_unused_batch = before if fetches_ahead() else None
            yield batch
            self._state_before_unused_batch = None
            before = self._state
            batch = next(self, None)


def _failing(message: str) -> Iterator[Batch]:
    """Return an iterator whose first `next` fails. Lightning would hide an error from `iter`."""
    yield from ()
    raise SettingError(message)
