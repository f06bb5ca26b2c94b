"""The job of the "settings" worker: the draft, checked by the code of `seetune train`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from seetune.commands.train_settings import accepted
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift import start_swift
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter
from seetune.server.ui.draft import leaves_validation_unused


@dataclass(frozen=True)
class Checked:
    """What is known of the settings so far."""

    values: dict[str, Any] = field(default_factory=dict)
    """Of every key, given or not."""
    folder: str = ""
    """Where the run would be saved. It is known once the settings are accepted."""
    own_validation: bool = False
    """Whether `val_size` takes the place of the data's own validation split."""


def check(report: Reporter, settings: dict[str, Any], _turn: str) -> Iterator[Checked]:
    """The files that the settings name may have changed, so each turn has its own job."""
    with suppress(ConfigError):  # `accepted` raises it again
        yield Checked(resolve(settings, needs_data=False, find_data=False)[0].flat())
    settings, starting_notes = _started(settings)
    config, notes, folder = accepted(settings)
    for note in notes + starting_notes:
        report(note)
    yield Checked(config.flat(), str(folder), leaves_validation_unused(config, settings))


def _started(settings: dict[str, Any]) -> Any:
    """A file of ms-swift's may set variables, which must not reach the worker's next job."""
    before = set(os.environ)
    try:
        return start_swift(settings)
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
