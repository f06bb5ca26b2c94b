"""A record in any known layout to a `Conversation`, with its media found and measured."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, get_args

from seetune.config.datasets import CSV_SUFFIXES, DatasetSpec, file_type
from seetune.config.schema import RowSettings
from seetune.config.stages.base import RowKind, StageSettings
from seetune.core.conversation import BoxFrame, Content, Conversation, MediaKind, Origin, Turn, Warn
from seetune.core.errors import BadRow
from seetune.core.files import CORRECTIONS_FILE, REPLACES
from seetune.data.formats import tools
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import Fields, Ledger
from seetune.data.formats.layouts import Layout, is_question
from seetune.data.formats.listed_media import place_all_media
from seetune.data.formats.media_options import media_options
from seetune.data.formats.message import Message, Piece, Slot
from seetune.data.formats.objects import place_objects
from seetune.data.formats.prompt_rows import read_prompt
from seetune.data.formats.tags import is_good
from seetune.data.formats.unread import account_for_unread
from seetune.data.formats.versions import is_pair, read_versions
from seetune.data.media.finder import MediaFinder
from seetune.data.media.visuals import Measurer
from seetune.data.written_rows import written_row

MAX_CHARACTERS = 4_000_000
MAX_MEDIA = 10_000
_PLAIN, _SUPERVISED = RowSettings(), StageSettings()


def to_conversation(
    record: Any,
    origin: Origin,
    spec: DatasetSpec,
    finder: MediaFinder,
    warn: Warn,
    row_kind: RowKind = "answer",
    settings: RowSettings = _PLAIN,
    split_field: str | None = None,
    ledger: Ledger | None = None,
    stage: StageSettings = _SUPERVISED,
) -> Conversation:
    """Reads a record. The `ledger` learns what became of each field."""
    row = Row(record, spec, ledger or Ledger())
    layout = Layout(row, settings, _is_table(origin.file))
    group, frame, replaces = _group(row, split_field), _box_frame(row), _replaced(row)
    if origin.file.endswith(CORRECTIONS_FILE):  # `correct` knows its rows by these
        for name in filter(row.is_free, ("id", "corrects")):
            row.take(name, "corrected rows")
    asked = read_prompt(layout, stage.question_format) if row_kind == "prompt" else None
    good = is_good(row) if row_kind == "tagged" and not is_pair(row) else None
    versions = {"": asked.messages} if asked else read_versions(layout, row_kind, warn)
    measurer = Measurer(finder)
    conversations = []

    def warn_of_media(kind: str, message: str) -> None:
        # The key prompt is seldom typed with its tag, and TRL's prompts never have one.
        if not (kind == "placeholder_added" and (layout.asks_prompt or asked)):
            warn(kind, message)

    for media_prefix, messages in versions.items():
        offered = () if row_kind == "text" else tools.read_tools(row["tools"])
        _check_order(messages)
        _check_text(messages, offered)
        place_all_media(row, messages, media_prefix, measurer.count_pages, warn_of_media)
        turns = _measured(row, messages, measurer)
        if row_kind != "text" or row.ledger.media:  # a text without a picture has no boxes
            turns = place_objects(turns, row)
        read = Conversation(origin, tuple(turns), offered, messages[-1].accepted, group, good=good, box_frame=frame)
        conversations.append(replace(read, replaces=replaces) if replaces else read)
    account_for_unread(row, versions[""], layout.in_table, warn, stage.reads_columns)
    if layout.lacks_question:
        if not any(isinstance(part, Slot) for one in versions[""] for part in one.parts):
            lack = "the row has an answer but no question"
            fix = "; add prompt or messages, or name your own under columns, as in {prompt: ...}" if asked else ""
            raise BadRow("empty_question", f"{'no prompt is' if asked else lack} among {row.listing()}{fix}")
        warn("no_question", "the row shows its media and asks nothing; fill in its question, or set the key prompt")
    own, *variants = conversations
    if asked:
        turns = [*own.turns[:-1], replace(own.turns[-1], given=asked.prefill)]
        return replace(
            own,
            turns=tuple(turns),
            written=written_row(row, asked, finder, layout.holds_messages("prompt") and not stage.question_format),
        )
    return replace(own, variants=tuple(variants)) if variants else own


def asks(record: Any, origin: Origin, spec: DatasetSpec) -> bool:
    """Whether the record has a question of its own. Its media are not looked at."""
    return any(map(is_question, Layout(Row(record, spec, Ledger()), _PLAIN, _is_table(origin.file)).questions()))


@lru_cache(maxsize=16)
def _is_table(file: str) -> bool:
    return file_type(file)[0] in (*CSV_SUFFIXES, ".xlsx")


def _group(row: Row, field: str | None) -> str | None:
    values = [row.take(path, "split_by") for path in row.locate(field)] if field else []
    if not values:
        return None
    # People type one patient as P01 and p01, or as 7 and 007. Joining too many rows is safe, and too few is not.
    return ",".join(str(value).strip().casefold().lstrip("0") for value in values)


def _box_frame(row: Row) -> Any:
    """Only a word is meant as one. In other people's rows, the field may have the number of a video's frame."""
    if not row.is_free("box_frame") or not str(row.peek("box_frame")).strip().isalpha():
        return None
    frame, known = str(row.take("box_frame", "box_frame")).strip().casefold(), get_args(BoxFrame)
    if frame not in known:
        fix = f"use {', '.join(known)}, or list the field in ignore_columns"
        raise BadRow("box_frame", f"has the box_frame {frame!r:.40}; {fix}", of_row=True)
    return frame


def _replaced(row: Row) -> tuple[int, ...]:
    if not row.is_free(REPLACES):
        return ()
    hashes = row.take(REPLACES, "corrected rows")
    if not (isinstance(hashes, list) and all(re.fullmatch("[0-9a-f]{1,16}", str(one)) for one in hashes)):
        raise BadRow("invalid_row", f"'{REPLACES}' is not as `seetune correct` writes it; remove the field")
    return tuple(int(str(one), 16) for one in hashes)


def _measured(row: Row, messages: list[Message], measurer: Measurer) -> list[Turn]:
    slots = [part for message in messages for part in message.parts if isinstance(part, Slot)]
    if sum(len(slot.source) if isinstance(slot.source, list) else 1 for slot in slots) > MAX_MEDIA:
        raise BadRow("limit", f"is above the limit of {MAX_MEDIA:,} media files; split it", of_row=True)
    for slot in slots:
        row.ledger.media += slot.source if isinstance(slot.source, list) else [slot.source]
    options = _row_options(row, {slot.kind for slot in slots})

    def content(part: Piece) -> list[Content]:
        if not isinstance(part, Slot):
            return [part]
        own = options[part.kind]
        return [*measurer.measure(replace(part, options=own | part.options) if own else part)]

    return [Turn(one.role, tuple(item for part in one.parts for item in content(part)), one.learn) for one in messages]


def _row_options(row: Row, kinds: set[MediaKind]) -> dict[MediaKind, dict[str, float]]:
    """ms-swift keeps a row's media settings under `chat_template_kwargs`."""
    holders = [row.fields] if row.fields.unread else []
    if name := row.fields.find("chat_template_kwargs"):
        holders.append(Fields(row.fields.take(name), name, row.fields.place(name), strict=True))
    return {kind: {n: v for one in holders for n, v in media_options(one.take, kind).items()} for kind in kinds}


def _check_text(messages: list[Message], offered: tuple[str, ...]) -> None:
    texts = [*offered, *(str(part) for message in messages for part in message.parts if not isinstance(part, Slot))]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise BadRow("limit", f"is above the limit of {MAX_CHARACTERS:,} characters; split it", of_row=True)


def _check_order(messages: list[Message]) -> None:
    roles = [message.role for message in messages]
    if "system" in roles[1:]:
        raise BadRow("turn_order", "a system message stands after the first turn; move it to the start")
    if roles[-1:] != ["assistant"]:
        raise BadRow("turn_order", "the last turn is not the assistant's; add the answer or remove that turn")
    if any(message.role == "assistant" and not any(message.parts) for message in messages):
        raise BadRow("empty_answer", "an answer is missing or empty; fill it in or remove the turn")
