"""The way of a request from its body to its answer, on the event loop. All slow work happens in other threads."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar

from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.example import Identity
from seetune.data.formats.media_names import is_url
from seetune.inference.generation import Choice
from seetune.server import limits
from seetune.server.errors import ApiError
from seetune.server.models import Model
from seetune.server.parameters import read_parameters
from seetune.server.prompts import media_urls
from seetune.server.questions import Question, read_question
from seetune.server.replies import Json, Reply
from seetune.server.scheduler import Job, Outcome, Scheduler

T = TypeVar("T")
TEXT_THREADS, MEDIA_THREADS, SLOW_THREADS = 2, 4, 4


def _busy(what: str) -> ApiError:
    return ApiError(f"The server holds its limit of {what}. Try again shortly.", code="server_busy", status=429)


class Service:
    """The models of a server, with the queue before them. The first model is the tuned one."""

    def __init__(self, models: Sequence[Model], config: RunConfig, any_name: bool, path: str) -> None:
        """The tuned model also answers to its `path`, and with `any_name` to all names but its base's."""
        self.models = {model.name: model for model in models}
        self.scheduler = Scheduler(models)
        self._config, self._any_name, self._path = config, any_name, os.path.abspath(path)  # noqa: PTH100
        self._seeds = count(config.schedule.seed)
        """As in `chat`, each answer without a seed of its own takes the next."""
        self.requests = 0
        self._most_requests = limits.WAITING + models[0].at_once
        self._held_bytes, self._counting = 0, threading.Lock()
        self._near_their_turn = {model: asyncio.Semaphore(2 * model.at_once) for model in models}
        """Pixels are many times the size of their files, so only these requests have theirs."""
        # Media, downloads and schemas must not hold up the requests that have none.
        self._for_text = ThreadPoolExecutor(TEXT_THREADS, "seetune-text")
        self._for_media = ThreadPoolExecutor(MEDIA_THREADS, "seetune-media")
        self._for_slow = ThreadPoolExecutor(SLOW_THREADS, "seetune-slow")

    def close(self) -> None:
        for pool in (self._for_text, self._for_media, self._for_slow):
            pool.shutdown(wait=False, cancel_futures=True)

    def model(self, name: str | None) -> Model:
        if name in self.models:
            return self.models[name]
        # No link is followed, since a request must not make the server look at its files.
        if name and not self._any_name and os.path.abspath(name) != self._path:  # noqa: PTH100
            text = f"there is no {name!r:.80}. This server has {' and '.join(map(repr, self.models))}."
            raise ApiError(text, "model", "model_not_found", 404)
        return next(iter(self.models.values()))

    @contextmanager
    def holding_bytes(self) -> Iterator[Callable[[int], None]]:
        """Yields a function with which one request claims memory, from any thread, until the block ends."""
        own, is_open = 0, True

        def claim(size: int) -> None:
            nonlocal own
            with self._counting:
                if not is_open or self._held_bytes + size > limits.HELD_BYTES:
                    raise _busy(f"{limits.HELD_BYTES >> 20:,} MB of requests")
                own, self._held_bytes = own + size, self._held_bytes + size

        try:
            yield claim
        finally:
            with self._counting:
                is_open, self._held_bytes = False, self._held_bytes - own

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        if self.requests >= self._most_requests:
            raise _busy(f"{self._most_requests} requests")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def read(self, body: bytearray, claim: Callable[[int], None]) -> Question:
        """Checks the request, and writes its prompt. The body is emptied."""
        asked = await _in_thread(self._for_text, partial(read_parameters, body))
        body.clear()
        model, seed = self.model(asked.model), next(self._seeds) if asked.seed is None else asked.seed
        urls = media_urls(asked).values()
        pool = self._for_media if urls else self._for_text
        if asked.tools or asked.response_format or any(map(is_url, urls)):
            pool = self._for_slow
        return await _in_thread(pool, partial(read_question, asked, model, self._config, seed, claim))

    async def answer(self, question: Question, on_chunks: Callable[[list[Json]], None]) -> Reply:
        """Returns the whole answer, and hands out its chunks as they come. Cancelling it ends the generation."""
        loop, reply = asyncio.get_running_loop(), Reply(question)
        outcomes: asyncio.Queue[Outcome] = asyncio.Queue()

        def deliver(outcome: Outcome) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

        async with self._near_their_turn[question.model]:
            has_media = question.request.prompt.media
            pixels = await _in_thread(self._for_media, partial(_pixels, question)) if has_media else {}
            job = Job(question.model, question.request, pixels, deliver)
            self.scheduler.submit(job)
            try:
                opening = [reply.opening()]  # it waits for the first token, so that an early failure has its status
                while not reply.finish_reason:
                    outcome = await outcomes.get()
                    if isinstance(outcome, ApiError):
                        raise outcome
                    on_chunks(opening + (reply.add(outcome) if isinstance(outcome, Choice) else reply.finish(outcome)))
                    opening = []
            finally:
                job.left = True
        return reply


async def _in_thread(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """A pool keeps cancelled work until its turn comes, so the upload is taken out of it."""
    held = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: held[0]())
    finally:
        held.clear()


def _pixels(question: Question) -> dict[Identity, Tensor]:
    distinct = {media.identity: media for media in question.request.prompt.media}
    vision = question.model.family.vision
    return {identity: question.uploads.pixels(media, vision) for identity, media in distinct.items()}
