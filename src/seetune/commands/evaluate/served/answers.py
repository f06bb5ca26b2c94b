"""A server's reply as an `Answer`, written and read as the run's own would be."""

import json
import re
from dataclasses import replace

from seetune.commands.evaluate.served.replies import Function, Reply
from seetune.core.conversation import Call
from seetune.core.errors import BadRow
from seetune.core.example import Example
from seetune.core.results import Answer
from seetune.data.formats.message import as_json, unquoted
from seetune.families.base import Family
from seetune.families.chat.tools import QwenTools
from seetune.inference.generation import Completion
from seetune.inference.scoring import answer_of
from seetune.metrics.attempts import attempt_of

_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\s++')


def served_answer(reply: Reply | None, own: Answer, example: Example, family: Family) -> Answer:
    """`own` is the run's answer to the same row.

    A row without a reply gets an empty answer. If it were left out, a server that fails on hard rows would score well.
    """
    text = _text_of(reply, own, family) if reply else ""
    # transformers says "length" also if the last token that is allowed is the stop token.
    stopped = reply is not None and (not reply.is_cut_off or (text == own.predict and attempt_of(own).stopped))
    completion = Completion([], text, "stop" if stopped else "length")
    answer = answer_of(example, completion, family, with_boxes=own.boxes is not None)
    if not answer.boxes:
        return answer
    # mAP ranks boxes by their confidence, which few servers tell. With the run's, equal answers get equal scores.
    sureness = [box.get("confidence") for box in own.boxes or ()] + [own.confidence] * len(answer.boxes)
    boxes = [box | {"confidence": sure} if sure else box for box, sure in zip(answer.boxes, sureness, strict=False)]
    return replace(answer, boxes=boxes)


def end_token(family: Family) -> str:
    """A server that is told to keep special tokens may keep this one too."""
    return family.tokenizer.convert_ids_to_tokens(family.renderer.stop_id)


def are_equal(own: Answer, served: Answer, as_json_values: bool) -> bool:
    """Thoughts are left out, as in the scores. Engines space JSON in their own ways where a schema leaves it open."""
    texts = [attempt_of(one).text for one in (own, served)]
    return len(set(map(_without_spacing, texts) if as_json_values else texts)) == 1


def _without_spacing(text: str) -> str:
    return _STRING_OR_SPACE.sub(lambda found: found[1] or "", text)


def _text_of(reply: Reply, own: Answer, family: Family) -> str:
    """Puts back together what the server's parsers have taken apart."""
    message, renderer = reply.message, family.renderer
    text = message.text.strip().removesuffix(end_token(family)).strip()
    if message.tool_calls:
        text += _written([call.function for call in message.tool_calls], text, family)
        # The server has parsed the calls, so their spacing is no longer the model's.
        if _without_spacing(text) == _without_spacing(attempt_of(own).text):
            text = attempt_of(own).text
    if not message.thought.strip():
        return text
    if reply.is_cut_off and not text:
        return (renderer.marks.start + message.thought.lstrip()).strip()
    return (renderer.marks.around(message.thought) + text).strip()


def _written(functions: list[Function], text_before: str, family: Family) -> str:
    try:
        calls = [Call(one.name, as_json(unquoted(one.arguments or {}, "arguments"))) for one in functions]
        return (family.renderer.arranger.tools or QwenTools()).write_calls(calls, text_before)
    except BadRow:  # arguments that are no JSON make a wrong answer, like any other
        return json.dumps([one.model_dump() for one in functions], ensure_ascii=False)
