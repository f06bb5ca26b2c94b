"""The checks that every request passes before any route sees it."""

import hashlib
import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from seetune.server.errors import ApiError
from seetune.server.options import KEY_VARIABLES, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]+)?")


class Guards:
    """Middleware that keeps out other machines' users, and the pages of other sites in this machine's browser.

    Such a page names its site as the Origin. Or it has pointed its site's name at this machine, which the Host shows.
    It does not know the key, so a server with a key may go by any name. `open_paths` need no key.
    """

    def __init__(self, app: ASGIApp, key: str | None, own_host: str, open_paths: Collection[str]) -> None:
        self._app, self._key, self._own_host, self._open_paths = app, key, own_host.lower(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope), scope["path"])
        await (error.response() if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if not is_own_origin(headers):
            return ApiError("Pages of other sites may not use this server.", code="foreign_origin", status=403)
        if not self._key:
            if is_loopback(host_name(headers)) or host_name(headers) == self._own_host:
                return None
            text = f"Without a key, this server goes only by localhost. For other names, set {KEY_VARIABLES[0]}."
            return ApiError(text, code="foreign_host", status=403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_key = is_secret(given.strip(), self._key) and scheme.lower() == "bearer"
        if has_key or path in self._open_paths:
            return None
        text = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return ApiError(text, code="invalid_api_key", status=401)


def host_name(headers: Headers) -> str:
    """Returns the Host without its port. It is empty if the header is malformed."""
    found = _HOST.fullmatch(headers.get("host", "").lower())
    return found[1] or found[2] if found else ""


def is_own_origin(headers: Headers) -> bool:
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    return origin is None or origin.lower() in (f"http://{host}", f"https://{host}")


def is_secret(given: str, secret: str) -> bool:
    """Digests are equally long, so comparing them does not tell the secret's length."""
    return hmac.compare_digest(*(hashlib.sha256(text.encode(errors="replace")).digest() for text in (given, secret)))
