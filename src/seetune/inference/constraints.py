"""Holds answers to `json_schema`. Before each token, llguidance says which ones can still lead to a valid answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor

from seetune.core.errors import ConfigError
from seetune.core.example import TokenSequence
from seetune.families.base import Family
from seetune.families.renderer import Renderer
from seetune.inference.generation import Completion, Request
from seetune.inference.json_grammar import Around, grammar_of

DEAD_END = "ends early, since llguidance found no way to go on under json_schema; simplify the schema"
_NO_TEXT = b"\xff"
"""llguidance takes a token that starts with this byte for a special one, which matches no text."""
_END_OF_PROMPT = 32
"""So many tokens hold the end mark of a thought, even if each is one byte."""


@lru_cache(maxsize=2)
def vocabulary_of(renderer: Renderer) -> LLTokenizer:
    """Returns the tokens as the bytes that they add to an answer's text.

    To llguidance no added token such as `<think>` or `<loc0001>` is text. Here only those of roles and media are not.
    """
    tokenizer = renderer.tokenizer
    try:
        read = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=renderer.stop_id, slices=[])
    except ValueError as error:
        raise ConfigError(
            f"json_schema: llguidance cannot read this model's tokenizer: {error}. Remove the key."
        ) from None
    tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
    protected = (token for name, token in tokenizer.get_added_vocab().items() if name in renderer.protected)
    for token in {renderer.stop_id, *protected}:
        tokens[token] = _NO_TEXT + tokens[token]
    table = _Table(tokens=tokens, eos_token_id=renderer.stop_id, bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(table))


class _Table(SimpleNamespace):
    """What llguidance reads of a tokenizer. It never has to encode, since our grammars force no tokens."""

    def __call__(self, text: bytes) -> list[int]:
        return []


@dataclass(frozen=True)
class Constraint:
    """How far one answer has come in its grammar."""

    matcher: LLMatcher
    vocabulary: LLTokenizer
    stop_id: int
    stops: Sequence[int]
    """All of the checkpoint's. llguidance knows only `stop_id`, which stands for them."""

    def allowed(self, width: int) -> np.ndarray:
        """Returns whether each token may come next. A model's head may be wider or narrower than its tokenizer."""
        bits = np.frombuffer(self.matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)
        allowed[[stop for stop in self.stops if stop < width]] = allowed[self.stop_id] or not allowed.any()
        return allowed

    def advance(self, token: int) -> None:
        if token not in self.stops:
            self.matcher.consume_token(token)

    def after(self, tokens: Sequence[int]) -> "Constraint":
        """Returns a copy that has gone on by those tokens."""
        copy = replace(self, matcher=self.matcher.deep_copy())
        for token in tokens:
            copy.advance(token)
        return copy

    def judged(self, completion: Completion) -> Completion:
        """Lets the grammar say whether the answer is finished. At a dead end, llguidance allows only the stop."""
        is_whole = not self.matcher.is_error() and self.matcher.is_accepting()
        if completion.finish_reason == "stop" and not is_whole:
            return replace(completion, finish_reason="schema")
        if completion.finish_reason == "length" and is_whole and not self._may_go_on():
            return replace(completion, finish_reason="stop")
        return completion

    def _may_go_on(self) -> bool:
        """Returns whether more than white space may follow, as after the first digits of a bare number."""
        tokens = np.flatnonzero(self.allowed(self.vocabulary.vocab_size)).tolist()
        return bool(self.vocabulary.decode_bytes([token for token in tokens if token not in self.stops]).strip())


@dataclass(frozen=True)
class Constraints:
    """The grammars of one model. Each is compiled once."""

    family: Family
    stops: Sequence[int]
    _compiled: dict[tuple[str, Around | None], Constraint] = field(default_factory=dict)

    def start(self, request: Request) -> Constraint | None:
        """Returns the constraint of an answer that is yet to be generated, or None if it has no schema."""
        schema, renderer, prompt = request.sampling.settings.json_schema, self.family.renderer, request.prompt
        if request.grammar:  # it is not kept, since each request to a server may bring another
            return self._compile(request.grammar).after(prompt.input_ids[len(prompt) - request.begun :].tolist())
        if schema is None:
            return None
        thought = room_for_thought(prompt, renderer, request.thinks)
        if (schema, thought) not in self._compiled:
            self._compiled[schema, thought] = self._compile(grammar_of(schema, thought))
        return self._compiled[schema, thought].after([])

    def _compile(self, grammar: str) -> Constraint:
        vocabulary = vocabulary_of(self.family.renderer)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return Constraint(matcher, vocabulary, self.family.renderer.stop_id, self.stops)


def room_for_thought(prompt: TokenSequence, renderer: Renderer, anyway: bool = False) -> Around | None:
    """Returns the marks, if the answer may begin with a thought. With `anyway`, the chat template need not have one."""
    thinking, marks = renderer.arranger.thinking, renderer.marks
    ending = renderer.text_of(prompt.input_ids[-_END_OF_PROMPT:].tolist()).rstrip()
    may_think = (thinking.active or thinking.enabled or anyway) and not ending.endswith(marks.end.strip())
    return Around(marks.start, marks.end) if may_think else None


def restrict(scores: Tensor, constraints: Sequence[Constraint | None]) -> Tensor:
    """Rules out the tokens that each row of [rows, vocabulary] may not take, in place."""
    if not any(constraints):
        return scores
    width = scores.shape[1]
    allowed = np.stack([one.allowed(width) if one else np.ones(width, dtype=np.bool_) for one in constraints])
    return scores.masked_fill_(torch.from_numpy(~allowed).to(scores.device, non_blocking=True), -math.inf)
