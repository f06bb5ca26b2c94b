"""The routes of the Data view."""

from starlette.responses import Response

from seetune.server.ui.data import choosing
from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return visit.render("data/page.html.jinja")


ROUTES = [Route("page", "data", page), *choosing.ROUTES]
