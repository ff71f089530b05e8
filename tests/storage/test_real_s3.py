"""prep against two real S3 servers, through a spell of errors. Both are on conda-forge."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

import shardmill
from shardmill import Loader
from shardmill.storage.folder import folder_at, folders_to_read
from tests.commands import contents, finish, run, start, write_jsonl
from tests.loader.helpers import contents as batches
from tests.references import prose
from tests.servers import proxy_server, s3_env, s3_error

pytestmark = pytest.mark.soak

_SPELL_SECONDS = 25


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def rclone(folder):
    [port] = free_ports(1)
    flags = [f"--addr=127.0.0.1:{port}", "--auth-key=testing,testing", f"--config={os.devnull}"]
    return port, ["serve", "s3", folder, *flags]


def weed(folder):
    keys = [{"accessKey": "testing", "secretKey": "testing"}]
    user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (config := folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ["s3", "master", "volume", "filer"]
    names = [f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": config,
        "s3.port.iceberg": 0,
    }
    return ports["s3.port"], ["server", "-s3", *(f"-{k}={v}" for k, v in flags.items())]


@pytest.fixture(params=[rclone, weed])
def bucket(request, tmp_path, monkeypatch):
    """A file system that goes straight to s3://bucket, and the proxy that shardmill has to take."""
    import s3fs

    name = request.param.__name__
    if not shutil.which(name):
        pytest.skip(f"`{name}` is not on PATH: install rclone and seaweedfs from conda-forge")
    (folder := tmp_path / "server").mkdir()
    port, arguments = request.param(folder)
    url = f"http://127.0.0.1:{port}"
    with (tmp_path / "server.log").open("wb") as log, proxy_server(url) as proxy:
        for variable, value in s3_env(proxy.url).items():
            monkeypatch.setenv(variable, value)
        server = subprocess.Popen([name, *arguments], cwd=folder, stdout=log, stderr=log)
        try:
            wait_until(lambda: is_listening(port), server)
            fs = s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)
            fs.mkdir("bucket")
            yield fs, proxy
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


class Spell:
    """Once it is asked to write a name that has `trigger` in it, all gets 500 for a while."""

    def __init__(self, trigger):
        self.trigger, self.began, self.refused = trigger, None, 0

    def __call__(self, request, forward):
        if self.began is None and request.method == "PUT" and self.trigger in request.path:
            self.began = time.monotonic()
        if self.began is None or time.monotonic() - self.began > _SPELL_SECONDS:
            return forward(request)
        self.refused += 1
        return s3_error(500, "InternalError")


def test_prep_writes_and_reads_through_a_spell_of_errors(bucket, tmp_path, fitted):
    (fs, proxy), local, out = bucket, tmp_path / "local", "s3://bucket/shards"
    fs.pipe("bucket/text/a.jsonl", write_jsonl(tmp_path / "a.jsonl", prose(3000)).read_bytes())
    arguments = ["s3://bucket/text", "--tokenizer", fitted, "--shard-size", "50k"]
    run("prep", *arguments, "--out", local)

    proxy.answer = spell = Spell("_train_000002.bin")
    first = start("prep", *arguments, "--out", out)
    try:
        wait_until(lambda: spell.began, first)
        second = finish(start("prep", *arguments, "--out", out, env=s3_env(fs.endpoint_url)))
    finally:
        ended = finish(first)
    assert second.status == 1 and "another job is writing" in second.err
    assert ended.status == 0 and "HTTP 500; trying again" in ended.err, ended.err
    assert spell.refused >= 10

    written = {name.removeprefix("bucket/shards/"): fs.cat(name) for name in fs.find(out)}
    assert written == contents(local)
    assert "nothing to do" in run("prep", *arguments, "--out", out).out
    run("shardmill", "verify", out)
    assert shardmill.open(out).num_tokens == shardmill.open(local).num_tokens
    size = {"seq_len": 2048, "batch_size": 4, "epochs": 1}
    assert batches(list(Loader(out, **size))) == batches(list(Loader(local, **size)))


def test_an_upload_in_parts_outlasts_a_spell_of_errors(bucket):
    (fs, proxy), data = bucket, os.urandom(70 << 20)
    proxy.answer = spell = Spell("partNumber=2")
    staged = folder_at("s3://bucket/staged")
    staged.write("large", data)
    staged.move("large", folder_at("s3://bucket/out"))
    assert spell.refused >= 10 and fs.cat_file("bucket/out/large") == data
    folder = folders_to_read("s3://bucket/out")[0]
    assert folder.listing()[0]["large"].size == len(data)
    assert folder.read("large", 30 << 20, 40 << 20) == data[30 << 20 : 40 << 20]
