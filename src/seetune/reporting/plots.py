"""The curves of the loss and of the stage's measures, as PNG files under LLaMA-Factory's names."""

import io
import re
from typing import Any

from seetune.core.output import OutputFolder
from seetune.reporting.charts import Points, current_entries, series
from seetune.reporting.log_file import stage_measures


def draw_plots(output: OutputFolder, history: list[dict[str, Any]]) -> None:
    """Writes one file for each loss and each of the stage's measures."""
    entries = current_entries(history)
    measures = stage_measures(entries)
    for metric in {name for entry in entries for name in entry}:
        if metric in measures or re.fullmatch(r"(eval_.*)?loss", metric):
            skipped = [entry["step"] for entry in entries if metric in entry and entry.get("skipped")]
            file_name = re.sub(r"[^\w.-]", "_", f"training_{metric}.png")
            output.write(file_name, _drawn(metric, series(entries, metric), skipped))


def _drawn(metric: str, points: Points, skipped: list[int]) -> bytes:
    from matplotlib.figure import Figure  # only here, since its import takes half a second
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(points) < 50 else ""
    axes.plot([step for step, _ in points], [value for _, value in points], marker=marker, markersize=3)
    if skipped:
        axes.vlines(skipped, 0, 1, transform=axes.get_xaxis_transform(), colors="tab:red", label="skipped: not finite")
        axes.legend()
    axes.set(xlabel="step", ylabel="evaluation loss" if metric.startswith("eval_") else metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, dpi=120, format="png")
    return file.getvalue()
