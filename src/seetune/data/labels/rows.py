"""A labelled picture as an ordinary row, with the question of its task."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from seetune.core.errors import BadRow, LeftOut
from seetune.data.formats.columns import FIELDS
from seetune.data.formats.objects import TAGS
from seetune.data.formats.placeholders import placeholder_tags
from seetune.data.labels.boxes import as_objects, frame_of
from seetune.data.labels.labelled import Labelled, Shape
from seetune.data.media.finder import OUTSIDE, File, MediaFinder
from seetune.data.media.images import read_header, read_orientation

LONGEST_LIST = 300
"""A longer list of classes, in characters, would make up most of each row's text."""
_TAKEN_COLUMNS = ("messages", "exchanges", "prompt", "query", "response", "images")
_TAKEN = {name for column in _TAKEN_COLUMNS for name in FIELDS[column]} - {"question"}


@dataclass(frozen=True)
class Asking:
    """What all rows of a set are asked for."""

    for_boxes: bool
    classes: tuple[str, ...]
    """Sorted. Labels of other classes are dropped."""
    prompt: str | None

    def question(self, has_class: bool = True, has_fields: bool = False) -> str:
        """Returns the default question, which the key `prompt` replaces."""
        listed = escaped_tags(", ".join(self.classes))
        is_short = len(listed) <= LONGEST_LIST
        if self.for_boxes:
            return f"Locate every object of these classes: {listed}." if is_short else "Locate and name every object."
        if has_class:
            return f"Which class is this? Answer with {f'one of: {listed}' if is_short else 'its name'}."
        return "Give this picture's fields as JSON." if has_fields else "Describe this picture."


@dataclass(frozen=True)
class LabelledRow:
    """A record that becomes a row once its picture is found, which the index's workers do in parallel."""

    labelled: Labelled
    asking: Asking

    def as_row(self, finder: MediaFinder) -> dict[str, Any]:
        answer = self._answer()
        row, file = self.without_answer(finder)
        for kind, message in self.labelled.warnings:
            finder.warn(kind, message)
        if self.asking.for_boxes:
            source = row["image"]
            name = PurePath(file.name).name if isinstance(source, str) and len(source) < 4096 else "the picture"
            answer["objects"] = self._objects(file, name, finder)
        return row | answer

    def without_answer(self, finder: MediaFinder) -> tuple[dict[str, Any], File]:
        """Returns the row's picture and question, which it has even if it is not labelled, and the picture's file."""
        labelled, asking = self.labelled, self.asking
        source, file = self._picture(finder)
        row = {"image": source}
        # A field such as `output` in a task's data would be taken for the answer, and `query` would join the question.
        fields = {f"own_{key}" if key.strip().casefold() in _TAKEN else key: v for key, v in labelled.fields.items()}
        tag = placeholder_tags()["image"]
        own = fields.pop("question", None)
        default = asking.question(bool(labelled.classes), isinstance(labelled.answer, dict))
        # The key prompt is added later, as it is to any row that asks nothing.
        question = escaped_tags(own) if isinstance(own, str) and own.strip() else "" if asking.prompt else default
        if question or tag not in (asking.prompt or ""):
            row["question"] = tag + question
        return fields | row, file

    def _answer(self) -> dict[str, Any]:
        labelled, asking = self.labelled, self.asking
        place = labelled.places[0]
        name = PurePath(place).name[:200] if isinstance(place, str) and ":" not in place[:6] else "the picture"
        if asking.for_boxes:
            if labelled.shapes is None:
                raise LeftOut("unlabelled", f"{name} has not been labelled, and is left out")
            if labelled.classes or labelled.answer:
                labelled.warnings.append(
                    ("unused_label", f"only the boxes of {name} are learned, not its other labels")
                )
            return {"answer": "<object-list>"}
        if kept := sorted({*labelled.classes} & {*asking.classes}):
            return {"answer": escaped_tags(", ".join(kept))}
        if labelled.classes:
            raise LeftOut("other_class", f"{name} is left out, since {labelled.classes[0]:.100} is not asked for")
        if not labelled.answer:
            raise LeftOut("unlabelled", f"{name} has not been labelled, and is left out")
        return {"answer": escaped_tags(labelled.answer)}

    def _picture(self, finder: MediaFinder) -> tuple[str | bytes, File]:
        missing = None
        for place in self.labelled.places:
            try:
                return place, finder.find(place, read_header)
            except BadRow as bad:
                if bad.kind not in ("missing_media", OUTSIDE):
                    raise
                missing = bad  # the last place is the plain name, whose message lists the usual folders
        raise missing or BadRow("missing_media", "the labels name no picture; add its name")

    def _objects(self, file: File, name: str, finder: MediaFinder) -> dict[str, Any]:
        labelled, kept = self.labelled, set(self.asking.classes)
        shapes: list[Shape] = [shape for shape in labelled.shapes or () if shape.name in kept]
        page, *further = finder.read(read_header, file).pages
        if further:
            raise BadRow("invalid_box", f"{name} has several pages, and its boxes name none; save the labelled page")
        frame = (1.0, 1.0)
        if shapes:
            drawn_on = frame_of(labelled.size, page, finder.read(read_orientation, file), name, finder.warn)
            frame = frame if labelled.in_fractions else drawn_on
        return as_objects(shapes, frame, page, name, finder.warn)


def escaped_tags(value: Any) -> Any:
    """A label that spells a tag stays text."""
    if isinstance(value, list):
        return list(map(escaped_tags, value))
    for tag in (*TAGS, *placeholder_tags().values()) if isinstance(value, str) else ():
        value = value.replace(tag, f"\\{tag}")
    return value
