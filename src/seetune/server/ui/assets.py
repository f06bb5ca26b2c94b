"""The page's styles and scripts: the report's, the frame's and each view's, joined as they are."""

from pathlib import Path

from starlette.responses import Response

from seetune.server.ui.visit import TEMPLATES, Route, Visit

_FOLDER = Path(__file__).parent


def _joined(pattern: str) -> str:
    shared_first = sorted(_FOLDER.glob(f"*/{pattern}"), key=lambda path: (path.parent.name != "static", path))
    return "\n".join(path.read_text("utf-8") for path in shared_first)


def styles(visit: Visit) -> Response:
    return Response(f"{TEMPLATES.get_template('page.css.jinja').render()}\n{_joined('*.css')}", media_type="text/css")


def scripts(visit: Visit) -> Response:
    return Response(f'"use strict";\n{_joined("*.js")}', media_type="text/javascript")


ROUTES = [Route("part", "styles.css", styles), Route("part", "scripts.js", scripts)]
