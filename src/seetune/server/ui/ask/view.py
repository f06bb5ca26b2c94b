"""The routes of the Ask view."""

from starlette.responses import Response

from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return visit.render("ask/page.html.jinja")


ROUTES = [Route("page", "ask", page)]
