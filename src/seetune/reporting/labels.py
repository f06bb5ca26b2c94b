"""Metrics as people read them."""

from seetune.config.schema import STAGES

LABELS = {
    "loss": "Loss",
    "teacher_forced_accuracy": "Token accuracy, teacher-forced",
    "exact_match": "Exact match",
    "anls": "ANLS",
    "cer": "Character error rate",
    "bleu-4": "BLEU-4",
    "rouge-1": "ROUGE-1",
    "rouge-2": "ROUGE-2",
    "rouge-l": "ROUGE-L",
    "box_iou": "Box overlap (IoU)",
    "stop_rate": "Answers that stop",
    **{name: label for stage in STAGES.values() for name, label in stage.measure_labels.items()},
}
_SHARES = ("accuracy", "accuracies", "exact_match", "cer", "stop_rate")


def metric_label(name: str) -> str:
    return LABELS.get(name, name)


def metric_value(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name in LABELS and name.endswith(_SHARES):
        return f"{value:.1%}"
    return f"{value:.1f}" if name.startswith(("bleu-", "rouge-")) else f"{value:.3f}"
