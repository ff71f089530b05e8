"""The `shardmill` executable: it finds the command, and runs it."""

import importlib
import sys
from typing import NoReturn

from shardmill import __version__
from shardmill.cli import data
from shardmill.cli.command import Parser, run_command

_DATA_COMMANDS = {
    "prep": "tokenize text into shards",
    "retokenize": "turn shards into those of another vocabulary",
    "curate": "filter, deduplicate, decontaminate, mix and shuffle shards",
    "convert": "write the same documents in another format",
    "fit-tokenizer": "fit a byte-level BPE or SuperBPE to text",
    "info": "counts, vocabulary and document lengths",
    "show": "documents as text, and where they came from",
    "search": "find a phrase, and the steps that trained on it",
    "verify": "check checksums, headers, ids and the index",
}
_MODEL_COMMANDS = {
    "train": "train a model, or carry on with a run",
    "generate": "continue a prompt",
    "evaluate": "score a model on shards and on tasks",
    "export": "write a model as a folder that transformers loads",
    "trace": "the batch that a run trained on at one step",
    "compare": "the settings, results and curves of several runs",
}
_COMMANDS = _DATA_COMMANDS | _MODEL_COMMANDS


def dispatch(command: str | None, prog: str | None) -> NoReturn:
    arguments = sys.argv[1:]
    if command is None:
        command, arguments = _command_named(arguments), arguments[1:]
    prog = prog or f"shardmill {command}"
    run_command(lambda: _run(command, prog, arguments), uses_blas=command in _MODEL_COMMANDS)


def _command_named(arguments: list[str]) -> str:
    if arguments and arguments[0] in _COMMANDS:
        return arguments[0]
    listing = "\n\n".join(
        "\n".join([title, *(f"  {name:<15}{about}" for name, about in commands.items())])
        for title, commands in (("data:", _DATA_COMMANDS), ("models:", _MODEL_COMMANDS))
    )
    about = f"From raw text to a trained GPT.\n\n{listing}"
    parser = Parser("shardmill", about, "`shardmill COMMAND --help` lists a command's options.")
    parser.usage = "%(prog)s COMMAND [options]"
    parser.add_argument("--version", action="version", version=f"shardmill {__version__}")
    parser.parse_known_args(arguments[:1])
    if not arguments:
        parser.exit(2, parser.format_help())
    import difflib

    close = difflib.get_close_matches(arguments[0].lower(), _COMMANDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Begin with one of {', '.join(_COMMANDS)}"
    return parser.error(f"there is no command {arguments[0]!r}. {advice}")


def _run(command: str, prog: str, arguments: list[str]) -> int | None:
    if command in _MODEL_COMMANDS:
        return importlib.import_module(f"shardmill.cli.{command}").main(prog, arguments)
    return getattr(data, command.replace("-", "_"))(Parser(prog, _COMMANDS[command]), arguments)
