import os
import urllib.request
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
