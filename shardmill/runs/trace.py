"""`shardmill trace`: shows the batch that a run trained on at one step, to explain a loss spike."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.options import REQUIRED, Options, argument, option
from shardmill.runs.compare import as_run_folder


@dataclass(frozen=True)
class TraceOptions(Options):
    """Print the batch that a run trained on at one step, and its losses."""

    run: Path = argument("the run's folder", metavar="RUN", check=as_run_folder)
    step: int = option(REQUIRED, "the step, counted from 1", by_position=True)
    loss: bool = option(True, "run the model to get the losses; --no-loss is quicker")
    json: bool = option(
        False, "print JSON, with token ids, for each document in each row", only="command"
    )


@dataclass(frozen=True)
class Segment(Facts):
    """The tokens that one document has in one row of the batch."""

    row: int
    start: int  # its first position in the row
    source: str
    document: int
    origin: str | None  # the file and the row of it that the document came from
    targets: int  # how many of its tokens are trained on
    loss: float | None  # their mean loss
    row_loss: float | None
    text: str | None  # None if the run has no tokenizer
    tokens: list[int]


@operation(TraceOptions)
def trace(options: TraceOptions) -> Iterator[Segment]:
    """Return the pieces of documents that a run trained on at one step, row by row.

    The losses are those under the weights of the nearest checkpoint.

    >>> run = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> sum(len(segment.tokens) for segment in shardmill.trace(run, step=2))
    64
    """
    # These import torch, which --help should not wait for.
    from shardmill.runs.history import RunHistory
    from shardmill.runs.token_losses import token_losses

    corpus, batches = RunHistory(options.run).replay(options.step)
    assert corpus.rows is not None
    losses = token_losses(options.run, options.step, batches, corpus.rows) if options.loss else None
    rows = (
        row
        for batch in batches
        for row in zip(batch.x, batch.y, batch.source, batch.document, batch.position, strict=True)
    )
    for number, (x, y, source, document, position) in enumerate(rows):
        nats = next(losses) if losses else None
        starts = (position == 0).nonzero()[:, 0].tolist()
        for start, stop in itertools.pairwise([*starts, len(x)]):
            if document[start] < 0:  # padding
                continue
            tokens = x[start:stop].tolist()
            yield Segment(
                row=number,
                start=start,
                source=corpus.names[source[start]],
                document=int(document[start]),
                origin=corpus.origin(int(source[start]), int(document[start])),
                targets=int((y[start:stop] >= 0).sum()),
                loss=_mean_loss(nats, y, slice(start, stop)),
                row_loss=_mean_loss(nats, y, slice(None)),
                text=corpus.tokenizer.decode(tokens) if corpus.tokenizer else None,
                tokens=tokens,
            )


def _mean_loss(nats: Any, y: Any, span: slice) -> float | None:
    """Average a row's losses over the targets in `span`. Return None if that is not a number."""
    if nats is None:
        return None
    loss = nats[span][y[span] >= 0].mean().item()
    return loss if math.isfinite(loss) else None


def print_segments(segments: Iterator[Segment], options: TraceOptions) -> None:
    """Print each segment, and then which document raises the batch's loss most."""
    nats: dict[str, float] = defaultdict(float)
    targets = Counter[str]()
    for segment in segments:
        print(json.dumps(segment) if options.json else _formatted(segment), flush=True)
        if segment.loss is not None:
            nats[_document(segment)] += segment.loss * segment.targets
            targets[_document(segment)] += segment.targets
    if not targets:
        return
    # The highest mean loss would be that of some stray token at the end of a row.
    mean = sum(nats.values()) / targets.total()
    worst = max(targets, key=lambda name: nats[name] - mean * targets[name])
    own = f"{nats[worst] / targets[worst]:.4f} over {plural(targets[worst], 'target')}"
    say(f"the batch's loss is {mean:.4f}. Most of all, {worst} raises it, with {own}")


def _document(segment: Segment) -> str:
    origin = f" ({segment.origin})" if segment.origin else ""
    return f"{segment.source}, document {segment.document}{origin}"


def _formatted(segment: Segment) -> str:
    heading = (
        f"--- row {segment.row}: {_document(segment)}, "
        f"{plural(len(segment.tokens), 'token')}, {plural(segment.targets, 'target')}"
    )
    if segment.loss is not None:
        heading += f", loss {segment.loss:.4f}"
    if segment.row_loss not in (None, segment.loss):
        heading += f" (the row's is {segment.row_loss:.4f})"
    text = " ".join(map(str, segment.tokens)) if segment.text is None else segment.text
    return printable(f"{heading}\n{text}")
