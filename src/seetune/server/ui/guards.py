"""The checks that every request to the page passes before any route sees it, and the headers of every answer."""

from base64 import b64encode
from collections.abc import Sequence
from fnmatch import fnmatchcase
from hashlib import sha256

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seetune.reporting.words import LANGUAGE, LANGUAGES
from seetune.server.guards import host_name, is_own_origin, is_secret
from seetune.server.options import is_loopback
from seetune.server.ui.proxies import name_in
from seetune.server.ui.visit import TEMPLATES

_ONLY_INLINE_SCRIPT = TEMPLATES.get_template("templates/add_slash.js.jinja").render()
_ITS_DIGEST = b64encode(sha256(_ONLY_INLINE_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; script-src 'self' 'sha256-{_ITS_DIGEST}'; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; connect-src 'self'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "strict-origin",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Seetune-Page": "1",  # by which the page tells our failures from a proxy's
}


class Guards:
    """Middleware that keeps out this machine's other users, and the pages of other sites."""

    def __init__(self, app: ASGIApp, token: str, hosts: Sequence[str]) -> None:
        """`hosts` are the names of proxies in lower case. One may start with `*.`."""
        self._app, self._token, self._hosts = app, token, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = MutableHeaders(scope=message)
                own.update({name: value for name, value in HEADERS.items() if name not in own})
            await send(message)

        refusal = self._refusal(scope["method"], Headers(scope=scope), QueryParams(scope["query_string"]))
        await (refusal or self._app)(scope, receive, with_headers)

    def _refusal(self, method: str, headers: Headers, query: QueryParams) -> Response | None:
        """The token comes first, so that only its owner is ever advised to allow a host."""
        if not is_secret(query.get("token", ""), self._token):
            return _page(401, "token")
        host = host_name(headers)
        if not (is_loopback(host) or self._is_allowed(host)):
            return _page(403, "host", name_in(headers.get("host", "")))
        # A browser knows best, since a proxy may rewrite Host or Origin. It tells only loopback and https.
        if site := headers.get("sec-fetch-site"):
            opens_page = method == "GET" and headers.get("sec-fetch-mode") == "navigate"
            return None if site in ("same-origin", "none") or opens_page else _page(403, "origin")
        origin = name_in(headers.get("origin", "").removesuffix("null"))
        if is_own_origin(headers) or self._is_allowed(origin):
            return None
        return _page(403, "origin", "" if is_loopback(origin) else origin)

    def _is_allowed(self, name: str) -> bool:
        return any(fnmatchcase(name, host) for host in self._hosts)


def _page(status: int, reason: str, name: str = "") -> Response:
    """It has every language, and loads nothing, since all that it could load needs the token."""
    sections = []
    for code in LANGUAGES:
        LANGUAGE.set(code)
        sections.append(TEMPLATES.get_template("templates/refusal.html.jinja").render(reason=reason, name=name))
    return HTMLResponse("<!doctype html>" + "".join(sections), status)
