"""One URL's bytes, within limits on size, time and the hosts that may be reached."""

import base64
import http.client
import socket
import time
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from seetune.core.errors import BadRow
from seetune.data.media.addresses import is_listed, public_addresses, without_secrets

MAX_DOWNLOAD_BYTES = 512 * 2**20
_PIECE = 2**20


def fetch(url: str, timeout: float, allowed_hosts: Collection[str]) -> bytes:
    try:
        return _read(url, timeout, allowed_hosts)
    except BadRow as bad:
        raise BadRow(bad.kind, f"{without_secrets(url):.200} {bad}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        message = f"{without_secrets(url):.200} cannot be fetched ({_cause(error)}); fix the URL or use a file"
        raise BadRow("download_failed", message) from None


def _cause(error: Exception) -> str:
    """The texts of other errors quote the URL or the server, which may repeat it."""
    if isinstance(error, HTTPError):
        return f"HTTP status {error.code}"
    if isinstance(error, OSError):
        return str(error.reason if isinstance(error, URLError) else error)
    return "the URL or the server's answer is malformed"


def _read(url: str, timeout: float, allowed_hosts: Collection[str]) -> bytes:
    deadline, content = time.monotonic() + timeout, bytearray()
    too_large = BadRow("limit", f"is above the limit of {MAX_DOWNLOAD_BYTES >> 20} MB; download it yourself")
    opener = urllib.request.build_opener(_WebRedirects, _CheckedConnections(allowed_hosts))
    with opener.open(_request(quote(url, safe="%/:?#[]@!$&'()*+,;=~")), timeout=timeout) as response:
        if (response.length or 0) > MAX_DOWNLOAD_BYTES:
            raise too_large
        while piece := response.read1(_PIECE):
            content += piece
            if len(content) > MAX_DOWNLOAD_BYTES:
                raise too_large
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes longer than media_timeout, {timeout:g} s")
        if response.length:
            raise ConnectionError("the connection closed early")
    return bytes(content)


def _request(url: str) -> urllib.request.Request:
    """urllib would take a user name and password for a part of the host's name."""
    user_info, at, _ = urlsplit(url).netloc.rpartition("@")
    request = urllib.request.Request(url.replace(user_info + at, "", 1), headers={"User-Agent": "seetune"})
    if user_info:
        user, _, password = map(unquote, user_info.partition(":"))
        request.add_header("Authorization", f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}")
    return request


class _WebRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        _, response, *_, url = arguments
        response.close()  # or urllib reads its body, however long
        return _request(url) if urlsplit(url).scheme in ("http", "https") else None


class _CheckedConnections(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Every request passes here, also after a redirect."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        super().__init__()
        self._allowed_hosts = allowed_hosts

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        url = urlsplit(req.full_url)
        host, port = unquote(url.hostname or ""), url.port or http_class.default_port
        if is_listed(host, port, self._allowed_hosts):
            return super().do_open(http_class, req, **options)
        through_proxy = req.host != unquote(url.netloc)
        try:
            addresses = public_addresses(host, port)
        except socket.gaierror:
            if through_proxy:
                raise URLError(f"only the proxy could tell if {host} is public; add it to allow_media_hosts") from None
            raise
        if through_proxy:
            return super().do_open(http_class, req, **options)

        # To the addresses that were checked, since a second look-up of the name could give others.
        def connect(_: Any, *arguments: Any) -> socket.socket:
            for address in addresses[:-1]:
                with suppress(OSError):
                    return socket.create_connection((address, port), *arguments)
            return socket.create_connection((addresses[-1], port), *arguments)

        def connection(*arguments: Any, **named: Any) -> Any:
            made = http_class(*arguments, **named)
            made._create_connection = connect
            return made

        return super().do_open(connection, req, **options)
