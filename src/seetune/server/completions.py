"""The route for chat completions. It watches the connection throughout, so that a client that leaves costs nothing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from seetune.core.errors import ResourceError
from seetune.server import limits
from seetune.server.errors import ApiError, as_json, json_response, unexpected
from seetune.server.replies import Json
from seetune.server.service import Service

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Completions:
    """An ASGI application for `POST /v1/chat/completions`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect), self._service.holding_bytes() as claim:
            body, events = await _body(Request(scope, receive), claim), _Events(send)
            # Generating never waits for the client to read.
            async with asyncio.TaskGroup() as group:
                answering = group.create_task(self._answer(body, claim, events))
                sending, leaving = group.create_task(events.send_all(scope, receive)), group.create_task(_left(receive))
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
                for task in (answering, sending, leaving):
                    task.cancel()

    async def _answer(self, body: bytearray, claim: Callable[[int], None], events: "_Events") -> None:
        try:
            with self._service.place_in_queue():
                question = await self._service.read(body, claim)
                streams = question.asked.stream
                reply = await self._service.answer(question, events.add if streams else lambda chunks: None)
            events.end(None if streams else reply.whole())
        except ApiError as error:
            events.end(error.with_traceback(None))  # its frames and it hold each other, and with them the uploads
        except (ResourceError, MemoryError):
            events.end(ApiError("The server lacks the memory to decode the media.", code="out_of_memory", status=413))
        except Exception as error:
            events.end(unexpected(error))


class _Events:
    """What is still to be sent. It becomes a stream with its first chunk, and else one JSON object."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._pending: list[str] = []
        self._changed = asyncio.Event()
        self._streams = self._ended = False
        self._response: Response | None = None

    def add(self, chunks: list[Json]) -> None:
        self._streams = True
        self._pending += map(as_json, chunks)
        self._changed.set()

    def end(self, result: Json | ApiError | None) -> None:
        if self._streams:
            self._pending.append(as_json(result.body()) if isinstance(result, ApiError) else "[DONE]")
        else:
            self._response = result.response() if isinstance(result, ApiError) else json_response(result)
        self._ended = True
        self._changed.set()

    async def send_all(self, scope: Scope, receive: Receive) -> None:
        await self._changed.wait()
        if self._response:
            await self._response(scope, receive, self._send)
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        has_more = True
        while has_more:
            await self._changed.wait()
            self._changed.clear()
            body, has_more = "".join(f"data: {event}\n\n" for event in self._pending), not self._ended
            self._pending = []
            await self._send({"type": "http.response.body", "body": body.encode(), "more_body": has_more})


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _body(request: Request, claim: Callable[[int], None]) -> bytearray:
    def require_room(size: int) -> None:
        if size > limits.BODY_BYTES:
            raise ApiError(f"The body is above the limit of {limits.BODY_BYTES >> 20} MB.", code="limit", status=413)

    require_room(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        require_room(len(body) + len(piece))
        claim(len(piece))
        body += piece
    return body
