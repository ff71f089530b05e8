"""Real servers on loopback: S3, plain HTTP with faults, and the Hugging Face Hub's API."""

import contextlib
import hashlib
import html
import json
import logging
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@dataclass
class S3:
    url: str
    env: dict
    fs: object  # an s3fs.S3FileSystem


@contextlib.contextmanager
def s3_server():
    """An empty S3. Make a bucket with `server.fs.mkdir("name")`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    env = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    fs = s3fs.S3FileSystem(
        key="testing", secret="testing", endpoint_url=url, use_listings_cache=False
    )
    try:
        yield S3(url, env, fs)
    finally:
        from moto.moto_api._internal import moto_api_backend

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
    signs_ranges: bool = False  # the Hub's links hold only for the range first asked for
    url: str = ""
    env: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # (path, headers)
    bytes_sent: int = 0
    drops: int = 0


@contextlib.contextmanager
def http_server(folder, drop_every=None, *, ranges=True):
    """Serves a folder's files, with an index page for each folder."""
    with _serving(Server(Path(folder), drop_every, ranges), _Files) as server:
        yield server


@contextlib.contextmanager
def hub_server(repo, folder, *, token=None):
    """Serves a folder as the dataset `repo`. As on the Hub, Parquet comes from a second host.

    With a `token`, the dataset is gated.
    """
    with http_server(folder) as cdn:
        handler = type("Handler", (_Hub,), {"repo": repo, "token": token, "cdn": cdn})
        with _serving(Server(Path(folder)), handler) as server:
            server.cdn = cdn
            server.env = {
                "HF_ENDPOINT": server.url,
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            }
            yield server


@contextlib.contextmanager
def _serving(state, handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.state, state.url = state, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
            server.state = None


class _Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client may hang up once it has enough
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.state = self.server.state
        if self.state is None:  # a connection that a client kept open outlives the server
            raise ConnectionResetError
        self.state.requests.append((self.path, self.headers))
        if self.state.refusals:
            self.reply(self.state.refusals.pop(0), headers={"Retry-After": "0"})
        else:
            url = urlsplit(self.path)
            self.route(unquote(url.path), parse_qs(url.query))

    do_HEAD = do_GET

    def route(self, path, query):
        target = self.state.folder / path.lstrip("/")
        if "Range" in query and query["Range"] != [self.headers.get("Range")]:
            self.reply(403)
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
            file.seek(start)
            while chunk := file.read(min(stop - file.tell(), 1 << 16)):
                self.state.bytes_sent += len(chunk)
                self.wfile.write(chunk)

    def reply(self, status, body=b"", headers=None):
        self.send_head(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()


class _Hub(_Files):
    """The calls that huggingface_hub and datasets make, with the Hub's error codes."""

    _API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
    _FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
    _PAGE = 3  # the Hub's pages hold 1,000 entries

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.do_GET()

    def route(self, path, query):
        match = self._API.fullmatch(path) or self._FILE.fullmatch(path)
        if not match or match[1] != self.repo:
            return self.refuse(401, "RepoNotFound")
        call, revision, target = match[2], match[3], self.state.folder / (match[4] or "")
        if revision not in (None, "main", COMMIT):
            return self.refuse(404, "RevisionNotFound")
        if call in (None, "revision"):
            return self.send_json({"id": self.repo, "sha": COMMIT})
        if call == "paths-info":
            is_json = self.body.startswith("{")
            names = (json.loads if is_json else parse_qs)(self.body)["paths"]
            paths = [target / name for name in ([names] if isinstance(names, str) else names)]
            return self.send_json([self.entry(path) for path in paths if path.exists()])
        if call == "tree":
            return self.tree(target, query) if target.is_dir() else self.refuse(404)
        return self.resolve(target)

    def tree(self, folder, query):
        recursive = query.get("recursive", [""])[0].lower() == "true"
        paths = sorted(folder.rglob("*") if recursive else folder.iterdir())
        start = int(query.get("cursor", [0])[0])
        stop, headers = start + self._PAGE, {}
        if stop < len(paths):
            link = f"{self.state.url}{urlsplit(self.path).path}?recursive={recursive}&cursor={stop}"
            headers["Link"] = f'<{link}>; rel="next"'
        self.send_json([self.entry(path) for path in paths[start:stop]], headers)

    def resolve(self, path):
        if self.token and self.headers.get("Authorization") != f"Bearer {self.token}":
            return self.refuse(401, "GatedRepo")
        if not path.is_file():
            return self.refuse(404)
        headers = {"X-Repo-Commit": COMMIT}
        if path.suffix != ".parquet":
            return self.send_file(path, headers)
        location = f"{self.cdn.url}/{quote(self.name_of(path))}?Signature=a%2Fb"
        if self.state.signs_ranges:
            location += f"&Range={quote(self.headers.get('Range', ''))}"
        headers |= {"X-Linked-Size": path.stat().st_size, "X-Linked-ETag": _etag(path)}
        return self.reply(302, headers={"Location": location, **headers})

    def entry(self, path):
        kind, size = ("directory", 0) if path.is_dir() else ("file", path.stat().st_size)
        return {"type": kind, "path": self.name_of(path), "size": size, "oid": _etag(path)[1:-1]}

    def name_of(self, path):
        return path.relative_to(self.state.folder).as_posix()

    def send_json(self, value, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        self.reply(200, json.dumps(value).encode(), headers)

    def refuse(self, status, code="EntryNotFound"):
        self.reply(status, headers={"X-Error-Code": code, "X-Repo-Commit": COMMIT})


def _etag(path):
    status = path.stat()
    return f'"{hashlib.sha1(f"{path} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()}"'
