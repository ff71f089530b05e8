"""Batches from token shards: shuffled, mixed, packed, split among ranks and resumable."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.calls import public_call
from shardmill.checks import as_choice, as_count
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.loader.base import BaseLoader
from shardmill.loader.batch import Batch
from shardmill.loader.mixing import BatchPlan, parse_mix
from shardmill.loader.packing.layout import LENGTH, START
from shardmill.loader.packing.packers import PACKINGS
from shardmill.loader.rows.shards import ConcatSource, ShardSource, shard_source
from shardmill.loader.settings import BatchShape, ShardSettings
from shardmill.loader.state import LoaderState, saved_sources
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.cache import ShardCache
from shardmill.shards.same_vocabulary import check_same_vocabulary

DatasetLike = str | os.PathLike[str] | Dataset

# Fetch this many rows early, rounded up to whole batches, to keep a disk or a network busy.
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
        packing: `"concat"` for windows of the token stream, `"best-fit"` for whole documents, or
            `"one-per-row"` for best-fit in which no two documents share a row. The default is
            best-fit if any source has a loss mask, and otherwise concat. Best-fit gives a
            conversation only its first row, and `sources[i].left_out` counts the rest.
        rank: This process's number, below `world_size`.
        world_size: The number of processes that share each step. Lightning and
            `TransformersTrainer` set it and `rank`. Elsewhere, several processes must give it.
        epochs: Passes over each source, or `None` to go on for ever.
        shuffle: `False` keeps the stored order.
        prefetch: Batches made ahead in a thread. 0 uses no thread.
        pin_memory: Page-lock each batch, if CUDA is present.
        order: A function that replaces the shuffle, for a curriculum. It gets the step, just when
            that batch is needed, and returns the row ids for all ranks. No ids end the loop.
        position: Also compute `batch.position` in the prefetch thread.
        mmap: `False` reads with no memory maps, for network file systems and files that may shrink.
        mix_schedule: Later weights, by the tokens seen. `{"8B": [1, 1]}` changes them at once, and
            `{"8B..10B": [1, 3]}` linearly. Weights are a list in the sources' order, or a dict.
        cache_dir: A folder on a local disk, into which remote shards are copied as rows are read.
        cache_size: The cache's limit, such as `"200GB"`. By default, half of the room on its disk.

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

    # In the order given, each with its `rows_per_epoch` and `left_out`.
    sources: tuple[ShardSource, ...]

    @public_call(tokenizer="shardmill.open's tokenizer", delimiter="shardmill.open's delimiter")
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
        given_packing = as_choice("packing", packing, (*PACKINGS, None))
        if order is not None:
            given_packing = given_packing or "concat"
        shape = BatchShape(seq_len, batch_size, rank, world_size)
        seed = as_count("seed", seed, least=0)
        if cache_dir is None and cache_size is not None:
            raise SettingError(
                f"{named('cache_size')} needs {named('cache_dir')}: add or drop one", "cache_size"
            )
        cache = None if cache_dir is None else ShardCache(cache_dir, cache_size)
        mix, schedule = parse_mix(_as_weights(sources), mix_schedule)
        datasets = [_open(source.location, split) for source in mix]

        has_mask = any(data.shards.has_mask for data in datasets)
        settings = ShardSettings(
            seq_len=shape.seq_len,
            packing=given_packing or ("best-fit" if has_mask else "concat"),
            seed=seed,
            shuffle=bool(shuffle),
        )
        row_sources = tuple(
            shard_source(source.name, data.cached_in(cache), settings, use_mmap=bool(mmap))
            for source, data in zip(mix, datasets, strict=True)
        )
        if len(datasets) > 1:
            check_same_vocabulary(datasets)
        # Sources that name no vocabulary are refused at the first batch, if others do name one.
        unnamed = [source.name for source in row_sources if source.data.vocabulary is None]
        self._of_unknown_vocabulary = unnamed if len(unnamed) < len(row_sources) else []

        self._order = order
        read_ahead = math.ceil(_READ_AHEAD_ROWS / shape.local_rows)
        if order is not None:
            if len(datasets) > 1 or settings.packing != "concat" or epochs:
                raise SettingError(
                    "order= needs one source, concat packing and no epochs=", "order"
                )
            prefetch = read_ahead = 0  # a curriculum chooses by the latest losses, so never early
        super().__init__(
            row_sources,
            schedule,
            settings,
            shape,
            global_rows=shape.batch_size,
            given_packing=given_packing,
            epochs=epochs,
            prefetch=prefetch,
            read_ahead=read_ahead,
            pin_memory=pin_memory,
            position=position,
        )
        if shape.rank == 0:
            self._report_short_sources()
        else:
            self.silence()

    def load_state_dict(self, state: Any) -> None:
        """Carry on from what `state_dict` gave. The batch size and the weights may have changed."""
        has_begun = state != self.from_start().state_dict()
        super().load_state_dict(state)
        if has_begun:  # a source that is already part of the mix may stay in it
            saved = saved_sources(state)
            in_mix = {each.name for each in self.sources if any(it.is_of(each) for it in saved)}
            unknown = self._of_unknown_vocabulary
            self._of_unknown_vocabulary = [name for name in unknown if name not in in_mix]

    def positions(self, sources: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each batch to come, the ranges of tokens that it takes from these sources.

        Each item is an array of starts and an array of stops. This is for `trace`, and may change.
        """
        for plan in self._plans():
            slices = [np.zeros((0, 4), np.int64)]
            for number in sources:
                for planned, start, stop in plan.rows.get(number, ()):
                    slices.append(planned.layout.slices_of(start, stop))
            starts, lengths = np.concatenate(slices)[:, [START, LENGTH]].T
            yield starts, starts + lengths

    def _report_short_sources(self) -> None:
        for source in self.sources:
            if source.data.num_tokens <= source.seq_len:
                say(
                    f"the {source.data.split} split of {source.name} has {source.data.num_tokens} "
                    f"tokens, too few to fill a row of {source.seq_len}: the rest is padding"
                )

    def _batches(self) -> Iterator[tuple[Batch, LoaderState]]:
        """First run the checks that had to wait, since a framework or a state may satisfy them."""
        # Validation needs no rank: if every rank scores all rows, each still gets the right loss.
        if any(source.data.split != "val" for source in self.sources):
            self.shape.require_rank()
        if self._of_unknown_vocabulary:
            raise SettingError(
                f"{self._of_unknown_vocabulary[0]} does not name its vocabulary, and is mixed with "
                "data that does. If it is the same, say so with shardmill.open's tokenizer=, or "
                "with `shardmill train --tokenizer`",
                "tokenizer",
            )
        return super()._batches()

    def _plans(self) -> Iterator[BatchPlan]:
        if self._order is None:
            return super()._plans()
        assert isinstance(self.sources[0], ConcatSource)
        return _ordered_plans(self.sources[0], self._state, self.shape.batch_size, self._order)


def _as_weights(sources: DatasetLike | Mapping[Any, float]) -> Mapping[Any, float]:
    """Return the `sources` argument as a dict, whose keys are never split at a colon."""
    if isinstance(sources, str | os.PathLike | Dataset):
        return {sources: 1.0}
    if not isinstance(sources, Mapping):
        raise SettingError(
            f"sources is a {type(sources).__name__}: give one path, or weights such as "
            "{'web/': 0.9, 'code/': 0.1}",
            "sources",
        )
    return sources


def _open(location: str | Dataset, split: str) -> Dataset:
    return location if isinstance(location, Dataset) else open_dataset(location, split)


def _ordered_plans(
    source: ConcatSource, state: LoaderState, batch_size: int, order: Callable[[int], np.ndarray]
) -> Iterator[BatchPlan]:
    """Yield the plans of batches whose rows the user's `order` function chooses."""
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
        planned = source.plan_rows(ids.astype(np.int64), source.start)
        state = state._replace(step=step + 1, rows=state.rows + batch_size)
        yield BatchPlan(sources=[0] * len(ids), rows={0: [(planned, 0, len(ids))]}, state=state)
