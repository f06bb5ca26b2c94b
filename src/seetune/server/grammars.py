"""A grammar of llguidance for one request, put together from literal text, free text and JSON Schemas."""

import json

from llguidance import LLMatcher

from seetune.config.answer_schema import MAX_BYTES, checked_schema
from seetune.families.chat.thought_marks import Marks
from seetune.inference.json_grammar import SPACE, grammar_of, literal
from seetune.server.errors import ApiError


class Grammar:
    """The parts of a grammar. Each method adds one, and returns the name by which a rule refers to it."""

    def __init__(self) -> None:
        self._schemas: dict[str, str] = {}
        self._ends: dict[str, str] = {}

    def json(self, schema: str, param: str) -> str:
        """A value that conforms to the schema. `param` is the parameter to blame."""
        if len(schema) + sum(map(len, self._schemas)) > MAX_BYTES:
            raise ApiError("the schemas are above the limit of 1 MB.", param, "limit")
        try:
            return "@" + self._schemas.setdefault(checked_schema(schema), f"json_{len(self._schemas)}")
        except ValueError as error:
            raise ApiError(f"the schema is refused, since {error}.", param, "invalid_schema") from None

    def text_until(self, end: str) -> str:
        """Any text up to and with the first `end`."""
        return self._ends.setdefault(end, f"text_{len(self._ends)}")

    def whole(self, answer: str, thought: Marks | None, param: str) -> str:
        """Returns the grammar whose answers follow the rule `answer`, which may use `SPACE` and `TEXT`."""
        start = f"({literal(thought.start.strip())} {self.text_until(thought.end.strip())} SPACE?)?" if thought else ""
        lines = ['%llguidance {"no_forcing": true}', f"SPACE: /{SPACE}/", "TEXT: /(?s:.*)/"]
        lines += [f"{name}[lazy]: TEXT {literal(end)}" for end, name in self._ends.items()]
        main = "\n".join([*lines, f"start: SPACE? {start} ({answer})"])
        parts = [{"name": name, "lark_grammar": grammar_of(schema, None)} for schema, name in self._schemas.items()]
        grammar = json.dumps({"grammars": [{"lark_grammar": main}, *parts]})
        if failure := LLMatcher.validate_grammar(grammar):
            raise ApiError(f"answers cannot be held to it: {' '.join(failure.split()):.300}.", param, "invalid_schema")
        return grammar
