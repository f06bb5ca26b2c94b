"""Sends the held-out rows to the server, and keeps its replies and the rows that it has not answered."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from seetune.commands.evaluate.preparing import Prepared
from seetune.commands.evaluate.served.client import Body, Client, Failure
from seetune.commands.evaluate.served.discovery import THROUGH_A_PROXY, Server, advice_on, models_named
from seetune.commands.evaluate.served.media_parts import MediaWriter
from seetune.commands.evaluate.served.replies import Reply
from seetune.commands.evaluate.served.requests import decoding_of, question_of
from seetune.core.conversation import Conversation
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Working
from seetune.core.example import TokenSequence
from seetune.core.findings import Problem
from seetune.core.urls import without_secrets_in
from seetune.data.box_frames import with_text_boxes
from seetune.families.base import Family
from seetune.inference.generation import ignore_warning, prompt_of, seed_of

GIVEN_UP = Failure("given_up", "it was given up, since the server had stopped answering")
MORE_SILENT = 4
"""A server is suspected once it is silent on as many rows in turn as are sent at once, and on so many more."""
MOST_REFUSED = 100
"""A server is given up if it has failed on so many rows before its first answer."""


@dataclass
class Asked:
    """What has come of the rows, by example id."""

    replies: dict[int, Reply] = field(default_factory=dict)
    failed: dict[int, Problem] = field(default_factory=dict)
    rows: dict[int, Conversation] = field(default_factory=dict)
    changed: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The rows whose media were not sent as their files, by what was done."""


@dataclass(frozen=True)
class Asker:
    """A server, and the rows that it is to answer."""

    client: Client
    server: Server
    prepared: Prepared

    @property
    def family(self) -> Family:
        return self.prepared.models.named["tuned"][1]

    def prompt(self, example_id: int) -> TokenSequence:
        return prompt_of(self.prepared.corpus.example(example_id).sequences[0], self.family)

    def ask_all(self) -> Asked:
        """Raises `ConfigError` if the server answers no row."""
        asked, ids = Asked(), sorted(set(self.prepared.ids.tolist()))
        failures: dict[int, Failure] = {}
        silent = 0
        self.client.report(Working("asking the server", done=0, total=len(ids)))
        for example_id, reply in self.client.answers(self._requests(ids, asked)):
            if not isinstance(reply, Failure):
                asked.replies[example_id] = reply
            elif reply.status in (401, 404) and not asked.replies:  # no other row would fare better
                raise self._refusal(reply)
            else:
                failures[example_id] = reply
            self.client.report(Working("asking the server", done=len(asked.replies) + len(failures), total=len(ids)))
            if not asked.replies and len(failures) >= MOST_REFUSED:
                break
            silent = silent + 1 if isinstance(reply, Failure) and reply.is_silence else 0
            if silent >= self.client.endpoint.requests + MORE_SILENT:
                if not self._still_answers(asked):
                    break
                silent = 0
        if not asked.replies:
            first = min(failures)
            raise self._refusal(failures[first], f"For {self.prepared.corpus.origin(first)}, ")
        for example_id in (one for one in ids if one not in asked.replies):
            origin, failure = self.prepared.corpus.origin(example_id), failures.get(example_id, GIVEN_UP)
            asked.failed[example_id] = Problem(origin.file, origin.row, "error", failure.kind, failure.message)
        return asked

    def ask_again(self, row: Conversation) -> Reply | None:
        try:
            reply = self.client.answer(self.body(row, 0))
        except BadRow:
            return None
        return reply if isinstance(reply, Reply) else None

    def body(self, row: Conversation, seed: int, changed: Callable[[str], None] = lambda _: None) -> Body:
        """Raises `BadRow`. `changed` is told of media that are not sent as their files."""
        config = self.prepared.run.config
        media = MediaWriter(self.family.vision, self.server.engine, config.media.media_timeout, changed)
        return {"model": self.server.model} | question_of(row, media) | decoding_of(config.generation, seed)

    def _still_answers(self, asked: Asked) -> bool:
        """Rows that a server cannot answer may follow each other, so it is tried on one that it has answered."""
        return bool(asked.replies) and self.ask_again(asked.rows[min(asked.replies)]) is not None

    def _requests(self, ids: list[int], asked: Asked) -> Iterator[tuple[int, Body | Failure]]:
        config = self.prepared.run.config
        for example_id, row in self.prepared.corpus.read_again(ids, self.client.report):
            try:
                if isinstance(row, BadRow):
                    raise row
                asked.rows[example_id] = row = with_text_boxes(row, self.family, config.rows, ignore_warning)
                changes: list[str] = []
                body = self.body(row, seed_of(self.prompt(example_id), config), changes.append)
                for how in changes:
                    asked.changed[how].add(example_id)
                yield example_id, body
            except BadRow as bad:
                yield example_id, Failure("not_sent", f"it was not sent, since {without_secrets_in(bad.message)}")

    def _refusal(self, failure: Failure, opening: str = "At /chat/completions, ") -> ConfigError:
        endpoint, advice = self.client.endpoint, "Check that it serves this run's model."
        if failure.status == 404 and self.server.listed and self.server.model not in self.server.listed:
            advice = f"Give --endpoint-model one of these: {models_named(self.server.listed)}."
        elif failure.kind == "timed_out":
            advice = "Raise --endpoint-timeout, or lower --endpoint-requests."
        elif failure.status in (400, 404, 422) and not (self.server.listed or endpoint.model):
            advice = f"It lists no model, so {self.server.model!r} was asked. Check the URL, or give --endpoint-model."
        elif failure.status in (401, 403) or failure.kind == "unreachable":
            advice = advice_on(failure, endpoint)
        if endpoint.is_behind_proxy:
            advice = f"{THROUGH_A_PROXY} {advice}"
        return ConfigError(f"{endpoint.url} has answered no row. {opening}{failure.message}. {advice}", "--endpoint")
