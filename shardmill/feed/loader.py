"""Batches from token shards: shuffled, mixed, packed, split among ranks and resumable."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.feed.batch import Batch, Segment, empty_rows, per_row
from shardmill.feed.best_fit_source import BestFitSource
from shardmill.feed.concat_source import ConcatSource
from shardmill.feed.mix import Mixer, carry_over, normalise
from shardmill.feed.pack import check_packing
from shardmill.feed.resumable import (
    Resumable,
    Shape,
    check_state,
    reading_state,
    state_header,
    whole_number,
)
from shardmill.feed.source import Cursor, Row, Source
from shardmill.store import Dataset, open_dataset

Data = str | os.PathLike[str] | Dataset
Plan = list[tuple[int, Row]]  # the rows of a step, each with the number of its source


class _Place(NamedTuple):
    step: int
    cursors: tuple[Cursor, ...]
    served: tuple[int, ...]


class Loader(Resumable[_Place]):
    """An iterable of `Batch`, endless unless `epochs` is given.

    `sources` is a path or a Dataset, or a mapping of them to their shares of the tokens.
    `batch_size` counts the rows of one step over all ranks, and each rank gets its slice of them.
    The rows and their order do not depend on `batch_size` or `world_size`.

    `order` replaces the shuffle for a curriculum. It is called with the step when that batch is
    asked for, and returns the ids of the rows of all ranks, or none to end the iteration.
    """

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
    ) -> None:
        check_packing(packing)
        self._shape = Shape(seq_len, batch_size, rank, world_size)
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        self._order = order
        seq_len, seed, shuffle = self._shape.seq_len, whole_number("seed", seed, 0), bool(shuffle)
        self._settings = {"seq_len": seq_len, "packing": packing, "seed": seed, "shuffle": shuffle}
        kind = ConcatSource if packing == "concat" else BestFitSource
        self.sources: tuple[Source, ...] = tuple(
            kind(name, weight, data, seq_len, seed, shuffle)
            for name, weight, data in _open_all(sources, split)
        )
        _check_vocabularies(self.sources)
        if order is not None and (len(self.sources) > 1 or packing != "concat" or epochs):
            raise ShardmillError("order= needs one source, concat packing and no epochs=")
        for source in self.sources:
            if source.data.num_tokens <= seq_len and rank == 0:
                say(
                    f"the {source.data.split} split of {source.name} has {source.data.num_tokens} "
                    f"tokens, too few to fill a row of {seq_len}: the rest is padding"
                )
        count = len(self.sources)
        start = _Place(0, (Cursor(),) * count, (0,) * count)
        super().__init__(start, prefetch if order is None else 0, pin_memory)

    def skip(self, steps: int) -> None:
        """Move on by `steps` batches without reading their tokens."""
        place = self._place
        for _, after in itertools.islice(self._plans(place), whole_number("steps", steps, 0)):
            place = after
        self._move_to(place)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON, and the same on every rank."""
        step, cursors, served = self._place
        sources = [
            {
                "name": source.name,
                "fingerprint": source.data.fingerprint,
                "tokens": source.data.num_tokens,
                "weight": source.weight,
                "cursor": list(cursor),
                "served": count,
            }
            for source, cursor, count in zip(self.sources, cursors, served, strict=True)
        ]
        return state_header("Loader", self._settings) | {"step": step, "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a saved place. Batch size, world size and weights may have changed."""
        with reading_state():
            check_state(state, "Loader", self._settings)
            saved = _match_sources(state["sources"], self.sources)
            cursors = tuple(Cursor(*map(int, entry["cursor"])) for entry in saved)
            served, weights = ([entry[key] for entry in saved] for key in ("served", "weight"))
            if weights != [source.weight for source in self.sources]:
                served = carry_over(served, weights, self._shape.seq_len)
            self._move_to(_Place(int(state["step"]), cursors, tuple(map(int, served))))

    def _batches(self, place: _Place) -> Iterator[tuple[Batch, _Place]]:
        # No reference back to self, so that dropping the loader ends its thread at once.
        sources, shape = self.sources, self._shape
        return ((_read(sources, plan[shape.own], shape), at) for plan, at in self._plans(place))

    def _plans(self, place: _Place) -> Iterator[tuple[Plan, _Place]]:
        if self._order is None:
            return _mixed_plans(self.sources, place, self._shape, self._epochs)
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


def _check_vocabularies(sources: Sequence[Source]) -> None:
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


def _match_sources(saved: Sequence[Any], sources: Sequence[Source]) -> list[Mapping[str, Any]]:
    """The saved entry of each source, found by content, since data may move."""
    matched: dict[int, Mapping[str, Any]] = {}
    for entry in saved:
        same = [
            number
            for number, source in enumerate(sources)
            if number not in matched
            and (source.data.fingerprint, source.data.num_tokens)
            == (entry["fingerprint"], entry["tokens"])
        ]
        if not same:
            raise ShardmillError(
                f"the loader state is for different data: no source matches {entry['name']} "
                f"({entry['tokens']:,} tokens). Give it again; weight 0 leaves it unused"
            )
        matched[same[0]] = entry
    added = {"cursor": Cursor(), "served": 0, "weight": 0.0}
    return [matched.get(number, added) for number in range(len(sources))]


def _mixed_plans(
    sources: Sequence[Source], place: _Place, shape: Shape, epochs: int | None
) -> Iterator[tuple[Plan, _Place]]:
    cursors = list(place.cursors)
    rows = [source.rows(cursor, epochs) for source, cursor in zip(sources, cursors, strict=True)]
    weights = [source.weight for source in sources]
    mixer = Mixer(rows, weights, attrgetter("size"), shape.seq_len, place.served)
    for step in itertools.count(place.step + 1):
        plan = list(itertools.islice(mixer, shape.batch_size))
        if not plan:
            return
        for number, row in plan:
            cursors[number] = row.after
        yield plan, _Place(step, tuple(cursors), tuple(mixer.served))


def _ordered_plans(
    source: ConcatSource, place: _Place, shape: Shape, order: Callable[[int], np.ndarray]
) -> Iterator[tuple[Plan, _Place]]:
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
        plan = [(0, source.row(number, place.cursors[0])) for number in ids.tolist()]
        yield plan, place._replace(step=step + 1)


def _by_source(plan: Plan) -> Iterator[tuple[int, list[int], list[Row]]]:
    """Each source of a plan, with the places of its rows in the batch, and the rows."""
    places: dict[int, list[int]] = {}
    for at, (number, _) in enumerate(plan):
        places.setdefault(number, []).append(at)
    for number, own in places.items():
        yield number, own, [plan[at][1] for at in own]


def _read(sources: Sequence[Source], plan: Plan, shape: Shape) -> Batch:
    parts = [(places, sources[number].read(rows)) for number, places, rows in _by_source(plan)]
    if len(parts) == 1 and len(plan) == shape.rows:
        x, y = parts[0][1]
    else:
        x, y = empty_rows(shape.rows, shape.seq_len)
        for places, part in parts:
            x[places], y[places] = part
    row_source = per_row([number for number, _ in plan], shape.rows)
    row_id = per_row([row.id for _, row in plan], shape.rows)
    return Batch(x, y, row_source, row_id, partial(_segments, sources, plan))


def _segments(sources: Sequence[Source], plan: Plan) -> list[list[Segment]]:
    segments: list[list[Segment]] = [[] for _ in plan]
    for number, places, rows in _by_source(plan):
        for at, runs in zip(places, sources[number].documents(rows), strict=True):
            segments[at] = [Segment(length, document, number) for length, document in runs]
    return segments
