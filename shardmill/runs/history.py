"""Replays a run's data: the batch of any step, and the steps at which it saw some tokens."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.console import plural
from shardmill.errors import ShardmillError, named
from shardmill.loader.batch import Batch
from shardmill.model.device import pick_device
from shardmill.shards import Dataset
from shardmill.storage.folder import shown
from shardmill.training.checkpoint.files import find_checkpoint
from shardmill.training.checkpoint.logs import MetricsLog, PlaceLog
from shardmill.training.checkpoint.run_folder import require_sources, with_usable_tokenizer
from shardmill.training.checkpoint.state import DataPlace
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import OrderConfig, RowsConfig
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.opening import open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum


class RunHistory:
    """The places in its data that a run has logged. A loader can skip ahead from any of them."""

    def __init__(self, run: Path) -> None:
        self._run, self._log = run, PlaceLog(run)
        self._places = self._log.places()
        if not (run / "checkpoints").exists() and not self._log.path.exists():
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")

    def replay(self, step: int) -> tuple[Corpus, list[Batch]]:
        """Return the run's data, and the batches of all its ranks at `step`."""
        place = self._place_before(step)
        corpus = self._open(place)
        if step > place.settings.steps:
            steps = plural(place.settings.steps, "step")
            raise ShardmillError(f"{self._run} has {steps}: give a lower {named('step')}")
        batches = []
        world_size = len(place.loader) if place.settings.text else 1
        for rank in range(world_size):
            with self._loader(corpus, place, rank, world_size) as loader:
                loader.skip(step - 1 - place.step)
                batches.append(next(loader))
        return corpus, batches

    def require_source(self, data: Dataset) -> None:
        """Refuse shards that the run never had among its sources."""
        if self._place_before(1).settings.text:
            raise ShardmillError(f"{self._run} was trained on text, and not on shards")
        known = (self._open(place).identities for place, _ in self._stretches())
        if not any(data.fingerprint in identities for identities in known):
            sources = ", ".join(shown(each.location) for each in self._places[-1].settings.sources)
            raise ShardmillError(
                f"{self._run} was not trained on {shown(str(data.path))}: search {sources}"
            )

    def steps_with(self, data: Dataset, ranges: np.ndarray) -> list[list[int]]:
        """For each of these sorted ranges of tokens, return the steps whose input had any of it.

        Only the steps that the run has done count. This works out positions, and reads no token.
        """
        if not len(ranges):
            return []
        starts, stops = ranges.T.copy()
        found: list[list[int]] = [[] for _ in ranges]
        for place, steps in self._stretches():
            corpus = self._open(place)
            numbers = [n for n, known in enumerate(corpus.identities) if known == data.fingerprint]
            with self._loader(corpus, place) as loader:
                for step, (firsts, ends) in zip(steps, loader.positions(numbers), strict=False):
                    # Each piece of the batch overlaps the ranges from its low up to its high.
                    lows, highs = stops.searchsorted(firsts, "right"), starts.searchsorted(ends)
                    held = map(range, lows[lows < highs].tolist(), highs[lows < highs].tolist())
                    for number in set(itertools.chain(*held)):
                        found[number].append(step)
        return found

    def _stretches(self) -> list[tuple[DataPlace, range]]:
        """Return each place at which the settings changed, and the steps done with those."""
        logged = [entry["step"] for entry in MetricsLog(self._run).read()]
        last = max([*logged, *(place.step for place in self._places)])
        groups = itertools.groupby(self._places, key=lambda place: place.settings)
        firsts = [next(places) for _, places in groups]
        ends = [*(place.step for place in firsts[1:]), last]
        return [(at, range(at.step + 1, end + 1)) for at, end in zip(firsts, ends, strict=True)]

    def _place_before(self, step: int) -> DataPlace:
        if earlier := [place for place in self._places if place.step < step]:
            return earlier[-1]
        advice = "restore it"
        if self._places:
            advice += f", or give a {named('step')} after {self._places[0].step}"
        raise ShardmillError(
            f"{self._log.path} has lost the loader's state before step {step}: {advice}"
        )

    def _open(self, place: DataPlace) -> Corpus:
        """Open the data that the run had at this place."""
        settings = with_usable_tokenizer(self._following_moves(place), self._run)
        require_sources(settings, self._run)
        corpus = open_corpus(settings)
        corpus.begin(place)
        corpus.set_rows(settings.section(RowsConfig, document_mask=False), place.rules)
        return corpus

    @contextlib.contextmanager
    def _loader(
        self, corpus: Corpus, place: DataPlace, rank: int = 0, world_size: int = 1
    ) -> Iterator[Any]:
        """Yield one rank's loader, as it stood at this place."""
        settings, ranks = place.settings, Ranks(pick_device("cpu"), rank, world_size)
        order = settings.section(OrderConfig)
        curriculum = make_curriculum(order, corpus, settings.batch_size, settings.steps)
        if curriculum and (checkpoint := find_checkpoint(self._run)):
            curriculum.load_state_dict(checkpoint.tensors("curriculum"))
        with corpus.loader(place.mix.schedule, settings.batch_size, ranks, curriculum) as loader:
            loader.load_state_dict(place.loader)
            yield loader

    def _following_moves(self, place: DataPlace) -> Settings:
        """Return a place's settings, with each source that has gone where the run last found it."""

        def by_fingerprint(place: DataPlace) -> Iterator[tuple[str, Any]]:
            fingerprints = [source["fingerprint"] for source in place.first_loader["sources"]]
            return zip(fingerprints, place.settings.sources, strict=True)

        try:
            latest = dict(itertools.chain.from_iterable(map(by_fingerprint, self._places)))
            sources = [
                old if os.path.exists(old.location) else old._replace(location=latest[key].location)
                for key, old in by_fingerprint(place)
            ]
        except (LookupError, TypeError, ValueError):  # the loader will say what is damaged
            return place.settings
        return place.settings.replaced(**{place.settings.source_kind: sources})
