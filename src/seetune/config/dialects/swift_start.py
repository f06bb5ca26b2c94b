"""What ms-swift does once when a run starts, before there are ranks: it sets variables and picks its folder."""

import os
import re
import time
from pathlib import Path
from typing import Any

from seetune.config.dialects.swift import default_folder
from seetune.config.dialects.swift_flags import SIGN
from seetune.config.dialects.swift_variables import READ, in_file
from seetune.config.values import as_switch
from seetune.core.events import Note
from seetune.core.processes import is_rank


def start_swift(settings: dict[str, Any]) -> tuple[dict[str, Any], list[Note]]:
    """Sets ms-swift's variables, and returns the settings for all ranks. Those of other dialects stay unchanged."""
    if settings.get(SIGN) is None:
        return settings, []
    for name, value in in_file(settings).items():
        if name not in READ:  # those stay with these settings, and do not reach the process's next run
            os.environ.setdefault(name, value)
    parent = Path(str(settings.get("output_dir") or default_folder(settings[SIGN]))).expanduser()
    taken = [int(found[1]) for path in parent.glob("v*") if (found := re.match(r"v([0-9]+)-", path.name))]
    # In a new folder, a job that is started again after a crash would not find its checkpoints.
    add_version = bool(taken) or not settings.get("output_dir")
    if settings.get("add_version") is not None:
        add_version = as_switch("--add_version", settings["add_version"])
    if not add_version:
        return settings | {"add_version": False}, []
    if is_rank() or os.environ.get("NNODES", "1") != "1" or "RDZV_ID" in os.environ:
        reason = "ranks that are started apart could not agree on the new folder"
        return settings, [Note(f"--add_version: no effect, because {reason}. The run goes into --output_dir itself.")]
    folder = parent / f"v{max(taken, default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
    return settings | {"output_dir": str(folder), "add_version": False}, []
