"""What a run saw at one step, for hunting loss spikes."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, as_count
from shardmill.io.console import plural
from shardmill.loader.batch import Batch
from shardmill.model.device import pick_device
from shardmill.training.checkpoint import find_checkpoint
from shardmill.training.config import Settings
from shardmill.training.curriculum import make_curriculum
from shardmill.training.data import Corpus, open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.run_folder import LOADER_STATES, StepLog, require_sources, saved_settings


def replay(run: Path, step: int) -> tuple[Corpus, list[Batch]]:
    """The batches of all ranks at `step`, from the last loader state that the run noted before."""
    step = as_count("step", step)
    entries = StepLog(run / LOADER_STATES).read()
    if not (noted := [entry for entry in entries if entry["step"] < step]):
        if not (run / "checkpoints").exists() and not (run / LOADER_STATES).exists():
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")
        later = f", or give a --step after {entries[0]['step']}" if entries else ""
        raise ShardmillError(
            f"{run / LOADER_STATES} has lost the loader's state before step {step}: "
            f"restore it{later}"
        )
    settings, state = saved_settings(noted[-1]["settings"], run), noted[-1]["loader"]
    _follow_moves(settings, state, entries)
    require_sources(settings, run)
    if step > settings.steps:
        raise ShardmillError(f"{run} has {plural(settings.steps, 'step')}: give a lower --step")
    corpus = open_corpus(settings)
    corpus.prepare()
    curriculum = make_curriculum(settings, corpus.sizes)
    if curriculum and (checkpoint := find_checkpoint(run)):
        curriculum.load_state_dict(checkpoint.tensors("curriculum"))

    batches, world_size = [], len(state) if settings.text else 1
    for rank in range(world_size):
        ranks = Ranks(pick_device("cpu"), rank, world_size)
        with corpus.loader(ranks, curriculum) as loader:
            loader.load_state_dict(state)
            loader.skip(step - 1 - noted[-1]["step"])
            batches.append(next(loader))
    return corpus, batches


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


def segments(corpus: Corpus, batches: list[Batch]) -> Iterator[dict[str, Any]]:
    """Each run of tokens from one document, row by row."""
    rows = (
        row
        for batch in batches
        for row in zip(batch.x, batch.y, batch.source, batch.document, batch.position, strict=True)
    )
    for number, (x, y, source, document, position) in enumerate(rows):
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
                "text": corpus.tokenizer.decode(tokens) if corpus.tokenizer else None,
                "tokens": tokens,
            }
