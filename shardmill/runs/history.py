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
from shardmill.training.checkpoint.logs import MetricsLog, PositionLog
from shardmill.training.checkpoint.reading import find_checkpoint
from shardmill.training.checkpoint.run_folder import require_sources, with_usable_tokenizer
from shardmill.training.checkpoint.state import DataPosition
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import OrderConfig, RowsConfig
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.opening import open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum


class RunHistory:
    """The positions in its data that a run has logged. A loader can skip ahead from any of them."""

    def __init__(self, run: Path) -> None:
        self._run, self._log = run, PositionLog(run)
        self._positions = self._log.positions()
        if not (run / "checkpoints").exists() and not self._log.path.exists():
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")

    def replay(self, step: int) -> tuple[Corpus, list[Batch]]:
        """Return the run's data, and the batches of all its ranks at `step`."""
        position = self._position_before(step)
        corpus = self._open(position)
        if step > position.settings.steps:
            steps = plural(position.settings.steps, "step")
            raise ShardmillError(f"{self._run} has {steps}: give a lower {named('step')}")
        batches = []
        world_size = len(position.loader) if position.settings.text else 1
        for rank in range(world_size):
            with self._loader(corpus, position, rank, world_size) as loader:
                loader.skip(step - 1 - position.step)
                batches.append(next(loader))
        return corpus, batches

    def require_source(self, data: Dataset) -> None:
        """Refuse shards that the run never had among its sources."""
        if self._position_before(1).settings.text:
            raise ShardmillError(f"{self._run} was trained on text, and not on shards")
        known = (self._open(position).identities for position, _ in self._stretches())
        if not any(data.fingerprint in identities for identities in known):
            latest = self._positions[-1].settings
            sources = ", ".join(shown(each.location) for each in latest.sources)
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
        for position, steps in self._stretches():
            corpus = self._open(position)
            numbers = [n for n, known in enumerate(corpus.identities) if known == data.fingerprint]
            with self._loader(corpus, position) as loader:
                for step, (firsts, ends) in zip(steps, loader.positions(numbers), strict=False):
                    # Each piece of the batch overlaps the ranges from its low up to its high.
                    lows, highs = stops.searchsorted(firsts, "right"), starts.searchsorted(ends)
                    held = map(range, lows[lows < highs].tolist(), highs[lows < highs].tolist())
                    for number in set(itertools.chain(*held)):
                        found[number].append(step)
        return found

    def _stretches(self) -> list[tuple[DataPosition, range]]:
        """Return each position at which the settings changed, and the steps done with those."""
        logged = [entry["step"] for entry in MetricsLog(self._run).read()]
        last = max([*logged, *(position.step for position in self._positions)])
        groups = itertools.groupby(self._positions, key=lambda position: position.settings)
        firsts = [next(positions) for _, positions in groups]
        ends = [*(position.step for position in firsts[1:]), last]
        return [(at, range(at.step + 1, end + 1)) for at, end in zip(firsts, ends, strict=True)]

    def _position_before(self, step: int) -> DataPosition:
        if earlier := [position for position in self._positions if position.step < step]:
            return earlier[-1]
        advice = "restore it"
        if self._positions:
            advice += f", or give a {named('step')} after {self._positions[0].step}"
        raise ShardmillError(
            f"{self._log.path} has lost the loader's state before step {step}: {advice}"
        )

    def _open(self, position: DataPosition) -> Corpus:
        """Open the data that the run had at this position."""
        settings = with_usable_tokenizer(self._following_moves(position), self._run)
        require_sources(settings, self._run)
        corpus = open_corpus(settings)
        corpus.begin(position)
        corpus.set_rows(settings.section(RowsConfig, document_mask=False), position.legacy)
        return corpus

    @contextlib.contextmanager
    def _loader(
        self, corpus: Corpus, position: DataPosition, rank: int = 0, world_size: int = 1
    ) -> Iterator[Any]:
        """Yield one rank's loader, as it stood at this position."""
        settings, ranks = position.settings, Ranks(pick_device("cpu"), rank, world_size)
        order = settings.section(OrderConfig)
        curriculum = make_curriculum(order, corpus, settings.batch_size, settings.steps)
        if curriculum and (checkpoint := find_checkpoint(self._run)):
            curriculum.load_state_dict(checkpoint.tensors("curriculum"))
        with corpus.loader(position.mix.schedule, settings.batch_size, ranks, curriculum) as loader:
            loader.load_state_dict(position.loader)
            yield loader

    def _following_moves(self, position: DataPosition) -> Settings:
        """Return its settings, but find each source that has gone where the run last found it."""

        def by_fingerprint(position: DataPosition) -> Iterator[tuple[str, Any]]:
            fingerprints = [source["fingerprint"] for source in position.first_loader["sources"]]
            return zip(fingerprints, position.settings.sources, strict=True)

        try:
            latest = dict(itertools.chain.from_iterable(map(by_fingerprint, self._positions)))
            sources = [
                old if os.path.exists(old.location) else old._replace(location=latest[key].location)
                for key, old in by_fingerprint(position)
            ]
        except (LookupError, TypeError, ValueError):  # the loader will say what is damaged
            return position.settings
        return position.settings.replaced(**{position.settings.source_kind: sources})
