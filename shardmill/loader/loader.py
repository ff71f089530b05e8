"""Batches from token shards: shuffled, mixed, packed, split among ranks and resumable."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.loader.best_fit_source import BestFitSource
from shardmill.loader.concat_source import ConcatSource
from shardmill.loader.mix import normalise
from shardmill.loader.plan import Place, Plan, Shape, check_packing, whole_number
from shardmill.loader.resumable import Resumable
from shardmill.loader.shard_source import ShardSource
from shardmill.shards import Dataset, open_dataset

Data = str | os.PathLike[str] | Dataset

_ROWS_HINTED = 128  # ahead of the batch being read, in whole batches: a disk's queue


class Loader(Resumable):
    """An iterable of `Batch`, endless unless `epochs` is given.

    `sources` is a path or a Dataset, or a mapping of them to their shares of the tokens.
    `batch_size` counts the rows of one step over all ranks, and each rank gets its slice of them.
    The rows and their order do not depend on `batch_size` or `world_size`, and the state is the
    same on every rank.

    `order` replaces the shuffle for a curriculum. It is called with the step when that batch is
    asked for, and returns the ids of the rows of all ranks, or none to end the iteration.

    `position=True` makes `batch.position` ahead of time too. `mmap=False` reads by position only,
    for network file systems and for files that may shrink.
    """

    _KIND = "Loader"

    def __init__(
        self,
        sources: Data | Mapping[Any, float],
        *,
        split: str = "train",
        seq_len: int = 1024,
        batch_size: int = 64,
        seed: int = 0,
        packing: str = "concat",
        rank: int = 0,
        world_size: int = 1,
        epochs: int | None = None,
        shuffle: bool = True,
        prefetch: int = 2,
        pin_memory: bool = False,
        order: Callable[[int], np.ndarray] | None = None,
        position: bool = False,
        mmap: bool = True,
    ) -> None:
        check_packing(packing)
        shape = Shape(seq_len, batch_size, rank, world_size)
        seq_len, seed, shuffle = shape.seq_len, whole_number("seed", seed, 0), bool(shuffle)
        kind = ConcatSource if packing == "concat" else BestFitSource
        self.sources: tuple[ShardSource, ...] = tuple(
            kind(name, weight, data, seq_len, seed, shuffle, bool(mmap))
            for name, weight, data in _open_all(sources, split)
        )
        _check_vocabularies(self.sources)
        if order is not None and (len(self.sources) > 1 or packing != "concat" or epochs):
            raise ShardmillError("order= needs one source, concat packing and no epochs=")
        self._order = order
        for source in self.sources:
            if source.data.num_tokens <= seq_len and rank == 0:
                say(
                    f"the {source.data.split} split of {source.name} has {source.data.num_tokens} "
                    f"tokens, too few to fill a row of {seq_len}: the rest is padding"
                )
        settings = {"seq_len": seq_len, "packing": packing, "seed": seed, "shuffle": shuffle}
        # A curriculum chooses from the latest losses, so it cannot be asked ahead of time.
        depth, ahead = (prefetch, -(-_ROWS_HINTED // shape.rows)) if order is None else (0, 0)
        super().__init__(self.sources, shape, settings, epochs, depth, pin_memory, position, ahead)

    def _plans(self, place: Place) -> Iterator[tuple[Plan, Place]]:
        if self._order is None:
            return super()._plans(place)
        assert isinstance(self.sources[0], ConcatSource)
        return _ordered_plans(self.sources[0], place, self._shape, self._order)


def _open_all(sources: Data | Mapping[Any, float], split: str) -> list[tuple[str, float, Dataset]]:
    if isinstance(sources, str | os.PathLike | Dataset):
        sources = {sources: 1.0}
    if not isinstance(sources, Mapping):
        raise ShardmillError(
            f"sources is a {type(sources).__name__}: give one path, or weights such as "
            "{'web/': 0.9, 'code/': 0.1}"
        )
    names = [str(key.path if isinstance(key, Dataset) else key) for key in sources]
    weights = normalise(zip(names, sources.values(), strict=True))
    datasets = [key if isinstance(key, Dataset) else open_dataset(key, split) for key in sources]
    return list(zip(names, weights, datasets, strict=True))


def _check_vocabularies(sources: Sequence[ShardSource]) -> None:
    if len(sources) == 1:
        return
    known = [source for source in sources if source.data.vocabulary is not None]
    for source in known[1:]:
        if source.data.vocabulary != known[0].data.vocabulary:
            raise ShardmillError(
                f"{known[0].name} and {source.name} have different vocabularies. Convert one with "
                "`python -m retokenize SRC DST TOKENIZER`"
            )
    for source in sources:
        if source.data.vocabulary is None:
            say(f"{source.name} does not name its vocabulary: it is taken to be that of the others")


def _ordered_plans(
    source: ConcatSource, place: Place, shape: Shape, order: Callable[[int], np.ndarray]
) -> Iterator[tuple[Plan, Place]]:
    for step in itertools.count(place.step):
        ids = np.asarray(order(step))
        if ids.size == 0:
            return
        fits = ids.ndim == 1 and ids.dtype.kind in "iu" and len(ids) <= shape.batch_size
        if not fits or ids.min() < 0 or ids.max() >= source.rows_per_epoch:
            raise ShardmillError(
                f"order({step}) must give up to {shape.batch_size} row ids from 0 to "
                f"{source.rows_per_epoch - 1}, and gave {np.array2string(ids, threshold=8)}"
            )
        yield Plan([0] * len(ids), {0: source.chosen_rows(ids)}), place._replace(step=step + 1)
