"""`seetune report`."""

import os
from pathlib import Path

from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.files import EVALUATION_FILE, RUN_FILE, STATE_FILE


@system_failures_explained()
def report(run: str | os.PathLike[str], /, to: str | os.PathLike[str] | None = None) -> Path:
    """Writes one self-contained HTML page about a run, finished or not, and returns its path. It needs no model."""
    folder = Path(run).expanduser()
    if not any((folder / name).exists() for name in (RUN_FILE, STATE_FILE, EVALUATION_FILE)):
        raise ConfigError(f"{folder} holds no run of seetune's: it has no {RUN_FILE}. Name the run's output_dir.")

    from seetune.reporting.page import write_report

    return write_report(folder, Path(to).expanduser() if to else None)
