"""The versions of a row: its one answer, or a preference pair as LLaMA-Factory, TRL, ms-swift or RLHF-V writes it."""

from seetune.config.stages.base import RowKind
from seetune.core.conversation import Warn
from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.layouts import Layout
from seetune.data.formats.message import Message
from seetune.data.formats.tags import refuse_bad_answer
from seetune.data.formats.text_rows import read_text

_REJECTED = ("rejected", "rejected_images", "rejected_videos")


def read_versions(layout: Layout, kind: RowKind, warn: Warn) -> dict[str, list[Message]]:
    """Returns the messages of each version, by the prefix of the columns that may hold its own media."""
    if kind == "question":
        return {"": layout.finished([*layout.questions(), Message("assistant", ["..."])])}
    if kind == "pair":
        chosen, rejected = _both_sides(layout, warn)
        return {"": chosen, "rejected_": rejected}
    if kind == "text":
        return {"": [read_text(layout)]}
    if is_pair(layout.row):
        fix = "give each answer its own row, with label: true or false" if kind == "tagged" else "keep one answer"
        raise BadRow("preference_pair", f"the row is a preference pair; set stage: dpo, or {fix}")
    if kind == "tagged":
        return {"": _with_mark(layout)}
    messages = layout.finished(layout.turns())
    refuse_bad_answer(layout.row)
    return {"": messages}


def is_pair(row: Row) -> bool:
    return any(map(row.has, ("chosen", *_REJECTED)))


def _with_mark(layout: Layout) -> list[Message]:
    """The mark is about the last answer, so the earlier ones are not learned."""
    messages = layout.finished(layout.turns())
    for message in messages[:-1]:
        message.learn = False
    return messages


def _both_sides(layout: Layout, warn: Warn) -> tuple[list[Message], list[Message]]:
    """Returns the chosen and the rejected messages. Earlier answers that both have are not learned."""
    if not any(map(layout.row.has, _REJECTED)):
        raise BadRow(
            "not_a_pair",
            f"stage: dpo needs a rejected answer, and none is among the filled fields {layout.row.listing()}; "
            "add chosen and rejected, name your own under columns, or for answers that are marked as good or bad "
            "set stage: kto",
        )
    chosen, rejected = (layout.finished(_side(layout, side, warn)) for side in ("chosen", "rejected"))
    for one, other in zip(chosen[:-1], rejected[:-1], strict=False):
        if one != other:
            break
        one.learn = other.learn = False
    return chosen, rejected


def _side(layout: Layout, side: str, warn: Warn) -> list[Message]:
    row = layout.row
    if not row.has(side):  # ms-swift's chosen answer is the row's own
        return layout.turns()
    own = layout.answer(row[side], row.place(side))
    if own[0].role != "assistant":
        return own
    turns = layout.turns(answered=False)
    if turns and turns[-1].role == "assistant":
        replaced = turns.pop()
        if side == "chosen" and replaced.parts and replaced != own[0]:
            warn("unused_answer", "the row has an answer beside chosen and rejected, which is not used")
    return turns + own
