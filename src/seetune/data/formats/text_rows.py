"""A text for pre-training, as LLaMA-Factory, ms-swift or a plain corpus has it."""

from seetune.core.errors import BadRow, LeftOut
from seetune.data.formats.columns import Row
from seetune.data.formats.layouts import Layout
from seetune.data.formats.message import Message, as_list, as_text

TEXT_FIELDS = ("text", "content")
_AS_SFT = "set stage: sft, with train_on_prompt: true to learn its questions too"


def read_text(layout: Layout) -> Message:
    """Returns the text as one answer. A row with turns is refused, since a part of it would not be learned."""
    row = layout.row
    if "prompt" in row.mapped:
        text = _joined(row, ["prompt", *["query"] * ("query" in row.mapped or row.spec.registered)])
    elif row.has("messages"):
        return _only_message(layout.read(as_list(row["messages"], "messages"), row.place("messages")))
    elif name := next(filter(row.is_free, TEXT_FIELDS), None):
        text = as_text(row.take(name, "prompt"))
    elif row.fields.declares(*TEXT_FIELDS):
        text = ""
    elif row.has("prompt") or row.has("query"):
        if row.has("response") or row.has("chosen"):
            raise BadRow("not_a_text", f"stage: pt learns plain texts, and the row has a question; {_AS_SFT}")
        text = _joined(row, ["prompt", "query"])
    elif row.has("response"):  # ms-swift's older form
        text = _joined(row, ["response"])
    else:
        raise BadRow(
            "unknown_format",
            f"no text is among the filled fields {row.listing()}; use text, or name your own under columns, as in "
            "{prompt: ...}",
        )
    return _filled(Message("assistant", [text]))


def _joined(row: Row, columns: list[str]) -> str:
    return "\n".join(as_text(row.take(path, column)) for column in columns for path in row.paths(column))


def _only_message(messages: list[Message]) -> Message:
    if len(messages) != 1:
        raise BadRow("not_a_text", f"stage: pt learns plain texts, and the row has {len(messages)} turns; {_AS_SFT}")
    return _filled(Message("assistant", messages[0].parts, messages[0].learn))


def _filled(message: Message) -> Message:
    if all(isinstance(part, str) and not part.strip() for part in message.parts):
        raise LeftOut("empty_text", "the text is empty")
    return message
