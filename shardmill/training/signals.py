"""Holds back Ctrl-C and SIGTERM until the step is done and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.training.distributed import Ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Signals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received: list[int] = []

    def on_this_rank(self) -> bool:
        return bool(self._received)

    def on_any_rank(self) -> bool:
        """All ranks must call this together."""
        return bool(self._ranks.sum(self.on_this_rank()))

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note the signals that come meanwhile. A second Ctrl-C still stops at once."""

        def note(number: int, frame: object) -> None:
            if number == signal.SIGINT and number in self._received:
                raise KeyboardInterrupt
            self._received.append(number)

        is_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in _SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_if_received(self) -> None:
        """End every rank as the signal would have, if any rank has had one."""
        interrupted, terminated = self._ranks.sum([number in self._received for number in _SIGNALS])
        if interrupted:
            raise KeyboardInterrupt
        if terminated:
            raise SystemExit(128 + signal.SIGTERM)
