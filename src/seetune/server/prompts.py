"""From a request's messages to the prompt that a training row with the same turns would have."""

from typing import Any

from seetune.config.schema import RowSettings
from seetune.core.conversation import Content, Turn
from seetune.core.errors import BadRow
from seetune.core.example import TokenSequence
from seetune.data.box_frames import with_boxes_in_questions
from seetune.data.formats.fields import Ledger, Place
from seetune.data.formats.message import Message, Piece, Slot
from seetune.data.formats.placeholders import place_media, placeholder_tags
from seetune.data.formats.tools import read_tools
from seetune.data.formats.turns import read_messages
from seetune.families.base import Family
from seetune.inference.generation import ignore_warning, next_prompt
from seetune.server import limits
from seetune.server.errors import ApiError, refusal
from seetune.server.parameters import Parameters
from seetune.server.uploads import Uploads


def media_urls(asked: Parameters) -> dict[str, str]:
    """Returns the URL of each picture and video, by its place in the request."""
    return {
        _place(number, index): address.url
        for number, message in enumerate(asked.messages)
        for index, part in enumerate(message.content)
        if (address := part.image_url or part.video_url)
    }


def read_turns(asked: Parameters, family: Family, uploads: Uploads) -> list[Turn]:
    """Reads the messages as a row's, and measures their media. Only parts name media, and no tag in a text does."""
    _check_order(asked)
    urls = media_urls(asked)
    if len(urls) > limits.MEDIA:
        raise ApiError(f"they are above the limit of {limits.MEDIA} pictures and videos.", "messages", "limit")
    if urls and not family.vision.kinds:
        raise ApiError("the model reads only text.", next(iter(urls)), "unsupported_media")
    ledger = Ledger()
    try:
        messages = read_messages(_as_in_a_row(asked), {}, Place(ledger), prompts_learn=False)
        if messages[0].role == "system" and not any(messages[0].parts):
            del messages[0]  # as in a row, so that the run's own system prompt applies
        _check_length(messages, asked)
        for kind, tag in placeholder_tags().items():
            place_media(messages, kind, tag, [], ignore_warning)  # it takes the backslash from an escaped tag
    except BadRow as bad:
        raise refusal(bad, "messages") from None
    finally:
        ledger.objects.clear()  # they point back to it, and that cycle would keep the text until a garbage collection

    def content(part: Piece) -> list[Content]:
        return [*uploads.measure(part, urls[part.source])] if isinstance(part, Slot) else [part]

    return [Turn(one.role, tuple(item for part in one.parts for item in content(part))) for one in messages]


def write_prompt(turns: list[Turn], tools: list[dict[str, Any]], family: Family, rows: RowSettings) -> TokenSequence:
    try:
        return next_prompt(with_boxes_in_questions(turns, family, rows), family, read_tools(tools))
    except BadRow as bad:
        raise refusal(bad, "tools" if bad.kind == "invalid_tool" and tools else "messages") from None
    finally:
        family.renderer.forget_texts()


def _place(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


def _check_order(asked: Parameters) -> None:
    for number, message in enumerate(asked.messages):
        if number and message.role in ("system", "developer"):
            raise ApiError("only the first message can be the system prompt.", f"messages[{number}].role")
        if message.role == "user" and not message.content:
            raise ApiError("a user's message needs content.", f"messages[{number}].content")
    if asked.messages[-1].role not in ("user", "tool"):
        raise ApiError("the last message must be a user's or a tool's.", f"messages[{len(asked.messages) - 1}].role")


def _check_length(messages: list[Message], asked: Parameters) -> None:
    """Tokenizing takes long, so a text that could not fit any context is refused before."""
    if sum(len(str(part)) for one in messages for part in one.parts) + len(str(asked.tools)) > limits.CHARACTERS:
        text = f"they are above the limit of {limits.CHARACTERS:,} characters, with the tools."
        raise ApiError(text, "messages", "context_length_exceeded")


def _as_in_a_row(asked: Parameters) -> list[dict[str, Any]]:
    """A medium is named by its place."""
    return [
        {
            "role": message.role,
            "content": [
                {"type": part.type, "value": part.text if part.type == "text" else _place(number, index)}
                for index, part in enumerate(message.content)
            ],
            "reasoning_content": message.reasoning_content,
            "tool_calls": [call.model_dump() for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        for number, message in enumerate(asked.messages)
    ]
