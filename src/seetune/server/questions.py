"""A request as the engine takes it: its prompt, its decoding settings and the grammar of its answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError
from seetune.core.example import TokenSequence
from seetune.inference.constraints import room_for_thought, vocabulary_of
from seetune.inference.generation import Request, Sampling
from seetune.inference.json_grammar import literal
from seetune.server.calls import CLOSE, OPEN
from seetune.server.errors import ApiError
from seetune.server.grammars import Grammar
from seetune.server.models import Model
from seetune.server.parameters import Function, Parameters
from seetune.server.prompts import read_turns, write_prompt
from seetune.server.uploads import Uploads


@dataclass(frozen=True)
class Question:
    """A request that has passed all checks, but whose media are not decoded yet."""

    asked: Parameters
    model: Model
    request: Request
    functions: list[Function]
    """Those that the answer may call."""
    uploads: Uploads


def read_question(
    asked: Parameters, model: Model, config: RunConfig, seed: int, claim: Callable[[int], None]
) -> Question:
    """It may wait for downloads and decoders, so it runs in a thread."""
    functions, uploads = asked.functions(), Uploads(config.media, claim)
    if functions and not model.calls:
        raise ApiError("this model's chat template has a format for tools that seetune cannot read.", "tools")
    if asked.top_logprobs and config.generation.num_beams > 1:
        raise ApiError("beam search has none. Start the server with num_beams=1.", "top_logprobs")
    for name in ("max_tokens", "max_completion_tokens"):
        if (getattr(asked, name) or 0) > model.most_tokens:
            raise ApiError(f"it is above the limit of {model.most_tokens:,} tokens.", name, "context_length_exceeded")
    turns = read_turns(asked, model.family, uploads)
    with model.writing:
        prompt = write_prompt(turns, asked.tools if functions else [], model.family, config.rows)
    if len(prompt) >= model.most_tokens:
        text = f"they have {len(prompt):,} tokens, and the limit is {model.most_tokens:,} with the answer."
        raise ApiError(text, "messages", "context_length_exceeded")
    grammar = _grammar(asked, functions, model, prompt, config.generation.json_schema)
    if grammar or asked.logprobs:
        _read_vocabulary(model, "logprobs" if asked.logprobs else "tools" if functions else "response_format")
    settings = asked.decoding(config.generation, model.most_tokens - len(prompt))
    sampling = Sampling(settings, seed % 2**64, with_log_probs=True, alternatives=asked.top_logprobs)
    return Question(asked, model, Request(prompt, sampling, grammar=grammar), functions, uploads)


def _read_vocabulary(model: Model, param: str) -> None:
    """The first time takes a second, for which neither the model nor the event loop should wait."""
    try:
        with model.writing:
            vocabulary_of(model.family.renderer)
    except ConfigError:
        raise ApiError("it needs llguidance, which cannot read this model's tokenizer.", param) from None


def _schema(asked: Parameters, of_run: str | None) -> str | None:
    wanted = asked.response_format
    if wanted is None:
        return of_run
    if wanted.json_schema:
        return json.dumps(wanted.json_schema.content)
    return '{"type": "object"}' if wanted.type == "json_object" else None


def _grammar(
    asked: Parameters, functions: list[Function], model: Model, prompt: TokenSequence, of_run: str | None
) -> str | None:
    """Returns None if the answer may be any text."""
    schema, thought = _schema(asked, of_run), room_for_thought(prompt, model.family.renderer)
    if not functions:
        return schema and Grammar("response_format").of_schema(schema, thought)
    grammar = Grammar("tools")
    value = schema and grammar.json(schema, "response_format")
    must_call = asked.tool_choice != "auto"
    if not (must_call or value or any(function.strict for function in functions)):
        return None
    assert model.calls
    call = f"({' | '.join(model.calls.rule(function, grammar) for function in functions)}) {literal(CLOSE)}"
    calls = f"({literal(OPEN)} {call} SPACE?)+"
    if must_call or value:
        return grammar.whole(calls if must_call else f"{calls} | {value}", thought)
    return grammar.whole(f"({grammar.text_until(OPEN)} {call})* TEXT", None)
