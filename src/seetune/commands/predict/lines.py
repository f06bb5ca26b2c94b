"""One line of the file that `predict` writes."""

import json
import math
from contextlib import suppress
from typing import Any

from seetune.commands.predict.inputs import Input
from seetune.core.errors import BadRow
from seetune.core.example import TokenSequence
from seetune.core.files import encoded
from seetune.core.task import TaskKind
from seetune.data.detections import detections_in
from seetune.data.formats.message import as_json
from seetune.data.sources.json_values import parse_json
from seetune.families.base import Family
from seetune.inference.constraints import DEAD_END
from seetune.inference.generation import Completion
from seetune.inference.scoring import confidence_of
from seetune.inference.tasks import last_picture
from seetune.metrics.fields import parsed

OUR_FIELDS = ("predict", "confidence", "boxes", "json", "cut_off", "error", "stamp")
_LINE_ENDS = {sign: f"\\u{sign:04x}" for sign in (0x85, 0x2028, 0x2029)}
"""JSON allows them in a string, but Python's `splitlines` and some editors end a line there."""


def failure(message: str) -> dict[str, Any]:
    return {"predict": None, "confidence": None, "error": message}


def placed(error: str, one: Input) -> str:
    """Returns the error as its line has it. A file's line already names the file."""
    return error if one.is_file else f"{one.origin}: {error}"


def answered(
    prompt: TokenSequence, completion: Completion, family: Family, kind: TaskKind | None, has_schema: bool
) -> dict[str, Any]:
    """Returns our fields. If the `kind` of the answers is not known, an answer gets the boxes and JSON that it has."""
    confidence = confidence_of(completion)
    if confidence is None or math.isnan(confidence):
        return failure("the model's scores are NaN; in float16, set bf16, and otherwise use an earlier checkpoint")
    fields: dict[str, Any] = {"predict": completion.text, "confidence": confidence}
    said, picture = family.renderer.without_thought(completion.text), last_picture(prompt)
    if kind in ("boxes", None):
        spans = family.renderer.token_spans(completion.token_ids, completion.log_probs or (), said)
        boxes = detections_in(said, picture, family.vision, spans) if picture else []
        fields |= {"boxes": boxes} if boxes or kind else {}
    if has_schema:
        fields["json"] = None
        with suppress(ValueError, BadRow):
            fields["json"] = parse_json(said)
    elif kind == "json" or (kind is None and parsed(said) is not None):
        fields["json"] = parsed(said)
    if completion.finish_reason == "length":
        fields["cut_off"] = True
    elif completion.finish_reason == "schema":
        fields["error"] = f"the answer {DEAD_END}"
    return fields


def line_of(own: dict[str, Any], ours: dict[str, Any]) -> bytes:
    """Writes the input's own fields and then ours. One that has a name of ours gets `input_` before it."""
    fields = {}
    for name, value in own.items():
        free = name
        while free in OUR_FIELDS or (free != name and free in own):
            free = f"input_{free}"
        fields[free] = value
    return encoded(_written(fields | ours).translate(_LINE_ENDS) + "\n")


def _written(value: Any) -> str:
    """Numbers stay as their file wrote them. The bytes of an embedded picture become null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_written(str(name))}: {_written(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_written, value)) + "]"
    try:
        return as_json(None if isinstance(value, bytes) else value)
    except BadRow:  # such as the name of a file that is not UTF-8
        return json.dumps(str(value))
