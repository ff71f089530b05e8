"""Real servers on loopback: S3, plain HTTP with faults, and a proxy that adds faults to either."""

import contextlib
import gc
import hashlib
import html
import http.client
import logging
import os
import re
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from shardmill.storage import threads


@dataclass
class S3:
    url: str
    env: dict
    fs: object  # an s3fs.S3FileSystem


def s3_env(url):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextlib.contextmanager
def s3_server():
    """An empty S3. Make a bucket with `server.fs.mkdir("name")`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    fs = s3fs.S3FileSystem(
        key="testing", secret="testing", endpoint_url=url, use_listings_cache=False
    )
    try:
        yield S3(url, s3_env(url), fs)
    finally:
        from moto.moto_api._internal import moto_api_backend

        _let_readers_finish()
        moto_api_backend.reset()  # all servers of one process share their buckets
        server.stop()
        s3fs.S3FileSystem.clear_instance_cache()  # a cached client would keep this endpoint


@dataclass
class Server:
    """The faults may be changed while it runs."""

    folder: Path
    drop_every: int | None = None  # close a connection once it has sent this many bytes of a file
    ranges: bool = True
    refusals: list = field(default_factory=list)  # statuses with which to answer the next requests
    latency: float = 0  # seconds to the first byte
    bytes_per_second: float | None = None  # of one connection
    redirect_to: str | None = None  # the URL of a server to which every request is sent on
    url: str = ""
    env: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # (path, headers)
    bytes_sent: int = 0
    drops: int = 0
    waiting: set = field(default_factory=set)
    most_at_once: int = 0  # requests that waited out the latency together


@contextlib.contextmanager
def http_server(folder, drop_every=None, *, ranges=True, certificate=None):
    """Serves a folder's files and index pages; over TLS, given where to write a `certificate`."""
    with serving(Server(Path(folder), drop_every, ranges), FileHandler, certificate) as server:
        yield server


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(state, handler, certificate=None):
    with _Listener(("127.0.0.1", 0), handler) as server:
        server.state, state.url = state, f"http://127.0.0.1:{server.server_port}"
        if certificate:
            server.socket = _self_signed(certificate).wrap_socket(server.socket, server_side=True)
            state.url = state.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            _let_readers_finish()
            server.shutdown()
            server.state = None


def _let_readers_finish():
    """Or what loaders asked for ahead of time would be retried, aloud, during later tests."""
    if fillers := [each for each in threading.enumerate() if each.name == "shardmill-cache"]:
        gc.collect()
        for filler in fillers:
            filler.join(0.5)
    everyone = threading.Barrier(threads.REQUESTS_AT_ONCE)
    list(threads.map_in_threads(everyone.wait, [120] * threads.REQUESTS_AT_ONCE))


def _self_signed(path):
    key = f"{path}.key"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", path]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return context


class FileHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # a client may hang up early
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.state = self.server.state
        if self.state is None:  # a connection that a client kept open outlives the server
            raise ConnectionResetError
        self.state.requests.append((self.path, self.headers))
        self.state.waiting.add(self)
        self.state.most_at_once = max(self.state.most_at_once, len(self.state.waiting))
        time.sleep(self.state.latency)
        self.state.waiting.remove(self)
        if self.state.refusals:
            self.reply(self.state.refusals.pop(0), headers={"Retry-After": "0"})
        elif self.state.redirect_to:
            self.reply(302, headers={"Location": self.state.redirect_to + self.path})
        else:
            url = urlsplit(self.path)
            self.route(unquote(url.path), parse_qs(url.query))

    do_HEAD = do_GET

    def route(self, path, query):
        target = self.state.folder / path.lstrip("/")
        if (target / "index.html").is_file():
            self.reply(200, (target / "index.html").read_bytes(), {"Content-Type": "text/html"})
        elif target.is_dir():
            names = [entry.name + "/" * entry.is_dir() for entry in sorted(target.iterdir())]
            page = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names)
            self.reply(200, f"<html>{page}</html>".encode(), {"Content-Type": "text/html"})
        elif target.is_file():
            self.send_file(target, {})
        else:
            self.reply(404)

    def send_file(self, path, headers):
        size = path.stat().st_size
        headers = {"ETag": _etag(path), **headers}
        status, start, stop = 200, 0, size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.state.ranges:
            status, start, stop = 206, int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            if start >= size:
                self.reply(416, headers={"Content-Range": f"bytes */{size}"})
                return
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.send_head(status, stop - start, headers)
        if self.command == "HEAD":
            return
        if self.state.drop_every is not None and stop - start > self.state.drop_every:
            stop, self.close_connection = start + self.state.drop_every, True
            self.state.drops += 1
        with path.open("rb") as file:
            rate = self.state.bytes_per_second
            step = int(rate / 50) if rate else 1 << 16
            for offset in range(start, stop, step):
                count, began = min(step, stop - offset), time.monotonic()
                self.state.bytes_sent += count
                self.connection.sendfile(file, offset, count)
                if rate:
                    time.sleep(max(began + count / rate - time.monotonic(), 0))

    def reply(self, status, body=b"", headers=None):
        self.send_head(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()


def _etag(path):
    status = path.stat()
    return f'"{hashlib.sha1(f"{path} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()}"'


@contextlib.contextmanager
def silent_server():
    """The URL of a server that accepts connections, and neither reads nor answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@dataclass
class Message:
    """A request or a reply."""

    status: int = 0
    headers: dict = field(default_factory=dict)  # by their names in lower case
    body: bytes = b""
    method: str = ""
    path: str = ""


@dataclass
class Proxy:
    upstream: str
    # Takes a request, and a function that passes one on. Returns the reply, or None to hang up.
    answer: Callable = lambda request, forward: forward(request)
    url: str = ""


@contextlib.contextmanager
def proxy_server(upstream):
    with serving(Proxy(upstream), _ProxyHandler) as proxy:
        yield proxy


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return Message(status, {"content-type": "application/xml"}, body)


class _ProxyHandler(FileHandler):
    def do_GET(self):
        if (proxy := self.server.state) is None:
            raise ConnectionResetError
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Message(0, headers, body, self.command, self.path)
        if (reply := proxy.answer(request, lambda sent: _forward(proxy.upstream, sent))) is None:
            raise ConnectionResetError
        self.send_response_only(reply.status)
        if self.command != "HEAD":
            reply.headers["content-length"] = len(reply.body)
        if reply.headers.get("connection") == "close":
            del reply.headers["content-length"]  # the body ends with the connection
        for name, value in reply.headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


def _forward(upstream, request):
    """The Host header stays as it came, since S3's signature covers it."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(upstream).netloc)) as connection:
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        connection.request(request.method, request.path, request.body or None, headers)
        reply = connection.getresponse()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        return Message(reply.status, headers, reply.read())
