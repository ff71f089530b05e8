"""What web servers, proxies and CDNs do that is neither a plain success nor a plain failure."""

import gzip
import itertools
import json
import logging
import re
import time
import traceback
from dataclasses import asdict
from email.utils import formatdate
from unittest.mock import Mock

import pytest
import xxhash

from shardmill.errors import ShardmillError
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import find_inputs
from shardmill.storage.folder import folders_to_read
from shardmill.storage.inputs import read_bytes
from shardmill.storage.stores import hub
from tests.datasets import byte_tokenizer
from tests.readers.reading import jsonl, noise, read, write
from tests.servers import Message, http_server, proxy_server, silent_server

pytestmark = pytest.mark.usefixtures("waits")

TEXTS = noise(60)
DATA = jsonl(TEXTS).encode()


@pytest.fixture
def web(tmp_path):
    write(tmp_path / "a.jsonl", DATA)
    write(tmp_path / "stored.jsonl", gzip.compress(DATA))
    with http_server(tmp_path) as server, proxy_server(server.url) as proxy:
        yield proxy


def changing_replies(web, change):
    """`change` gets each reply, and its number."""
    numbers = itertools.count()

    def answer(request, forward):
        change(reply := forward(request), next(numbers))
        return reply

    web.answer = answer


def refusing(web, *replies):
    left = list(replies)
    web.answer = lambda request, forward: left.pop(0) if left else forward(request)


@pytest.mark.parametrize("form", ['W/"{}"', "{}", None])
@pytest.mark.parametrize("odd", [0, 1])
def test_an_etag_in_another_form_is_no_change(web, form, odd):
    def change(reply, number):
        if number % 2 == odd:
            tag = reply.headers.pop("etag").strip('"')
            reply.headers |= {"etag": form.format(tag)} if form else {}

    changing_replies(web, change)
    assert read(f"{web.url}/a.jsonl", range_bytes=20_000).texts == TEXTS


def test_a_job_that_recorded_a_weak_etag_has_the_same_input(web):
    [file] = find_inputs([f"{web.url}/a.jsonl"])
    recorded = [asdict(file) | {"version": tag} for tag in (f"W/{file.version}", 'W/"other"')]
    assert [entry == asdict(file) for entry in hub.update_inputs([file], recorded)] == [True, False]


@pytest.mark.parametrize("form", ['W/"{}"', "{}"])
def test_a_stream_whose_state_recorded_such_an_etag_resumes(web, form):
    def loader():
        return TextLoader({f"{web.url}/a.jsonl": 1}, byte_tokenizer(), seq_len=16, batch_size=2)

    [file] = find_inputs([f"{web.url}/a.jsonl"])
    files = [["a.jsonl", file.size, form.format(file.version.strip('"'))]]
    with loader() as first, loader() as resumed:
        next(first)
        state = first.state_dict()
        state["sources"][0]["fingerprint"] = xxhash.xxh3_64_hexdigest(json.dumps(files).encode())
        resumed.load_state_dict(state)
        assert next(resumed).x.equal(next(first).x)


@pytest.mark.parametrize("untold", [1, 2, 1000])
def test_a_size_that_is_not_told_at_first_is_no_change(web, untold):
    def change(reply, number):
        if number < untold and reply.status == 206:
            reply.headers["content-range"] = reply.headers["content-range"].split("/")[0] + "/*"
        elif number < untold:
            reply.headers["connection"] = "close"

    changing_replies(web, change)
    assert read(f"{web.url}/a.jsonl", range_bytes=20_000).texts == TEXTS


def test_a_file_that_is_sent_as_it_is_stored_with_gzip_is_read_whole(web):
    changing_replies(web, lambda reply, _: reply.headers.update({"content-encoding": "gzip"}))
    assert read(f"{web.url}/stored.jsonl", range_bytes=5000).texts == TEXTS
    changing_replies(web, lambda reply, _: reply.headers.update({"content-encoding": "br"}))
    with pytest.raises(ShardmillError, match=r"stored\.jsonl has Content-Encoding: br"):
        read(f"{web.url}/stored.jsonl")


def decoding_from(first, keeps_range=False):
    """As Google Cloud Storage does: the range is ignored, and no length is given."""

    def change(reply, number):
        if number >= first:
            reply.body, reply.headers["connection"] = DATA, "close"
            if not keeps_range:
                reply.status = 200
                reply.headers.pop("content-range", None)

    return change


def test_a_file_that_the_server_decodes_is_read_whole(web):
    changing_replies(web, decoding_from(0))
    assert read(f"{web.url}/stored.jsonl", range_bytes=5000).texts == TEXTS


@pytest.mark.parametrize("keeps_range", [False, True])
def test_a_file_that_is_longer_than_it_was_said_to_be_is_never_cut(web, keeps_range):
    changing_replies(web, decoding_from(1, keeps_range))
    with pytest.raises(ShardmillError, match=r"stored\.jsonl: its store sends more bytes"):
        read(f"{web.url}/stored.jsonl", on_error="skip")


def test_a_range_that_comes_in_part_is_completed(web):
    def change(reply, number):
        reply.body = reply.body[:1000]
        start = int(re.search(r"\d+", reply.headers["content-range"])[0])
        reply.headers["content-range"] = f"bytes {start}-{start + len(reply.body) - 1}/{len(DATA)}"

    changing_replies(web, change)
    folder = folders_to_read(web.url)[0]
    assert folder.read("a.jsonl", 10, 3500) == DATA[10:3500]
    assert folder.read("a.jsonl", len(DATA) - 5, len(DATA) + 5) == DATA[-5:]


@pytest.mark.parametrize("status", [509, 523, 530])
def test_an_outage_is_waited_out_from_the_first_request_on(web, status, waits):
    refusing(web, *[Message(status)] * 10)
    assert read(f"{web.url}/a.jsonl").texts == TEXTS
    assert sum(waits) > 25


def test_a_port_that_is_out_of_range_is_not_taken_for_another(web):
    host, port = web.url.rsplit(":", 1)
    with pytest.raises(ShardmillError, match="not a valid URL"):
        read(f"{host}:{int(port) + 65536}/a.jsonl")


def test_retry_after_may_be_a_date_by_the_servers_own_clock(web, waits):
    dated = {"date": formatdate(1e9, usegmt=True), "retry-after": formatdate(1e9 + 90, usegmt=True)}
    far = {"retry-after": "Fri, 31 Dec 9999 23:59:59 GMT"}
    refusing(web, *(Message(503, h) for h in (dated, {"retry-after": "soon"}, far, dated)))
    assert read(f"{web.url}/a.jsonl").texts == TEXTS
    assert waits == [90, 0, 300, 90]


@pytest.mark.parametrize("source", ["{}/a.jsonl", "hf://datasets/a/b/*.jsonl", "hf:a/b"])
def test_a_silent_server_is_reported_and_given_up_on(source, fast_clock, monkeypatch, capsys):
    with silent_server() as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(ShardmillError, match=r"after 3 attempts \(the server is silent"):
            read(source.format(url))
    assert "the server is silent; trying again" in capsys.readouterr().err.splitlines()[0]


def test_the_hubs_own_library_does_not_wait_for_ever_either(fast_clock, monkeypatch, capsys):
    from huggingface_hub import HfApi

    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with silent_server() as url, pytest.raises(ShardmillError, match="silent"):
        monkeypatch.setenv("HF_ENDPOINT", url)
        with hub.explained("a/b"):
            list(HfApi(url, token=False).list_repo_tree("a/b"))
    assert f"{url}: the server is silent; trying again" in capsys.readouterr().err


@pytest.mark.parametrize(
    "reply", [None, Message(403), Message(302, {"location": "http://127.0.0.1:x/?sig=hunter2"})]
)
def test_neither_a_traceback_nor_a_log_shows_a_secret(web, reply, caplog):
    [file] = find_inputs([web.url.replace("//", "//me:hunter2@") + "/a.jsonl?sig=hunter2"])
    web.answer = lambda request, forward: reply
    with caplog.at_level(logging.DEBUG), pytest.raises(ShardmillError) as failure:
        list(read_bytes(file))
    assert "hunter2" not in "".join(traceback.format_exception(failure.value)) + caplog.text


def test_a_redirect_may_bring_its_own_password(tmp_path):
    write(tmp_path / "a.jsonl", DATA)
    with http_server(tmp_path) as front, http_server(tmp_path) as back:
        front.redirect_to = back.url.replace("//", "//me:back@")
        url = front.url.replace("//", "//me:front@")
        assert read(f"{url}/a.jsonl", range_bytes=20_000).texts == TEXTS
    assert {headers["Authorization"] for _, headers in back.requests} == {"Basic bWU6YmFjaw=="}


def test_a_star_in_a_password_is_no_pattern(tmp_path):
    write(tmp_path / "sub/a.jsonl", DATA)
    with http_server(tmp_path) as web:
        for path in ("/sub/", "/*/*.jsonl"):
            assert read(web.url.replace("//", "//me:p*w@") + path).texts == TEXTS
