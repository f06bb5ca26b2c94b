"""The function `ui`. Its process imports no torch: all that is slow happens in workers and detached commands."""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.folders import Folders
from seetune.core.terminal import say
from seetune.server.options import bound
from seetune.server.signals import ended_by_signals
from seetune.server.ui import proxies

USUAL_PORT = 7860
TOKEN_VARIABLE = "SEETUNE_UI_TOKEN"
SHORTEST_TOKEN = 16


@system_failures_explained()
def ui(
    folder: str | os.PathLike[str] = ".",
    /,
    *,
    port: int | None = None,
    allow: Sequence[str | os.PathLike[str]] = (),
    allow_host: Sequence[str] = (),
    on_ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Serves the local page on loopback. It reads and writes only under `folder` and the folders in `allow`.

    `allow_host` are the names under which a proxy passes requests on. `on_ready` gets the address, with its token. It
    returns once `stop` is set. SIGINT and SIGTERM raise `Interrupted`. Runs that the page has started go on.
    """
    folders = Folders(_folder(folder, None), tuple(_folder(other, "--allow") for other in _listed(allow)))
    hosts, stop = list(map(proxies.allowed_name, _listed(allow_host))), stop or threading.Event()

    # Only here, since the import of uvicorn and the templates would slow every command down.
    from seetune.server.connections import answering_http
    from seetune.server.ui.app import make_app
    from seetune.server.ui.visit import Site
    from seetune.server.ui.workers import Workers

    with _token() as token, _listener(port) as listener, ended_by_signals(stop), closing(Workers(folders)) as workers:
        port, query = listener.getsockname()[1], f"token={quote(token, safe='')}"
        app = make_app(Site(folders, token, workers), [*hosts, *proxies.proxy_names(port)])
        with answering_http(app, listener, stop):
            if advice := proxies.advice(port, query):
                say(f"note: {advice}", stderr=True)
            say(f"Open this address to work in {folders.home}. Ctrl-C ends the page, and its runs go on.", stderr=True)
            (on_ready or say)(f"http://127.0.0.1:{port}/?{query}")
            while not stop.wait(0.5):  # on Windows, an endless wait would not see Ctrl-C
                pass


def _listed(values: Sequence[str | os.PathLike[str]]) -> list[str]:
    return [os.fspath(values)] if isinstance(values, str | os.PathLike) else [os.fspath(value) for value in values]


def _folder(named: str | os.PathLike[str], option: str | None) -> Path:
    folder = Path(os.path.realpath(os.path.expanduser(named)))  # noqa: PTH111 (Path raises on an unknown user or a loop)
    if not folder.is_dir():
        raise ConfigError(f"{named} is not a folder. Name the one that holds your data and your runs.", option)
    return folder


@contextmanager
def _token() -> Iterator[str]:
    """The variable is unset meanwhile, so that neither a child process nor `${oc.env:...}` in a draft can read it."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)
    if len(token) < SHORTEST_TOKEN:
        raise ConfigError(f"it can be guessed. Use at least {SHORTEST_TOKEN} random characters.", TOKEN_VARIABLE)
    given = os.environ.pop(TOKEN_VARIABLE, None)
    try:
        yield token
    finally:
        if given is not None:
            os.environ[TOKEN_VARIABLE] = given


def _listener(port: int | None) -> socket.socket:
    if port is None:
        with suppress(ConfigError):
            return bound(("127.0.0.1", USUAL_PORT))
    if not isinstance(port, int | None) or (port or 0) not in range(2**16):
        raise ConfigError(f"{port!r:.40} is not a whole number from 0 to 65535.", "--port")
    return bound(("127.0.0.1", port or 0))
