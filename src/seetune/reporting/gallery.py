"""The rows that a report shows, each with what its task needs: boxes to draw, or fields to compare."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from seetune.core.cache import cache_place
from seetune.core.results import Answer, Detection
from seetune.metrics.attempts import attempt_of
from seetune.metrics.fields import Field, compared, parsed
from seetune.reporting.evaluations import Evaluation
from seetune.reporting.places import path_in, place_of

MOST_ROWS = 50
MOST_OF_THE_BEST = 6
MOST_BOXES = 300
CROWDED = 8
"""With more boxes on the average picture, the pictures are larger and their most frequent class is not written."""
SMALL_SIDE = 200


class Outline(NamedTuple):
    """A box in percent of its picture."""

    kind: str
    """`true`, `ignored` or `found`."""
    label: str
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class ShownAnswers:
    """One row, with the answers of the tuned model and perhaps of its base."""

    tuned: Answer
    base: Answer | None
    pictures: list[str]
    trained_on: bool
    kind: str
    """The task's."""
    data_sets: list[str]
    content: str | None = None
    """The row's hash, which an earlier release did not store."""

    @cached_property
    def outlines(self) -> list[Outline]:
        return self.outlines_in(self.tuned)

    @cached_property
    def fields(self) -> list[Field]:
        return self.fields_in(self.tuned)

    def outlines_in(self, answer: Answer) -> list[Outline]:
        # The boxes are on the row's last picture, which is kept only if there are few.
        has_its_picture = len(self.pictures) == len(answer.media) > 0
        return outlines_of(answer.picture_size, answer.label_boxes, answer.boxes) if has_its_picture else []

    def fields_in(self, answer: Answer) -> list[Field]:
        attempt = attempt_of(answer)
        if self.kind != "json" or parsed(attempt.text) is None:
            return []
        by_label = (compared(attempt.text, label) for label in attempt.right)
        return min(by_label, key=lambda some: sum(not field.right for field in some))

    @property
    def names(self) -> list[str]:
        """Of its files. A picture that was inside the data has only a copy in the cache, whose name says nothing."""
        files = (file for file in self.tuned.media if not Path(file).is_relative_to(cache_place("")))
        return [path_in(file, self.data_sets) for file in files]

    @property
    def place(self) -> str:
        """Where the row is in its data set. It is empty if `names` says that already."""
        place = place_of(self.tuned.file, self.tuned.row, self.data_sets, self.tuned.media)
        return "" if place in self.names else place


@dataclass(frozen=True)
class Gallery:
    """The best and the worst rows of one evaluation."""

    kind: str
    metric: str
    """The one that is shown as a row's score."""
    worst: list[ShownAnswers]
    best: Sequence[ShownAnswers] = ()
    left_out: int = 0

    @cached_property
    def prompt(self) -> str | None:
        """The prompt of all rows, if they are several and have the same."""
        prompts = [row.tuned.prompt for row in (*self.best, *self.worst)]
        return prompts[0] if len(prompts) > 1 and len(set(prompts)) == 1 else None

    @cached_property
    def outlines(self) -> list[Outline]:
        return [outline for row in (*self.best, *self.worst) for outline in row.outlines]

    @property
    def is_crowded(self) -> bool:
        return len(self.outlines) > CROWDED * (len(self.best) + len(self.worst))

    @cached_property
    def usual_class(self) -> str | None:
        """The class that the legend names once, in place of each of its boxes."""
        boxes = Counter(outline.label for outline in self.outlines)
        return boxes.most_common(1)[0][0] if len(boxes) == 1 or self.is_crowded else None

    @cached_property
    def has_small_pictures(self) -> bool:
        files = (io.BytesIO(base64.b64decode(one)) for row in (*self.best, *self.worst) for one in row.pictures)
        return all(max(Image.open(file).size) < SMALL_SIDE for file in files)

    @property
    def css_classes(self) -> str:
        return " ".join(["gallery", self.kind, *["small"] * self.has_small_pictures, *["crowded"] * self.is_crowded])

    def is_right(self, answer: Answer) -> bool:
        return has_full_marks(answer.scores, self.metric)


def has_full_marks(scores: Mapping[str, float], metric: str) -> bool:
    if metric == "reward":  # no value of it means right
        return bool(scores.get("exact_match")) or scores.get("rewards/accuracy/mean") == 1
    return bool(scores.get("exact_match")) or scores.get(metric) == (100 if metric == "rouge-l" else 1)


def shown_places(scores: Sequence[Mapping[str, float]]) -> tuple[range, range]:
    """Returns the places of the best and of the worst rows that are shown, among rows that are sorted worst first.

    A row that no reward applies to stands last. It is neither, unless all are like that.
    """
    rows = sum("reward" in own for own in scores) or len(scores)
    best = min(MOST_OF_THE_BEST, rows // 4)
    return range(rows - 1, rows - 1 - best, -1), range(min(rows, MOST_ROWS) - best)


def kind_and_metric(evaluation: Evaluation) -> tuple[str, str]:
    """Returns the task's kind and its main metric. An earlier release stored neither."""
    if "task" in evaluation:
        return evaluation["task"]["kind"], evaluation["main_metric"]
    return "text", "box_iou" if "box_iou" in evaluation["metrics"]["tuned"] else "rouge-l"


def data_sets_of(evaluation: Evaluation) -> list[str]:
    keys = evaluation.get("row_settings", {})
    return keys.get("eval_dataset") or keys.get("dataset") or []


def gallery_of(evaluation: Evaluation) -> Gallery:
    rows, data_sets = evaluation["rows"], data_sets_of(evaluation)
    kind, metric = kind_and_metric(evaluation)
    if "task" in evaluation:
        best, worst = shown_places([row["tuned"]["scores"] for row in rows])
    else:  # an earlier release kept the pictures of the worst rows alone
        best, worst = range(0), range(min(len(rows), MOST_ROWS))
    return Gallery(
        kind,
        metric,
        best=[shown_row(rows[place], kind, data_sets) for place in best],
        worst=[shown_row(rows[place], kind, data_sets) for place in worst],
        left_out=len(rows) - len(best) - len(worst),
    )


def shown_row(row: dict[str, Any], kind: str, data_sets: list[str]) -> ShownAnswers:
    tuned, base = Answer(**row["tuned"]), Answer(**row["base"]) if "base" in row else None
    trained_on, data_sets = bool(row.get("trained_on")), [tuned.dataset, *data_sets]
    return ShownAnswers(tuned, base, row["pictures"], trained_on, kind, data_sets, row.get("content"))


def outlines_of(size: list[int] | None, true: list[Detection] | None, found: list[Detection] | None) -> list[Outline]:
    if not size:
        return []

    def outline(kind: str, box: Detection) -> Outline:
        corners = (round(100 * value / size[number % 2], 2) for number, value in enumerate(box["bbox"]))
        return Outline(kind, box["label"], *corners)

    labelled = [outline("ignored" if "ignored" in box else "true", box) for box in (true or [])[:MOST_BOXES]]
    return labelled + [outline("found", box) for box in (found or [])[:MOST_BOXES]]
