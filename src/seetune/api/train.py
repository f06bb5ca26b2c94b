"""`seetune train`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.rules import output_folder
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.files import read_json
from seetune.dialects.arguments import ConfigSource, merge
from seetune.dialects.llamafactory import resolve
from seetune.dialects.swift_start import start_swift


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: dict[str, float]
    """The contents of all_results.json. Empty on a node that does not see rank 0's folder."""


@system_failures_explained()
def train(config: ConfigSource = None, /, **overrides: Any) -> TrainResult:
    """Checks, plans and trains, on all visible GPUs.

    `config` is a YAML file or a mapping, and `overrides` replace its keys. A failure raises a `SeetuneError`.
    """
    settings, starting_notes = start_swift(merge(config, overrides))
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        settings["overwrite_output_dir"] = False  # the first start has done so, and a restart is to resume
    run_config, notes = resolve(settings)
    output = output_folder(run_config)
    if run_config.output.do_train and not run_config.train_sets:
        raise ConfigError("dataset is missing. Name the data to train on, or set do_train: false to only evaluate.")

    from seetune.engines.joining import join
    from seetune.launch.launcher import launch
    from seetune.launch.layout import node_layout

    if layout := node_layout(run_config.hardware):
        launch(["train"], settings, layout)
    else:
        with join(run_config.hardware) as (ranks, watchdog):
            from seetune.api.training_run import run_rank

            run_rank(run_config, notes + starting_notes, output, ranks, watchdog)
    return TrainResult(output, read_json(output / "all_results.json"))
