"""Models by name, from a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models import from_transformers, logits_of, save_with_transformers

pytestmark = pytest.mark.slow

# huggingface_hub reads its endpoint on import, so this needs a process of its own.
LOAD = """
import json, sys, torch
from shardmill.errors import ShardmillError
from shardmill.model.hf.load import open_pretrained

for name in sys.argv[1:]:
    try:
        model, _, _ = open_pretrained(name)
        print(json.dumps(model(torch.tensor([[1, 2, 3]]))[0, -1].tolist()))
    except ShardmillError as error:
        print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, _, revision_and_file = self.path[1:].partition("/resolve/")
        file = self.server.folder / revision_and_file.partition("/")[2]
        status, code = {
            "us/model": (200, "") if file.is_file() else (404, "EntryNotFound"),
            "us/gated": (403, "GatedRepo"),
        }.get(repo, (401, "RepoNotFound"))
        body = b"" if code else file.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_model_in_parts_downloads_then_loads_offline_and_refusals_are_explained(tmp_path):
    def load(*names, **env):
        caches = {
            key: str(tmp_path / key) for key in ("HF_HOME", "HF_HUB_CACHE", "SHARDMILL_CACHE")
        }
        env = os.environ | caches | {"HF_ENDPOINT": url} | env
        argv = [sys.executable, "-c", LOAD, *names]
        done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    save_with_transformers(tmp_path / "model", shard="20kB")
    expected = logits_of(from_transformers(tmp_path / "model"), [1, 2, 3])[-1].tolist()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, url = tmp_path / "model", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            logits, gated, absent, no_name = load("us/model", "us/gated", "runs/typo", "a/b/c")
        finally:
            server.shutdown()
    assert logits == pytest.approx(expected, abs=1e-4)
    assert "accept its terms" in gated
    assert absent.startswith("runs/typo is not a folder here, and the Hub has no such model")
    assert no_name.startswith("a/b/c is not a folder here")

    cached, unseen = load("us/model", "us/other", HF_HUB_OFFLINE="1")
    assert cached == logits
    assert "did not give its config.json" in unseen and "\n" not in unseen
