"""The `shardmill` executable: it finds the command, and runs it."""

import importlib
import sys
from pkgutil import resolve_name
from typing import NoReturn

from shardmill import __version__
from shardmill.cli.command import run_command
from shardmill.cli.parser import Parser, parse, spellings
from shardmill.cli.table import COMMANDS, DATA_COMMANDS, MODEL_COMMANDS, full_name
from shardmill.errors import command_spelling


def dispatch(command: str | None, prog: str | None) -> NoReturn:
    arguments = sys.argv[1:]
    if command is None:
        command, arguments = _command_named(arguments), arguments[1:]
    prog = prog or f"shardmill {command}"
    run_command(lambda: run(command, prog, arguments), uses_blas=command in MODEL_COMMANDS)


def _command_named(arguments: list[str]) -> str:
    if arguments and arguments[0] in COMMANDS:
        return arguments[0]
    listing = "\n\n".join(
        "\n".join([title, *(f"  {name:<15}{each.summary}" for name, each in commands.items())])
        for title, commands in (("data:", DATA_COMMANDS), ("models:", MODEL_COMMANDS))
    )
    about = f"From raw text to a trained GPT.\n\n{listing}"
    parser = Parser("shardmill", about, "`shardmill COMMAND --help` lists a command's options.")
    parser.usage = "%(prog)s COMMAND [options]"
    parser.add_argument("--version", action="version", version=f"shardmill {__version__}")
    parser.parse_known_args(arguments[:1])
    if not arguments:
        parser.exit(2, parser.format_help())
    import difflib

    close = difflib.get_close_matches(arguments[0].lower(), COMMANDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Begin with one of {', '.join(COMMANDS)}"
    return parser.error(f"there is no command {arguments[0]!r}. {advice}")


def run(name: str, prog: str, arguments: list[str]) -> int | None:
    """Parse a command's flags, make its call and print the result. Return the exit status."""
    command = COMMANDS[name]
    try:
        options_type = resolve_name(full_name(command, "options"))
    except (ImportError, AttributeError):  # TEMPORARY, until every command has its options
        return _run_old(name, prog, arguments)
    with command_spelling(spellings(options_type)):
        options = parse(options_type, prog, arguments)
        result = resolve_name(full_name(command, "call")).__wrapped__(options)
        if command.printer:
            return resolve_name(full_name(command, "printer"))(result, options)
    return None


def _run_old(name: str, prog: str, arguments: list[str]) -> int | None:
    with command_spelling({"src_tokenizer": "--from"}):
        if name in MODEL_COMMANDS:
            return importlib.import_module(f"shardmill.cli.{name}").main(prog, arguments)
        data = importlib.import_module("shardmill.cli.data")
        return getattr(data, name.replace("-", "_"))(Parser(prog, name), arguments)
