"""Every command starts here. It handles Ctrl-C before it imports the rest, which takes time."""

import os
import signal
import sys
from types import FrameType


def main(command: str | None = None, prog: str | None = None) -> None:
    """Run `command`, or else the one that the first argument names, and exit."""
    before = signal.getsignal(signal.SIGINT)
    try:
        if before is signal.default_int_handler:  # not in the background, where it is ignored
            signal.signal(signal.SIGINT, _interrupt)
        from shardmill.cli.dispatch import dispatch

        dispatch(command, prog)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGINT, before)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Handle Ctrl-C. During an import, exit at once, since libraries mishandle the exception there.

    That loses nothing: every command is safe to kill at any moment.
    """
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os.write(2, b"interrupted\n")
            os._exit(130)
        frame = frame.f_back
    raise KeyboardInterrupt
