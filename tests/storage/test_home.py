"""A home that cannot be written. It lies below a file, which stops root too."""

import os

import pytest

from shardmill import load_tokenizer
from shardmill.storage.caches import home
from tests.commands import finish, start, write_jsonl
from tests.hub import hub_server
from tests.model.test_hub_models import Hub
from tests.references import prose
from tests.servers import Server, serving


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    for name in list(os.environ):
        if name.startswith(("HF_", "XDG_", "SHARDMILL_CACHE")):
            monkeypatch.delenv(name)
    return {"HOME": str(tmp_path / "file/home"), "TMPDIR": str(tmp_path / "tmp")}


class Models(Hub):
    """Serves one folder as every model."""

    def do_HEAD(self):
        self.server.folder = self.server.state.folder
        self.path = "/us/model/resolve/" + self.path.partition("/resolve/")[2]
        super().do_GET()

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_tokenizer_comes_from_the_hub_and_the_workers_leave_nothing(no_home, fitted, tmp_path):
    load_tokenizer(fitted).save(tmp_path / "model")
    text = write_jsonl(tmp_path / "text.jsonl", prose(30))
    with serving(Server(tmp_path / "model"), Models) as hub:
        env = no_home | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        flags = "--tokenizer", "us/model", "--out", tmp_path / "out", "--workers", 1
        ended = finish(start("prep", text, *flags, env=env))
    assert ended.status == 0, ended.err
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_a_dataset_comes_from_the_hub_by_way_of_the_cache_that_is_set(no_home, fitted, tmp_path):
    write_jsonl(tmp_path / "repo/train.jsonl", prose(30))
    (tmp_path / "repo/README.md").write_text("About")
    with hub_server("us/text", tmp_path / "repo") as hub:
        env = no_home | hub.env | {"SHARDMILL_CACHE": str(tmp_path / "cache")}
        flags = "--tokenizer", fitted, "--out", tmp_path / "out", "--workers", 1
        ended = finish(start("prep", "hf:us/text", *flags, env=env))
    assert ended.status == 0, ended.err
    assert not list((tmp_path / "tmp").iterdir())
    assert list(tmp_path.glob("cache/hub/**/README.md"))


def test_a_cache_that_cannot_be_written_serves_what_it_has(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    definition = load_tokenizer(fitted).cache_entry.definition()
    monkeypatch.setattr("shardmill.tokenizer.loading.load.fetch", lambda name: definition)
    folder = load_tokenizer("us/model").cache_entry.folder
    monkeypatch.setattr("shardmill.tokenizer.loading.load.fetch", None)
    monkeypatch.setattr(home.os, "access", lambda *_: False)
    assert load_tokenizer("us/model").cache_entry.folder == folder
