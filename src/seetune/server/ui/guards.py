"""The checks that every request to the page passes before any route sees it, and the headers of every answer."""

from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seetune.server.guards import host_name, is_own_origin, is_secret
from seetune.server.options import is_loopback

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; form-action 'self'; base-uri 'none'",
    "Referrer-Policy": "same-origin",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guards:
    """Middleware that keeps out this machine's other users, and the pages of other sites."""

    def __init__(self, app: ASGIApp, token: str, hosts: Sequence[str]) -> None:
        self._app, self._token, self._hosts = app, token, {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = MutableHeaders(scope=message)
                own.update({name: value for name, value in HEADERS.items() if name not in own})
            await send(message)

        refusal = self._refusal(Headers(scope=scope), QueryParams(scope["query_string"]))
        await (refusal or self._app)(scope, receive, with_headers)

    def _refusal(self, headers: Headers, query: QueryParams) -> Response | None:
        name = host_name(headers)
        if not (is_loopback(name) or name in self._hosts):
            return PlainTextResponse("Behind a proxy, start `seetune ui` with --allow-host and this host's name.", 403)
        if not is_own_origin(headers):
            return PlainTextResponse("Pages of other sites may not use this page.", 403)
        if not is_secret(query.get("token", ""), self._token):
            return PlainTextResponse("Open the address that `seetune ui` has printed, with its token.", 401)
        return None
