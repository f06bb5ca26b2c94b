"""The routes of the Train view."""

from starlette.responses import Response

from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return visit.render("train/page.html.jinja")


ROUTES = [Route("page", "train", page)]
