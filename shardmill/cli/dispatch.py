"""Finds a command in the table, runs it, and turns a mistake into one line and an exit status."""

import contextlib
import difflib
import errno
import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shardmill import __version__
from shardmill.calls import check_servers
from shardmill.cli.parser import Parser, parse, spellings
from shardmill.cli.table import COMMANDS, DATA_COMMANDS, MODEL_COMMANDS, Command
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, command_spelling
from shardmill.urls import redact, redact_error


def dispatch(command: str | None, prog: str | None) -> NoReturn:
    """Run the command `command`, or else the one that the first argument names, and exit."""
    arguments = sys.argv[1:]
    if command is None:
        command, arguments = _command_named(arguments), arguments[1:]
    prog = prog or f"shardmill {command}"
    run_command(lambda: run(command, prog, arguments), uses_blas=command in MODEL_COMMANDS)


def _command_named(arguments: list[str]) -> str:
    """Return the command that the arguments begin with, or exit with help or an error."""
    if arguments and arguments[0] in COMMANDS:
        return arguments[0]
    listing = "\n\n".join(
        "\n".join([title, *(f"  {name:<16}{each.summary}" for name, each in commands.items())])
        for title, commands in (("data:", DATA_COMMANDS), ("models:", MODEL_COMMANDS))
    )
    about = f"From raw text to a trained GPT.\n\n{listing}"
    parser = Parser("shardmill", about, "`shardmill COMMAND --help` lists a command's options.")
    parser.usage = "%(prog)s COMMAND [options]"
    parser.add_argument("--version", action="version", version=f"shardmill {__version__}")
    parser.parse_known_args(arguments[:1])
    if not arguments:
        parser.exit(2, parser.format_help())
    close = difflib.get_close_matches(arguments[0].lower(), COMMANDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Begin with one of {', '.join(COMMANDS)}"
    return parser.error(f"there is no command {arguments[0]!r}. {advice}")


def run(name: str, prog: str, arguments: list[str]) -> int | None:
    """Parse a command's flags, make its call and print the result. Return the exit status."""
    command = COMMANDS[name]
    options_type = _load(command, command.options)
    with command_spelling(spellings(options_type)):
        options = parse(options_type, prog, arguments)
        with _workers_starting(command, options):
            result = _load(command, command.call).with_options(options)
        if command.printer:
            return command.load(command.printer)(result, options)
    return None


def _workers_starting(command: Command, options: Any) -> contextlib.AbstractContextManager[None]:
    """Let local workers import a command on another core, if this process has yet to import it."""
    module = f"shardmill.{command.module}"
    if not command.starts_workers_early or options.ray or module in sys.modules:
        return contextlib.nullcontext()
    from shardmill.jobs.executors.fork_server import started_early

    return started_early(module)


def _load(command: Command, name: str) -> Any:
    """Import a part of a command, and keep the garbage collector from searching what that makes.

    Modules last as long as the process. Searching torch's, again and again, takes about a second.
    """
    modules_before = len(sys.modules)
    gc.disable()
    try:
        return command.load(name)
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()
        gc.enable()


def run_command(main: Callable[[], int | None], *, uses_blas: bool = True) -> NoReturn:
    """Run a command and exit. A user's mistake ends in a line, not a traceback."""
    if not uses_blas:  # importing NumPy would start a spinning thread for every core
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that are not UTF-8
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(lambda *args, **more: _redacted(make_record(*args, **more)))
    try:
        with command_spelling({}):
            check_servers()
            status = main()
        sys.stdout.flush()
    except ShardmillError as error:
        _fail(str(error), 2 if isinstance(error, SettingError) else 1)
    except BrokenPipeError:  # as in `... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        path = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = ". Make room, then run the same command to carry on" if full else ""
        _fail(f"{path}{error.strerror or error}{advice}")
    except KeyboardInterrupt as interrupt:
        say(": ".join(["interrupted", *interrupt.args]))
        sys.exit(130)
    except Exception as error:
        redact_error(error)
        raise
    finally:
        logging.setLogRecordFactory(make_record)
    sys.exit(status or 0)


def _redacted(record: logging.LogRecord) -> logging.LogRecord:
    """Libraries log the URLs that they ask for, such as an HF_ENDPOINT with its password."""
    with contextlib.suppress(TypeError, ValueError):  # `logging` itself reports a wrong format
        if (clean := redact(message := record.getMessage())) != message:
            record.msg, record.args = clean, ()
    if record.exc_info and record.exc_info[1]:
        redact_error(record.exc_info[1])
    return record


def _fail(message: str, status: int = 1) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)
