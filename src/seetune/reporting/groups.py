"""The few groups of completions that a run keeps for its report, with their pictures."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.core.files import GROUPS_FILE
from seetune.core.results import Detection
from seetune.reporting.gallery import Outline, outlines_of
from seetune.reporting.step_lines import lines_up_to


@dataclass(frozen=True)
class KeptCompletion:
    """One of a group's different completions, and how often it was drawn."""

    text: str
    count: int
    is_cut: bool
    rewards: dict[str, float | None]
    reward: float | None
    advantage: float


@dataclass(frozen=True)
class KeptGroup:
    """A row as one step saw it, with its different completions, best first."""

    dataset: str
    file: str
    row: int
    media: list[str]
    pictures: list[str]
    prompt: str
    solution: str
    completions: list[KeptCompletion]
    left_out: int
    """The number of different completions that are missing from the middle."""
    picture_size: list[int] | None = None
    """That of the last picture, if the task has boxes."""
    label_boxes: list[Detection] | None = None
    boxes: list[Detection] | None = None
    """Those of the best completion."""

    @property
    def outlines(self) -> list[Outline]:
        has_its_picture = len(self.pictures) == len(self.media) > 0
        return outlines_of(self.picture_size, self.label_boxes, self.boxes) if has_its_picture else []

    @property
    def has_signal(self) -> bool:
        return any(one.advantage for one in self.completions)


def shown_groups(folder: Path, last_step: int) -> dict[int, list[KeptGroup]]:
    """Returns the groups of the first and the last step that were kept, and of the one nearest to their middle."""
    kept: dict[int, list[dict[str, Any]]] = {}
    for fields in map(json.loads, lines_up_to(folder / GROUPS_FILE, last_step)):
        kept.setdefault(fields.pop("step"), []).append(fields)
    if not kept:
        return {}
    first, last = min(kept), max(kept)
    middle = min(kept, key=lambda step: abs(2 * step - first - last))
    return {step: list(map(_group, kept[step])) for step in sorted({first, middle, last})}


def _group(fields: dict[str, Any]) -> KeptGroup:
    completions = [KeptCompletion(**one) for one in fields.pop("completions")]
    return KeptGroup(**fields, completions=completions)
