"""The command `seetune train`, also under the names that ms-swift gives it."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from seetune.cli.arguments import Settings
from seetune.commands.api import train
from seetune.config.dialects.arguments import ConfigSource, merge, split_arguments
from seetune.config.stored_yaml import escaped
from seetune.core.processes import prints_results
from seetune.core.terminal import say


def command(settings: Settings = None) -> None:
    """Check, plan and train.

    Three keys are enough: model_name_or_path, dataset and output_dir. The metrics go to standard output as JSON.
    """
    _train(*split_arguments(settings or []))


def rlhf_command(settings: Settings = None) -> None:
    """Train on pairs, with the flags of ms-swift's `swift rlhf --rlhf_type dpo`."""
    _train(escaped({"rlhf_type": "dpo"} | merge(*split_arguments(settings or []))), {})


def _train(config: ConfigSource, overrides: dict[str, Any]) -> None:
    with redirect_stdout(sys.stderr):  # trackers print to standard output, which is for the result alone
        result = train(config, **overrides)
    if prints_results():
        say(json.dumps(result.metrics))


COMMANDS = {
    "train": (command, None),
    "sft": (command, "Train, under ms-swift's name for that."),
    "rlhf": (rlhf_command, None),
}
"""The function of each command, and its help text if that is not the docstring."""
INSTEAD_OF = {
    "pt": "It does not pre-train. `seetune sft` learns answers, and with `--loss_scale all` their prompts too.",
    "rollout": "It trains on given answers, with `seetune sft`, or on pairs of them, with `seetune rlhf`.",
}
"""The advice for each of ms-swift's training commands that seetune does not have."""
