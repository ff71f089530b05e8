"""Pools of workers, as local processes (local.py) or Ray actors (ray.py). They know no jobs.

A `Pool` is given one `Handler`, and sends a pickled copy to each worker. A worker has two threads,
called *lanes*, and each lane answers one request at a time. The driver learns of new workers, of
answers and of lost workers by asking the pool for its *events*.
"""

from typing import Any, NamedTuple, Protocol

LANES = (0, 1)
MOST_TRIES = 4  # how often a request is sent, if its worker is lost each time
# A worker should use one core. These libraries would otherwise start a thread for every core.
ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# These have glibc keep the memory that one batch frees for the next, and put it in huge pages,
# which also speeds up look-ups in a tokenizer's tables. Arrow then uses the same memory.
ALLOCATOR = {
    "GLIBC_TUNABLES": (
        f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={16 << 20}"
        f":glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={64 << 20}"
    ),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


class Handler(Protocol):
    def handle(self, request: Any) -> Any:
        """Return the response to a request. This must not raise."""

    def check_node(self) -> str | None:
        """Return the reason why it cannot work on the machine it was sent to, or None."""


class WorkerReady(NamedTuple):
    worker: int


class Response(NamedTuple):
    worker: int
    lane: int
    result: Any


class WorkerLost(NamedTuple):
    """A worker is gone, and the requests that it had will not be answered."""

    worker: int


Event = WorkerReady | Response | WorkerLost


class Pool(Protocol):
    """Workers that are known by their numbers. Only `events` waits."""

    capacity: int  # how many workers it can run at once

    def start(self, count: int) -> None: ...

    def send(self, worker: int, lane: int, request: Any) -> None: ...

    def events(self, timeout: float) -> list[Event]: ...

    def close(self) -> None: ...
