"""uvicorn in a thread of its own, with a deadline on each connection, which it does not have by itself."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from seetune.core.errors import ResourceError
from seetune.server import limits

IDLE_SECONDS = 10
"""OpenAI's clients drop an idle connection after 5 s. If the server did so too, a request could meet its closing."""


class _Connection(H11Protocol):
    """A connection that is cut once it has kept the server waiting for `PATIENCE`."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # asyncio leaves this out for a socket that it has not made, and each answer would wait 40 ms.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._extend(limits.PATIENCE)
        self._watch()
        if len(self.connections) > limits.CONNECTIONS:
            waiting = [one for one in self.connections if isinstance(one, _Connection) and not one._is_served()]
            min(waiting, key=lambda one: one._cut_at)._cut()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.cycle.more_body and not self.cycle.response_complete:
            self._extend(self._cut_at - self.loop.time() + len(data) / limits.SLOWEST_UPLOAD)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._extend(limits.PATIENCE)
        super().on_response_complete()

    def _extend(self, seconds: float) -> None:
        self._cut_at = self.loop.time() + min(seconds, limits.PATIENCE)

    def _is_served(self) -> bool:
        """Whether the client has sent its request and read all that it was sent, so that it waits for the server."""
        has_asked = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        return bool(has_asked) and not self.transport.get_write_buffer_size()

    def _watch(self) -> None:
        self._timer: asyncio.TimerHandle = self.loop.call_later(1, self._watch)
        if self._is_served():
            self._extend(limits.PATIENCE)
        elif self.loop.time() > self._cut_at:
            self._cut()

    def _cut(self) -> None:
        self.connections.discard(self)
        self.transport.abort()


@contextmanager
def answering_http(app: ASGIApp, listener: socket.socket, stop: threading.Event) -> Iterator[None]:
    """Serves the application while the block runs. If that ends by itself, it sets `stop`."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()
            stop.set()

    thread = threading.Thread(target=run, name="seetune-http", daemon=True)
    thread.start()
    try:
        while not (server.started or ended.wait(0.01)):
            pass
        yield
        if ended.is_set():
            raise ResourceError("The HTTP server has failed, as its traceback above says. Start it again.")
    finally:
        server.should_exit = True
        thread.join(3)
