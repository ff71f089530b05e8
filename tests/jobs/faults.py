"""Strikes a job at the n-th change that any of its processes makes to the output.

The point may also be how a change begins, such as "os.remove job.json".

The tests copy this to a `sitecustomize.py`, so that the driver and every worker load it.
"""

import os
import signal
import sys
import threading

_OUTPUT, _LOG = os.environ["FAULT_OUTPUT"], os.environ["FAULT_LOG"]
_POINT, _KIND = os.environ["FAULT_POINT"], os.environ["FAULT_KIND"]
_LOG_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_log = os.open(_LOG, _LOG_FLAGS)
_counting = threading.RLock()  # or two threads may read the same number, and skip the point
# So may two processes, if they share a position in the log.
os.register_at_fork(after_in_child=lambda: os.dup2(os.open(_LOG, _LOG_FLAGS), _log))


def _watch(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not (is_write or event in ("os.rename", "os.remove", "os.rmdir")):
        return
    if isinstance(arguments[0], int):  # a descriptor: its file was seen when opened, if it is ours
        return
    if arguments[0] == _LOG:
        return
    if not str(arguments[0]).startswith(_OUTPUT) and os.path.isabs(str(arguments[0])):
        return
    change = f"{event} {os.path.basename(str(arguments[0]))}"
    with _counting:
        os.write(_log, change.ljust(99)[:99].encode() + b"\n")
        number = os.lseek(_log, 0, os.SEEK_CUR) // 100
    if str(number) == _POINT or change.startswith(_POINT):
        match _KIND:
            case "everything":
                os.killpg(0, signal.SIGKILL)
            case "driver":
                os.kill(os.getpgrp(), signal.SIGKILL)
            case "itself":
                os.kill(os.getpid(), signal.SIGKILL)
            case "ctrl-c":
                os.killpg(0, signal.SIGINT)
            case "pause":
                os.killpg(0, signal.SIGSTOP)


# A test run that a shell put in the background would pass on that it ignores Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(_watch)
