"""The Hugging Face Hub on loopback, with the habits of the real one on by default.

- `/resolve/` answers 302 with a signed link to a second host. The link expires, and if the request
  had a Range, it holds for that range alone.
- Small files are not in LFS. They redirect to `/api/resolve-cache/`, which wants the token too.
- Resolves are counted in windows of five minutes, and past the limit get 429.
- A listing comes in pages, and names content by `lfs.oid` or by git's own hash.
"""

import contextlib
import functools
import hashlib
import json
import math
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.servers import FileHandler, Server, serving

COMMIT = "0123456789abcdef0123456789abcdef01234567"
_BRANCHES = ("main", "refs/convert/parquet", "release/v1.0")
_WINDOW_SECONDS = 300
_LFS_SUFFIXES = (".parquet", ".arrow", ".gz", ".zst")
_LFS_BYTES = 10_000_000


@dataclass
class Cdn(Server):
    blobs: dict = field(default_factory=dict)  # paths, by hash
    denied: int = 0  # requests whose link did not hold


@dataclass
class Hub(Server):
    repo: str = ""
    token: str | None = None  # with one, the dataset is gated
    cdn: Cdn = None
    commits: dict = field(default_factory=dict)  # folders, with the newest last
    link_seconds: float = 3600
    resolves_allowed: int = 3000
    resolves: list = field(default_factory=list)  # the headers of each one that was served
    window_began: float = field(default_factory=time.monotonic)
    in_window: int = 0
    gates: dict = field(default_factory=dict)  # by file name, an event that its resolve waits for

    def publish(self, folder):
        """Make a folder the newest commit."""
        self.commits[hashlib.sha1(str(folder).encode()).hexdigest()] = Path(folder)

    def slow_down(self, latency=0.3, bytes_per_second=40e6):
        for server in (self, self.cdn):
            server.latency, server.bytes_per_second = latency, bytes_per_second


@contextlib.contextmanager
def hub_server(repo, folder, *, token=None):
    """Serves a folder as the dataset `repo`, at the commit COMMIT."""
    folder = Path(folder)
    for path in filter(Path.is_file, folder.rglob("*")):
        _hash(path)  # now, so that no client is kept waiting for it
    with serving(Cdn(folder), _CdnHandler) as cdn:
        hub = Hub(folder, repo=repo, token=token, cdn=cdn, commits={COMMIT: folder})
        with serving(hub, _HubHandler):
            hub.env = {
                "HF_ENDPOINT": hub.url,
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            }
            yield hub


class _CdnHandler(FileHandler):
    def route(self, path, query):
        holds = (
            self.path.endswith("&Signature=a%2Fb")  # to the letter
            and time.time() < float(query["Expires"][0])
            and query.get("Range") in (None, [self.headers.get("Range")])
        )
        if holds:
            return self.send_file(self.state.blobs[path.lstrip("/")], {})
        self.state.denied += 1
        return self.reply(403)


class _HubHandler(FileHandler):
    """The calls that huggingface_hub and datasets make, with the Hub's error codes."""

    _ROUTES = (
        r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?",
        r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)",
        r"/api/resolve-cache/datasets/([^/]+/[^/]+)(/)([^/]+)/(.*)",
    )
    _PAGE = 3  # the Hub's pages hold 1,000 entries

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.do_GET()

    def route(self, path, query):
        hub = self.state
        path = urlsplit(self.path).path  # a revision's slashes are escaped
        match = next(filter(None, (re.fullmatch(route, path) for route in self._ROUTES)), None)
        self.commit = list(hub.commits)[-1]
        if not match or match[1] != hub.repo:
            return self.refuse(401, "RepoNotFound")
        call, revision = match[2], unquote(match[3] or "main")
        if revision not in (*_BRANCHES, *hub.commits):
            return self.refuse(404, "RevisionNotFound")
        self.commit = revision if revision in hub.commits else self.commit
        self.root = hub.commits[self.commit]
        target = self.root / unquote(match[4] or "")
        if call in (None, "revision"):
            return self.send_json({"id": hub.repo, "sha": self.commit})
        if call == "paths-info":
            is_json = self.body.startswith("{")
            names = (json.loads if is_json else parse_qs)(self.body)["paths"]
            paths = [target / name for name in ([names] if isinstance(names, str) else names)]
            return self.send_json([self.entry(path) for path in paths if path.exists()])
        if call == "tree":
            return self.tree(target, query) if target.is_dir() else self.refuse(404)
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")
        if not target.is_file():
            return self.refuse(404)
        if call == "resolve":
            return self.resolve(target)
        return self.send_file(target, {"X-Repo-Commit": self.commit, "ETag": f'"{_hash(target)}"'})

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
        hub = self.state
        if gate := hub.gates.get(path.name):
            gate.wait(60)
        if time.monotonic() - hub.window_began >= _WINDOW_SECONDS:
            hub.window_began, hub.in_window = time.monotonic(), 0
        hub.in_window += 1
        left = hub.resolves_allowed - hub.in_window
        reset = math.ceil(hub.window_began + _WINDOW_SECONDS - time.monotonic())
        headers = {"RateLimit": f'"resolvers";r={max(left, 0)};t={reset}'}
        if left < 0:
            return self.reply(429, headers=headers)
        hub.resolves.append(self.headers)
        headers |= {"X-Repo-Commit": self.commit, "X-Linked-ETag": f'"{_hash(path)}"'}
        if not _is_in_lfs(path):
            cached = f"/api/resolve-cache/datasets/{hub.repo}/{self.commit}/{self.name_of(path)}"
            return self.reply(307, headers={"Location": quote(cached), **headers})
        hub.cdn.blobs[_hash(path)] = path
        policy = f"Expires={time.time() + hub.link_seconds}"
        if wanted := self.headers.get("Range"):
            policy += f"&Range={quote(wanted)}"
        headers["Location"] = f"{hub.cdn.url}/{_hash(path)}?{policy}&Signature=a%2Fb"
        return self.reply(302, headers={"X-Linked-Size": path.stat().st_size, **headers})

    def entry(self, path):
        name = self.name_of(path)
        if path.is_dir():
            return {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
        entry = {"type": "file", "path": name, "size": path.stat().st_size, "oid": _hash(path)}
        if _is_in_lfs(path):  # git's hash is then that of the pointer
            entry["lfs"] = {"oid": _hash(path), "size": entry["size"], "pointerSize": 135}
            entry["oid"] = hashlib.sha1(_hash(path).encode()).hexdigest()
        return entry

    def name_of(self, path):
        return path.relative_to(self.root).as_posix()

    def send_json(self, value, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        self.reply(200, json.dumps(value).encode(), headers)

    def refuse(self, status, code="EntryNotFound"):
        self.reply(status, headers={"X-Error-Code": code, "X-Repo-Commit": self.commit})


def _is_in_lfs(path):
    return path.suffix in _LFS_SUFFIXES or path.stat().st_size > _LFS_BYTES


def _hash(path):
    return _content_hash(path.resolve(), path.stat().st_mtime_ns, _is_in_lfs(path))


@functools.cache
def _content_hash(path, _modified, is_in_lfs):
    if not is_in_lfs:
        return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
