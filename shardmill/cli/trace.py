"""`shardmill trace`: print the batch that a run trained on at one step."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardmill.cli.command import Parser
from shardmill.io.console import plural, printable


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(prog, "Print the batch that a run trained on at one step.")
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--step", required=True, metavar="N", help="counted from 1")
    parser.add_argument("--json", action="store_true", help="one object a line, with token ids")
    args = parser.parse_args(arguments)

    from shardmill.training.trace import replay, segments

    for segment in segments(*replay(args.run, args.step)):
        print(json.dumps(segment) if args.json else _formatted(segment))


def _formatted(segment: dict[str, Any]) -> str:
    origin = f" ({segment['origin']})" if segment["origin"] else ""
    heading = (
        f"--- row {segment['row']}: {segment['source']}, document {segment['document']}{origin}, "
        f"{plural(len(segment['tokens']), 'token')}, {plural(segment['targets'], 'target')}"
    )
    text = " ".join(map(str, segment["tokens"])) if segment["text"] is None else segment["text"]
    return printable(f"{heading}\n{text}")
