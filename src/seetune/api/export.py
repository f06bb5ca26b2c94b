"""`seetune export`."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.rules import local_inputs
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, RUN_FILE, WEIGHT_FILES
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.output import LEDGER, OutputFolder
from seetune.dialects.arguments import ConfigSource
from seetune.dialects.runs import OpenedRun, open_run


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    dtype: str
    merge_error: float
    """The relative difference between the logits before and after the adapters were merged."""
    reload_error: float
    """The same between the merged model and the folder, as a fresh process loads it."""


@system_failures_explained()
def export(run: ConfigSource = None, /, to: str | os.PathLike[str] | None = None, **overrides: Any) -> ExportResult:
    """A merged, standalone model. The folder gets its files only once they are verified."""
    opened = open_run(run, overrides)
    if not (named := to or opened.tuned.export.export_dir):
        raise ConfigError("export_dir is missing. Name the new folder with --to DIR.")

    from seetune.api.exporting import export_run
    from seetune.api.preparation import own_console

    with own_console() as console, closing(OutputFolder(Path(named).expanduser(), console, "export_dir")) as output:
        _claim(output, opened)
        return export_run(opened, output, console)


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    """The folder must be empty, or hold an export that is as we wrote it and that this one does not rest on."""
    folder = output.path
    if folder.resolve() in [path.resolve() for _, path in local_inputs(run.tuned)]:
        raise ConfigError(f"export_dir: {folder} is what is being exported. Choose another folder.")
    output.refuse_inputs([*local_inputs(run.tuned), *(local_inputs(run.base) if run.base else ())], WEIGHT_FILES)
    output.lock()
    earlier = {Path(name).parts[0] for name in read_manifest(folder)} if (folder / EXPORT_FILE).exists() else set()
    # An export that was killed while its files were moved in has no manifest yet.
    interrupted = not any(
        (folder / name).exists() for name in (MANIFEST, RUN_FILE, EVALUATION_FILE, "all_results.json")
    )
    half_moved = {path.name for path in folder.iterdir() if interrupted and not output.is_foreign(path.name)}
    if others := sorted({path.name for path in folder.glob("[!.]*")} - earlier - {MANIFEST, LEDGER} - half_moved):
        raise ConfigError(f"export_dir: {folder} holds {others[0]}, which no export wrote. Choose an empty folder.")
    output.require_free([*earlier, MANIFEST])
