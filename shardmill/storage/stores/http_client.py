"""Makes HTTP requests with httpx2. huggingface_hub uses it too, so both see the same network.

The library handles redirects, passwords, .netrc, proxies and certificates. Its log lines and its
exceptions contain whole URLs, secrets included, so this module lets neither reach the user.
"""

import contextlib
import logging
import netrc
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from urllib.request import getproxies

import httpx2
from httpx2 import Request, Response

from shardmill.errors import ShardmillError
from shardmill.storage.caches.shared import SharedCache
from shardmill.storage.stores import retries
from shardmill.storage.stores.retries import TransientError, Unreachable, caused_by

_DRAINED_BYTES = 1 << 14  # reading this much is cheaper than a new connection
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR")
_IS_QUIET = ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def get(
    url: str,
    headers: Mapping[str, str],
    shown: str,
    *,
    home: str,
    is_private: bool = False,
    stops_at: Callable[[str], bool] | None = None,
) -> Iterator[Response]:
    """Make one GET, and yield its response with the body unread. Errors call the file `shown`.

    `home` is the URL that led to `url`, or `url` itself. Its password, or else an Authorization in
    `headers`, is sent only to its own host. With `is_private`, other hosts get no login from .netrc
    either. A redirect is yielded, and not followed, if `stops_at` is true of its target.
    """
    try:
        with _borrowed_client() as client:
            target = httpx2.URL(url)
            home_url = target if home == url else httpx2.URL(home)
            request = client.build_request(
                "GET", target, headers=headers, timeout=retries.SILENT_SECONDS
            )
            request.extensions["netrc_origin"] = home_url.origin if is_private else None
            auth = (home_url.username, home_url.password) if home_url.userinfo else None
            if target.origin != home_url.origin:
                request.headers.pop("Authorization", None)
                auth = None
            with quietly():
                response = _send(client, request, auth, stops_at)
            try:
                yield response
                _drain(response)
            finally:
                response.close()
    except (GeneratorExit, ShardmillError):  # other names may be gone while Python shuts down
        raise
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise _as_our_error(error, shown) from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop the lines that httpx2 would log inside this context."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def _send(
    client: httpx2.Client,
    request: Request,
    auth: tuple[str, str] | None,
    stops_at: Callable[[str], bool] | None,
) -> Response:
    if stops_at is None:
        return client.send(request, stream=True, auth=auth, follow_redirects=True)
    for _ in range(client.max_redirects):
        response = client.send(request, stream=True, auth=auth)
        if response.next_request is None or stops_at(str(response.next_request.url)):
            return response
        with contextlib.closing(response):
            _drain(response)
        request, auth = response.next_request, None
    raise httpx2.TooManyRedirects("", request=request)


def _drain(response: Response) -> None:
    """Read the rest of a short response, so that its connection can be used again."""
    length = response.headers.get("Content-Length", "")
    if not response.is_stream_consumed and length.isdigit() and int(length) < _DRAINED_BYTES:
        list(response.iter_raw())


def _as_our_error(error: Exception, shown: str) -> ShardmillError:
    if isinstance(error, httpx2.TooManyRedirects):
        return ShardmillError(f"{shown} redirects without end. Check the address")
    is_invalid = isinstance(error, httpx2.UnsupportedProtocol | httpx2.InvalidURL | UnicodeError)
    if is_invalid or str(error).startswith("Invalid URL"):
        return ShardmillError(f"{shown} is not a valid URL, or leads to none")
    if caused_by(error, ssl.SSLCertVerificationError):
        return ShardmillError(
            f"{shown}: no secure connection. If the server has a certificate of your own, "
            "set SSL_CERT_FILE"
        )
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        proxy = ", or to the proxy" if getproxies().keys() & {"http", "https", "all"} else ""
        return Unreachable(f"cannot connect to {error.request.url.host}{proxy}")
    if isinstance(error, httpx2.TimeoutException):
        return TransientError("the server is silent")
    return TransientError("the connection dropped")


@contextlib.contextmanager
def _borrowed_client() -> Iterator[httpx2.Client]:
    """Lend a client to one request, since threads that share one wait for its pool's lock."""
    idle, new_client = _client_pools(tuple(map(os.environ.get, _VARIABLES)))
    try:
        client = idle.pop()
    except IndexError:
        client = new_client()
    try:
        yield client
    finally:
        client.cookies.clear()
        idle.append(client)


def _new_client_pool(settings: object) -> tuple[list[httpx2.Client], Callable[[], httpx2.Client]]:
    """Return an empty list of idle clients, and a function that makes one.

    `settings` is only the cache's key: a change of proxy or certificates gives a new pool.
    """
    try:
        authorities = httpx2.create_ssl_context()
    except OSError as error:
        problem = f"SSL_CERT_FILE or SSL_CERT_DIR names no certificates ({error.strerror})"
        raise ShardmillError(problem) from None

    def new_client() -> httpx2.Client:
        try:
            return httpx2.Client(
                headers={"Accept-Encoding": "identity"},  # ranges must count the stored bytes
                verify=authorities,
                limits=httpx2.Limits(max_keepalive_connections=4, keepalive_expiry=60),
                event_hooks={"request": [_check_port, _log_in]},
            )
        except ImportError:
            raise ShardmillError("a SOCKS proxy needs `pip install 'httpx2[socks]'`") from None
        except (ValueError, httpx2.InvalidURL):
            raise ShardmillError(
                "HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must be http://, https:// or socks5:// URLs"
            ) from None

    return [], new_client


def _check_port(request: Request) -> None:
    """Refuse a port that is out of range, which the system would wrap round to another."""
    if not 0 <= (request.url.port or 0) < 1 << 16:
        raise httpx2.InvalidURL("no such port")


def _log_in(request: Request) -> None:
    """Add the URL's own login, or else .netrc's. Unlike `auth`, a hook also runs on redirects."""
    if "Authorization" in request.headers:
        return
    if request.url.userinfo:
        next(httpx2.BasicAuth(request.url.username, request.url.password).auth_flow(request))
    elif request.extensions["netrc_origin"] in (None, request.url.origin):
        path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            next(httpx2.NetRCAuth(path).auth_flow(request))


_client_pools = SharedCache[tuple, tuple](_new_client_pool, size=1)

for _name in ("httpx2", "httpcore2.http11"):
    logging.getLogger(_name).addFilter(lambda record: not _IS_QUIET.get())
