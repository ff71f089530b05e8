"""What `Loader` and `TextLoader` share: iteration, prefetch, and a state in step with both."""

import itertools
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch

from shardmill.errors import SettingError, ShardmillError
from shardmill.io.prefetch import Prefetcher
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment
from shardmill.loader.mixing import (
    BatchPlan,
    LoaderState,
    RowSource,
    carry_over,
    plan_batches,
    row_ids,
)

# A cursor means something only under the same shuffle, blocks and packer. A release that changes
# any of them must raise this, and keep the old ones for old states.
STATE_VERSION = 1

_Batches = Iterator[tuple[Batch, LoaderState]]


def check_int(keyword: str, value: Any, least: int) -> int:
    """An argument as a Python int, which JSON can hold where NumPy's cannot."""
    if not hasattr(value, "__index__") or value < least:
        raise SettingError(f"{keyword} is {value!r}: give a whole number, {least} or more")
    return operator.index(value)


class BatchShape:
    """The size of a step, and which rows of it are one rank's."""

    def __init__(self, seq_len: int, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        self.seq_len = check_int("seq_len", seq_len, 1)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.rank = check_int("rank", rank, 0)
        self.world_size = check_int("world_size", world_size, 1)
        if rank >= world_size:
            raise SettingError(f"rank {rank} must be below world_size, which is {world_size}")
        if batch_size < world_size:
            raise SettingError(
                f"batch_size {batch_size} leaves some of {world_size} ranks without a row. "
                f"It counts the rows of all ranks: make it at least {world_size}"
            )
        self.local = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)
        self.local_rows = self.local.stop - self.local.start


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
        step, cursors, served = self._state
        entries = [
            {
                "name": source.name,
                **source.identity,
                "weight": source.weight,
                "cursor": dict(zip(source.cursor_keys, _as_json(cursor), strict=True)),
                "served": tokens,
            }
            for source, cursor, tokens in zip(self._sources, cursors, served, strict=True)
        ]
        header = {"kind": self._KIND, "version": STATE_VERSION, "settings": dict(self._settings)}
        return header | {"step": step, "sources": entries}

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        if not isinstance(state, Mapping) or state.get("kind") != self._KIND:
            raise ShardmillError(
                f"this is not the state of a {self._KIND}: pass what its state_dict() gave"
            )
        try:
            _check_header(state, self._settings)
            self._move_to(_parse_state(state, self._sources, self._shape.seq_len))
        except ShardmillError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise ShardmillError(
                f"the loader state is damaged ({error!r}): pass it as state_dict() gave it"
            ) from error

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

    def _batches(self) -> _Batches:
        # No reference back to self, so that dropping the loader ends its thread at once.
        plans = _local_plans(self._sources, self._plans(), self._shape, self._read_ahead_steps)
        device = torch.cuda.current_device() if self._pin_memory else None
        return _read_batches(self._sources, plans, self._shape, self._position, device)

    def _move_to(self, state: LoaderState) -> None:
        self.close()
        self._state, self._ran_out = state, False


def _local_plans(
    sources: Sequence[RowSource], plans: Iterator[BatchPlan], shape: BatchShape, ahead: int
) -> Iterator[BatchPlan]:
    """One rank's part of each plan. The sources hear of its rows `ahead` steps early."""
    coming: deque[BatchPlan] = deque()
    for plan in plans:
        coming.append(plan if shape.world_size == 1 else plan.select(shape.local))
        for number, rows in coming[-1].rows.items():
            sources[number].read_ahead(rows)
        if len(coming) > ahead:
            yield coming.popleft()
    yield from coming


def _read_batches(
    sources: Sequence[RowSource],
    plans: Iterator[BatchPlan],
    shape: BatchShape,
    position: bool,
    pin_device: int | None,
) -> _Batches:
    for plan in plans:
        batch = _read_batch(sources, plan, (shape.local_rows, shape.seq_len))
        if position:
            _ = batch.position  # it is kept once made
        if pin_device is not None:
            # A new thread starts on GPU 0, where pinning would make a context for every rank.
            with torch.cuda.device(pin_device):
                batch.pin_memory()
        yield batch, plan.state


def _read_batch(sources: Sequence[RowSource], plan: BatchPlan, size: tuple[int, int]) -> Batch:
    x, y, count = np.empty(size, np.int64), np.empty(size, np.int64), len(plan.sources)
    if count < len(x):  # the step is short, and empty rows fill the batch
        x[count:], y[count:] = 0, IGNORE_INDEX
    is_mixed = len(plan.rows) > 1
    for number, rows in plan.rows.items():
        indices = np.flatnonzero(np.equal(plan.sources, number)) if is_mixed else np.arange(count)
        sources[number].read(rows, indices, x, y)
    ids = {number: iter(row_ids(rows)) for number, rows in plan.rows.items()}
    in_order = [next(ids[number]) for number in plan.sources]
    return Batch(x, y, plan.sources, in_order, partial(_segments, sources, plan))


def _segments(sources: Sequence[RowSource], plan: BatchPlan) -> list[list[Segment]]:
    found = {number: iter(sources[number].documents(rows)) for number, rows in plan.rows.items()}
    return [
        [Segment(length, document, number) for length, document in next(found[number])]
        for number in plan.sources
    ]


def _check_header(state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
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


def _parse_state(
    state: Mapping[str, Any], sources: Sequence[RowSource], seq_len: int
) -> LoaderState:
    """Sources may have been added or reweighted. They are found by content, since data may move."""
    cursors = [source.start for source in sources]
    served, weights = [0] * len(sources), [0.0] * len(sources)
    unmatched = dict(enumerate(sources))
    for entry in state["sources"]:
        same = [n for n, source in unmatched.items() if source.matches(entry)]
        if same:
            source, n = unmatched.pop(same[0]), same[0]
            fields = [entry["cursor"][key] for key in source.cursor_keys]
            cursors[n] = source.start._make(map(_parse_field, fields, source.start))
            served[n], weights[n] = operator.index(entry["served"]), float(entry["weight"])
        elif entry["weight"]:
            is_by_time = state["kind"] == "TextLoader" and "checksum" not in entry
            raise ShardmillError(
                f"the loader state is for different data: no source matches {entry['name']} as it "
                "was then. Give that data again (weight 0 leaves it unused), or start afresh"
                + ". Its files are known by their names, sizes and modification times"
                * is_by_time
            )
    if weights != [source.weight for source in sources]:
        served = carry_over(served, weights, seq_len)
    return LoaderState(_parse_field(state["step"]), tuple(cursors), tuple(served))


def _parse_field(value: Any, like: Any = 0) -> Any:
    """A count, or pairs of counts if `like` is a tuple."""
    if isinstance(like, tuple):
        return tuple((_parse_field(first), _parse_field(second)) for first, second in value)
    if operator.index(value) < 0:
        raise ValueError(f"a count is {value}")
    return operator.index(value)


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
