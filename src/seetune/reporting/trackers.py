"""TensorBoard, W&B and SwanLab, through their own clients. Each has a thread, so it can neither stall nor end a run."""

import os
import queue
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seetune.config.schema import TrackerSettings
from seetune.core.errors import did_you_mean
from seetune.core.events import Event, Finished, Logged, Note, Planned, Reporter, Working

CLOSING_SECONDS = 60

Client = tuple[Callable[[dict[str, float], int], Any], Callable[[], Any]]
"""A tracker's two functions: one logs values at a step, and one finishes the run."""
Entries = queue.SimpleQueue[dict[str, Any] | None]
"""The entries that wait for one tracker. None ends its thread."""


def _project(settings: TrackerSettings, variable: str) -> str:
    return settings.project or os.environ.get(variable) or "seetune"


def _tensorboard(settings: TrackerSettings, run: Planned, folder: Path) -> Client:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder), purge_step=run.steps_done + 1 if run.steps_done else None)

    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return log, writer.close


def _wandb(settings: TrackerSettings, run: Planned, folder: Path) -> Client:
    import wandb

    quiet = wandb.Settings(console="off")  # else it takes over standard output
    client = wandb.init(
        project=_project(settings, "WANDB_PROJECT"),
        name=settings.run_name,
        id=os.environ.get("WANDB_RUN_ID") or run.run_id,
        resume="allow",
        dir=folder,
        config=run.settings,
        allow_val_change=True,  # a resume may have other settings
        settings=quiet,
    )
    # W&B drops values for a step that it has passed, and a resume repeats some. So the step is logged as a value.
    client.define_metric("*", step_metric="train/global_step")
    return lambda values, step: client.log(values | {"train/global_step": step}), client.finish


def _swanlab(settings: TrackerSettings, run: Planned, folder: Path) -> Client:
    import swanlab

    if settings.swanlab_api_key:
        swanlab.login(settings.swanlab_api_key)
    options: dict[str, Any] = {
        "workspace": settings.swanlab_workspace,
        "mode": settings.swanlab_mode,
        "config": run.settings,
        "id": os.environ.get("SWANLAB_RUN_ID") or run.run_id,
        "resume": "allow",
    }
    client = swanlab.init(
        project=_project(settings, "SWANLAB_PROJECT"), experiment_name=settings.run_name, logdir=str(folder), **options
    )
    return lambda values, step: client.log(values, step=step), client.finish


CLIENTS = {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab}


class Trackers:
    """A reporter that sends the logged values to the trackers of `report_to`."""

    def __init__(self, settings: TrackerSettings, output: Path, report: Reporter) -> None:
        self._settings = settings.model_copy(update={"run_name": settings.run_name or output.resolve().name})
        self._folder = Path(settings.logging_dir or output / "runs").expanduser()
        self._report = report
        self._threads: dict[str, tuple[threading.Thread, Entries]] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Planned):
            for name in self._chosen():
                entries: Entries = queue.SimpleQueue()
                thread = threading.Thread(target=self._serve, args=(name, event, entries), daemon=True)
                self._threads[name] = thread, entries
                thread.start()
        elif isinstance(event, Logged):
            for _, entries in self._threads.values():
                entries.put(event.entry)
        elif isinstance(event, Finished):
            self.close()

    def close(self) -> None:
        """Waits for the trackers to finish, at most `CLOSING_SECONDS` for all of them."""
        threads, self._threads = self._threads, {}
        deadline = time.monotonic() + CLOSING_SECONDS
        for _, entries in threads.values():
            entries.put(None)
        for name, (thread, _) in threads.items():
            self._report(Working(f"waiting for {name}", slow=True))
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._warn(name, f"it has not finished after {CLOSING_SECONDS} s")

    def _chosen(self) -> list[str]:
        settings = self._settings
        asked = {name.lower() for name in settings.report_to} - {"none", "false"}
        if settings.use_swanlab:
            asked.add("swanlab")
        for name in sorted(asked - {*CLIENTS, "all"}):
            self._warn(name, f"seetune knows {', '.join(CLIENTS)}.{did_you_mean(name, CLIENTS)}".removesuffix("."))
        for name in sorted(asked & CLIENTS.keys()):
            if not find_spec(name):
                self._warn(name, f"it is not installed; run `pip install {name}`")
        return [name for name in CLIENTS if {name, "all"} & asked and find_spec(name)]

    def _serve(self, name: str, run: Planned, entries: Entries) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            log, finish = CLIENTS[name](self._settings, run, self._folder)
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
    """Returns the entry's numbers, under the names that transformers gives them."""
    numbers = {name: float(value) for name, value in entry.items() if isinstance(value, int | float) and name != "step"}
    return {f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": v for name, v in numbers.items()}
