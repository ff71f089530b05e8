"""Runs a command, and turns a mistake into one line on stderr and an exit status."""

import argparse
import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from shardmill.calls import check_servers
from shardmill.checks import as_local_path
from shardmill.cli.parser import Parser as Parser
from shardmill.console import say
from shardmill.errors import SettingError, ShardmillError, command_spelling
from shardmill.urls import redact, redact_error


def local_path(text: str) -> Path:
    """Refuse a URL, which `Path` would take for a folder's name. For `type=` of an argument."""
    try:
        return Path(as_local_path("path", text))
    except SettingError as error:  # argparse names the argument
        raise argparse.ArgumentTypeError(str(error).removeprefix("--path: ")) from None


def run_command(main: Callable[[], int | None], *, uses_blas: bool = True) -> NoReturn:
    """Run a command and exit. A mistake that is not ours ends in a line, not a traceback."""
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
