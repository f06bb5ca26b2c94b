"""An answer in OpenAI's shapes: as the chunks of a stream, and as one completion that is their sum."""

import secrets
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from seetune.core.conversation import Call
from seetune.inference.constraints import vocabulary_of
from seetune.inference.generation import Choice, Completion
from seetune.server.errors import ApiError
from seetune.server.questions import Question
from seetune.server.splitting import Splitter, Text

LEAST_LIKELY = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
Json = dict[str, Any]


class Reply:
    """The answer to one question so far. Each method that adds to it returns the chunks for that addition."""

    def __init__(self, question: Question) -> None:
        asked, model = question.asked, question.model
        self._asked, self._renderer, self._stops = asked, model.family.renderer, model.runner.stops
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
        read_call = (
            partial(model.calls.read, functions=question.functions) if model.calls and question.functions else None
        )
        one_call = not asked.parallel_tool_calls or isinstance(asked.tool_choice, dict)
        self._splitter = Splitter(self._renderer.marks, asked.stop, read_call, one_call)
        self._decode_next = self._renderer.text_stream()
        self._prompt = question.request.prompt
        self._choices: list[Choice] = []
        self._decoded = 0
        """The characters that the splitter has been given."""
        self._texts: dict[str, list[str]] = {}
        self._calls: list[Json] = []
        self.finish_reason: str | None = None

    def opening(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def add(self, choice: Choice) -> list[Json]:
        self._choices.append(choice)
        if choice.token in self._stops:
            return []
        text = self._decode_next(choice.token)
        self._decoded += len(text)
        chunks = self._chunks(self._splitter.feed(text))
        if self._asked.logprobs:
            chunks = chunks or [self._chunk({})]
            chunks[0]["choices"][0]["logprobs"] = self._log_probs([choice])
        return chunks + self._ending("stop") if self._splitter.stopped else chunks

    def finish(self, completion: Completion) -> list[Json]:
        if completion.finish_reason == "schema":
            text = "no token could go on with the answer under this schema. Simplify it."
            raise ApiError(text, "response_format" if self._asked.response_format else "tools", "invalid_schema")
        whole = self._renderer.text_of([one.token for one in self._choices if one.token not in self._stops])
        chunks = self._chunks(self._splitter.feed(whole[self._decoded :], is_last=True))
        return chunks + self._ending("stop" if self._splitter.stopped else completion.finish_reason)

    def whole(self) -> Json:
        texts = {field: "".join(pieces) for field, pieces in self._texts.items()}
        message: Json = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | texts
        if self._calls:
            message["tool_calls"] = self._calls
        log_probs = self._log_probs(self._choices) if self._asked.logprobs else None
        choice = {"index": 0, "message": message, "logprobs": log_probs, "finish_reason": self.finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage()}

    def _ending(self, reason: str) -> list[Json]:
        self.finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
        last = self._chunk({})
        usage = last | {"choices": [], "usage": self._usage()}
        return [last, usage] if self._asked.stream_options.include_usage else [last]

    def _chunks(self, parts: Iterable[Text | Call]) -> list[Json]:
        deltas: list[Json] = []
        for part in parts:
            if isinstance(part, Call):
                function = {"name": part.name, "arguments": part.arguments}
                self._calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                deltas.append({"tool_calls": [{"index": len(self._calls) - 1} | self._calls[-1]]})
            else:
                self._texts.setdefault(part.field, []).append(part.text)
                deltas.append({part.field: part.text})
        return list(map(self._chunk, deltas))

    def _chunk(self, delta: Json) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": self.finish_reason}
        usage = {"usage": None} if self._asked.stream_options.include_usage else {}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]} | usage

    def _usage(self) -> Json:
        prompt, answer = len(self._prompt), len(self._choices)
        details = {"image_tokens": sum(media.tokens for media in self._prompt.media)}
        counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        return counts | {"prompt_tokens_details": details}

    def _log_probs(self, choices: list[Choice]) -> Json:
        entries = [
            self._entry(one.token, one.log_prob) | {"top_logprobs": [self._entry(*other) for other in one.most_likely]}
            for one in choices
            if one.token not in self._stops
        ]
        return {"content": entries, "refusal": None}

    def _entry(self, token: int, log_prob: float) -> Json:
        vocabulary = vocabulary_of(self._renderer)
        # A model's head may be wider than its tokenizer.
        spelled = vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""
        return {"token": spelled.decode(errors="replace"), "logprob": max(log_prob, LEAST_LIKELY), "bytes": [*spelled]}
