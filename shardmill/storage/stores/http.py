"""The store for web servers. It reads by range requests, and lists folders from their index pages.

An address may redirect to a *download link* on another host, such as a CDN. That link is kept and
used directly until it is refused.
"""

import contextlib
import html
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardmill.errors import ShardmillError
from shardmill.storage.caches.shared import SharedCache
from shardmill.storage.files import (
    InputFile,
    changed_error,
    check_encoding,
    glob_root,
    strong_etag,
    wrong_length_error,
)
from shardmill.storage.stores.base import Denied, Listing, RemoteStore
from shardmill.storage.stores.retries import StatusError, TransientError, Unreachable, is_transient
from shardmill.storage.threads import map_in_threads
from shardmill.urls import without_secrets

if TYPE_CHECKING:
    from httpx2 import Response

_MAX_DEPTH = 50  # how deep a ** goes, since a server's folders may link in a circle
_LOOKUPS_AT_ONCE = 8
_ANCHOR = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)

# Each address's download link, so that a range request does not go through the redirect again.
link_of = SharedCache[str, str](lambda address, store: store.resolve(address), size=4096)
serves_ranges = SharedCache[InputFile, bool](lambda file, store: store.try_range(file), size=256)
_redirecting: set[str] = set()  # the addresses that have redirected to another host


class _Absent(ShardmillError):
    """There is no such file."""


class HttpStore(RemoteStore):
    can_list = False  # only some servers have index pages
    can_write = False
    _advice_if_denied = "Check the password, or whether the link has expired"
    _advice_if_rate_limited = ""

    def join(self, address: str, name: str) -> str:
        base, mark, query = address.partition("?")
        return f"{base}/{quote(name, safe='/*[]')}{mark}{query}"

    def describe(self, address: str) -> InputFile | None:
        try:
            return self._describe(address)
        except _Absent:
            return None

    def list_folder(self, address: str) -> Listing:
        """List what a folder's index page links to."""
        base, mark, query = address.partition("?")
        try:
            links = [link[len(base) + 1 :] for link in self._links_below(f"{base}/")]
        except (_Absent, Denied) as error:
            raise ShardmillError(
                f"{error}. Shards on the web need a manifest.json, an index page, "
                "or their own address"
            ) from None

        def readable(name: str) -> InputFile | None:
            with contextlib.suppress(Denied):
                return self.describe(f"{base}/{name}{mark}{query}")
            return None

        links = sorted(link for link in links if re.fullmatch(r"[^/?#]+/?", link))
        names = [link for link in links if not link.endswith("/")]
        found = zip(names, map_in_threads(readable, names), strict=True)
        files = {unquote(name): file for name, file in found if file}
        return files, [unquote(link[:-1]) for link in links if link.endswith("/")]

    def find(self, address: str) -> list[InputFile]:
        """Return one file, or with a `*` or a final `/`, the files that index pages link to."""
        if "?" in address or not ("*" in without_secrets(address) or address.endswith("/")):
            return [self._describe(address)]
        from fsspec.utils import glob_translate

        server = "/".join(address.split("/", 3)[:3])  # a [ or * in this part is not a wildcard
        pattern = address.removeprefix(server) + ("*" if address.endswith("/") else "")
        pattern = quote(pattern, safe="%/:=&~#+!$,;'@()*[]")
        deepest = (server + pattern).count("/") + (_MAX_DEPTH if "**" in pattern else 0)
        links: set[str] = set()
        pages = [f"{server}{glob_root(pattern).rstrip('/')}/"]
        for page in pages:  # the list grows as subfolders are found
            found = self._links_below(page) - links
            links |= found
            pages += [link for link in found if link.endswith("/") and link.count("/") <= deepest]
        files = [link for link in links if not without_secrets(link).endswith("/")]
        is_match = re.compile(glob_translate(pattern)).match
        matches = sorted(link for link in files if is_match(link.removeprefix(server)))
        return list(map_in_threads(self._describe, matches, _LOOKUPS_AT_ONCE))

    def fetch(self, file: InputFile, start: int, stop: int) -> Iterator[bytes]:
        with self._open(file.address, f"{start}-{stop - 1}" if file.size else None) as response:
            is_resized = response.status_code == 416 or _total_size(response) not in (0, file.size)
            if (file.size and is_resized) or not self._is_same_version(file, response):
                raise changed_error(file)
            check_encoding(file.path, response.headers.get("Content-Encoding", ""))
            sent = re.match(r"bytes (\d+)-(\d+)", response.headers.get("Content-Range", ""))
            if response.status_code == 206:
                serves_ranges.offer(file, True)
            position = int(sent[1]) if sent else 0
            if position > start or (response.status_code == 206 and not sent):
                raise TransientError("the server sent another range than was asked for")
            for chunk in response.iter_raw():
                skipped = max(start - position, 0)  # a server may ignore the range
                position += len(chunk)
                if sent and position > int(sent[2]) + 1:
                    raise wrong_length_error(file.path)
                if skipped < len(chunk):
                    yield chunk[skipped:]

    def serves_ranges(self, file: InputFile) -> bool:
        return file.size > 0 and self.ask(file.path, lambda: serves_ranges(file, self))

    def try_range(self, file: InputFile) -> bool:
        """Ask for one byte, and return whether the server sent only that range."""
        with self._open(file.address, "0-0") as response:
            return response.status_code == 206

    def resolve(self, address: str) -> str:
        """Return a file's download link.

        The request has no Range header, or the Hub's link would be valid only for that range.
        """
        home = self._url_of(address)

        def is_download_link(url: str) -> bool:
            if _host(url) == _host(home):
                return "/api/resolve-cache/" in url  # where the Hub keeps small files
            return "/resolve/" not in urlsplit(url).path  # a mirror sends us on to the Hub

        with self._get(address, home, {}, stops_at=is_download_link) as response:
            last = response.next_request or self._check_status(address, response).request
            # The client adds the password itself to a request for the home host.
            is_home = _host(str(last.url)) == _host(home)
            return str(last.url.copy_with(userinfo=b"") if is_home else last.url)

    def _describe(self, address: str) -> InputFile:
        """Return a file's size and version, or raise _Absent."""
        path = without_secrets(address)

        def attempt() -> InputFile:
            with self._open(address, "0-0") as response:  # signed URLs refuse HEAD
                if response.status_code == 416:
                    return InputFile(path, 0, "", address)
                if _content_type(response) == "text/html" and not re.search(r"(?i)\.html?$", path):
                    raise _Absent(
                        f"{path} is a web page. Give the address of the raw file, "
                        "or hf:org/name for a dataset on the Hub"
                    )
                size, headers = _total_size(response), response.headers
                version = strong_etag(headers.get("ETag", "")) or headers.get("Last-Modified", "")
            if response.status_code == 206 and not size:  # it said `bytes 0-0/*`
                with self._open(address, None) as response:
                    size = _total_size(response)
            return InputFile(path, size, version, address)

        return self.ask(address, attempt, is_lookup=True)

    def _links_below(self, page: str) -> set[str]:
        """Return the links on an index page that lead to something inside its folder."""

        def attempt() -> str:
            with self._open(page, None) as response:
                is_html = _content_type(response) in ("text/html", "")
                return response.read().decode(errors="ignore") if is_html else ""

        links = set()
        for href, bare in _ANCHOR.findall(self.ask(page, attempt, is_lookup=True)):
            link = html.unescape(href) or bare
            if not re.match(r"/|https?://|mailto:", link):
                link = f"./{link}"  # or a name with a colon would be read as a scheme
            with contextlib.suppress(ValueError):
                links.add(urljoin(page, link))
        return {link for link in links if link.startswith(page) and link != page}

    @contextlib.contextmanager
    def _open(self, address: str, byte_range: str | None) -> Iterator["Response"]:
        """Yield a response that is a success, or a 416 for a range past the end."""
        headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
        if self._has_link(address):
            link = link_of(address, self)
            try:
                with self._get(address, link, headers) as response:
                    status = response.status_code
                    is_refused = status >= 300 and status != 416 and not is_transient(status)
                    if not (is_refused and self._is_signed(address, link)):
                        yield self._check_status(address, response)
                        return
            except Unreachable:
                self._forget_link(address, link)
                raise
            self._forget_link(address, link)
            self._after_refused_link(status)
        with self._get(address, address, headers) as response:
            if response.history and _host(str(response.url)) != _host(address):
                _redirecting.add(address)
            yield self._check_status(address, response)

    def _check_status(self, address: str, response: "Response") -> "Response":
        """Return a response that is a success or a 416, and raise for any other."""
        status = response.status_code
        if status < 300 or status == 416:
            return response
        if is_transient(status):
            advice = self._advice_if_rate_limited if status == 429 else ""
            raise StatusError(status, response.headers, advice)
        problem = f"{without_secrets(address)}: HTTP {status}"
        if status in (401, 403):
            raise Denied(f"{problem}. {self._advice_if_denied}")
        kind = _Absent if status in (404, 410) else ShardmillError
        raise kind(f"{problem}. Check the address")

    def _is_signed(self, address: str, link: str) -> bool:
        """Whether a link leads to another host, so it carries its own permission and may expire."""
        return _host(link) != _host(self._url_of(address)) and "/resolve/" not in link

    # HubStore overrides the methods below.

    def _url_of(self, address: str) -> str:
        return address

    def _get(
        self, address: str, url: str, headers: dict[str, str], **options: Any
    ) -> AbstractContextManager["Response"]:
        from shardmill.storage.stores import http_client

        shown = without_secrets(address)
        return http_client.get(url, headers, shown, home=self._url_of(address), **options)

    def _has_link(self, address: str) -> bool:
        """Whether requests for this address should go to its download link."""
        return address in _redirecting

    def _forget_link(self, address: str, link: str) -> None:
        link_of.forget(address, link)

    def _after_refused_link(self, status: int) -> None:
        """Let the request go to the original address, since a link may be valid only once."""

    def _is_same_version(self, file: InputFile, response: "Response") -> bool:
        """Compare an ETag with an ETag, and a date with a date, where the reply has one."""
        if file.version.startswith('"'):
            return strong_etag(response.headers.get("ETag", "")) in ("", file.version)
        return file.version in ("", response.headers.get("Last-Modified", file.version))


def _total_size(response: "Response") -> int:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    total = response.headers.get(header, "").rpartition("/")[2]
    return int(total) if total.isdigit() else 0


def _content_type(response: "Response") -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()
