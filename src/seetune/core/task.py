"""What a set of rows asks of a model. It decides the metrics, the controls and what the report shows."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from seetune.core.results import Detection

TaskKind = Literal["text", "classes", "boxes", "json"]


class ConstantAnswer(BaseModel):
    """The one answer that scores best if it is given to every row."""

    model_config = ConfigDict(frozen=True)

    text: str
    boxes: list[dict[str, Any]] = []
    """Each with its `label`, and its `bbox` in fractions of the picture."""

    def boxes_on(self, size: list[int]) -> list[Detection]:
        return [
            Detection(label=box["label"], bbox=[value * size[n % 2] for n, value in enumerate(box["bbox"])])
            for box in self.boxes
        ]


class ClassList(BaseModel):
    """The classes that a set of labelled pictures is asked for."""

    model_config = ConfigDict(frozen=True)

    for_boxes: bool
    names: tuple[str, ...]
    """Sorted."""


class Task(BaseModel):
    """The kind of the answers, and what the rows have in common."""

    model_config = ConfigDict(frozen=True)

    kind: TaskKind = "text"
    classes: tuple[str, ...] = ()
    """The answers, if the kind is `classes`."""
    lists_objects: bool = False
    """Whether the answers are object lists, and so have the family's own format."""
    short_answers: bool = False
    """Whether most answers are a few words, as in visual question answering."""
    question: str | None = None
    """The question that nearly all rows ask, with `<image>` or `<video>` where its media go."""
    system: str | None = None
    """The system prompt that nearly all rows bring themselves."""
    class_lists: tuple[ClassList, ...] = ()
    """Those of the labelled sets in training, with which other sets are asked the same."""
    constant: ConstantAnswer | None = None
    """It is a row's label, so an export leaves it out."""
