"""What every command shares: its parser, and how it ends. It imports nothing heavy."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shardmill.console import say
from shardmill.errors import KEYWORDS, SettingError, ShardmillError, as_count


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
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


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


def run_command(main: Callable[[], int | None], *, uses_blas: bool = True) -> NoReturn:
    """Run a command and exit. A mistake that is not ours ends in a line, not a traceback."""
    if not uses_blas:  # importing NumPy would start a spinning thread for every core
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that are not UTF-8
    token = KEYWORDS.set({})  # messages keep their flags
    try:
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
    finally:
        KEYWORDS.reset(token)
    sys.exit(status or 0)


def _fail(message: str, status: int = 1) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)
