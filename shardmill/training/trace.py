"""What a run saw at one step, for hunting loss spikes."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, as_count
from shardmill.io.console import plural
from shardmill.loader.batch import Batch
from shardmill.model.device import pick_device
from shardmill.training.checkpoint import find_checkpoint
from shardmill.training.curriculum import make_curriculum
from shardmill.training.data import Corpus, open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.run_folder import LOADER_STATES, StepLog, saved_settings


def replay(run: Path, step: int) -> tuple[Corpus, list[Batch]]:
    """The batches of all ranks at `step`, from the last loader state that the run noted before."""
    step = as_count("step", step)
    noted = [entry for entry in StepLog(run / LOADER_STATES).read() if entry["step"] < step]
    if not noted:
        raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")
    settings, state = saved_settings(noted[-1]["settings"], run), noted[-1]["loader"]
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
