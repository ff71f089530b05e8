import os
from unittest import mock

import pytest

from shardmill.console import say_once
from tests.loader.frameworks.helpers import forget_accelerate, web


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return web(tmp_path_factory.mktemp("web"))


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    """The frameworks keep global state, set variables and write into the working directory."""
    monkeypatch.chdir(tmp_path)
    say_once.cache_clear()
    with mock.patch.dict(os.environ):
        yield
    forget_accelerate()
