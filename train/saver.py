"""Writes checkpoints in the background, one at a time."""

import threading
from collections.abc import Callable
from typing import Self

from train.parallel import Ranks

_SECONDS_BETWEEN_LOOKS = 1


class Saver:
    """Only the first rank writes, but all must call `wait` together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._done, self._errors = threading.Event(), list[BaseException]()
        self._done.set()

    def start(self, write: Callable[[], None]) -> None:
        def work() -> None:
            try:
                write()
            except BaseException as error:
                self._errors.append(error)
            finally:
                self._done.set()

        self._done.clear()
        threading.Thread(target=work, name="shardmill-checkpoint", daemon=True).start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._errors:
            raise self._errors.pop()

    def wait(self) -> None:
        """In many short collectives: NCCL gives up on one that takes ten minutes."""
        while self._ranks.sum(not self._done.wait(_SECONDS_BETWEEN_LOOKS)):
            pass
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that fails still gets the checkpoint from before. Only a second Ctrl-C won't."""
        if kind is not KeyboardInterrupt:
            self._done.wait()
