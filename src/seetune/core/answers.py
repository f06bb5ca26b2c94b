"""What a model said to a held-out row."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Answer:
    """A generated answer to one evaluation row, with the row's label and the scores."""

    dataset: str
    file: str
    row: int
    prompt: str
    label: str
    """The row's own last answer."""
    predict: str
    scores: dict[str, float]
    """Thoughts are left out of them. `stop_rate` is 0 if the answer was cut off."""
    accepted: list[str] = field(default_factory=list)
    """The row's further right answers. Each score is the best against the label or one of these."""
