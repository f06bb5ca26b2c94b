"""One request to the page, as a view sees it, and the kinds of routes."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from jinja2 import PackageLoader
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import Response

from seetune.core import VERSION
from seetune.core.errors import ConfigError
from seetune.core.files import encoded
from seetune.core.findings import gigabytes
from seetune.core.folders import Folders
from seetune.reporting.templates import templates
from seetune.reporting.words import LANGUAGE, LANGUAGES
from seetune.server.ui.limits import UPLOAD_BYTES
from seetune.server.ui.workers import Job, Workers


@dataclass(frozen=True)
class Site:
    """What all requests share."""

    folders: Folders
    token: str
    workers: Workers


@dataclass(frozen=True)
class Visit:
    """The parameters are those of the address and of a posted form."""

    site: Site
    route: str
    parameters: ImmutableMultiDict[str, str]
    upload: bytes = b""
    """A posted body that is not a form."""

    @property
    def folders(self) -> Folders:
        return self.site.folders

    @property
    def draft(self) -> str:
        """The YAML that this tab's Data and Train views work on. The browser keeps it, and posts it to every part."""
        return self.get("draft")

    def get(self, name: str, default: str = "") -> str:
        return self.parameters.get(name) or default

    def number(self, name: str, default: int) -> int:
        text = self.get(name, str(default)).strip()
        if not (text.isdecimal() and len(text) < 16):
            raise ConfigError(f"{text!r:.40} is not a whole number.", name)
        return int(text)

    def path(self, name: str) -> Path:
        return self.folders.inside(self.get(name))

    def link(self, route: str, /, **parameters: object) -> str:
        """Returns a relative address. No route has a slash, so it holds under any prefix that a proxy adds."""
        carried = {"token": self.site.token, "lang": self.get("lang") or None}
        given = {name: value for name, value in (carried | parameters).items() if value is not None}
        return f"./{route}?{urlencode(given, doseq=True, errors='surrogateescape')}"

    def job(self, worker: str, task: Callable[..., Any], *arguments: Any) -> Job:
        """Returns that task's job after a short wait for its end. See `Workers.job`."""
        return self.site.workers.job(worker, self.get("tab"), task, *arguments)

    def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        return Response(encoded(TEMPLATES.get_template(template).render(values)), status, media_type="text/html")


@dataclass(frozen=True)
class Route:
    """A page is a whole document, a part is a piece of one, and only an action may change anything."""

    kind: Literal["page", "part", "action"]
    name: str
    answer: Callable[[Visit], Response]
    """It runs in a thread, and may raise a `SeetuneError`."""


VISIT: ContextVar[Visit] = ContextVar("visit")
"""For imported macros, which see only globals."""
TEMPLATES = templates(PackageLoader(__package__, "."))
TEMPLATES.filters |= {"gigabytes": gigabytes, "thousands": "{:,}".format}
TEMPLATES.globals |= {"visit": VISIT.get, "link": lambda route, /, **given: VISIT.get().link(route, **given)}
TEMPLATES.globals |= {"language": LANGUAGE.get, "languages": LANGUAGES, "version": VERSION}
TEMPLATES.globals |= {"upload_bytes": UPLOAD_BYTES}
