"""The routes behind the fields for the data and the model, which the Train view has too."""

import re
from pathlib import Path

from starlette.responses import Response

from seetune.config.dialects.data_files import REGISTRY
from seetune.core.errors import ConfigError
from seetune.core.files import read_json
from seetune.server.ui import draft
from seetune.server.ui.data.fields import without_uses
from seetune.server.ui.data.inputs import names_in
from seetune.server.ui.data.nearby import MOST_LISTED, listing_of, nearby
from seetune.server.ui.detached import as_argument
from seetune.server.ui.visit import Route, Visit
from seetune.server.ui.yaml_text import written_in

GOOD_MODELS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "Qwen/Qwen3-VL-2B-Instruct",
    "Qwen/Qwen2.5-VL-3B-Instruct",
    "Qwen/Qwen2.5-VL-7B-Instruct",
)
_MISREAD = re.compile(r"[,\uff0c]|^[\s\[]|\s$")
"""What the key `dataset` would split, strip, or take for a list. As an item of a list, such a name stays whole."""


def models(visit: Visit) -> Response:
    own = [as_argument(visit.folders, folder) for folder in nearby(visit.folders).models]
    return visit.render("data/options.html.jinja", names=[*own, *GOOD_MODELS])


def data_sets(visit: Visit) -> Response:
    names = [as_argument(visit.folders, path) for path in nearby(visit.folders).data]
    registry = Path("data", REGISTRY)
    if visit.folders.holds(registry):
        names += list(read_json(visit.folders.inside(registry)))[:MOST_LISTED]
    return visit.render("data/options.html.jinja", names=[name for name in names if not _MISREAD.search(name)])


def browse(visit: Visit) -> Response:
    folders, folder = visit.folders, visit.path("folder")
    try:
        listing = listing_of(folders, folder, visit.get("filter").strip())
    except OSError as error:
        raise ConfigError(f"Cannot list {folder}: {error.strerror}.") from None
    way = [one for one in (*reversed(folder.parents), folder) if any(map(one.is_relative_to, folders.all))]
    return visit.render("data/folder.html.jinja", folder=folder, way=way, listing=listing)


def pick(visit: Visit) -> Response:
    """A link is named as it is, since media are looked for beside it. The mapping of other data's fields goes."""
    visit.path("path")
    name = as_argument(visit.folders, visit.folders.home / visit.get("path"))
    text = draft.with_key(visit.draft, "dataset", [name] if _MISREAD.search(name) else name)
    is_other = names_in(written_in(visit.draft), "dataset") not in ((), (name,))
    return draft.with_draft(visit, without_uses(text) if is_other else text)


ROUTES = [
    Route("part", "data-models", models),
    Route("part", "data-sets", data_sets),
    Route("part", "data-folder", browse),
    Route("part", "data-pick", pick),
]
