"""Starts the ranks of `eval`, and reads their result. A process that only launches them imports no model code."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from seetune.config.dialects.arguments import ConfigSource, merge
from seetune.config.runs import OpenedRun
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, read_json
from seetune.core.results import Answer, EvalResult
from seetune.distributed.launcher import launch
from seetune.distributed.layout import node_layout
from seetune.distributed.process_group import join


def run_eval(
    run: OpenedRun, named: ConfigSource, overrides: dict[str, Any], rows: int | None, with_base: bool, with_loss: bool
) -> EvalResult:
    """Evaluates on all visible GPUs. Launched ranks open the run again, from `named` and `overrides`."""
    given = merge(None, overrides)
    with ExitStack() as scratch:
        folder = given.get("output_dir") or _default_folder(run) or scratch.enter_context(tempfile.TemporaryDirectory())
        folder = Path(folder).expanduser()
        if layout := node_layout(run.config.hardware):
            arguments = ["eval", "--base" if with_base else "--no-base", "--loss" if with_loss else "--no-loss"]
            if rows:
                arguments.append(f"--rows={rows}")
            if isinstance(named, str | os.PathLike):
                arguments.insert(1, os.fspath(named))
            else:
                given = merge(named, overrides)
            launch([*arguments, "--overrides"], given | {"output_dir": str(folder)}, layout)
        else:
            with join(run.config.hardware) as (ranks, watchdog):
                from seetune.commands.evaluate.rank import evaluate_run

                evaluate_run(run, rows, with_base, with_loss, folder, ranks, watchdog)
        return _read_result(folder)


def _default_folder(run: OpenedRun) -> Path | None:
    """Returns the run's folder, or one beside an export: exports get published, and an evaluation holds rows."""
    if run.folder and (run.folder / EXPORT_FILE).exists():
        return Path(f"{run.folder.resolve()}-evaluation")
    return run.folder


def _read_result(folder: Path) -> EvalResult:
    stored = read_json(folder / EVALUATION_FILE)
    metrics, rows = stored.get("metrics", {}), stored.get("rows", [])
    return EvalResult(
        tuned=metrics.get("tuned", {}),
        base=metrics.get("base", {}),
        answers=[Answer(**row["tuned"]) for row in rows if "tuned" in row],
        base_answers=[Answer(**row["base"]) for row in rows if "base" in row],
        trained_on=stored.get("trained_on"),
        shared_pictures=stored.get("shared_pictures", []),
    )
