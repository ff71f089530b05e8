"""What every command shares: its parser, and how it ends. It imports nothing heavy."""

import argparse
import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from shardmill.console import say
from shardmill.errors import (
    KEYWORDS,
    SettingError,
    ShardmillError,
    as_count,
    as_local_path,
    check_servers,
)
from shardmill.urls import redact, redact_error


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, and which drops no repeated flag."""

    def __init__(self, prog: str, description: str | None = None, epilog: str = "") -> None:
        # Abbreviations would stop working whenever a later release adds a similar flag.
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog or None,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._values: dict[str, Any] = {}
        self.register("action", None, _Store)
        self.register("action", argparse.BooleanOptionalAction, _Switch)

    def refuse_other_value(self, action: argparse.Action, value: Any) -> None:
        """Refuse a repeated flag, of which argparse would keep only the last."""
        if action.option_strings and self._values.setdefault(action.dest, value) != value:
            self.error(f"{action.option_strings[0]} is given twice, with different values")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {redact(message)} (see {self.prog} --help)\n")


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.refuse_other_value(self, values)
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        super().__call__(parser, namespace, values, flag)
        parser.refuse_other_value(self, getattr(namespace, self.dest))


def count(text: str) -> int:
    """Parse a positive count such as 4096, 100M or 1.5B. For `type=` of a flag."""
    try:
        return as_count("count", text)
    except SettingError as error:  # argparse names the flag
        raise argparse.ArgumentTypeError(str(error).partition(": ")[2]) from None


def local_path(text: str) -> Path:
    """Refuse a URL, which `Path` would take for a folder's name. For `type=` of an argument."""
    try:
        return Path(as_local_path("path", text))
    except SettingError as error:  # argparse names the argument
        raise argparse.ArgumentTypeError(str(error).removeprefix("path: ")) from None


def run_command(main: Callable[[], int | None], *, uses_blas: bool = True) -> NoReturn:
    """Run a command and exit. A mistake that is not ours ends in a line, not a traceback."""
    if not uses_blas:  # importing NumPy would start a spinning thread for every core
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that are not UTF-8
    token = KEYWORDS.set({})  # messages keep their flags
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(lambda *args, **more: _redacted(make_record(*args, **more)))
    try:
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
        KEYWORDS.reset(token)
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
