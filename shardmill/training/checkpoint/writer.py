"""Writing checkpoints while training goes on."""

import threading
from collections.abc import Callable
from typing import Self

from shardmill.training.distributed import Ranks

_POLL_SECONDS = 1


class CheckpointWriter:
    """Writes in the background, one at a time. All ranks must call `wait` together."""

    def __init__(self, ranks: Ranks, check_lock: Callable[[], None]) -> None:
        self._ranks, self._check_lock = ranks, check_lock
        self._done, self._errors = threading.Event(), list[BaseException]()
        self._done.set()

    def start(self, write: Callable[[Callable[[], None]], None]) -> None:
        """`write` gets the function that raises once the folder is no longer ours."""

        def work() -> None:
            try:
                write(self._check_lock)
            except BaseException as error:
                self._errors.append(error)
            finally:
                self._done.set()

        self._done.clear()
        threading.Thread(target=work, name="shardmill-checkpoint", daemon=True).start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._errors:
            self._check_lock()  # the cause, if the folder went from under the write
            raise self._errors.pop()

    def wait(self) -> None:
        """In many short collectives: NCCL gives up on one that takes ten minutes."""
        while self._ranks.sum(not self._done.wait(_POLL_SECONDS)):
            pass
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A run that fails still gets the checkpoint from before. Only a second Ctrl-C won't."""
        if kind is not KeyboardInterrupt:
            self._done.wait()
