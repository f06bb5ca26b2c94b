"""One URL's bytes, within limits on size, time and the hosts that may be reached."""

import logging
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import httpx2

from seetune.core.errors import BadRow
from seetune.core.urls import without_secrets
from seetune.data.media.addresses import is_listed, public_addresses

MAX_DOWNLOAD_BYTES = 512 * 2**20
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": "seetune", "Accept-Encoding": "identity", "Connection": "close"}

# The client logs each whole URL at the level INFO, and a signed URL holds a secret.
logging.getLogger("httpx2").setLevel(logging.WARNING)


def fetch(
    url: str, timeout: float, allowed_hosts: Collection[str], limit: int = MAX_DOWNLOAD_BYTES, only_listed: bool = False
) -> bytes:
    """With `only_listed`, public hosts must be among `allowed_hosts` too."""
    shown = f"{without_secrets(url):.200}"
    try:
        return _read(url, timeout, _CheckedTransport(allowed_hosts, only_listed), limit)
    except BadRow as bad:
        raise BadRow(bad.kind, f"{shown} {bad}") from None
    except (OSError, ValueError, ImportError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        message = f"{shown} cannot be fetched ({_cause(error)}); fix the URL or use a file"
        raise BadRow("download_failed", message) from None


def _cause(error: Exception) -> str:
    if isinstance(error, httpx2.HTTPStatusError):
        return f"HTTP status {error.response.status_code}"
    if isinstance(error, httpx2.ProxyError | ImportError):  # a SOCKS proxy needs a further package
        return f"the proxy fails: {error}"
    if isinstance(error, OSError | httpx2.NetworkError | httpx2.TimeoutException | httpx2.TooManyRedirects):
        return str(error)
    # The texts of other errors quote the URL or the server, which may repeat it.
    return "the URL is malformed, or the server's answer is malformed or cut short"


def _read(url: str, timeout: float, transport: httpx2.BaseTransport, limit: int) -> bytes:
    deadline = time.monotonic() + timeout
    too_large = BadRow("limit", f"is above the limit of {limit >> 20} MB; download it yourself")
    content = bytearray()
    with (
        httpx2.Client(transport=transport, headers=_HEADERS, timeout=timeout) as client,
        client.stream("GET", url, follow_redirects=True) as response,
    ):
        response.raise_for_status()
        if int(response.headers.get("Content-Length", 0)) > limit:
            raise too_large
        for piece in response.iter_raw():
            content += piece
            if len(content) > limit:
                raise too_large
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes longer than media_timeout, {timeout:g} s")
    return bytes(content)


class _CheckedTransport(httpx2.BaseTransport):
    """Sends a request only to a host that is public or listed. Every request passes here, also after a redirect."""

    def __init__(self, allowed_hosts: Collection[str], only_listed: bool) -> None:
        self._allowed_hosts, self._only_listed = allowed_hosts, only_listed

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        response = self._send(request)
        if not response.has_redirect_location:
            return response
        response.close()  # or the client reads its body, however long
        return httpx2.Response(response.status_code, headers=response.headers)

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        if url.scheme not in _PORTS:
            raise ConnectionError("it leads to a URL that is neither http nor https")
        if url.userinfo:  # the client logs in only to the first URL, and a redirect may have a password of its own
            request = next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
        host, port = unquote(url.raw_host.decode()), url.port or _PORTS[url.scheme]
        proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        # Plain http has no certificate to verify, and loading the trusted ones takes longer than a small download.
        transport = httpx2.HTTPTransport(proxy=proxy, verify=url.scheme == "https")
        if any(is_listed(name, port, self._allowed_hosts) for name in (host, url.host)):  # in Punycode or not
            return transport.handle_request(request)
        if self._only_listed:
            raise BadRow("unlisted_host", f"leads to {host:.200}, which is not in allow_media_hosts; send a data: URL")
        try:
            *others, last = public_addresses(host, port)
        except socket.gaierror:
            if proxy:
                raise OSError(f"only the proxy could tell if {host} is public; add it to allow_media_hosts") from None
            raise
        if proxy:
            return transport.handle_request(request)
        for address in others:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return transport.handle_request(_pinned(request, address))
        return transport.handle_request(_pinned(request, last))


def _pinned(request: httpx2.Request, address: str) -> httpx2.Request:
    """Returns the request for an address that was checked, since a second look-up of the name could give another."""
    extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
    return httpx2.Request("GET", request.url.copy_with(host=address), headers=request.headers, extensions=extensions)
