"""Metrics as people read them."""

from collections.abc import Collection

from seetune.config.schema import STAGES
from seetune.metrics.table import BY_NAME
from seetune.reporting.words import _

LABELS = {
    "loss": "Loss",
    "teacher_forced_accuracy": "Token accuracy, teacher-forced",
    **{name: label for stage in STAGES.values() for name, label in stage.measure_labels.items()},
}
_SHARES = ("accuracy", "accuracies")


def metric_label(name: str, among: Collection[str] = ()) -> str:
    """Stages may give one name different meanings. It is that of the stage whose measures are best found `among`."""
    if name.startswith("rewards/") and name.endswith("/mean"):
        return _(LABELS["rewards/*/mean"]).replace("*", name.removeprefix("rewards/").removesuffix("/mean"))
    of_stages = [stage.measure_labels for stage in STAGES.values() if among and name in stage.measure_labels]
    labels = min(of_stages, key=lambda own: len(own.keys() - among), default=LABELS)
    label = BY_NAME[name].label if name in BY_NAME else labels.get(name)
    return name if label is None else _(label)


def metric_value(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name in BY_NAME:
        return format(value, BY_NAME[name].number_format)
    if name in LABELS and name.endswith(_SHARES):
        return f"{value:.1%}"
    return f"{value:.3f}"
