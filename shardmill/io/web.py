"""Files on web servers and on the Hub.

fsspec makes the requests. Its `cat_file` would take a whole file for the range that was asked
for, and not notice a file that changed, so the responses are checked here.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import fsspec

from shardmill.errors import ShardmillError
from shardmill.io.files import InputFile, changed_error, without_secrets
from shardmill.io.hub import request_for
from shardmill.io.memo import Memo
from shardmill.io.retries import PASSING_STATUSES, Refused, Transient

_CHUNK_BYTES = 1 << 20
_CLIENT = {
    "trust_env": True,  # proxies and .netrc
    "auto_decompress": False,  # offsets count stored bytes; the readers decompress
    "requote_redirect_url": False,  # that would break a signature
    "read_bufsize": 4 << 20,  # fsspec's thread downloads up to twice this while we tokenize
    "timeout": aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60),
}
_MOST_HOPS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class _Link(NamedTuple):
    """Where a file's bytes are."""

    url: str
    headers: dict[str, str]
    is_signed: bool = False  # it is on another host, and expires
    uses_netrc: bool = True


def filesystem(trust_env: bool = True) -> Any:
    return _filesystems(trust_env)


def _make_filesystem(trust_env: bool) -> Any:
    """fsspec's own cache may give each thread one, with connections of its own."""
    configured = fsspec.config.conf.get("https", {}).get("client_kwargs", {})
    client = _CLIENT | configured | ({} if trust_env else {"trust_env": False})
    return fsspec.filesystem("https", encoded=True, client_kwargs=client)


def describe(url: str) -> InputFile:
    """By a GET of one byte: signed URLs refuse HEAD."""
    path = without_secrets(url)
    with _get(url, "0-0") as stream:
        if stream is None:
            return InputFile(path, 0, "", url)
        if stream.r.content_type == "text/html" and not path.lower().endswith((".html", ".htm")):
            raise ShardmillError(
                f"{path} is a web page. Give the address of the raw file, "
                "or hf:org/name for a dataset on the Hub"
            )
        return InputFile(path, _total_size(stream.r), _version(stream.r), url)


def _serves_ranges(file: InputFile) -> bool:
    with _get(file.address, "0-0") as stream:
        return stream is not None and stream.r.status == 206


def links(pattern: str) -> list[str]:
    """The files that match a glob, among those that a folder's index page links to."""
    with _explained(pattern):
        return sorted(url for url in filesystem().glob(_quoted(pattern)) if not url.endswith("/"))


def fetch(file: InputFile, start: int, stop: int | None) -> Iterator[bytes]:
    """One request. A server that ignores ranges gives all from `start` to the end of the file."""
    with _get(file.address, f"{start}-{stop - 1}" if stop else None) as stream:
        has_version = file.version and not file.is_on_hub  # those are pinned
        if stream is None or _total_size(stream.r) not in (0, file.size):
            raise changed_error(file)
        if has_version and _version(stream.r) != file.version:
            raise changed_error(file)
        if stream.r.status == 206:
            serves_ranges.offer(file, True)
        sent = re.match(r"bytes (\d+)-", stream.r.headers.get("Content-Range", ""))
        position = int(sent[1]) if sent else 0
        if position > start:
            raise Transient("the server sent another range than was asked for")
        while chunk := stream.read(_CHUNK_BYTES):
            if position + len(chunk) > start:
                yield chunk[max(start - position, 0) :]
            position += len(chunk)


@contextmanager
def _get(address: str, byte_range: str | None) -> Iterator[Any]:
    """A file that streams the response, which is its `r`. None if the range is past the end."""
    with _explained(address):
        try:
            stream = _open(address, byte_range)
        except aiohttp.ClientResponseError as error:
            if error.status != 416:
                raise
            yield None
            return
        try:
            yield stream
        finally:
            if not sys.is_finalizing():  # by then, the thread that would close it is gone
                stream.close()


def _open(address: str, byte_range: str | None) -> Any:
    wanted = {"Range": f"bytes={byte_range}"} if byte_range else {}
    if not address.startswith("hf:") and address not in _redirecting:
        stream = _request(_origin(address), wanted)
        if _authority(str(stream.r.url)) != _authority(address):
            _redirecting.add(address)
        return stream
    link = link_of(address)
    try:
        return _request(link, wanted)
    except (FileNotFoundError, aiohttp.ClientResponseError) as error:
        status = getattr(error, "status", 404)
        if not link.is_signed or status == 416 or status in PASSING_STATUSES:
            raise
        # It has expired, or the CDN has one of its passing faults.
        link_of.forget(address, link)
        if not address.startswith("hf:"):  # another server's link may hold only once
            return _request(_origin(address), wanted)
        raise Refused(status, {}) from None


def _resolve(address: str) -> _Link:
    """Ask where a file is. With no Range, or the Hub's link would hold for that range alone."""
    link = _origin(address)
    for _ in range(_MOST_HOPS):
        with _explained(address), _request(link, {}, allow_redirects=False) as stream:
            location = stream.r.headers.get("Location")
            if stream.r.status not in _REDIRECTS or not location:
                break
        try:
            old, new = urlsplit(link.url), urlsplit(urljoin(link.url, location))
        except ValueError:
            raise ShardmillError(f"{without_secrets(address)} leads to no valid URL") from None
        if (new.scheme, _authority(new.geturl())) == (old.scheme, _authority(link.url)):
            link = link._replace(url=new._replace(netloc=old.netloc).geturl())  # with any password
        elif "/resolve/" in new.path:  # a mirror sends us on to the Hub
            link = _Link(new.geturl(), {})
        else:
            return _Link(new.geturl(), {}, is_signed=True, uses_netrc=not address.startswith("hf:"))
        if "/api/resolve-cache/" in new.path:  # where the Hub keeps small files
            break
    return link


def _origin(address: str) -> _Link:
    url, headers = request_for(address) if address.startswith("hf:") else (address, {})
    return _Link(url, filesystem().kwargs.get("headers", {}) | headers)


def _request(link: _Link, headers: dict[str, str], **options: Any) -> Any:
    # aiohttp takes proxies and .netrc together, and a password may not meet a token or signature.
    trust_env = link.uses_netrc and "Authorization" not in link.headers
    if not trust_env and not proxy_bypass(_authority(link.url)):
        options["proxy"] = getproxies().get(urlsplit(link.url).scheme)
    options["headers"] = link.headers | headers | {"Accept-Encoding": "identity"}
    # A block size of 0 asks for a stream, and any size spares a request to find it out.
    return filesystem(trust_env).open(_quoted(link.url), block_size=0, size=1, **options)


serves_ranges = Memo(_serves_ranges, size=256)
_filesystems = Memo(_make_filesystem, size=2)
# The Hub limits how often it is asked for links, but the host of its files has no such limit.
link_of = Memo(_resolve, size=4096)
_redirecting: set[str] = set()  # addresses other than the Hub's that led to another host


@contextmanager
def _explained(address: str) -> Iterator[None]:
    """Tell failures that may pass from those that will not. aiohttp's texts hold whole URLs."""
    path = without_secrets(address)
    try:
        yield
    except GeneratorExit:  # first, since the other names may be gone while Python shuts down
        raise
    except (FileNotFoundError, aiohttp.ClientResponseError) as error:
        status, headers = getattr(error, "status", 404), getattr(error, "headers", None) or {}
        if status in PASSING_STATUSES:
            raise Refused(status, headers, by_hub=path.startswith("hf:")) from None
        raise ShardmillError(f"{path}: HTTP {status}. {_advice(path, status)}") from None
    except aiohttp.InvalidURL:
        raise ShardmillError(f"{path} is not a valid URL") from None
    except aiohttp.ClientSSLError:
        raise ShardmillError(
            f"{path}: no secure connection. If the server has a certificate of your own, "
            "set SSL_CERT_FILE"
        ) from None
    except aiohttp.ClientConnectorError as error:
        raise Transient(f"cannot connect to {error.host}:{error.port}") from None
    except TimeoutError:
        raise Transient("the server is silent") from None
    except aiohttp.ClientError:
        raise Transient("the connection dropped") from None


def _advice(path: str, status: int) -> str:
    if status not in (401, 403):
        return "Check the address"
    if path.startswith("hf:"):
        return "Accept the dataset's terms on its page, then run `hf auth login` or set HF_TOKEN"
    return "Check the password, or whether the link has expired"


def _total_size(response: aiohttp.ClientResponse) -> int:
    if response.status != 206:
        return response.content_length or 0
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else 0


def _version(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _authority(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _quoted(url: str) -> str:
    """Escape spaces and the like, and leave alone what is escaped already."""
    return quote(url, safe="%/:=&?~#+!$,;'@()*[]")
