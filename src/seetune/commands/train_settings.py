"""What `train` makes of its settings before it imports torch. The local page checks its YAML with the same code."""

from pathlib import Path
from typing import Any

from seetune.config.dialects.llamafactory import resolve
from seetune.config.rules import output_folder
from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError
from seetune.core.events import Note


def accepted(settings: dict[str, Any]) -> tuple[RunConfig, list[Note], Path]:
    """Returns the run's config, the notes on it and its folder, or refuses the settings."""
    config, notes = resolve(settings)
    output = output_folder(config)
    if config.output.do_train and not config.train_sets:
        raise ConfigError("dataset is missing. Name the data to train on, or set do_train: false to only evaluate.")
    return config, notes, output
