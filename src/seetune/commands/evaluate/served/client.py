"""Requests to the server through the official client, a few at a time, and each with a deadline."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import httpx2
import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal
from pydantic import BaseModel, ValidationError

from seetune.commands.evaluate.served.endpoint import Endpoint
from seetune.commands.evaluate.served.limits import MOST_REPLY_BYTES, LimitedHttp
from seetune.commands.evaluate.served.replies import Listing, Reply
from seetune.core.events import Alive, Reporter

Key = TypeVar("Key")
Shape = TypeVar("Shape", bound=BaseModel)
Body = dict[str, Any]

LISTING_SECONDS = 10
LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class Failure:
    """Why a request has no answer."""

    kind: str
    message: str
    status: int | None = None

    @property
    def is_silence(self) -> bool:
        return self.kind in ("timed_out", "unreachable")


@dataclass(frozen=True)
class Client:
    """The requests run in a thread of their own. The caller's stays free for the watchdog, and for Ctrl-C."""

    endpoint: Endpoint
    report: Reporter
    _portal: BlockingPortal
    _openai: openai.AsyncOpenAI

    def models(self) -> Listing | Failure:
        seconds = min(self.endpoint.timeout, LISTING_SECONDS)
        pending = self._portal.start_task_soon(self._outcome, partial(self._openai.get, "/models"), seconds, Listing)
        self._await_any([pending])
        return pending.result()

    def answer(self, body: Body) -> Reply | Failure:
        return dict(self.answers([(0, body)]))[0]

    def answers(self, requests: Iterable[tuple[Key, Body | Failure]]) -> Iterator[tuple[Key, Reply | Failure]]:
        """Yields the replies as they come. A body is made only when it can be sent."""
        pending: dict[Future[Reply | Failure], Key] = {}

        def until_fewer_than(most: int) -> Iterator[tuple[Key, Reply | Failure]]:
            while len(pending) >= most:
                for done in self._await_any(pending):
                    yield pending.pop(done), done.result()

        for key, body in requests:
            if isinstance(body, Failure):
                yield key, body
            else:
                pending[self._post(body)] = key
                yield from until_fewer_than(self.endpoint.requests)
        yield from until_fewer_than(1)

    def _await_any(self, pending: Iterable[Future[Any]]) -> set[Future[Any]]:
        while not (done := wait(pending, 0.25, FIRST_COMPLETED).done):
            self.report(Alive())  # the requests have their own deadlines
        return done

    def _post(self, body: Body) -> Future[Reply | Failure]:
        post = partial(self._openai.post, "/chat/completions", body=body)
        return self._portal.start_task_soon(self._outcome, post, self.endpoint.timeout, Reply)

    async def _outcome(
        self, send: Callable[..., Awaitable[Any]], seconds: float, shape: type[Shape]
    ) -> Shape | Failure:
        timeout = httpx2.Timeout(seconds, connect=min(seconds, openai.DEFAULT_TIMEOUT.connect or seconds))
        headers = {"Authorization": self.endpoint.authorization or openai.omit}
        try:
            response = await send(cast_to=httpx2.Response, options={"timeout": timeout, "headers": headers})
        except openai.APITimeoutError as error:
            if isinstance(error.__cause__, httpx2.ConnectTimeout):
                return Failure("unreachable", "the server did not take the connection")
            return Failure("timed_out", f"the server did not answer in {seconds:g} s")
        except openai.APIStatusError as error:
            said = f"the server answered with status {error.status_code}: {self._words_of(error.response)}"
            return Failure("refused", said, error.status_code)
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            return Failure("unreachable", f"the connection failed ({self._shown(str(error.__cause__ or error))})")
        if len(response.content) > MOST_REPLY_BYTES:
            return Failure("unreadable", f"the server's reply is above the limit of {MOST_REPLY_BYTES >> 20} MB")
        try:
            return shape.model_validate_json(response.content)
        except ValidationError:
            return Failure("unreadable", f"the server's reply is not the API's, but {self._words_of(response)}")

    def _words_of(self, response: httpx2.Response) -> str:
        if response.text.lstrip().startswith("<") or "html" in response.headers.get("content-type", ""):
            return "an HTML page"
        try:
            said = response.json()
        except (ValueError, RecursionError):
            said = response.text
        for field in ("error", "detail", "message"):
            said = said.get(field) or said if isinstance(said, dict) else said
        return self._shown(str(said)) or "no text"

    def _shown(self, text: str) -> str:
        """A server may quote the whole request, and its text must not steer the terminal."""
        words = " ".join(self.endpoint.hidden_in(text).split())[:LONGEST_MESSAGE]
        return "".join(filter(str.isprintable, words)).rstrip(".")


@contextmanager
def open_client(endpoint: Endpoint, report: Reporter) -> Iterator[Client]:
    """The requests that are still under way at its end are dropped."""
    # The client insists on a key. Each request names its own authorization.
    client = openai.AsyncOpenAI(
        base_url=endpoint.url, api_key="unused", default_query=endpoint.query, http_client=LimitedHttp()
    )
    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(client):
            yield Client(endpoint, report, portal, client)
        portal.call(portal.stop, True)
