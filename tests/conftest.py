import ctypes
import gc
import itertools
import os
import platform
import urllib.request
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shardmill.jobs import run
from shardmill.jobs.executors import Response, WorkerReady
from shardmill.runs.plots import plot_losses, plot_study
from shardmill.tokenizer import engines
from shardmill.tokenizer.byte_table import ByteTable

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

_TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the millions of objects that the imports leave for good."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the files that have slow tests first, so that the workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def _no_fsync_and_no_plots():
    """Skip two steps that take longer than a small run does. Other processes still take them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        patch.setattr("shardmill.runs.plots.plot_losses", lambda entries, title: None)
        patch.setattr("shardmill.runs.plots.plot_study", lambda curves, verdicts: b"")
        yield


@pytest.fixture
def plots(monkeypatch):
    """Ask for this to have runs and studies draw their plots."""
    monkeypatch.setattr("shardmill.runs.plots.plot_losses", plot_losses)
    monkeypatch.setattr("shardmill.runs.plots.plot_study", plot_study)


@pytest.fixture(scope="module", autouse=True)
def _freeze_later_imports():
    """Keep the garbage collector off what a file's tests imported, too."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _reuse_freed_memory():
    """Have malloc keep freed memory until the file ends, so that large tensors reuse its pages.

    Tests that measure a process's memory start their own, which this does not reach.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    yield
    libc.malloc_trim(0)


@pytest.fixture(scope="session")
def tinyshakespeare(tmp_path_factory):
    """The file that SHARDMILL_TINYSHAKESPEARE names, or else a download."""
    if given := os.environ.get("SHARDMILL_TINYSHAKESPEARE"):
        return Path(given).resolve()
    path = tmp_path_factory.mktemp("tinyshakespeare") / "input.txt"
    try:
        with urllib.request.urlopen(_TINY_SHAKESPEARE, timeout=20) as response:
            path.write_bytes(response.read())
    except OSError as error:
        pytest.skip(
            f"Tiny Shakespeare cannot be downloaded ({error}): set SHARDMILL_TINYSHAKESPEARE"
        )
    return path


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A tokenizer.json of 400 ids, which loads in no time."""
    from tests.commands import run, write_jsonl
    from tests.references import prose

    folder = tmp_path_factory.mktemp("fitted")
    text, path = write_jsonl(folder / "text.jsonl", prose(300)), folder / "fitted.json"
    run("shardmill", "fit-tokenizer", text, "--vocab-size", 400, "--out", path)
    return str(path)


@pytest.fixture(scope="session")
def styles(tmp_path_factory):
    """A tokenizer.json in SuperBPE's style, and one in SentencePiece's."""
    from benchmarks import vocabularies
    from tests.references import prose

    folder, paths = tmp_path_factory.mktemp("styles"), {}
    for name in ("superbpe", "sentencepiece"):
        paths[name] = str(folder / f"{name}.json")
        plain = [text.encode("ascii", "ignore").decode() for text in prose(300)]
        getattr(vocabularies, name)(plain, 600).save(paths[name])
    return paths


class InlinePool:
    """Workers in this process, which answer in reverse order. Real ones take seconds to start."""

    capacity = 2

    def __init__(self, worker, gpus=()):
        self._worker, self._ready, self._sent = worker, [], []
        self._numbers = itertools.count()

    def start(self, count):
        self._ready += map(WorkerReady, itertools.islice(self._numbers, count))

    def send(self, worker, lane, request):
        self._sent.append((worker, lane, request))

    def events(self, timeout):
        ready, sent, self._ready, self._sent = self._ready, self._sent, [], []
        return ready + [Response(n, lane, self._worker.handle(ask)) for n, lane, ask in sent][::-1]

    def close(self):
        pass


_LOADED = {}


@pytest.fixture
def warm_tokenizers(monkeypatch):
    """Load each tokenizer's table and engines once for all tests. GPT-2's take half a second."""

    def once(load, key):
        def cached(given):
            if (load, key(given)) not in _LOADED:
                _LOADED[load, key(given)] = load(given)
            return _LOADED[load, key(given)]

        return cached

    monkeypatch.setattr(ByteTable, "load", once(ByteTable.load, str))
    for name in ("reference_engine", "fast_engine"):
        monkeypatch.setattr(engines, name, once(getattr(engines, name), lambda it: it.folder))


@pytest.fixture
def inline_workers(monkeypatch, warm_tokenizers):
    monkeypatch.setattr(run, "LocalPool", InlinePool)


@pytest.fixture
def inline_studies(monkeypatch, warm_tokenizers):
    monkeypatch.setattr("shardmill.studies.machines.LocalPool", InlinePool)
