"""The routes of the Runs view."""

from starlette.responses import Response

from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return visit.render("runs/page.html.jinja")


ROUTES = [Route("page", "runs", page)]


def first_page(visit: Visit) -> Response:
    return visit.render("data/page.html.jinja")
