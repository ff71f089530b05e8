"""Batches from token shards: shuffled, mixed, packed, split among ranks and resumable."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from shardmill.calls import public_call
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.loader.base import BaseLoader
from shardmill.loader.fetch.row_kernels import LENGTH, START
from shardmill.loader.mixing import BatchPlan, LoaderState
from shardmill.loader.packing.packers import check_packing
from shardmill.loader.reading import BatchShape, check_int
from shardmill.loader.rows.shards import SOURCE_TYPES, ConcatSource, ShardSource
from shardmill.loader.schedule import schedule_for
from shardmill.loader.state import saved_sources
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.cache import ShardCache
from shardmill.shards.same_vocabulary import check_same_vocabulary
from shardmill.urls import without_secrets

DatasetLike = str | os.PathLike[str] | Dataset

# Past the batch being read, in whole batches: enough to fill a disk's queue, or the network's.
_READ_AHEAD_ROWS = 128


class Loader(BaseLoader):
    """An iterable of `Batch` over token shards: shuffled, mixed, packed and resumable.

    The rows and their order do not depend on `batch_size` or `world_size`, and `state_dict()` is
    the same on every rank.

    Args:
        sources: A path, a URL or a `Dataset`, or a mapping of them to their shares of the tokens.
        split: The split to open. A `Dataset` keeps its own.
        seq_len: Tokens in a row.
        batch_size: Rows of one step, over all ranks. Each rank gets its slice of them.
        seed: Each seed and epoch has its own order.
        packing: `"concat"` for windows of the token stream, or `"best-fit"` for whole documents.
            `"one-per-row"` is best-fit in which no two share a row.
            By default it is best-fit if any source has a loss mask. Best-fit gives a conversation
            only its first row, and `sources[i].left_out` counts the rest.
        rank: This process's number, below `world_size`.
        world_size: The number of processes that share each step. Lightning and
            `TransformersTrainer` set it and `rank`. Elsewhere, several processes must give it.
        epochs: Passes over each source, or `None` to go on for ever.
        shuffle: `False` keeps the stored order.
        prefetch: Batches made ahead in a thread. 0 uses no thread.
        pin_memory: Page-lock each batch, if CUDA is present.
        order: Replaces the shuffle, for a curriculum. It is called with the step when that batch
            is asked for, and returns the ids of the rows of all ranks, or none to end.
        position: Make `batch.position` ahead of time too.
        mmap: `False` reads by position only, for network file systems and files that may shrink.
        mix_schedule: Later weights, by the tokens seen: `{"8B": [1, 1]}` is a step, and
            `{"8B..10B": [1, 3]}` a linear ramp. Weights are in the sources' order, or a dict.
        cache_dir: A folder on a local disk, into which remote shards are copied as rows are read.
        cache_size: Its limit, such as `"200GB"`. By default, half of the room on its disk.

    >>> import shardmill
    >>> mix = {"shards/web": 0.75, "shards/code": 0.25}
    >>> loader = shardmill.Loader(mix, seq_len=64, batch_size=4)
    >>> next(loader).row_source.tolist()
    [0, 0, 1, 0]
    >>> resumed = shardmill.Loader(mix, seq_len=64, batch_size=4)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> next(resumed).x.equal(next(loader).x)
    True
    """

    _KIND = "Loader"

    @public_call(tokenizer="shardmill.open's tokenizer=")
    def __init__(
        self,
        sources: DatasetLike | Mapping[Any, float],
        *,
        split: str = "train",
        seq_len: int = 1024,
        batch_size: int = 64,
        seed: int = 0,
        packing: str | None = None,
        rank: int = 0,
        world_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        prefetch: int = 2,
        pin_memory: bool = False,
        order: Callable[[int], np.ndarray] | None = None,
        position: bool = False,
        mmap: bool = True,
        mix_schedule: Mapping[Any, Any] | Sequence[Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        check_packing(packing)
        shape = BatchShape(seq_len, batch_size, rank, world_size)
        seq_len, seed, shuffle = shape.seq_len, check_int("seed", seed, 0), bool(shuffle)
        if cache_dir is None and cache_size is not None:
            raise SettingError(
                f"{named('cache_size')} needs {named('cache_dir')}: add or drop one", "cache_size"
            )
        cache = None if cache_dir is None else ShardCache(cache_dir, cache_size)
        weights = _as_weights(sources)
        names = [without_secrets(str(k.path if isinstance(k, Dataset) else k)) for k in weights]
        schedule = schedule_for(weights, names, mix_schedule)
        datasets = [k if isinstance(k, Dataset) else open_dataset(k, split) for k in weights]
        given = "concat" if order is not None and packing is None else packing
        has_mask = any(data.shards.has_mask for data in datasets)
        packing = given or ("best-fit" if has_mask else "concat")
        common = seq_len, seed, shuffle, bool(mmap), False, rank != 0
        opened = tuple(
            SOURCE_TYPES[packing](name, data.cached_in(cache), *common)
            for name, data in zip(names, datasets, strict=True)
        )
        if len(opened) > 1:
            check_same_vocabulary(datasets)
        unnamed = [source.name for source in opened if source.data.vocabulary is None]
        self._unnamed = unnamed if len(unnamed) < len(opened) else []
        if order is not None and (len(opened) > 1 or packing != "concat" or epochs):
            raise SettingError("order= needs one source, concat packing and no epochs=")
        self._order = order
        for source in opened:
            if source.data.num_tokens <= seq_len and rank == 0:
                say(
                    f"the {source.data.split} split of {source.name} has {source.data.num_tokens} "
                    f"tokens, too few to fill a row of {seq_len}: the rest is padding"
                )
        settings = {"seq_len": seq_len, "packing": packing, "seed": seed, "shuffle": shuffle}
        settings["continue_conversations"] = False
        depth, ahead = prefetch, -(-_READ_AHEAD_ROWS // shape.local_rows)
        if order is not None:  # a curriculum chooses from the latest losses, so never early
            depth = ahead = 0
        more = epochs, depth, pin_memory, position, ahead
        super().__init__(opened, schedule, shape, settings, *more, given_packing=given)

    @property
    def sources(self) -> tuple[ShardSource, ...]:
        """The sources in the order given, each with its `rows_per_epoch` and `left_out`."""
        return cast(tuple[ShardSource, ...], self._sources)

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        is_new = state == self.from_start().state_dict()
        super().load_state_dict(state)
        if not is_new:  # a mix that has begun goes on as it was
            saved = [it.to_json() for it in saved_sources(state)]
            begun = {s.name for s in self.sources if any(map(s.matches, saved))}
            self._unnamed = [name for name in self._unnamed if name not in begun]

    def positions(self, sources: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each step to come, where in these sources the slices of its `x` start and stop.

        It serves the package itself, and may change.
        """
        for plan in self._plans():
            found = [np.zeros((0, 4), np.int64)]
            for planned, start, stop in (rows for n in sources for rows in plan.rows.get(n, ())):
                slices, edges = planned.layout
                found.append(slices[edges[start] : edges[stop]])
            starts, lengths = np.concatenate(found)[:, [START, LENGTH]].T
            yield starts, starts + lengths

    def _check_before_reading(self) -> None:
        if any(source.data.split != "val" for source in self.sources):
            self._shape.require_rank()  # ranks that each validate on all rows get the right loss
        if self._unnamed:
            raise SettingError(
                f"{self._unnamed[0]} does not name its vocabulary, and is mixed with data that "
                "does. If it is the same, say so with shardmill.open's tokenizer=, or with "
                f"train's {named('tokenizer')}",
                "tokenizer",
            )

    def _plans(self) -> Iterator[BatchPlan]:
        if self._order is None:
            return super()._plans()
        assert isinstance(self.sources[0], ConcatSource)
        return _ordered_plans(self.sources[0], self._state, self._shape.batch_size, self._order)


def _as_weights(sources: DatasetLike | Mapping[Any, float]) -> Mapping[Any, float]:
    if isinstance(sources, str | os.PathLike | Dataset):
        return {sources: 1.0}
    if not isinstance(sources, Mapping):
        raise SettingError(
            f"sources is a {type(sources).__name__}: give one path, or weights such as "
            "{'web/': 0.9, 'code/': 0.1}"
        )
    return sources


def _ordered_plans(
    source: ConcatSource, state: LoaderState, batch_size: int, order: Callable[[int], np.ndarray]
) -> Iterator[BatchPlan]:
    for step in itertools.count(state.step):
        ids = np.asarray(order(step))
        if ids.size == 0:
            return
        fits = ids.ndim == 1 and ids.dtype.kind in "iu" and len(ids) <= batch_size
        if not fits or ids.min() < 0 or ids.max() >= source.rows_per_epoch:
            raise ShardmillError(
                f"order({step}) must give up to {batch_size} row ids from 0 to "
                f"{source.rows_per_epoch - 1}, and gave {np.array2string(ids, threshold=8)}"
            )
        rows = source.plan_rows(ids.astype(np.int64), source.start), 0, len(ids)
        state = state._replace(step=step + 1, rows=state.rows + batch_size)
        yield BatchPlan([0] * len(ids), {0: [rows]}, state)
