"""The function `serve`. It takes the port before it imports torch and loads the model, since those take long."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from seetune.commands.python_values import with_rows_stored
from seetune.config.dialects.arguments import ConfigSource
from seetune.config.runs import OpenedRun, open_run
from seetune.core.errors import system_failures_explained
from seetune.core.events import Note
from seetune.server.options import Options, listening_socket, read_options, url_of
from seetune.server.signals import ended_by_signals


@system_failures_explained()
def serve(
    run: ConfigSource = None,
    /,
    *,
    host: str | None = None,
    port: int | None = None,
    name: str | None = None,
    any_name: bool = False,
    base: bool = True,
    max_concurrent: int | None = None,
    on_ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    **overrides: Any,
) -> None:
    """Answers OpenAI's chat API on one device, by default at 127.0.0.1:8000. The calling thread runs the model.

    `on_ready` gets the address, which ends in /v1. It returns once `stop` is set. SIGINT and SIGTERM raise
    `Interrupted`. With `any_name`, the tuned model also answers to names that the server does not have.
    """
    options = read_options(host, port, name, any_name, max_concurrent)
    opened = open_run(with_rows_stored(run), with_rows_stored(overrides))
    stop = stop or threading.Event()
    with listening_socket(options) as listener, ended_by_signals(stop):
        _serve(opened, options, base, listener, on_ready, stop)


def _serve(
    run: OpenedRun,
    options: Options,
    with_base: bool,
    listener: socket.socket,
    on_ready: Callable[[str], object] | None,
    stop: threading.Event,
) -> None:
    from seetune.reporting.console import own_console
    from seetune.server.app import make_app
    from seetune.server.connections import answering_http
    from seetune.server.models import load_models, name_of, path_of
    from seetune.server.service import Service

    with own_console() as console:
        for note in options.notes:
            console(note)
        path = path_of(run)
        models, config = load_models(run, options.name or name_of(path), with_base, options.max_concurrent, console)
        console.close()
        with (
            closing(Service(models, config, options.any_name, path)) as service,
            answering_http(make_app(service, options), listener, stop),
        ):
            names, url = " and ".join(map(repr, service.models)), url_of(listener)
            where = f"{url}, and to other machines too" if options.host in ("0.0.0.0", "::") else url
            console(Note(f"Serving {names} at {where}, {'with' if options.key else 'without'} a key. Ctrl-C ends it."))
            if on_ready:
                on_ready(url)
            service.scheduler.run(stop)
