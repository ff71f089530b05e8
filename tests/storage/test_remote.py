import dataclasses
import gzip
import socket
import subprocess
import sys
import time

import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_documents
from tests.readers.reading import arrow, jsonl, noise, parquet, read, write
from tests.servers import http_server, s3_server

pytestmark = pytest.mark.usefixtures("waits")

TEXTS = noise(600)
FILES = {
    "a.parquet": parquet({"text": TEXTS}, row_group_size=50),
    "b.jsonl": jsonl(TEXTS).encode(),
    "c.jsonl.gz": gzip.compress(jsonl(TEXTS).encode()),
}


@pytest.fixture
def folder(tmp_path):
    for name, data in (FILES | {"README.md": "About", ".hidden": "x"}).items():
        write(tmp_path / "data" / name, data)
    return tmp_path


def documents(files, range_bytes=16 << 20):
    for file_range in plan_ranges(files, ReadOptions(), range_bytes):
        for batch in read_documents(file_range, ReadOptions()):
            yield from batch.texts


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("drop_every", [None, 30_000])
def test_http_gives_the_same_documents(folder, name, drop_every):
    with http_server(folder, drop_every) as server:
        result = read(f"{server.url}/data/{name}", range_bytes=200_000)
    assert result.texts == TEXTS
    assert (result.ranges > 1) == (name != "c.jsonl.gz")
    assert (server.drops > 0) == (drop_every is not None)


@pytest.mark.parametrize("name", FILES)
def test_a_server_without_ranges_is_read_from_the_start(folder, name):
    with http_server(folder, ranges=False) as server:
        result = read(f"{server.url}/data/{name}", range_bytes=200_000)
    assert (result.texts, result.ranges) == (TEXTS, 1)


def test_a_busy_server_is_asked_again(folder):
    with http_server(folder) as server:
        files = find_inputs([f"{server.url}/data/b.jsonl"])
        server.refusals += [503, 429, 500]
        assert list(documents(files)) == TEXTS


@pytest.mark.parametrize("name", FILES)
def test_retries_are_bounded_and_an_outage_is_never_skipped(folder, name, waits):
    with http_server(folder) as server:
        url = f"{server.url}/data/{name}"
        server.drop_every = 1
        with pytest.raises(ShardmillError, match=f"{name}: gave up after 12 attempts"):
            files = find_inputs([url])
            server.drop_every = 0
            options = ReadOptions(on_error="skip")
            list(read_documents(next(plan_ranges(files, options)), options))
    assert 30 < sum(waits) < 120


def test_a_mistake_is_reported_at_once(folder, waits):
    with http_server(folder) as server:
        with pytest.raises(ShardmillError, match=r"nothing\.jsonl: HTTP 404"):
            read(f"{server.url}/nothing.jsonl")
        with pytest.raises(ShardmillError, match="is a web page"):
            read(f"{server.url}/data")
    assert not waits
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ShardmillError, match="cannot connect"):
            read(f"http://127.0.0.1:{closed.getsockname()[1]}/a.jsonl")
    assert sum(waits) < 2
    with pytest.raises(ShardmillError, match="nonesuch"):
        read("nonesuch://a/b.jsonl")


def test_a_file_that_changes_is_not_mixed_in(folder):
    with http_server(folder) as server:
        files = find_inputs([f"{server.url}/data/b.jsonl"])
        time.sleep(0.02)
        write(folder / "data/b.jsonl", jsonl(noise(600, seed=1)))
        with pytest.raises(ShardmillError, match="changed while it was in use"):
            list(documents(files))


def test_secrets_reach_the_server_and_nothing_else(folder):
    write(folder / "my data.jsonl", FILES["b.jsonl"])
    with http_server(folder) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/my data.jsonl?sig=hunter%2F2"
        [file] = find_inputs([url])
        assert read(url, range_bytes=200_000).texts == TEXTS
        for path, headers in server.requests:
            assert path.endswith("?sig=hunter%2F2") and "Authorization" in headers
        server.refusals.append(403)
        with pytest.raises(ShardmillError, match="HTTP 403") as error:
            read(url)
    assert "hunter" not in f"{error.value} {file} {dataclasses.asdict(file)}"


def test_a_redirect_may_lead_to_a_host_whose_password_is_in_netrc(folder, monkeypatch):
    monkeypatch.setenv("NETRC", str(write(folder / "netrc", "default login me password x")))
    with http_server(folder) as first, http_server(folder) as second:
        first.redirect_to = second.url
        assert read(f"{first.url}/data/a.parquet", range_bytes=200_000).texts == TEXTS
        assert all("Authorization" in headers for _, headers in second.requests)
        assert len(first.requests) == 2

        second.refusals.append(403)
        first.redirect_to = "http://127.0.0.1:broken"
        with pytest.raises(ShardmillError, match="valid URL"):
            read(f"{first.url}/data/a.parquet")


def test_an_index_page_is_a_folder(folder, capsys):
    write(folder / "data/empty.jsonl", "")
    with http_server(folder) as server:
        assert read(f"{server.url}/data/").texts == TEXTS * 3
        assert read(f"{server.url}/data/*.jsonl").texts == TEXTS
    assert "passed over .hidden, README.md" in capsys.readouterr().err


def test_index_pages_are_followed_down_and_never_up(tmp_path):
    for name in ("top", "data/a b", "data/sub/b", "data/sub/deep/c"):
        write(tmp_path / f"{name}.jsonl", jsonl([name]))
    links = ["../top.jsonl", "/top.jsonl", "?C=N;O=D", "./a%20b.jsonl", "/data/sub/", "mailto:a@b"]
    write(tmp_path / "data/index.html", "".join(f"<A class=x HREF='{it}'>" for it in links))
    with http_server(tmp_path) as server:
        assert read(f"{server.url}/data/").texts == ["data/a b"]
        assert read(f"{server.url}/data/*/*.jsonl").texts == ["data/sub/b"]
        assert len(read(f"{server.url}/data/**/*.jsonl").texts) == 3


def test_endless_redirects_are_refused(folder):
    with http_server(folder) as server, pytest.raises(ShardmillError, match="without end"):
        server.redirect_to = server.url
        read(f"{server.url}/data/b.jsonl")


def test_a_password_does_not_follow_a_redirect(folder, monkeypatch):
    monkeypatch.setenv("NETRC", str(folder / "none"))
    with http_server(folder) as first, http_server(folder) as second:
        first.redirect_to = second.url
        assert read(first.url.replace("//", "//me:p%40ss@") + "/data/b.jsonl").texts == TEXTS
    assert {headers["Authorization"] for _, headers in first.requests} == {"Basic bWU6cEBzcw=="}
    assert {headers["Authorization"] for _, headers in second.requests} == {None}


def test_a_certificate_is_checked_and_may_be_ones_own(folder, monkeypatch):
    with http_server(folder, certificate=folder / "cert.pem") as server:
        with pytest.raises(ShardmillError, match="certificate of your own, set SSL_CERT_FILE"):
            read(f"{server.url}/data/a.parquet")
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "cert.pem"))
        assert read(f"{server.url}/data/a.parquet", range_bytes=200_000).texts == TEXTS


def test_ranges_of_json_lines_hardly_overlap(tmp_path):
    size = write(tmp_path / "a.jsonl", jsonl(noise(8000))).stat().st_size
    with http_server(tmp_path) as server:
        assert read(f"{server.url}/a.jsonl", range_bytes=1 << 20).ranges == 8
    assert server.bytes_sent < 1.15 * size


def test_only_the_wanted_rows_and_columns_are_fetched(tmp_path):
    columns = {"text": noise(3000), "html": noise(3000, 4000)}
    size = write(tmp_path / "a.parquet", parquet(columns, row_group_size=500)).stat().st_size
    with http_server(tmp_path) as server:
        texts = documents(find_inputs([f"{server.url}/a.parquet"]), 3_000_000)
        assert next(texts) == columns["text"][0]
        assert server.bytes_sent < size / 10
        assert list(texts) == columns["text"][1:]
        assert server.bytes_sent < size / 4


@pytest.mark.slow
def test_a_program_may_end_while_it_is_reading(tmp_path):
    program = """if True:
        import sys
        from shardmill import stream
        readers = [iter(stream.read(source, epochs=None)) for source in sys.argv[1:]]
        rows = list(map(next, readers))
    """
    texts = noise(5000)
    write(tmp_path / "a.jsonl", jsonl(texts))
    local = [
        write(tmp_path / "a.parquet", parquet({"text": texts})),
        write(tmp_path / "a.arrow", arrow({"text": texts})),
    ]
    with http_server(tmp_path) as server:
        command = [sys.executable, "-c", program, *local, f"{server.url}/a.jsonl"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        server.fs.mkdir("corpus")
        others = {"README.md": b"About", "out/x_train_000001.bin": b"", "out/manifest.json": b"{}"}
        server.fs.pipe({f"corpus/data/{name}": data for name, data in (FILES | others).items()})
        yield server.fs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "copies"),
    [("data/a.parquet", 1), ("data/*.jsonl*", 2), ("data", 3), ("data/", 3), ("", 3)],
)
def test_s3_gives_the_same_documents(bucket, source, copies):
    assert read(f"s3://corpus/{source}", range_bytes=200_000).texts == TEXTS * copies


@pytest.mark.slow
def test_s3_mistakes_and_changes(bucket):
    for source in ("s3://corpus/nothing", "s3://no-bucket/a.jsonl"):
        with pytest.raises(ShardmillError, match=f"{source}: no such"):
            read(source)
    with pytest.raises(ShardmillError, match="no files"):
        read("s3://corpus/*.csv")
    bucket.mkdir("other")
    bucket.pipe("other/a.jsonl", jsonl(["a"]).encode())
    files = find_inputs(["s3://other/a.jsonl"])
    bucket.pipe("other/a.jsonl", jsonl(["b"]).encode())
    with pytest.raises(ShardmillError, match="changed while it was in use"):
        list(documents(files))
