"""Files on web servers and on the Hub: range requests, redirects, passwords and proxies."""

import base64
import contextlib
import html
import netrc
import os
import re
import ssl
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse as Response
from urllib3 import exceptions

from shardmill.errors import ShardmillError
from shardmill.storage import hub
from shardmill.storage.files import InputFile, changed_error, glob_root
from shardmill.storage.pool import REQUESTS_AT_ONCE, side_by_side
from shardmill.storage.retries import (
    RETRY_STATUSES,
    SharedCache,
    StatusError,
    TransientError,
    retried,
)
from shardmill.urls import without_secrets

_CHUNK_BYTES = 1 << 18
_DRAINED_BYTES = 1 << 14  # reading this much is cheaper than a new connection
_MAX_REDIRECTS = 10
_MAX_DEPTH = 50  # of folders below a **, since a server may link them in a circle
_LOOKUPS_AT_ONCE = 8
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)|(https?://[-\w@:%+.~#?&/=]+)""", re.I)


class Link(NamedTuple):
    """Where a file's bytes are, once redirects have been followed."""

    url: str
    token: str | None = None
    is_signed: bool = False  # it is on another host, and expires
    uses_netrc: bool = True


class _Absent(ShardmillError):
    """There is no such file, or none that we may read."""


def list_files(url: str) -> list[InputFile]:
    """One file, or with a `*` or a final `/`, the files that index pages link to."""
    if "?" in url or not ("*" in without_secrets(url) or url.endswith("/")):
        return [_describe(url)]
    from fsspec.utils import glob_translate

    pattern = quote(url + "*" * url.endswith("/"), safe="%/:=&~#+!$,;'@()*[]")
    deepest = pattern.count("/") + _MAX_DEPTH * ("**" in pattern)
    links: set[str] = set()
    pages = [glob_root(pattern) + "/"]
    for page in pages:
        found = _links_below(page) - links
        links |= found
        pages += [link for link in found if link.endswith("/") and link.count("/") <= deepest]
    files = [link for link in links if not without_secrets(link).endswith("/")]
    matches = sorted(filter(re.compile(glob_translate(pattern)).match, files))
    return list(side_by_side(_describe, matches, _LOOKUPS_AT_ONCE))


def describe(url: str, first_contact: bool = False) -> InputFile | None:
    try:
        return _describe(url, first_contact)
    except _Absent:
        return None


def list_folder(url: str) -> tuple[dict[str, InputFile], list[str]]:
    """The files and the subfolders that a folder's index page links to."""
    base, mark, query = url.partition("?")
    try:
        links = [link[len(base) + 1 :] for link in _links_below(f"{base}/")]
    except _Absent as error:
        raise ShardmillError(
            f"{error}. Shards on the web need a manifest.json, an index page, or their own address"
        ) from None
    links = sorted(link for link in links if re.fullmatch(r"[^/?#]+/?", link))
    names = [link for link in links if not link.endswith("/")]
    found = side_by_side(describe, [f"{base}/{name}{mark}{query}" for name in names])
    files = {unquote(name): file for name, file in zip(names, found, strict=True) if file}
    return files, [unquote(link[:-1]) for link in links if link.endswith("/")]


def fetch(file: InputFile, start: int, stop: int) -> Iterator[bytes]:
    """One request. A server that ignores ranges gives all from `start` to the end of the file."""
    with _get(file.address, f"{start}-{stop - 1}" if file.size else None) as response:
        is_same = file.is_on_hub or file.version in ("", _version(response))  # the Hub's are pinned
        if not is_same or response.status == 416 or _total_size(response) not in (0, file.size):
            raise changed_error(file)
        if response.status == 206:
            serves_ranges.offer(file, True)
        sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        position = int(sent[1]) if sent else 0
        if position > start:
            raise TransientError("the server sent another range than was asked for")
        while chunk := response.read(_CHUNK_BYTES):
            if position + len(chunk) > start:
                yield chunk[max(start - position, 0) :]
            position += len(chunk)


def _describe(url: str, first_contact: bool = True) -> InputFile:
    path = without_secrets(url)

    def ask() -> InputFile:
        with _get(url, "0-0") as response:  # signed URLs refuse HEAD
            if response.status == 416:
                return InputFile(path, 0, "", url)
            if _content_type(response) == "text/html" and not re.search(r"(?i)\.html?$", path):
                raise _Absent(
                    f"{path} is a web page. Give the address of the raw file, "
                    "or hf:org/name for a dataset on the Hub"
                )
            return InputFile(path, _total_size(response), _version(response), url)

    return retried(ask, path, first_contact)


def _links_below(page: str) -> set[str]:
    def ask() -> str:
        with _get(page, None) as response:
            is_html = _content_type(response) in ("text/html", "")
            return response.read().decode(errors="ignore") if is_html else ""

    text, links = retried(ask, without_secrets(page), first_contact=True), set()
    for href, bare in _LINK.findall(text):
        link = html.unescape(href) or bare
        is_relative = not re.match(r"/|https?://|mailto:", link)  # also with a colon in its name
        with contextlib.suppress(ValueError):
            links.add(urljoin(page, "./" * is_relative + link))
    return {link for link in links if link.startswith(page) and link != page}


def _serves_ranges(file: InputFile) -> bool:
    with _get(file.address, "0-0") as response:
        return response.status == 206


@contextlib.contextmanager
def _get(address: str, byte_range: str | None) -> Iterator[Response]:
    """A streaming response that is a success, or a 416 for a range past the end."""
    headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
    is_hub = address.startswith("hf:")
    if is_hub or address in _redirecting:
        link = link_of(address)
        with _follow(address, link, headers) as (_, response):
            status = response.status
            if not link.is_signed or status < 300 or status in (416, *RETRY_STATUSES):
                yield _checked(address, response)
                return
        # The link has expired, or the CDN has one of its passing faults.
        link_of.forget(address, link)
        if is_hub:
            raise StatusError(status, {})
    # Also after a refusal, since another server's link may hold only once.
    with _follow(address, _origin(address), headers) as (link, response):
        if _host(link.url) != _host(address):
            _redirecting.add(address)
        yield _checked(address, response)


def _resolve(address: str) -> Link:
    """Ask where a file is. With no Range, or the Hub's link would hold for that range alone."""
    link = _origin(address)
    for _ in range(_MAX_REDIRECTS):
        with _request(address, link, {}) as response:
            if not (target := _redirect(address, link, response)):
                _checked(address, response)
                break
        link = target
        if link.is_signed or "/api/resolve-cache/" in link.url:  # where the Hub keeps small files
            break
    return link


@contextlib.contextmanager
def _follow(address: str, link: Link, headers: dict[str, str]) -> Iterator[tuple[Link, Response]]:
    for _ in range(_MAX_REDIRECTS):
        with _request(address, link, headers) as response:
            if not (target := _redirect(address, link, response)):
                yield link, response
                return
        link = target
    raise ShardmillError(f"{without_secrets(address)} redirects without end. Check the address")


def _origin(address: str) -> Link:
    return Link(*hub.url_and_token(address)) if address.startswith("hf:") else Link(address)


def _redirect(address: str, link: Link, response: Response) -> Link | None:
    """Where a response sends us. A token or a URL's password stays with its own host."""
    if not (location := response.get_redirect_location()):
        return None
    old, new = urlsplit(link.url), urlsplit(urljoin(link.url, location))
    if (new.scheme, _host(new.geturl())) == (old.scheme, _host(link.url)):
        return link._replace(url=new._replace(netloc=old.netloc).geturl())
    if "/resolve/" in new.path:  # a mirror sends us on to the Hub
        return Link(new.geturl())
    return Link(new.geturl(), is_signed=True, uses_netrc=not address.startswith("hf:"))


@contextlib.contextmanager
def _request(address: str, link: Link, headers: dict[str, str]) -> Iterator[Response]:
    """One GET, with its failures explained. urllib3's own texts may hold a signed URL."""
    path, response = without_secrets(address), None
    try:
        url, host = urlsplit(link.url), _host(link.url)
        login = f"Bearer {link.token}" if link.token else _basic_login(link.url, link.uses_netrc)
        proxy = None if proxy_bypass(host) else getproxies().get(url.scheme)
        response = _connections(proxy).request(
            "GET",
            url._replace(netloc=host).geturl(),
            headers=headers | ({"Authorization": login} if login else {}),
            redirect=False,
            preload_content=False,
            decode_content=False,  # offsets count stored bytes; the readers decompress
        )
        yield response
        if response.length_remaining is not None and response.length_remaining < _DRAINED_BYTES:
            response.drain_conn()
    except GeneratorExit:  # first, since the other names may be gone while Python shuts down
        raise
    except ShardmillError:
        raise
    except exceptions.ProxySchemeUnknown:
        raise ShardmillError(f"{path}: the proxy must be an http:// or https:// one") from None
    except ValueError:
        raise ShardmillError(f"{path} is not a valid URL, or leads to none") from None
    except exceptions.SSLError as error:
        if not isinstance(error.args[0], ssl.SSLCertVerificationError):
            raise TransientError("the secure connection failed") from None
        raise ShardmillError(
            f"{path}: no secure connection. If the server has a certificate of your own, "
            "set SSL_CERT_FILE"
        ) from None
    except (exceptions.ConnectTimeoutError, exceptions.ProxyError):  # a refusal is one too
        raise TransientError(f"cannot connect to {'the proxy' if proxy else host}") from None
    except exceptions.TimeoutError:
        raise TransientError("the server is silent") from None
    except exceptions.HTTPError:
        raise TransientError("the connection dropped") from None
    finally:
        if response is not None:
            response.close()  # a connection that was read to its end is back in the pool by now


def _checked(address: str, response: Response) -> Response:
    status, is_hub = response.status, address.startswith("hf:")
    if status < 300 or status == 416:
        return response
    if status in RETRY_STATUSES:
        raise StatusError(status, response.headers, by_hub=is_hub)
    if status not in (401, 403):
        advice = "Check the address"
    elif is_hub:
        advice = "Accept the dataset's terms on its page, then run `hf auth login` or set HF_TOKEN"
    else:
        advice = "Check the password, or whether the link has expired"
    kind = _Absent if status in (401, 403, 404, 410) else ShardmillError
    raise kind(f"{without_secrets(address)}: HTTP {status}. {advice}")


def _basic_login(url: str, uses_netrc: bool = True) -> str | None:
    """The header for the password in a URL, or else in .netrc."""
    parts, login = urlsplit(url), b""
    if parts.username is not None:
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    elif uses_netrc:
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            entries = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
            if entry := entries.authenticators(parts.hostname or ""):
                login = f"{entry[0] or entry[1]}:{entry[2]}".encode()
    return f"Basic {base64.b64encode(login).decode()}" if login else None


def _connect(proxy: str | None) -> urllib3.PoolManager:
    settings: dict = {
        "maxsize": REQUESTS_AT_ONCE + 8,
        "retries": False,  # ours carry on from the last byte received
        "timeout": urllib3.Timeout(connect=30, read=60),
        "ssl_context": ssl.create_default_context(),  # or each connection loads the certificates
    }
    if not proxy:
        return urllib3.PoolManager(**settings)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    headers = {"Proxy-Authorization": login} if (login := _basic_login(proxy)) else {}
    return urllib3.ProxyManager(without_secrets(proxy), proxy_headers=headers, **settings)


def _total_size(response: Response) -> int:
    header = "Content-Range" if response.status == 206 else "Content-Length"
    total = response.headers.get(header, "").rpartition("/")[2]
    return int(total) if total.isdigit() else 0


def _version(response: Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _content_type(response: Response) -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


serves_ranges = SharedCache(_serves_ranges, size=256)
# The Hub limits how often it is asked for links, but the host of its files has no such limit.
link_of = SharedCache(_resolve, size=4096)
_connections = SharedCache(_connect, size=4)
_redirecting: set[str] = set()  # addresses other than the Hub's that led to another host
