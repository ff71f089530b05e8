"""Workers as Ray actors. One that is lost is replaced."""

import itertools
import logging
import os
import pickle
import socket
import time
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.jobs.executors.pool import ONE_THREAD, Answered, Event, Gone, Ready
from shardmill.jobs.orders import Encode, Order
from shardmill.jobs.worker import Worker
from shardmill.shards.manifest import JOB_FILE

_SECONDS_TO_CONNECT = 60
_SECONDS_WITHOUT_WORKERS = 600
_MOST_FAILED_STARTS = 3  # for each worker wanted


class _Actor:
    def load(self, pickled: bytes, env: dict[str, str]) -> str | None:
        """Returns what keeps this node from working, if anything does."""
        os.environ.update(env)  # not through `runtime_env`, which Ray shows and logs
        try:
            self._worker = pickle.loads(pickled)
            writer = self._worker.writer
            if writer.work.stat(JOB_FILE) is None:
                return f"{socket.gethostname()} does not see {writer.path}: use shared storage"
        except (ShardmillError, OSError) as error:
            return f"{socket.gethostname()}: {error}"
        return None

    def answer(self, order: Order) -> Any:
        return self._worker.answer(order)


class RayPool:
    def __init__(self, worker: Worker, address: str, env: dict[str, str]) -> None:
        self._env = env
        self._ray, self._is_our_connection = _connect(address)
        self._pickled = self._ray.put(pickle.dumps(worker))
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, tuple[int, bool | None]] = {}  # None: loading
        self._ready: set[int] = set()
        self._failed_starts, self._last_ready = 0, time.monotonic()

    @property
    def capacity(self) -> int:
        return max(int(self._ray.cluster_resources().get("CPU", 0)), 1)

    def start(self, count: int) -> None:
        actor_type = self._ray.remote(
            num_cpus=1,
            max_concurrency=2,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": ONE_THREAD},
        )(_Actor)
        for number in itertools.islice(self._numbers, count):
            self._actors[number] = actor_type.remote()
            loading = self._actors[number].load.remote(self._pickled, self._env)
            self._calls[loading] = (number, None)

    def send(self, worker: int, order: Order) -> None:
        call = self._actors[worker].answer.remote(order)
        self._calls[call] = (worker, isinstance(order, Encode))

    def events(self, timeout: float) -> list[Event]:
        if self._ready:
            self._last_ready = time.monotonic()
        elif time.monotonic() - self._last_ready > _SECONDS_WITHOUT_WORKERS:
            raise ShardmillError(
                f"Ray has had no free CPU for {_SECONDS_WITHOUT_WORKERS // 60} minutes. "
                "Add a node, then run the same command to carry on"
            )
        calls = list(self._calls)
        self._ray.wait(calls, timeout=timeout)
        done, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return [event for call in done if call in self._calls and (event := self._event(call))]

    def close(self) -> None:
        for actor in self._actors.values():
            self._ray.kill(actor)
        if self._is_our_connection:
            self._ray.shutdown()

    def _event(self, call: Any) -> Event | None:
        worker, is_encode = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return self._replace(worker, error)
        if is_encode is not None:
            return Answered(worker, is_encode, answer)
        if answer is not None:
            raise ShardmillError(f"the Ray node {answer}")
        self._ready.add(worker)
        self._failed_starts = 0
        return Ready(worker)

    def _replace(self, worker: int, error: Exception) -> Gone | None:
        self._ray.kill(self._actors.pop(worker))
        self._calls = {call: about for call, about in self._calls.items() if about[0] != worker}
        self.start(1)
        if worker in self._ready:
            self._ready.remove(worker)
            say("lost a Ray worker: its tasks go to the others")
            return Gone(worker)
        self._failed_starts += 1
        if self._failed_starts > _MOST_FAILED_STARTS * len(self._actors):
            raise ShardmillError(
                f"Ray's workers do not start ({str(error).strip().splitlines()[-1]}). "
                "Install the same shardmill on every node"
            )
        return None


def _connect(address: str) -> tuple[Any, bool]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise ShardmillError("--ray needs Ray: pip install 'shardmill[ray]'") from None
    if ray.is_initialized():
        return ray, False
    _check_reachable(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ShardmillError(f"--ray {address}: {' '.join(str(error).split())}") from None
    return ray, True


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not port.isdecimal():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, OverflowError) as error:
        raise ShardmillError(
            f"--ray {address}: no cluster answers there ({error}). Run `ray start --head` first"
        ) from None
