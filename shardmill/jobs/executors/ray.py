"""Workers as Ray actors. One that is lost is replaced."""

import itertools
import logging
import os
import pickle
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardmill.console import say
from shardmill.errors import ShardmillError, missing_extra, named
from shardmill.jobs import executors
from shardmill.jobs.executors import Event, Handler, Response, WorkerLost, WorkerReady

_SECONDS_TO_CONNECT = 60
_SECONDS_WITHOUT_WORKERS = 600
_MOST_FAILED_STARTS = 3  # for each worker wanted


class _Actor:
    def load(self, pickled: bytes, env: dict[str, str]) -> str | None:
        """Load the handler. Return the reason why this node cannot work, or None."""
        os.environ.update(env)  # not through `runtime_env`, which Ray shows and logs
        try:
            self._handler: Handler = pickle.loads(pickled)
            problem = self._handler.check_node()
        except (ShardmillError, OSError) as error:
            problem = str(error)
        return f"{socket.gethostname()}: {problem}" if problem else None

    def handle(self, request: Any) -> Any:
        return self._handler.handle(request)


class RayPool:
    """A `Pool` of Ray actors. `env` holds the environment variables that each needs.

    Each actor reserves so many `cpus`, and with `use_gpus` a GPU too, if the cluster has any.
    """

    def __init__(
        self,
        handler: Handler,
        address: str,
        env: dict[str, str],
        cpus: int = 1,
        use_gpus: bool = False,
    ) -> None:
        pickled = pickle.dumps(handler)
        self._env, self._connection = env, ExitStack()
        self._ray = self._connection.enter_context(_connected(address))
        self._pickled = self._ray.put(pickled)
        resources = self._ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if use_gpus else 0
        self._needs = {"num_cpus": cpus, "num_gpus": min(gpus, 1)}
        self.capacity = gpus or max(int(resources.get("CPU", 0)) // cpus, 1)
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        # The worker and lane of each call under way. A call of `load` has no lane.
        self._calls: dict[Any, tuple[int, int | None]] = {}
        self._ready: set[int] = set()
        self._failed_starts, self._last_ready = 0, time.monotonic()

    def start(self, count: int) -> None:
        actor_type = self._ray.remote(
            **self._needs,
            max_concurrency=len(executors.LANES),
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": executors.ALLOCATOR | executors.ONE_THREAD},
        )(_Actor)
        for number in itertools.islice(self._numbers, count):
            self._actors[number] = actor_type.remote()
            loading = self._actors[number].load.remote(self._pickled, self._env)
            self._calls[loading] = (number, None)

    def send(self, worker: int, lane: int, request: Any) -> None:
        self._calls[self._actors[worker].handle.remote(request)] = (worker, lane)

    def events(self, timeout: float) -> list[Event]:
        if self._ready:
            self._last_ready = time.monotonic()
        elif time.monotonic() - self._last_ready > _SECONDS_WITHOUT_WORKERS:
            raise ShardmillError(
                f"Ray has had no free CPU for {_SECONDS_WITHOUT_WORKERS // 60} minutes. "
                "Add a node, then run the same job again to carry on"
            )
        calls = list(self._calls)
        self._ray.wait(calls, timeout=timeout)  # wait for one, and then collect all that are done
        done, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return [event for call in done if call in self._calls and (event := self._event(call))]

    def close(self) -> None:
        with self._connection:
            for actor in self._actors.values():
                self._ray.kill(actor)

    def _event(self, call: Any) -> Event | None:
        worker, lane = self._calls.pop(call)
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return self._replace(worker, error)
        if lane is not None:
            return Response(worker, lane, result)
        if result is not None:
            raise ShardmillError(f"the Ray node {result}")
        self._ready.add(worker)
        self._failed_starts = 0
        return WorkerReady(worker)

    def _replace(self, worker: int, error: Exception) -> WorkerLost | None:
        self._ray.kill(self._actors.pop(worker))
        self._calls = {call: about for call, about in self._calls.items() if about[0] != worker}
        self.start(1)
        if worker in self._ready:
            self._ready.remove(worker)
            say("lost a Ray worker: its tasks go to the others")
            return WorkerLost(worker)
        self._failed_starts += 1
        if self._failed_starts > _MOST_FAILED_STARTS * len(self._actors):
            raise ShardmillError(
                f"Ray's workers do not start ({str(error).strip().splitlines()[-1]}). "
                "Install the same shardmill on every node"
            )
        return None


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected unless the caller already is. Then restore os.environ."""
    before = dict(os.environ)
    try:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise missing_extra(named("ray"), "ray") from None
        with ExitStack() as stack:
            if not ray.is_initialized():
                _check_reachable(address)
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except (ConnectionError, ValueError, RuntimeError) as error:
                    reason = " ".join(str(error).split())
                    raise ShardmillError(f"{named('ray', address)}: {reason}") from None
                stack.callback(ray.shutdown)
            yield ray
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at the address. Ray would keep trying for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not port.isdecimal():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, OverflowError) as error:
        raise ShardmillError(
            f"{named('ray', address)}: no cluster answers there ({error}). "
            "Run `ray start --head` first"
        ) from None
