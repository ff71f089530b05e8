import math
import time

import pytest

from shardmill.storage.stores import retries


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept. Their clock moves on as if they had."""
    slept, real = [], retries.monotonic
    monkeypatch.setattr(retries, "sleep", slept.append)
    monkeypatch.setattr(retries, "monotonic", lambda: real() + sum(slept))
    monkeypatch.setattr(retries.Retries, "_noted", (-math.inf, 0))
    return slept


@pytest.fixture
def fast_clock(monkeypatch, waits):
    """Time passes 200 times as fast for retries and their time limit."""
    monkeypatch.setattr(retries, "SILENT_SECONDS", retries.SILENT_SECONDS / 200)
    monkeypatch.setattr(retries, "monotonic", lambda: 200 * time.monotonic() + sum(waits))
