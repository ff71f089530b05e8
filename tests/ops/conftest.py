import pytest

from shardmill.jobs import run
from shardmill.jobs.executors import Response, WorkerReady


class InlinePool:
    """Workers in this process, which answer in reverse order. Real ones take seconds to start."""

    capacity = 2

    def __init__(self, worker):
        self._worker, self._ready, self._sent = worker, [], []

    def start(self, count):
        self._ready = [WorkerReady(number) for number in range(count)]

    def send(self, worker, lane, request):
        self._sent.append((worker, lane, request))

    def events(self, timeout):
        ready, sent, self._ready, self._sent = self._ready, self._sent, [], []
        return ready + [Response(n, lane, self._worker.handle(ask)) for n, lane, ask in sent][::-1]

    def close(self):
        pass


@pytest.fixture
def inline_workers(monkeypatch):
    monkeypatch.setattr(run, "LocalPool", InlinePool)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
