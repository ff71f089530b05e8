"""python -m train.trace: what a run saw at one step, for hunting loss spikes."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.cli.command import Parser, count
from shardmill.errors import ShardmillError
from shardmill.io.console import plural, printable

if TYPE_CHECKING:
    from shardmill.loader.batch import Batch
    from shardmill.training.data import Corpus


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser("python -m train.trace", "Print the batch that a run trained on at one step.")
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--step", type=count, required=True, metavar="N", help="counted from 1")
    parser.add_argument("--json", action="store_true", help="one object a line, with token ids")
    args = parser.parse_args(arguments)

    corpus, batches = replay(args.run, args.step)
    for piece in pieces(corpus, batches):
        print(json.dumps(piece) if args.json else _formatted(piece))


def replay(run: Path, step: int) -> tuple["Corpus", list["Batch"]]:
    """The batches of all ranks at `step`, from the last place that the run noted before it."""
    from shardmill.model.device import pick_device
    from shardmill.training.checkpoint import find_checkpoint
    from shardmill.training.config import Settings
    from shardmill.training.data import open_corpus
    from shardmill.training.distributed import Ranks
    from shardmill.training.plan import make_curriculum
    from shardmill.training.run_folder import StepLog

    places = [place for place in StepLog(run / "places.jsonl").read() if place["step"] < step]
    if not places:
        raise ShardmillError(f"{run} is not a run: give a folder that `python -m train` wrote")
    settings, state = Settings.from_json(places[-1]["settings"]), places[-1]["loader"]
    if step > settings.steps:
        raise ShardmillError(f"{run} has {plural(settings.steps, 'step')}: give a lower --step")
    corpus = open_corpus(settings)
    corpus.prepare(settings)
    curriculum = make_curriculum(settings, corpus)
    if curriculum and (checkpoint := find_checkpoint(run)):
        curriculum.load_state_dict(checkpoint.tensors("curriculum").arrays())

    batches, world_size = [], len(state) if settings.text else 1
    for rank in range(world_size):
        ranks = Ranks(pick_device("cpu"), rank, world_size)
        with corpus.loader(settings, ranks, curriculum) as loader:
            loader.load_state_dict(state)
            loader.skip(step - 1 - places[-1]["step"])
            batches.append(next(loader))
    return corpus, batches


def pieces(corpus: "Corpus", batches: list["Batch"]) -> Iterator[dict[str, Any]]:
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


def _formatted(piece: dict[str, Any]) -> str:
    origin = f" ({piece['origin']})" if piece["origin"] else ""
    heading = (
        f"--- row {piece['row']}: {piece['source']}, document {piece['document']}{origin}, "
        f"{plural(len(piece['tokens']), 'token')}, {plural(piece['targets'], 'target')}"
    )
    text = " ".join(map(str, piece["tokens"])) if piece["text"] is None else piece["text"]
    return printable(f"{heading}\n{text}")
