"""The routes of the Answers view."""

from starlette.responses import Response

from seetune.server.ui.answers.layout import chosen_run, render_tab
from seetune.server.ui.visit import Route, Visit


def page(visit: Visit) -> Response:
    return render_tab(visit, "answers/page.html.jinja", chosen_run(visit))


ROUTES = [Route("page", "answers", page)]
