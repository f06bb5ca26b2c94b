"""What the worker that holds a run's models sends back."""

from collections import Counter
from dataclasses import dataclass, field

from seetune.core.process_id import ProcessId
from seetune.metrics.fields import Field
from seetune.reporting.gallery import CROWDED, Outline


@dataclass(frozen=True)
class Loaded:
    """The models that a worker holds, as of the time `since`."""

    folder: str
    on_gpu: bool
    process: ProcessId
    since: float


@dataclass
class Reply:
    """One model's answer, as far as it has come."""

    text: str = ""
    ending: str | None = None
    """As `Completion.finish_reason`, once it is whole."""
    outlines: list[Outline] | None = None
    """None unless boxes are expected or found."""
    malformed_boxes: int = 0
    fields: list[Field] = field(default_factory=list)

    @property
    def usual_class(self) -> str | None:
        """Among many boxes, the commonest class is named once."""
        classes = Counter(outline.label for outline in self.outlines or ())
        return classes.most_common(1)[0][0] if classes.total() > CROWDED else None


@dataclass
class Replies:
    """Those of the tuned model and perhaps of its base. There are none while the models load."""

    loaded: Loaded
    spares_gpu: bool
    is_ready: bool = False
    by_model: dict[str, Reply] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)
    """JPEG files in base64, decoded as in training."""
    box_scale: tuple[float, float] | None = None
