"""TensorBoard, W&B and SwanLab, through their own clients. Each has a thread, so it can neither stall nor end a run."""

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seetune.config.schema import TrackerSettings
from seetune.core.errors import did_you_mean
from seetune.core.events import Event, Finished, Logged, Note, Planned, Reporter, Working

CLOSING_SECONDS = 60

Client = tuple[Callable[[dict[str, float], int], Any], Callable[[], Any]]
"""Logs values at a step, and finishes."""


@dataclass(frozen=True)
class _Run:
    settings: TrackerSettings
    name: str
    folder: Path
    config: dict[str, Any]
    run_id: str
    steps_done: int

    def project(self, variable: str) -> str:
        return self.settings.project or os.environ.get(variable) or "seetune"


def _tensorboard(run: _Run) -> Client:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(run.folder), purge_step=run.steps_done + 1 if run.steps_done else None)

    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return log, writer.close


def _wandb(run: _Run) -> Client:
    import wandb

    quiet = wandb.Settings(console="off")  # else it takes over standard output
    client = wandb.init(
        project=run.project("WANDB_PROJECT"),
        name=run.name,
        id=os.environ.get("WANDB_RUN_ID") or run.run_id,
        resume="allow",
        dir=run.folder,
        config=run.config,
        allow_val_change=True,  # a resume may have other settings
        settings=quiet,
    )
    # W&B drops values for a step that it has passed, and a resume repeats some. So the step is logged as a value.
    client.define_metric("*", step_metric="train/global_step")
    return lambda values, step: client.log(values | {"train/global_step": step}), client.finish


def _swanlab(run: _Run) -> Client:
    import swanlab

    settings = run.settings
    if settings.swanlab_api_key:
        swanlab.login(settings.swanlab_api_key)
    options: dict[str, Any] = {
        "workspace": settings.swanlab_workspace,
        "mode": settings.swanlab_mode,
        "config": run.config,
        "id": os.environ.get("SWANLAB_RUN_ID") or run.run_id,
        "resume": "allow",
    }
    client = swanlab.init(
        project=run.project("SWANLAB_PROJECT"), experiment_name=run.name, logdir=str(run.folder), **options
    )
    return lambda values, step: client.log(values, step=step), client.finish


CLIENTS = {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab}


class Trackers:
    def __init__(self, settings: TrackerSettings, output: Path, report: Reporter) -> None:
        self._settings, self._output, self._report = settings, output, report
        self._threads: dict[str, tuple[threading.Thread, queue.SimpleQueue[dict[str, Any] | None]]] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Planned):
            settings, output = self._settings, self._output
            folder = Path(settings.logging_dir or output / "runs").expanduser()
            run_name = settings.run_name or output.resolve().name
            run = _Run(settings, run_name, folder, event.settings, event.run_id, event.steps_done)
            for name in self._chosen():
                entries: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
                thread = threading.Thread(target=self._serve, args=(name, run, entries), daemon=True)
                self._threads[name] = thread, entries
                thread.start()
        elif isinstance(event, Logged):
            for _, entries in self._threads.values():
                entries.put(event.entry)
        elif isinstance(event, Finished):
            self.close()

    def close(self) -> None:
        threads, self._threads, deadline = self._threads, {}, time.monotonic() + CLOSING_SECONDS
        for _, entries in threads.values():
            entries.put(None)
        for name, (thread, _) in threads.items():
            self._report(Working(f"waiting for {name}", slow=True))
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._warn(name, f"it has not finished after {CLOSING_SECONDS} s")

    def _chosen(self) -> list[str]:
        settings = self._settings
        asked = {name.lower() for name in settings.report_to} - {"none", "false"} | (
            {"swanlab"} if settings.use_swanlab else set()
        )
        for name in sorted(asked - {*CLIENTS, "all"}):
            self._warn(name, f"seetune knows {', '.join(CLIENTS)}.{did_you_mean(name, CLIENTS)}".removesuffix("."))
        for name in sorted(asked & CLIENTS.keys()):
            if not find_spec(name):
                self._warn(name, f"it is not installed; run `pip install {name}`")
        return [name for name in CLIENTS if {name, "all"} & asked and find_spec(name)]

    def _serve(self, name: str, run: _Run, entries: queue.SimpleQueue[dict[str, Any] | None]) -> None:
        try:
            run.folder.mkdir(parents=True, exist_ok=True)
            log, finish = CLIENTS[name](run)
            try:
                while (entry := entries.get()) is not None:
                    log(_scalars(entry), entry["step"])
            finally:
                finish()
        except (Exception, SystemExit) as error:  # whatever a client raises
            self._warn(name, f"{type(error).__name__}: {error}")

    def _warn(self, name: str, cause: str) -> None:
        self._report(Note(f"report_to: {name} gets no further values, and the run goes on: {cause}", warning=True))


def _scalars(entry: dict[str, Any]) -> dict[str, float]:
    """Under the names that transformers gives them."""
    numbers = {name: float(value) for name, value in entry.items() if isinstance(value, int | float) and name != "step"}
    return {f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": v for name, v in numbers.items()}
