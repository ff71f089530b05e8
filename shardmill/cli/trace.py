"""`shardmill trace`: print the batch that a run trained on at one step, and its losses."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardmill.checks import as_count
from shardmill.cli.command import Parser, local_path
from shardmill.console import plural, printable, say


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(prog, "Print the batch that a run trained on at one step, and its losses.")
    parser.add_argument("run", type=local_path, metavar="RUN")
    parser.add_argument("--step", required=True, metavar="N", help="counted from 1")
    parser.add_argument("--json", action="store_true", help="one object a line, with token ids")
    parser.add_argument("--no-loss", action="store_true", help="do not run the model, to be quick")
    args = parser.parse_args(arguments)
    step = as_count("step", args.step)

    from shardmill.runs.token_losses import token_losses
    from shardmill.runs.trace import replay, segments

    corpus, batches = replay(args.run, step)
    losses = None if args.no_loss else token_losses(args.run, step, batches, corpus.settings)
    nats, targets = Counter[str](), Counter[str]()
    for segment in segments(corpus, batches, losses):
        print(json.dumps(segment) if args.json else _formatted(segment), flush=True)
        if segment["loss"] is not None:
            nats[_document(segment)] += segment["loss"] * segment["targets"]
            targets[_document(segment)] += segment["targets"]
    if targets:
        # Not the highest loss, which would be that of some stray token at the end of a row.
        mean = nats.total() / targets.total()
        worst = max(targets, key=lambda name: nats[name] - mean * targets[name])
        own = f"{nats[worst] / targets[worst]:.4f} over {plural(targets[worst], 'target')}"
        say(
            printable(f"the batch's loss is {mean:.4f}. Most of all, {worst} raises it, with {own}")
        )


def _document(segment: dict[str, Any]) -> str:
    origin = f" ({segment['origin']})" if segment["origin"] else ""
    return f"{segment['source']}, document {segment['document']}{origin}"


def _formatted(segment: dict[str, Any]) -> str:
    heading = (
        f"--- row {segment['row']}: {_document(segment)}, "
        f"{plural(len(segment['tokens']), 'token')}, {plural(segment['targets'], 'target')}"
    )
    if segment["loss"] is not None:
        heading += f", loss {segment['loss']:.4f}"
    if segment["row_loss"] not in (None, segment["loss"]):
        heading += f" (the row's is {segment['row_loss']:.4f})"
    text = " ".join(map(str, segment["tokens"])) if segment["text"] is None else segment["text"]
    return printable(f"{heading}\n{text}")
