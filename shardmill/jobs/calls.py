"""A worker that calls the functions that it is sent. Passes and `shardmill search` use one."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmill.errors import ShardmillError, call_spelling, current_spelling, named
from shardmill.shards.manifest.manifest import JOB_FILE
from shardmill.storage.folder import Folder, shown


class LostWork(Exception):
    """Scratch files are gone or damaged. The driver can recover, by doing their work again."""


@dataclass(eq=False)
class CallRequest:
    """Call `function(context, *arguments)`. The function must be importable by its name."""

    function: Callable[..., Any]
    arguments: tuple


class CallWorker:
    """Answers a `CallRequest`. If it has a `work` folder, every machine must see that folder."""

    def __init__(self, context: Any, work: Folder | None = None) -> None:
        self._context, self._work = context, work
        self._spelling = current_spelling()  # so that errors name settings as the driver does

    def handle(self, request: Any) -> Any:
        """Return the result, or else the exception, so that the driver always gets an answer."""
        with call_spelling(self._spelling):
            try:
                return self._answer(request)
            except LostWork as lost:
                return lost
            # These are made anew, because a subclass or its cause may not survive pickling.
            except ShardmillError as error:
                return ShardmillError(str(error))
            except OSError as error:
                return OSError(error.errno, error.strerror or str(error), error.filename)
            except MemoryError:
                return ShardmillError(
                    f"a worker ran out of memory. Carry on with fewer {named('workers')}"
                )
            except BaseException:  # a panic in Rust is not an Exception
                return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")

    def check_node(self) -> str | None:
        if self._work is None or self._work.stat(JOB_FILE):
            return None
        return f"it does not see {shown(self._work.location)}. Use shared storage"

    def _answer(self, request: Any) -> Any:
        return request.function(self._context, *request.arguments)
