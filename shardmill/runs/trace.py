"""What a run saw at one step, for hunting loss spikes, and at which steps it saw some tokens."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from shardmill.console import plural
from shardmill.errors import ShardmillError, named
from shardmill.loader.batch import Batch
from shardmill.model.device import pick_device
from shardmill.shards import Dataset
from shardmill.storage.folder import shown
from shardmill.training.checkpoint.files import find_checkpoint
from shardmill.training.checkpoint.run_folder import (
    LOADER_STATES,
    METRICS,
    StepLog,
    require_sources,
    saved_settings,
)
from shardmill.training.config.mix_history import Mix
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import Corpus, RowsOfStep
from shardmill.training.data.opening import open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum


class RunHistory:
    """The states that a run noted of its loader, from which any step can be planned again."""

    def __init__(self, run: Path) -> None:
        self._run, self._entries = run, StepLog(run / LOADER_STATES).read()
        if not (run / "checkpoints").exists() and not (run / LOADER_STATES).exists():
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")

    def replay(self, step: int) -> tuple[Corpus, list[Batch]]:
        """The batches of all ranks at `step`."""
        entry = self._entry_before(step)
        corpus, curriculum = self._open(entry)
        if step > (steps := corpus.settings.steps):
            raise ShardmillError(
                f"{self._run} has {plural(steps, 'step')}: give a lower {named('step')}"
            )
        batches, world_size = [], len(entry["loader"]) if corpus.settings.text else 1
        for rank in range(world_size):
            ranks = Ranks(pick_device("cpu"), rank, world_size)
            with corpus.loader(ranks, curriculum) as loader:
                loader.load_state_dict(entry["loader"])
                loader.skip(step - 1 - entry["step"])
                batches.append(next(loader))
        return corpus, batches

    def require_source(self, data: Dataset) -> None:
        if self._entry_before(1)["settings"].get("text"):
            raise ShardmillError(f"{self._run} was trained on text, and not on shards")
        known = (self._open(entry)[0].identities for entry, _ in self._stretches())
        if not any(data.fingerprint in identities for identities in known):
            specs = self._entries[-1]["settings"]["shards"]
            sources = ", ".join(shown(spec.rpartition(":")[0]) for spec in specs)
            raise ShardmillError(
                f"{self._run} was not trained on {shown(str(data.path))}: search {sources}"
            )

    def steps_with(self, data: Dataset, ranges: np.ndarray) -> list[list[int]]:
        """For each of these sorted ranges of tokens, the steps whose `x` had any of it.

        Only the steps that the run has done count. Rows are planned, and no token is read.
        """
        starts, stops = ranges.T.copy()
        found: list[list[int]] = [[] for _ in ranges]
        for entry, steps in self._stretches() if len(ranges) else ():
            corpus, curriculum = self._open(entry)
            numbers = [n for n, known in enumerate(corpus.identities) if known == data.fingerprint]
            with corpus.loader(Ranks(pick_device("cpu"), 0, 1), curriculum) as loader:
                loader.load_state_dict(entry["loader"])
                for step, (firsts, ends) in zip(steps, loader.positions(numbers), strict=False):
                    lows, highs = stops.searchsorted(firsts, "right"), starts.searchsorted(ends)
                    held = map(range, lows[lows < highs].tolist(), highs[lows < highs].tolist())
                    for number in set(itertools.chain(*held)):
                        found[number].append(step)
        return found

    def _stretches(self) -> list[tuple[dict[str, Any], range]]:
        """Each entry at which the settings changed, and the steps that were done under those."""
        logged = StepLog(self._run / METRICS).read()
        last = max(entry["step"] for entry in (*self._entries, *logged))
        groups = itertools.groupby(self._entries, key=lambda entry: entry["settings"])
        firsts = [next(entries) for _, entries in groups]
        ends = [*(entry["step"] for entry in firsts[1:]), last]
        return [(e, range(e["step"] + 1, end + 1)) for e, end in zip(firsts, ends, strict=True)]

    def _entry_before(self, step: int) -> dict[str, Any]:
        if noted := [entry for entry in self._entries if entry["step"] < step]:
            return noted[-1]
        later = (
            f", or give a {named('step')} after {self._entries[0]['step']}" if self._entries else ""
        )
        raise ShardmillError(
            f"{self._run / LOADER_STATES} has lost the loader's state before step {step}: "
            f"restore it{later}"
        )

    def _open(self, entry: dict[str, Any]) -> tuple[Corpus, RowsOfStep]:
        """The data as it was at an entry, and the curriculum."""
        settings = saved_settings(entry["settings"], self._run)
        _follow_moves(settings, entry["loader"], self._entries)
        require_sources(settings, self._run)
        corpus = open_corpus(settings)
        corpus.prepare(entry.get("first_version", 2))
        given, whole = Mix.saved(entry)
        corpus.schedule = whole.of(given.keys)
        curriculum = make_curriculum(settings, corpus)
        if curriculum and (checkpoint := find_checkpoint(self._run)):
            curriculum.load_state_dict(checkpoint.tensors("curriculum"))
        return corpus, curriculum


def replay(run: Path, step: int) -> tuple[Corpus, list[Batch]]:
    return RunHistory(run).replay(step)


def _follow_moves(settings: Settings, state: Any, entries: list[dict[str, Any]]) -> None:
    """Read each source where the run last found it, which may not be where it was at that step."""

    def fingerprints(state: Any) -> list[str]:
        first = state[0] if isinstance(state, list) else state  # text has one for each rank
        return [source["fingerprint"] for source in first["sources"]]

    kind, paths = "text" if settings.text else "shards", dict[str, str]()
    with contextlib.suppress(LookupError, TypeError, ValueError):  # the loader names any damage
        for entry in entries:
            specs = zip(fingerprints(entry["loader"]), entry["settings"][kind], strict=True)
            paths |= {fingerprint: spec.rpartition(":")[0] for fingerprint, spec in specs}
        moved = []
        for fingerprint, spec in zip(fingerprints(state), getattr(settings, kind), strict=True):
            path, _, weight = spec.rpartition(":")
            moved.append(spec if os.path.exists(path) else f"{paths[fingerprint]}:{weight}")
        setattr(settings, kind, tuple(moved))


def segments(
    corpus: Corpus, batches: list[Batch], losses: Iterator[Tensor] | None = None
) -> Iterator[dict[str, Any]]:
    """Each run of tokens from one document, row by row. `losses` are those of each row's tokens."""

    def mean(nats: Tensor | None, y: Tensor, span: slice) -> float | None:
        is_target = y[span] >= 0
        loss = math.nan if nats is None else nats[span][is_target].mean().item()
        return loss if math.isfinite(loss) else None

    rows = (
        row
        for batch in batches
        for row in zip(batch.x, batch.y, batch.source, batch.document, batch.position, strict=True)
    )
    for number, (x, y, source, document, position) in enumerate(rows):
        nats = next(losses) if losses else None
        starts = (position == 0).nonzero()[:, 0].tolist()
        for start, stop in itertools.pairwise([*starts, len(x)]):
            if document[start] < 0:
                continue
            tokens = x[start:stop].tolist()
            yield {
                "row": number,
                "start": start,
                "source": corpus.names[source[start]],
                "document": int(document[start]),
                "origin": corpus.origin(int(source[start]), int(document[start])),
                "targets": int((y[start:stop] >= 0).sum()),
                "loss": mean(nats, y, slice(start, stop)),
                "row_loss": mean(nats, y, slice(None)),
                "text": corpus.tokenizer.decode(tokens) if corpus.tokenizer else None,
                "tokens": tokens,
            }
