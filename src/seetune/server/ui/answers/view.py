"""The routes of the Answers view."""

from starlette.responses import Response

from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return visit.render("answers/page.html.jinja")


ROUTES = [Route("page", "answers", page)]
