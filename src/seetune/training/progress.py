"""The counters of a run. Their names are stored in every checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from seetune.core.lineage import Start


@dataclass
class Progress:
    """How far a run has come. With the weights and the optimizer's state, it is all that a resume needs."""

    run_id: str
    line: list[Start] = field(default_factory=list)
    """The starts of `train` that led to these weights."""
    step: int = 0
    updates: int = 0
    """The optimizer's updates. A step that is skipped has none."""
    further_updates: int = 0
    """Those of them that were not the first of their step."""
    idle_steps: int = 0
    """The steps that had nothing to learn from, and so made no update."""
    steps_without_signal: int = 0
    without_signal_in_a_row: int = 0
    of_stage: dict[str, float] = field(default_factory=dict)
    """What the stage's measures remember of earlier steps. No update depends on it."""
    skipped_in_a_row: int = 0
    safe_kernel: bool = False
    loss_scale: float = 2.0**16
    """Used in float16 only."""
    steps_at_scale: int = 0
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    unlogged: list[float] = field(default_factory=list)
    """The losses since the last log line."""
    unlogged_measures: list[dict[str, float]] = field(default_factory=list)
    broken_rows: list[str] = field(default_factory=list)
    """Rows whose media failed to decode during the run."""
    training_limit: int | None = None
    evaluation_limit: int | None = None
    """Rows with more tokens were beyond the memory. A resume leaves out the same ones, on any machine."""
    best_metric: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    best_by: str = ""
    """The metric and the direction by which the best was chosen."""
    measured_with: str = ""
    """The digest of the rows and settings of the history's evaluations, less those marked `outdated`."""
    stopped_early: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def sound_steps(self) -> int:
        """The steps that were not skipped for a value that is not finite, or for broken media."""
        return self.updates - self.further_updates + self.idle_steps
