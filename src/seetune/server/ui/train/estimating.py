"""The job of the "estimate" worker: `seetune estimate` for this machine, and first for a few rows of a large set."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import SeetuneError
from seetune.core.events import Event, Reporter, Working, without_notes
from seetune.core.results import EstimateResult

MANY_ROWS = 10_000
FIRST_ROWS = 1000
_IRRELEVANT = ("output_dir", "learning_rate", "warmup_steps", "warmup_ratio", "lr_scheduler_type")
"""A change of these needs no new estimate."""


@dataclass(frozen=True)
class Estimated:
    result: EstimateResult
    on_cpu: bool
    of_first_rows: bool = False


class _Large(BaseException):
    """It is no `Exception`, which the readers might take for the fault of one row."""


def relevant(settings: dict[str, Any]) -> dict[str, Any]:
    """Also leaves out the user's own metrics, since only Start may run the code that a file names."""
    of_code = ("custom_metric", "metric_for_best_model") if settings.get("custom_metric") else ()
    return {key: value for key, value in settings.items() if key not in (*_IRRELEVANT, *of_code)}


def estimate(report: Reporter, settings: dict[str, Any], _turn: str) -> Iterator[Estimated]:
    report(Working("loading the libraries"))
    # Only here, since the server imports this file and must not import torch.
    from seetune.commands.estimate import run_estimate
    from seetune.core.device import gpu_count

    config, _ = resolve(settings, needs_data=False)
    on_cpu = config.hardware.use_cpu or not gpu_count()  # else the command would assume a card
    config = config.with_changes(use_cpu=on_cpu)

    def watching(event: Event) -> None:
        if isinstance(event, Working) and max(event.done or 0, event.total or 0) > MANY_ROWS:
            raise _Large
        report(event)

    try:
        result = run_estimate(config, [], None, None, watching)
    except _Large:
        few = config.with_changes(max_samples=min(config.data.max_samples or FIRST_ROWS, FIRST_ROWS), val_size=0)
        with suppress(SeetuneError):  # only the whole set's refusal counts
            yield Estimated(run_estimate(few, [], None, None, without_notes(report)), on_cpu, of_first_rows=True)
        result = run_estimate(config, [], None, None, report)
    yield Estimated(result, on_cpu)
