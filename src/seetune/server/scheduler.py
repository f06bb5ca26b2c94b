"""The one thread that runs the models. Requests join and leave between its steps."""

import math
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seetune.core.device import release_cached_memory
from seetune.core.errors import NonFiniteError
from seetune.core.example import Identity, Media
from seetune.core.memory import is_shortage
from seetune.inference.engine import Engine
from seetune.inference.generation import Choice, Completion, Request
from seetune.inference.sampling import require_drawn
from seetune.inference.slots import Slots
from seetune.server.errors import ApiError, unexpected
from seetune.server.models import Model

PACK_TOKENS = 4096
"""The most prompt tokens that join in one step, unless one prompt has more. Running answers wait for that step."""
TURN = 8
"""The steps that one model makes while the other waits. Switching an adapter off and on takes a while."""
STOPPING = "The server is stopping."

Outcome = Choice | Completion | ApiError


@dataclass(eq=False)
class Job:
    """A request that is ready to run."""

    model: Model
    request: Request
    pixels: dict[Identity, Tensor]
    deliver: Callable[[Outcome], None]
    """Gets each token, and then the completion or the failure. It is called in the model's thread."""
    left: bool = False
    """Any thread may set it, to give the job up."""
    tokens: list[int] = field(default_factory=list)
    company: int = sys.maxsize
    """The most rows that it may run among. It is halved whenever a step with this job fails."""

    @property
    def slots(self) -> int:
        """The most slots that an engine may have for this job."""
        tokens = len(self.request.prompt) + self.request.sampling.settings.max_new_tokens
        return min(self.model.slots_for(tokens), self.company)

    def take(self, choice: Choice) -> None:
        if math.isnan(choice.log_prob):
            raise NonFiniteError
        self.tokens.append(choice.token)
        self.deliver(choice)

    def rest(self) -> Request:
        """Returns the request for the tokens that have not been delivered yet."""
        prompt, sampling, begun = self.request.prompt, self.request.sampling, len(self.tokens)
        ids = np.append(prompt.input_ids, self.tokens).astype(prompt.input_ids.dtype)
        prompt = replace(prompt, input_ids=ids, learned=np.zeros(len(ids), dtype=bool))
        settings = sampling.settings.model_copy(update={"max_new_tokens": sampling.settings.max_new_tokens - begun})
        sampling = replace(sampling, settings=settings)
        return replace(self.request, prompt=prompt, sampling=sampling, on_choice=self.take, begun=begun)


class _Left(Exception):
    """It ends the stock `generate` for a client that has left."""


class Lane:
    """The jobs of one model, and the supply of their pixels. No other model sees its slots."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}
        self._engine: Engine | None = None
        self._numbers = count()

    def expect(self, media: Iterable[Media]) -> None:
        pass

    def features(self, media: Media) -> None:
        return None

    def pixels(self, media: Media) -> Tensor:
        return next(job.pixels[media.identity] for job in self.running.values() if media.identity in job.pixels)

    def keep(self, media: Media, features: Tensor) -> None:
        pass

    def has_work(self) -> bool:
        """Drops the jobs that were given up, and with the last job all that is cached."""
        self.waiting = deque(job for job in self.waiting if not job.left)
        for number in [number for number, job in self.running.items() if job.left]:
            del self.running[number]
            assert self._engine
            self._engine.drop(number)
        if not self.running:
            self._engine = None
        return bool(self.running or self.waiting)

    def advance(self) -> None:
        """Makes one step on the engine, or gives one whole answer through the stock `generate`."""
        failure: ApiError | None = None
        slots = self._admit()
        try:
            self._step() if self.model.on_engine else self._answer()
            return
        except _Left:
            pass
        except Exception as error:
            failure = _explained(error) if slots == 1 else None
        self._deliver_finished()
        # The cache may be half written, and nothing tells which row is at fault. So all go on in smaller groups.
        jobs, self.running, self._engine = list(self.running.values()), {}, None
        release_cached_memory(self.model.runner.ranks.device)
        for job in reversed(jobs):
            job.company = max(len(jobs) // 2, 1)
            job.deliver(failure) if failure else self.waiting.appendleft(job)

    def _admit(self) -> int:
        """Lets jobs join in their order, and returns the number of slots.

        If the next job needs an engine of another size, the running ones finish first.
        """
        if self._engine is None and self.model.on_engine:
            self._engine = self.model.runner.engine(self, Slots(self.waiting[0].slots), PACK_TOKENS)
        slots = self._engine.slots.count if self._engine else 1
        while self.waiting and len(self.running) < slots:
            allowed = min(job.slots for job in (self.waiting[0], *self.running.values()))
            if not slots <= allowed < 2 * slots:
                break
            number, job = next(self._numbers), self.waiting.popleft()
            self.running[number] = job
            if self._engine:
                self._engine.add(number, job.rest())
        return slots

    def _step(self) -> None:
        assert self._engine
        self._engine.forget_ended()
        self._engine.step()
        require_drawn([self._engine.undrawn])
        self._deliver_finished()

    def _deliver_finished(self) -> None:
        while self._engine and self._engine.finished:
            number, completion = self._engine.finished.popitem()
            self.running.pop(number).deliver(completion)

    def _answer(self) -> None:
        (job,), runner = self.running.values(), self.model.runner

        def end_if_left(*_: Any) -> None:
            if job.left:
                raise _Left

        with runner.model.stock.get_output_embeddings().register_forward_pre_hook(end_if_left):
            (completion,) = runner.generate([job.rest()], self, Slots(1))
        if not job.tokens:  # beams
            for token, log_prob in zip(completion.token_ids, completion.log_probs or (), strict=False):
                job.take(Choice(token, log_prob))
        self.running = {}
        job.deliver(completion)


def _explained(error: Exception) -> ApiError:
    if isinstance(error, NonFiniteError):
        text = "The model's scores are NaN or infinite for this request. In float16, start the server with bf16=true."
        return ApiError(text, code="non_finite", status=500)
    if is_shortage(error):
        return ApiError("they need more memory than the server has. Send less.", "messages", "out_of_memory", 413)
    return unexpected(error)


class Scheduler:
    """The models' lanes, which take turns."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._lanes = {model: Lane(model) for model in models}
        self._arrived: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._in_use: Model | None = None
        self._switch = ExitStack()

    @property
    def running(self) -> int:
        return sum(len(lane.running) for lane in self._lanes.values())

    def submit(self, job: Job) -> None:
        """Any thread may call it."""
        self._arrived.put(job)

    @torch.no_grad()
    def run(self, stop: threading.Event) -> None:
        """Answers until `stop` is set, or a signal's handler raises. The jobs that are left then fail."""
        try:
            while not stop.is_set():
                if not any([self._take_turn(lane, stop) for lane in self._lanes.values()]):  # noqa: C419 (each has one)
                    self._receive(wait=True)
        finally:
            self._receive()
            for lane in self._lanes.values():
                for job in (*lane.running.values(), *lane.waiting):
                    job.deliver(ApiError(STOPPING, code="stopping", status=503))

    def _take_turn(self, lane: Lane, stop: threading.Event) -> bool:
        """Returns whether the lane had work."""
        for step in range(TURN if lane.model.on_engine else 1):
            self._receive()
            if stop.is_set() or not lane.has_work():
                return step > 0
            if self._in_use is not lane.model:
                self._switch.close()
                self._switch.enter_context(lane.model.in_use())
                self._in_use = lane.model
            lane.advance()
        return True

    def _receive(self, wait: bool = False) -> None:
        with suppress(queue.Empty):
            while True:
                job = self._arrived.get(wait, timeout=0.2)
                self._lanes[job.model].waiting.append(job)
                wait = False
