"""What the driver needs of an executor."""

from dataclasses import dataclass
from typing import Any, Protocol

from shardmill.jobs.orders import Order

# Each worker is one core's work. The libraries would otherwise start a thread for every core.
ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Ready:
    worker: int


@dataclass(frozen=True)
class Answered:
    worker: int
    is_encode: bool  # a worker has at most one such order at a time, and one other
    answer: Any


@dataclass(frozen=True)
class Gone:
    """Its orders will not be answered."""

    worker: int


Event = Ready | Answered | Gone


class Pool(Protocol):
    @property
    def capacity(self) -> int:
        """How many workers it can run at once."""

    def start(self, count: int) -> None: ...

    def send(self, worker: int, order: Order) -> None: ...

    def events(self, timeout: float) -> list[Event]: ...

    def close(self) -> None: ...
