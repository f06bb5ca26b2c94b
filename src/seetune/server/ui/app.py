"""The page's Starlette application: the views' routes, behind the guards."""

import traceback
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import parse_qsl

from starlette import routing
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from seetune.core.errors import SeetuneError, system_failures_explained
from seetune.core.folders import OutsideError
from seetune.core.terminal import say
from seetune.reporting.words import LANGUAGE, LANGUAGES, _
from seetune.server.ui import assets, draft, limits
from seetune.server.ui.answers import view as answers
from seetune.server.ui.ask import view as ask
from seetune.server.ui.data import view as data
from seetune.server.ui.guards import Guards
from seetune.server.ui.runs import view as runs
from seetune.server.ui.train import view as train
from seetune.server.ui.visit import VISIT, Route, Site, Visit

ROUTES = [route for module in (assets, draft, data, train, runs, answers, ask) for route in module.ROUTES]
_METHODS = {"page": ["GET"], "part": ["GET", "POST"], "action": ["POST"]}
_FORM = "application/x-www-form-urlencoded"


def make_app(site: Site, hosts: Sequence[str]) -> Starlette:
    first, unknown = Route("page", "", runs.first_page), Route("page", "{rest:path}", _unknown)
    routes = [
        routing.Route(f"/{route.name}", _endpoint(site, route), methods=_METHODS[route.kind])
        for route in (first, *ROUTES, Route("action", "leave", _leave), unknown)
    ]
    app = Starlette(routes=routes, middleware=[Middleware(Guards, site.token, hosts)])
    app.router.redirect_slashes = False  # a redirect would carry the token past a proxy's prefix
    return app


def _endpoint(site: Site, route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        is_form = request.headers.get("content-type", "").startswith(_FORM)
        most = limits.FORM_BYTES if is_form else limits.UPLOAD_BYTES
        try:
            body = await _body(request, most)
        except ClientDisconnect:
            return Response(status_code=400)
        form = body if is_form and body else b""
        is_crowded = form.count(b"&") >= limits.FIELDS
        given = _fields(request.scope["query_string"]) + ([] if is_crowded else _fields(form))
        visit = Visit(site, route.name, ImmutableMultiDict(given), b"" if is_form else body or b"")
        VISIT.set(visit)
        LANGUAGE.set(_language(visit.get("lang") or request.headers.get("accept-language", "")))
        if body is None:
            return _failure(visit, route, 413, _("This is above the limit of {n} MB.", n=most // 2**20))
        if is_crowded:
            return _failure(visit, route, 413, _("This has more than {n} fields.", n=f"{limits.FIELDS:,}"))
        return await run_in_threadpool(_answer, visit, route)

    return endpoint


async def _body(request: Request, most: int) -> bytes | None:
    """Returns None if it has more bytes than that. A form is read on, since a proxy reads no answer while it sends."""
    if int(request.headers.get("content-length", 0)) > limits.UPLOAD_BYTES:
        return None
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limits.UPLOAD_BYTES:
            return None
    return bytes(body) if len(body) <= most else None


def _fields(encoded: bytes) -> list[tuple[str, str]]:
    """A file's name need not be UTF-8."""
    return parse_qsl(encoded.decode(errors="replace"), keep_blank_values=True, errors="surrogateescape")


def _language(wish: str) -> str:
    """Takes a code, or a browser's list of them, whose first is its favourite."""
    return code if (code := wish[:2].lower()) in LANGUAGES else "en"


def _answer(visit: Visit, route: Route) -> Response:
    try:
        with system_failures_explained():
            return route.answer(visit)
    except SeetuneError as error:
        return _failure(visit, route, 403 if isinstance(error, OutsideError) else 400, str(error))
    except Exception as error:
        say(traceback.format_exc(), stderr=True, end="")
        text = _("This failed with {error}. The terminal of seetune ui says where.", error=type(error).__name__)
        return _failure(visit, route, 500, text)


def _failure(visit: Visit, route: Route, status: int, message: str) -> Response:
    template = "failed_page" if route.kind == "page" else "failed_part"
    return visit.render(f"templates/{template}.html.jinja", status, message=message)


def _leave(visit: Visit) -> Response:
    """A tab says so when it closes, reloads or goes to another view."""
    visit.site.workers.leave(visit.get("tab"))
    return Response()


def _unknown(visit: Visit) -> Response:
    return visit.render("templates/failed_page.html.jinja", 404, message=_("There is no such page."))
