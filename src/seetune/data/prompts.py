"""A row that is read as a prompt to an `Example`, which leaves room for the completion that is sampled."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from seetune.config.schema import RowSettings
from seetune.core.conversation import Conversation, Warn, Written
from seetune.core.errors import BadRow, ConfigError, LeftOut
from seetune.core.example import Example, Passage
from seetune.core.findings import counted
from seetune.data import encoding
from seetune.data.encoding import Rendering
from seetune.data.formats.objects import TAGS
from seetune.data.formats.prompt_rows import AS_LABEL
from seetune.families.base import Family

_UNCUT = RowSettings(cutoff_len=2**31, mask_history=True)


def require_room(family: Family, settings: RowSettings, room: int) -> None:
    if room >= (limit := encoding.limit_of(family, settings)):
        raise ConfigError(
            f"max_completion_length: {room:,} leaves no room for a prompt, since the model's context has {limit:,} "
            "tokens. Lower it."
        )


def needed_length(renderings: Sequence[Rendering], room: int) -> int:
    """Returns the tokens of the longest version. With `room` for a completion, that takes the last answer's place."""
    return max(encoding.length_of(*one) + (room - len(one[1][-1].answer.ids) if room else 0) for one in renderings)


def encode_row(
    versions: Sequence[Conversation],
    renderings: Sequence[Rendering],
    family: Family,
    settings: RowSettings,
    room: int,
    warn: Warn,
) -> Example:
    """Encodes a row of any kind. `room` is the most tokens of a completion.

    A prompt's sequence ends with as much of its solution as a completion may have, and that alone is marked as
    learned. It stands in for a completion where a batch is only tried.
    """
    row, written = versions[0], versions[0].written
    if written is None:
        return encoding.encode_versions(versions, renderings, family, settings, warn)
    opening, (*earlier, last) = _fitted(row, renderings[0], family, settings, room, warn)
    label = [] if written.solution is None else last.answer.ids
    stand_in = Passage(label[: room or None] if label and not last.answer.media else [family.stop_id])
    rendering = opening, [*earlier, replace(last, answer=stand_in, learn=True)]
    example = encoding.encode(row, rendering, family, _UNCUT, warn)
    solution, fields = _solution(row, written, label, family), written.fields
    if isinstance(written.solution, str) and any(tag in written.solution for tag in TAGS):  # it says nothing unfilled
        fields = {name: solution if value == written.solution else value for name, value in fields.items()}
    return replace(example, label=np.array(label, np.int32), written=replace(written, fields=fields, solution=solution))


def _solution(row: Conversation, written: Written, label: list[int], family: Family) -> Any:
    """Boxes are as the model writes them, so that a completion can be compared with them."""
    has_boxes = not all(isinstance(item, str) for item in row.turns[-1].content)
    if not label or not (has_boxes or written.solution == AS_LABEL):
        return written.solution
    text = family.renderer.without_thought(family.renderer.text_of([one for one in label if one != family.stop_id]))
    if isinstance(written.solution, list | dict) and not row.accepted:
        with suppress(ValueError):
            return json.loads(text)
    return text


def _fitted(
    row: Conversation, rendering: Rendering, family: Family, settings: RowSettings, room: int, warn: Warn
) -> Rendering:
    """Only whole exchanges are cut, from the start, and none that has media, since later questions are about these."""
    limit, length = encoding.limit_of(family, settings), needed_length([rendering], room)
    if length <= limit:
        return rendering
    name = "cutoff_len" if settings.cutoff_len else "the model's context"
    excess = f"the prompt has {length - room:,} tokens, a completion up to {room:,}, and {name} is {limit:,}"
    fix = f"{'raise cutoff_len' if settings.cutoff_len else 'lower image_max_pixels'}, or lower max_completion_length"
    action = settings.on_overlong or ("trim" if settings.cutoff_len else "skip")
    if action in ("stop", "skip"):
        raise (BadRow if action == "stop" else LeftOut)("overlong", f"{excess}; {fix}")
    if action == "shrink" and (shrunk := encoding.shrink(row, family, lambda one: needed_length([one], room) <= limit)):
        warn("shrunk", f"{excess}, so its media were scaled down")
        return shrunk
    opening, exchanges = rendering
    for dropped, exchange in enumerate(exchanges[:-1], start=1):
        if exchange.prompt.media or exchange.answer.media:
            break
        length -= len(exchange)
        if length <= limit:
            warn("trimmed_turns", f"{excess}, so it lost {counted(dropped, 'exchange')} at its start")
            return opening, exchanges[dropped:]
    raise LeftOut("overlong", f"{excess}, and no cut spares its question and media; {fix}, or set on_overlong: shrink")
