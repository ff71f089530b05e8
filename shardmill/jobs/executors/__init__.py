"""Executors: pools of workers, as local processes or as Ray actors. They know nothing of jobs.

A pool gets one picklable `Handler`, and each worker a copy. A worker has two threads, called lanes,
and each lane answers one request at a time.
"""

from typing import Any, NamedTuple, Protocol

LANES = (0, 1)
MOST_TRIES = 4  # of a request whose worker is lost each time
# Each worker is one core's work. The libraries would otherwise start a thread for every core.
ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Handler(Protocol):
    def handle(self, request: Any) -> Any:
        """Returns the response. It must not raise."""

    def check_node(self) -> str | None:
        """On another machine, returns what keeps it from working there, if anything does."""


class WorkerReady(NamedTuple):
    worker: int


class Response(NamedTuple):
    worker: int
    lane: int
    result: Any


class WorkerLost(NamedTuple):
    """Its requests will not be answered."""

    worker: int


Event = WorkerReady | Response | WorkerLost


class Pool(Protocol):
    capacity: int  # how many workers it can run at once

    def start(self, count: int) -> None: ...

    def send(self, worker: int, lane: int, request: Any) -> None: ...

    def events(self, timeout: float) -> list[Event]: ...

    def close(self) -> None: ...
