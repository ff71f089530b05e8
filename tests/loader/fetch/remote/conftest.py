import numpy as np
import pytest

from shardmill.console import say_once
from shardmill.storage.stores import http, retries
from tests.commands import write_llmc
from tests.datasets import make_dataset
from tests.servers import http_server


@pytest.fixture
def folder(tmp_path):
    """`ours` and `chat` have manifests. `llmc` has GPT-2's ids, with no index."""
    rng, folder = np.random.default_rng(0), tmp_path / "served"
    texts = [rng.integers(0, 256, rng.integers(1, 150)).tolist() for _ in range(160)]
    masks = [rng.integers(0, 2, len(text)).tolist() for text in texts[20:]]
    make_dataset(folder / "ours", texts[20:], texts[:20], shard_size=3000)
    make_dataset(folder / "chat", texts[20:], shard_size=3000, masks=masks)
    tokens = [token for text in texts for token in (50256, *text)]
    for number, name in enumerate(["val_000000", "train_000001", "train_000002"]):
        write_llmc(folder / f"llmc/web_{name}.bin", tokens[4000 * number : 4000 * (number + 1)])
    return folder


@pytest.fixture
def web(folder):
    with http_server(folder) as server:
        yield server


@pytest.fixture(autouse=True)
def _as_a_new_process_that_never_sleeps(monkeypatch):
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    http.link_of.clear()
    http.serves_ranges.clear()
    say_once.cache_clear()
