"""How models write a box, and a list of objects."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from seetune.core.written_objects import for_a_line


@dataclass(frozen=True)
class BoxFormat:
    """The default is seetune's own: a list in thousandths with x first, and a line for each object."""

    scale: int = 1000
    largest: float = inf
    decimals: int | None = None
    y_first: bool = False
    number: str = "{}"
    point: str = "{}"
    separator: str = ", "
    box: str = "[{}]"
    label: str = "{}"
    documented: bool = True
    """Whether the scale is known to be the model's own, and is not just a convention."""

    listing: Literal["lines", "by object", "by class", "json"] = "lines"
    entry: str = "{label} {box}"
    """One object of a list, or one class with all of its boxes."""
    between_entries: str = "\n"
    between_boxes: str = ""
    """Between the numbers of two boxes of one class."""

    def write(self, corners: Sequence[float]) -> str:
        return self.box.format(self._numbers(corners))

    def write_list(self, objects: Sequence[tuple[str, Sequence[float]]]) -> str:
        """Takes each object's class and corners."""
        if self.listing == "json":
            entries = (
                self.entry.format(label=json.dumps(label, ensure_ascii=False), box=self._numbers(corners))
                for label, corners in objects
            )
            return f"[{', '.join(entries)}]"
        boxes = [(label, self._numbers(corners)) for label, corners in objects]
        if self.listing == "lines":
            boxes = [(for_a_line(label), numbers) for label, numbers in boxes]
        elif self.listing == "by class":
            of_class = defaultdict(list)
            for label, numbers in boxes:
                of_class[label].append(numbers)
            boxes = [(label, self.between_boxes.join(some)) for label, some in of_class.items()]
        entries = (self.entry.format(label=self.label.format(label), box=self.box.format(box)) for label, box in boxes)
        return self.between_entries.join(entries) or "none"

    def ordered(self, corners: Sequence[float]) -> list[float]:
        """Turns x first into the order in which the model writes, and back."""
        return [corners[place ^ self.y_first] for place in range(len(corners))]

    def with_area(self, corners: Sequence[float], scale: tuple[float, float]) -> list[float]:
        """Rounds a box, and keeps its corners a step apart, since a box without area could not be read back."""
        step = 10 ** -(self.decimals or 0)
        ends = [min(side, self.largest) - step for side in scale]
        left, top = (min(round(value, self.decimals), end) for value, end in zip(corners, ends, strict=False))
        return [left, top, max(corners[2], left + step), max(corners[3], top + step)]

    def _numbers(self, corners: Sequence[float]) -> str:
        numbers = [self.number.format(min(round(one, self.decimals), self.largest)) for one in self.ordered(corners)]
        points = (self.separator.join(numbers[start : start + 2]) for start in range(0, len(numbers), 2))
        return self.separator.join(map(self.point.format, points))


QWEN_VL = BoxFormat(
    largest=999,
    point="({})",
    separator=",",
    box="<box>{}</box>",
    label="<ref>{}</ref>",
    listing="by class",
    entry="{label}{box}",
    between_boxes="</box><box>",
)
QWEN_TOKENS = replace(
    QWEN_VL,
    largest=inf,
    box="<|box_start|>{}<|box_end|>",
    label="<|object_ref_start|>{}<|object_ref_end|>",
    between_boxes="<|box_end|><|box_start|>",
)
QWEN_JSON = BoxFormat(listing="json", entry='{{"bbox_2d": [{box}], "label": {label}}}')
LIKE_QWEN = replace(QWEN_JSON, documented=False)
KIMI_VL = replace(QWEN_JSON, scale=1, decimals=3)
GEMMA_4 = BoxFormat(y_first=True, listing="json", entry='{{"box_2d": [{box}], "label": {label}}}')
PALIGEMMA = BoxFormat(
    scale=1024,
    largest=1023,
    y_first=True,
    number="<loc{:04}>",
    separator="",
    box="{}",
    listing="by object",
    entry="{box} {label}",
    between_entries=" ; ",
)
GLM = BoxFormat(
    separator=",",
    box="<|begin_of_box|>[[{}]]<|end_of_box|>",
    listing="json",
    entry='{{"label": {label}, "bbox_2d": [{box}]}}',
)
INTERNVL = BoxFormat(
    box="<box>[[{}]]</box>", label="<ref>{}</ref>", listing="by class", entry="{label}{box}", between_boxes="], ["
)
