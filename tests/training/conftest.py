import argparse
import inspect
import pydoc_data.topics
import sys

import pytest

from tests.datasets import byte_tokenizer, make_dataset


def _dataset(folder, text):
    documents = [list(part.encode()) for part in text.split("\n\n") if part]
    val = documents[::10]
    del documents[::10]
    return make_dataset(folder, documents, val, tokenizer=byte_tokenizer(), shard_size=20_000)


@pytest.fixture(scope="session")
def code(tmp_path_factory):
    return _dataset(tmp_path_factory.mktemp("data") / "code", inspect.getsource(argparse))


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    text = "".join(pydoc_data.topics.topics.values())[:100_000]
    return _dataset(tmp_path_factory.mktemp("data") / "prose", text)


@pytest.fixture(autouse=True)
def _ranks_on_loopback(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
