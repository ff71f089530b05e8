"""Writing to object stores that fail, or that are not quite S3."""

import gc
import gzip
import itertools
import os
import re
import threading
import time
import tracemalloc
import zlib
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shardmill.errors import ShardmillError
from shardmill.storage import lock
from shardmill.storage.folder import folder_at, folders_to_read
from shardmill.storage.lock import locked
from shardmill.storage.stores import retries, s3
from tests.commands import contents, run, write_jsonl
from tests.datasets import make_dataset, without_block_sums
from tests.readers.reading import jsonl, noise, read
from tests.references import prose
from tests.servers import proxy_server, s3_env, s3_error, s3_server, silent_server

pytestmark = pytest.mark.usefixtures("waits")

TEXTS = noise(60)
DATA = jsonl(TEXTS).encode()
_numbers = itertools.count()


@pytest.fixture(scope="module")
def servers():
    with s3_server() as server, proxy_server(server.url) as proxy:
        server.fs.mkdir("bucket")
        yield server.fs, proxy


@pytest.fixture
def proxy(servers, monkeypatch):
    """It stands in front of the bucket. Parts are small, and a lease settles at once."""
    proxy = servers[1]
    proxy.answer = lambda request, forward: forward(request)
    for name, value in s3_env(proxy.url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3, "PART_BYTES", 20_000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 20_000)
    monkeypatch.setattr(lock, "_SETTLING_SECONDS", 0)
    return proxy


@pytest.fixture
def fs(servers):
    """It goes straight to the bucket."""
    return servers[0]


@pytest.fixture
def out(proxy):
    return folder_at(f"s3://bucket/{next(_numbers)}")


def kind_of(request):
    return request.method, *re.findall(r"uploads|uploadId|list-type", request.path)


def test_each_kind_of_request_outlasts_25_seconds_of_errors(out, proxy, fs, waits):
    began = {}

    def answer(request, forward):
        kind = (*kind_of(request), *request.headers.keys() & {"if-none-match", "x-amz-copy-source"})
        is_over = sum(waits) - began.setdefault(kind, sum(waits)) >= 25
        return forward(request) if is_over else s3_error(500, "InternalError")

    proxy.answer = answer
    with locked(out, "out") as check:
        out.write("small", b"text")
        (out / "new").write("large", DATA)
        (out / "new").move("large", out)
        check()
        assert out.stat("large").size == len(DATA) > 2 * s3.PART_BYTES
        out.remove(["small"])
    assert fs.cat(out.location, recursive=True, on_error="omit") == {out.path("large")[5:]: DATA}
    assert len(began) == 10


@pytest.mark.slow
def test_a_job_whose_requests_fail_and_whose_replies_get_lost_writes_the_same(
    out, proxy, fs, tmp_path, fitted, inline_workers
):
    seen = set()

    def answer(request, forward):
        key = (request.method, request.path)
        if request.method in ("GET", "HEAD") or (key, "lost") in seen:
            return forward(request)
        if key not in seen:
            seen.add(key)
            return s3_error(500, "InternalError")
        seen.add((key, "lost"))
        forward(request)
        return None

    proxy.answer = answer
    arguments = [write_jsonl(tmp_path / "a.jsonl", prose(300)), "--tokenizer", fitted]
    run("prep", *arguments, "--out", tmp_path / "local")
    run("prep", *arguments, "--out", out.location)
    fs.get(out.location, str(tmp_path / "remote"), recursive=True)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    for part in ("lease-1", "may-write", "journal/", "parts/", "?uploadId="):
        assert any(part in key[0][1] for key in seen if key[1] == "lost")


@pytest.mark.parametrize("failing", [("PUT", "uploadId"), ("POST", "uploadId")])
def test_an_upload_that_is_given_up_on_publishes_nothing(out, proxy, fs, failing):
    out.write("shard", b"old")
    proxy.answer = lambda request, forward: (
        s3_error(500, "InternalError") if kind_of(request) == failing else forward(request)
    )
    with pytest.raises(ShardmillError, match="shard: gave up after 12 attempts"):
        out.write("shard", DATA)
    assert fs.cat_file(out.path("shard")) == b"old"
    uploads = fs.list_multipart_uploads("bucket")
    assert not [upload for upload in uploads if out.path("shard").endswith(f"/{upload['Key']}")]
    proxy.answer = lambda request, forward: pytest.fail("tidying up must not wait again")
    with pytest.raises(ShardmillError, match="shard: gave up"):
        out.remove(["shard"])


def test_an_upload_holds_one_part_at_a_time(out, proxy, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 1 << 20)

    def answer(request, forward):
        request.body, request.headers = b"", {"host": request.headers["host"]}
        return forward(request)  # so that the server, which is in this process, keeps nothing

    def bytes_held():
        # After each reply, the server drains its socket into a buffer of 10 MB.
        not_the_server = tracemalloc.Filter(inclusive=False, filename_pattern="*/werkzeug/*")
        snapshot = tracemalloc.take_snapshot().filter_traces([not_the_server])
        return sum(trace.size for trace in snapshot.traces)

    proxy.answer, piece, held = answer, os.urandom(300_000), []
    out.write("warm", b"")
    gc.disable()  # a worker makes few objects, so its collector seldom runs
    tracemalloc.start()
    try:
        with pytest.raises(InterruptedError), out.create("large") as file:
            for _ in range(40):
                file.write(piece)
                held.append(bytes_held())
            raise InterruptedError
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(held) < 4e6 and out.stat("large") is None


def without_conditions(request, forward):
    if "if-none-match" in request.headers:
        return s3_error(501, "NotImplemented")
    return forward(request)


def ignoring_conditions(request, forward):
    request.headers.pop("if-none-match", None)
    return forward(request)


def with_a_bare_412(request, forward):
    reply = forward(request)
    return s3_error(412, "PreconditionFailed") if reply.status == 412 else reply


@pytest.mark.parametrize("habit", [without_conditions, ignoring_conditions, with_a_bare_412])
def test_of_two_jobs_that_start_together_one_is_refused(out, proxy, habit, monkeypatch):
    listed, tried, one_at_a_time = threading.Barrier(2), threading.Barrier(2), threading.Lock()
    settled, writes = threading.Barrier(2), itertools.count()
    monkeypatch.setattr(lock, "time", Mock(time=time.time, sleep=lambda _: settled.wait(20)))

    def answer(request, forward):
        if request.method == "PUT" and next(writes) < 2:
            listed.wait(20)
        with one_at_a_time:
            return habit(request, forward)

    def job(_):
        try:
            with locked(folder_at(out.location), "out") as check:
                tried.wait(20)
                check()
                return "it ran"
        except ShardmillError as error:
            tried.wait(20)
            return str(error).split(".")[0]

    proxy.answer = answer
    with ThreadPoolExecutor(2) as jobs:
        assert sorted(jobs.map(job, range(2))) == ["another job is writing out", "it ran"]


@pytest.mark.parametrize(
    ("status", "code", "problem"), [(403, "AccessDenied", "denied"), (400, "Odd", "HTTP 400")]
)
def test_a_refusal_is_not_retried(out, proxy, waits, status, code, problem):
    proxy.answer = lambda request, forward: s3_error(status, code)
    with pytest.raises(ShardmillError, match=f"{out.path('a')}: .*{problem}"):
        out.write("a", b"")
    assert not waits


def test_ranges_end_with_the_file(out):
    out.write("a", b"12345")
    ranges = [(0, None), (2, None), (1, 3), (3, 9), (5, 9), (2, 2)]
    for folder in (out, folders_to_read(out.location)[0]):
        assert [folder.read("a", *r) for r in ranges] == [b"12345"[slice(*r)] for r in ranges]
        assert folder.read_if_present("b") is None


def test_a_folder_whose_name_looks_like_a_pattern_is_removed_alone(out):
    for name in ("a[1]/x", "a1/x"):
        out.write(name, b"")
    (out / "a[1]").remove_tree()
    assert out.listing() == ({}, ["a1"])


def test_a_listing_may_have_etags_without_quotes(out, proxy):
    def answer(request, forward):
        reply = forward(request)
        reply.body = re.sub(rb'<ETag>(?:"|&\w+;)(.*?)(?:"|&\w+;)<', rb"<ETag>\1<", reply.body)
        changed.extend(re.findall(rb"<ETag>\w", reply.body))
        return reply

    out.write("a.jsonl", DATA)
    proxy.answer, changed = answer, []
    assert read(out.location).texts == TEXTS and changed


def test_a_range_may_come_with_the_checksum_of_the_whole_object(out, proxy):
    def answer(request, forward):
        reply = forward(request)
        reply.headers["x-amz-checksum-crc32"] = b64encode(zlib.crc32(DATA).to_bytes(4)).decode()
        return reply

    out.write("a", DATA)
    proxy.answer = answer
    assert out.read("a", 5, 50) == DATA[5:50]


def test_an_object_with_gzip_for_its_encoding_is_read_whole_or_refused(out, proxy, fs):
    def decoding(request, forward):
        reply = forward(request)
        if "range" in request.headers:
            reply.status, reply.body = 200, DATA
            reply.headers = {"etag": reply.headers["etag"]}
        return reply

    fs.pipe_file(out.path("a.jsonl"), gzip.compress(DATA), ContentEncoding="gzip")
    assert read(out.location).texts == TEXTS
    proxy.answer = decoding
    with pytest.raises(ShardmillError, match=r"a\.jsonl"):
        read(out.location, on_error="skip")


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 10, 20 << 20])
def test_a_silent_store_is_reported_and_given_up_on(size, fast_clock, monkeypatch, capsys):
    with silent_server() as url:
        for name, value in s3_env(url).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})  # a new client
        folder = folder_at("s3://bucket")
        with pytest.raises(ShardmillError, match=r"after 3 attempts \(the server is silent"):
            folder.stat("a") if size is None else folder.write("a", bytes(size))
    assert "the server is silent; trying again" in capsys.readouterr().err.splitlines()[0]


class Decoding(MemoryFileSystem):
    """As gcsfs is for an object with Content-Encoding: gzip. The listing has the stored size."""

    protocol, cachable, extra, keeps_ranges = "decoding", False, {}, False

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("decoding://").strip("/")

    def info(self, path, **_):
        return super().info(path) | self.extra

    def cat_file(self, path, start=None, end=None, **_):
        data = gzip.decompress(super().cat_file(path))
        return data[start:end] if self.keeps_ranges else data


@pytest.mark.parametrize("habit", [{"extra": {"contentEncoding": "gzip"}}, {"keeps_ranges": 1}, {}])
def test_an_object_that_its_store_decodes_is_never_cut(habit, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    fsspec.register_implementation("decoding", type("Store", (Decoding,), habit), clobber=True)
    Decoding().pipe_file("/corpus/a.jsonl", gzip.compress(DATA))
    with pytest.raises(ShardmillError, match=r"a\.jsonl.*Content-Encoding"):
        read("decoding://corpus/a.jsonl", on_error="skip")


def test_another_store_is_written_through_failures_too(monkeypatch):
    def put_file(*arguments):
        if next(failures, None):
            raise ConnectionResetError
        real(*arguments)

    real, failures = MemoryFileSystem.put_file, iter([True] * 9)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
    out = folder_at("memory://bucket/out")
    with locked(out, "out"):
        out.write("a", DATA)
        with pytest.raises(InterruptedError), out.create("b") as file:
            file.write(b"half")
            raise InterruptedError
    assert list(out.listing()[0]) == ["a"] and out.read("a", 5) == DATA[5:]
    out.remove_tree()
    assert not out.listing()[0]


def test_a_copy_may_take_longer_than_other_requests(proxy, fs, monkeypatch):
    def answer(request, forward):
        time.sleep(0.6 if "x-amz-copy-source" in request.headers else 0)
        return forward(request)

    folder = folder_at(f"s3://bucket/{next(_numbers)}")
    folder.write("a.bin", DATA)
    proxy.answer = answer
    monkeypatch.setattr(retries, "SILENT_SECONDS", 0.3)
    folder.move("a.bin", folder / "new")
    assert fs.cat((folder / "new").path("a.bin")) == DATA


def test_ctrl_c_does_not_wait_for_an_outage_to_end(proxy, waits):
    folder = folder_at(f"s3://bucket/{next(_numbers)}")
    with pytest.raises(KeyboardInterrupt), locked(folder, "out"):
        proxy.answer = lambda request, forward: s3_error(500, "InternalError")
        raise KeyboardInterrupt
    assert waits == []


def test_an_older_dataset_is_upgraded_in_its_bucket(proxy, fs, tmp_path):
    data = make_dataset(tmp_path / "data", [list(text.encode()) for text in TEXTS[:2]])
    sidecars, out = contents(data, "index/*"), f"bucket/{next(_numbers)}"
    old = contents(without_block_sums(data))
    fs.pipe({f"{out}/{name}": content for name, content in old.items()})
    assert "added block checksums" in run("shardmill", "verify", f"s3://{out}", "--upgrade").out
    assert {name: fs.cat(f"{out}/{name}") for name in sidecars} == sidecars
    assert len(fs.find(out)) == len(old | sidecars)
    assert "already" in run("shardmill", "verify", f"s3://{out}", "--upgrade").out
