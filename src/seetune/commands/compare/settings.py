"""The settings in which runs differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seetune.commands.compare.runs import StoredRun
from seetune.config.paths import PATH_KEYS
from seetune.config.runs import absolute
from seetune.config.schema import FETCHING_KEYS, SECTION_OF, SECTIONS, STAGES
from seetune.core.files import EXPORT_FILE
from seetune.data.known_rows import read_known_rows

UNKNOWN = "unknown"
"""In place of a value that a folder does not state."""
_TRIVIA = {
    *(key for key, section in SECTION_OF.items() if section in ("output", "trackers", "export")),
    *("cache_dir", "overwrite_cache", "dataloader_num_workers", "preprocessing_num_workers", "print_param_status"),
    *("memory_budget", "pack_tokens", "recompute_layers", "feature_cache_size", "per_device_eval_batch_size"),
    *("stall_timeout", "eval_on_each_dataset", *FETCHING_KEYS),
    *(key for stage in STAGES.values() for key in stage.free_keys),
} - {"load_best_model_at_end", "metric_for_best_model", "greater_is_better", "early_stopping_steps"}
"""They change neither the weights nor the answers."""
_FIELDS = {key: SECTIONS[section].model_fields[key] for key, section in SECTION_OF.items()}
_COMPARED = [key for key, field in _FIELDS.items() if key not in _TRIVIA and not field.exclude]
"""The fields that are excluded from stored settings are the secrets, and the keys for publishing."""


def differing_settings(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """Returns each run's value for the keys that differ among the runs which state them, and for `step`."""
    stated = [_stated(run) for run in runs]
    differing = {}
    for key in (*_COMPARED, "step"):
        values = [_comparable(run, key, own[key]) for run, own in zip(runs, stated, strict=True) if key in own]
        if any(value != values[0] for value in values):
            written = [own.get(key, UNKNOWN) for own in stated]
            # The same relative path may name another file in each run.
            differing[key] = values if all(value == written[0] for value in written) else written
    return differing


def unseen_differences(runs: Sequence[StoredRun]) -> Iterator[str]:
    """Yields a sentence for each run whose settings do not show all that sets it apart."""
    first = runs[0]
    for run in runs:
        if run.record is None or (run.folder / EXPORT_FILE).exists():
            yield f"{run.name} does not say how it was trained. To compare that, name the folder of its run."
    ours = read_known_rows(first.folder)
    for run in runs[1:]:
        theirs = read_known_rows(run.folder)
        if ours and theirs and not np.array_equal(ours.trained, theirs.trained):
            new, gone = (len(np.setdiff1d(a.trained, b.trained)) for a, b in ((theirs, ours), (ours, theirs)))
            yield f"The training rows of {run.name} differ from those of {first.name}: {new:,} new, {gone:,} left out."


def _stated(run: StoredRun) -> dict[str, Any]:
    if run.record is None:
        return {}
    stated = run.record.settings
    if (run.folder / EXPORT_FILE).exists():
        # Its `defaults` were filled in on reading, and its infer_dtype is only the type of its files.
        return {key: value for key, value in stated.items() if key not in (*run.record.defaults, "infer_dtype")}
    # A key that is newer than the run was at its default.
    defaults = {key: field.default for key, field in _FIELDS.items() if not field.is_required()}
    step = {"step": run.record.run["step"]} if "step" in run.record.run else {}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()} | stated | step


def _comparable(run: StoredRun, key: str, value: Any) -> Any:
    is_path = key in PATH_KEYS and value != _FIELDS[key].default
    return absolute(value, run.record.working_directory) if run.record and is_path else value
