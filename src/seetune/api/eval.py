"""`seetune eval`."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seetune.core.answers import Answer
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, read_json
from seetune.dialects.arguments import ConfigSource, merge, with_rows_kept
from seetune.dialects.runs import OpenedRun, open_run


@dataclass(frozen=True)
class EvalResult:
    tuned: dict[str, float]
    base: dict[str, float]
    """Empty if the base model was not evaluated."""
    answers: list[Answer]
    """The tuned model's, worst first."""
    base_answers: list[Answer]
    """In the same order."""
    trained_on: int | None = None
    """How many of the rows the model was trained on. None if nothing says what it was trained on."""
    shared_pictures: list[str] = field(default_factory=list)
    """The names of the rows' pictures and videos that the model is known to have been trained on."""


@system_failures_explained()
def eval(
    run: ConfigSource = None, /, *, rows: int | None = None, base: bool = True, loss: bool = True, **overrides: Any
) -> EvalResult:
    """Loss and generated answers on held-out rows, on all visible GPUs. It writes evaluation.json and the report.

    `rows` draws that many. Without `loss`, rows are only answered. `output_dir` puts the results elsewhere.
    """
    if rows is not None and rows < 1:
        raise ConfigError("--rows must be at least 1.")
    overrides = with_rows_kept(overrides)  # once, though they are merged several times
    opened, given = open_run(run, overrides, with_data=True), merge(None, overrides)

    from seetune.engines.joining import join
    from seetune.launch.launcher import launch
    from seetune.launch.layout import node_layout

    with ExitStack() as scratch:
        named = given.get("output_dir") or _own_folder(opened) or scratch.enter_context(tempfile.TemporaryDirectory())
        output = Path(named).expanduser()
        if layout := node_layout(opened.tuned.hardware):
            source = [os.fspath(run)] if isinstance(run, str | os.PathLike) else []
            settings = (given if source else merge(run, overrides)) | {"output_dir": str(output)}
            options = [*[f"--rows={rows}"] * bool(rows), *["--no-base"] * (not base), *["--no-loss"] * (not loss)]
            launch(["eval", *source, *options, "--overrides"], settings, layout)
        else:
            with join(opened.tuned.hardware) as (ranks, watchdog):
                from seetune.api.evaluating import evaluate_run

                evaluate_run(opened, rows, base, loss, output, ranks, watchdog)
        stored = read_json(output / EVALUATION_FILE)
    metrics, answered = stored.get("metrics", {}), stored.get("rows", [])
    tuned, untuned = ([Answer(**row[model]) for row in answered if model in row] for model in ("tuned", "base"))
    overlap = stored.get("trained_on"), stored.get("shared_pictures", [])
    return EvalResult(metrics.get("tuned", {}), metrics.get("base", {}), tuned, untuned, *overlap)


def _own_folder(run: OpenedRun) -> Path | None:
    """An export gets published, and an evaluation holds the user's rows, so that goes beside it."""
    if run.folder and (run.folder / EXPORT_FILE).exists():
        return Path(f"{run.folder.resolve()}-evaluation")
    return run.folder
