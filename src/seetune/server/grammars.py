"""A grammar of llguidance for one request, put together from literal text, free text and JSON Schemas.

A schema can overflow llguidance's stack or keep it busy. So each is compiled in a helper process before the server's
own process sees it. That process imports this file, which therefore needs no torch.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher

from seetune.config.answer_schema import MAX_BYTES, checked_schema
from seetune.core.errors import BadRow
from seetune.data.media.decoder import call_apart
from seetune.inference.json_grammar import SPACE, Around, grammar_of, literal
from seetune.server import limits
from seetune.server.errors import ApiError

TRIAL_STACK_BYTES = 2 * 2**20
"""A quarter of a usual stack, so that what passes the trial is safe in any thread."""


class Grammar:
    """The parts of one grammar, which come from the request's parameter `param`."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._schemas: dict[str, tuple[str, str]] = {}
        """The name and the grammar of each."""
        self._ends: dict[str, str] = {}
        self._seconds_left, self._size = limits.SCHEMA_SECONDS, 0

    def counted(self, text: str) -> str:
        """Returns a schema or a rule, unless the grammar gets too large with it."""
        self._size += len(text)
        if self._size > MAX_BYTES:
            raise ApiError("the schemas are above the limit of 1 MB.", self._param, "limit")
        return text

    def of_schema(self, schema: str, thought: Around | None, param: str | None = None) -> str:
        """Returns a whole grammar, the one that `json_schema` gives."""
        return self._tried(param or self._param, _grammar_of, self.counted(schema), thought)

    def json(self, schema: str, param: str | None = None) -> str:
        """Returns the name of a rule for the values that conform to the schema."""
        if schema not in self._schemas:
            self._schemas[schema] = f"json_{len(self._schemas)}", self.of_schema(schema, None, param)
        return f"@{self._schemas[schema][0]}"

    def text_until(self, end: str) -> str:
        """Returns the name of a rule for any text up to and with the first `end`."""
        return self._ends.setdefault(end, f"text_{len(self._ends)}")

    def whole(self, answer: str, thought: Around | None) -> str:
        """Returns the grammar whose answers follow the rule `answer`, which may use `SPACE` and `TEXT`."""
        start = f"({literal(thought.start.strip())} {self.text_until(thought.end.strip())} SPACE?)?" if thought else ""
        lines = ['%llguidance {"no_forcing": true}', f"SPACE: /{SPACE}/", "TEXT: /(?s:.*)/"]
        lines += [f"{name}[lazy]: TEXT {literal(end)}" for end, name in self._ends.items()]
        main = "\n".join([*lines, f"start: SPACE? {start} ({answer})"])
        parts = [{"name": name, "lark_grammar": grammar} for name, grammar in self._schemas.values()]
        return self._tried(self._param, _valid, json.dumps({"grammars": [{"lark_grammar": main}, *parts]}))

    def _tried(self, param: str, work: Callable[..., str], *arguments: Any) -> str:
        try:
            call_apart(_on_small_stack, str, timeout=60)  # the helper's start and its imports do not count
            started = time.monotonic()
            try:
                return call_apart(_on_small_stack, work, *arguments, timeout=self._seconds_left)
            finally:
                self._seconds_left -= time.monotonic() - started
        except BadRow as bad:
            raise ApiError(f"the schema is refused, since {bad}.", param, "invalid_schema") from None
        except (TimeoutError, EOFError, MemoryError):
            text = f"the schemas are too intricate, or take over {limits.SCHEMA_SECONDS:g} s to compile. Simplify them."
            raise ApiError(text, param, "limit") from None


def _on_small_stack(work: Callable[..., str], *arguments: Any) -> str:
    threading.stack_size(TRIAL_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(work, *arguments).result()
        except ValueError as error:
            raise BadRow("invalid_schema", str(error)) from None


def _grammar_of(schema: str, thought: Around | None) -> str:
    return _valid(grammar_of(checked_schema(schema), thought))


def _valid(grammar: str) -> str:
    if failure := LLMatcher.validate_grammar(grammar):
        raise ValueError(f"answers cannot be held to it: {' '.join(failure.split()):.300}")
    return grammar
