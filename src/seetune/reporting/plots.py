"""The curves of the loss and of the stage's measures, as PNG files under LLaMA-Factory's names."""

import io
import math
import re
from typing import Any

from seetune.config.paths import entry_without_folders
from seetune.core.output import OutputFolder
from seetune.reporting.log_file import stage_measures


def draw_plots(output: OutputFolder, history: list[dict[str, Any]]) -> None:
    current = [entry_without_folders(entry) for entry in history if not entry.get("outdated")]
    measures = stage_measures(current)
    for metric in {name for entry in current for name in entry}:
        if metric in measures or re.fullmatch(r"(eval_.*)?loss", metric):
            file_name = re.sub(r"[^\w.-]", "_", f"training_{metric}.png")
            output.write(file_name, _drawn([entry for entry in current if metric in entry], metric))


def _drawn(entries: list[dict[str, Any]], metric: str) -> bytes:
    from matplotlib.figure import Figure  # half a second, which only the end of a run need pay
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    sound = [entry for entry in entries if math.isfinite(entry[metric]) and not entry.get("skipped")]
    axes.plot([e["step"] for e in sound], [e[metric] for e in sound], marker="o" if len(sound) < 50 else "", ms=3)
    if skipped := [entry["step"] for entry in entries if entry.get("skipped")]:
        axes.vlines(skipped, 0, 1, transform=axes.get_xaxis_transform(), colors="tab:red", label="skipped: not finite")
        axes.legend()
    axes.set(xlabel="step", ylabel="evaluation loss" if metric.startswith("eval_") else metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), dpi=120, format="png")
    return file.getvalue()
