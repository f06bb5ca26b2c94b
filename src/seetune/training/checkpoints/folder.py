"""Reading checkpoint folders, and finding the one that a run goes on from."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from seetune.config.model_record import read_record
from seetune.config.schema import OutputSettings
from seetune.core import files
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.folders import may_read, require_readable
from seetune.core.lineage import Line, is_on, line_of, start_of
from seetune.core.manifest import MANIFEST, damage
from seetune.training.progress import Progress

STATE_FOLDER = "state"
START_AGAIN = "set overwrite_output_dir: true or another output_dir to start again"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what its state file says."""

    folder: Path
    format_version: int
    progress: Progress
    identity: dict[str, Any]
    pieces: list[list[str]]
    """The parameters in each piece of the stored state. Empty if only the model was saved."""
    saved_at: float = 0

    def is_on(self, line: Line) -> bool:
        return is_on(line, self.progress.line, self.progress.step)


_CHECKPOINT = TypeAdapter(Checkpoint)


def checkpoint_id(progress: Progress) -> str:
    return f"{start_of(progress.line, progress.step)}-{progress.step}"


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns None if there is no readable state file. `manifest.damage` tells whether it is whole."""
    try:
        checkpoint = _CHECKPOINT.validate_python(files.read_versioned(folder / files.STATE_FILE) | {"folder": folder})
    except ValueError:
        return None
    if not checkpoint.progress.line:  # format 1
        checkpoint.progress.line.append((checkpoint.progress.run_id, 0))
    return checkpoint


def checkpoint_folders(output: Path) -> list[Path]:
    named = [path for path in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(named, key=lambda path: int(path.name.split("-")[1]))


def checkpoints_on(line: Line, output: Path) -> list[Checkpoint]:
    return [one for one in map(read_checkpoint, checkpoint_folders(output)) if one and one.is_on(line)]


def find_checkpoint(settings: OutputSettings, output: Path, report: Reporter) -> Checkpoint | None:
    """Returns the checkpoint to go on from, if there is one. It has been read in full, and is whole."""
    report(Working("checking the checkpoint", slow=True))
    if settings.resume_from_checkpoint:
        checkpoint = _named(Path(settings.resume_from_checkpoint).expanduser())
        if not settings.overwrite_output_dir:
            _refuse_another_runs_folder(checkpoint, settings, output)
        folders = checkpoint_folders(output)
        if checkpoint.folder.resolve() in [folder.resolve() for folder in folders[:-1]]:
            text = f"Going back: the later checkpoints and the result in {output} are replaced as the run reaches them."
            report(Note(f"{text} Another output_dir would keep them."))
        return checkpoint
    return None if settings.overwrite_output_dir else _newest(output, report)


def _named(folder: Path) -> Checkpoint:
    checkpoint = read_checkpoint(folder)
    fault = damage(folder) if checkpoint else f"it has no readable {files.STATE_FILE}"
    if checkpoint is None or fault:
        raise ConfigError(
            f"resume_from_checkpoint: {folder} is not a whole checkpoint of seetune's: {fault}. To start from its "
            "weights alone, name it as model_name_or_path or adapter_name_or_path."
        )
    return checkpoint


def _refuse_another_runs_folder(checkpoint: Checkpoint, settings: OutputSettings, output: Path) -> None:
    """Refuses a branch that would replace another. Going back within a folder may replace what came after."""
    run = files.read_versioned(output / files.RUN_FILE)
    inside = checkpoint.folder.resolve().parent == output.resolve()
    if inside:
        belongs = run.get("run_id") in (None, checkpoint.progress.run_id)
    else:
        same_settings = run.get("identity") == digest_of(checkpoint.identity) and not settings.force_resume
        belongs = checkpoint.is_on(line_of(run)) and same_settings
    result = files.matching(output, files.OF_A_MODEL)
    if result and belongs:
        record = read_record(output)
        belongs = record is not None and record.run.get("run_id") == checkpoint.progress.run_id
    others = [folder for folder in checkpoint_folders(output) if folder.resolve() != checkpoint.folder.resolve()]
    if not belongs and (held := result or others):
        raise ConfigError(
            f"output_dir: {output} holds {held[0].name} of another run than {checkpoint.folder}. Choose another "
            "folder, or set overwrite_output_dir: true to replace it."
        )


def _newest(output: Path, report: Reporter) -> Checkpoint | None:
    """Returns the last whole checkpoint of the folder's run. Refuses a folder with a model but no such checkpoint."""
    run = files.read_versioned(output / files.RUN_FILE)
    found = {folder: read_checkpoint(folder) for folder in reversed(checkpoint_folders(output))}
    last_saved = max(filter(None, found.values()), key=lambda one: one.saved_at, default=None)
    line = line_of(run) or (last_saved.progress.line if last_saved else [])
    # A start that has saved nothing yet may have gone on from a checkpoint in another folder.
    earlier = run.get("resumed_from")
    if earlier and Path(earlier).parent != output.resolve() and may_read(earlier):
        found[Path(earlier)] = read_checkpoint(Path(earlier))
    damaged: list[str] = []
    foreign: list[Path] = []
    for folder, checkpoint in found.items():
        if checkpoint and not checkpoint.is_on(line):
            same_run = checkpoint.progress.run_id == line[0][0]
            whose = "from before the run went back" if same_run else "from an earlier run in this folder"
            report(Note(f"{folder} is {whose}, and is passed over."))
        elif checkpoint or (folder / files.STATE_FILE).exists() or (folder / MANIFEST).exists():
            fault = damage(folder) if checkpoint else f"{files.STATE_FILE} cannot be read"
            if not fault:
                for text in damaged:
                    report(Note(f"{text}. It is passed over.", warning=True))
                return checkpoint
            damaged.append(f"{folder} is not whole: {fault}")
        elif (folder / "training_args.bin").exists():
            foreign.append(folder)
    if earlier:
        require_readable(earlier, "resume_from_checkpoint")
    if damaged:
        raise ConfigError(f"{damaged[0]}. No other checkpoint can be resumed. Restore that file, or {START_AGAIN}.")
    if held := foreign or files.matching(output, files.OF_A_MODEL):
        raise ConfigError(
            f"output_dir: {output} holds {held[0].name}, but no checkpoint that seetune can resume. "
            "Choose another folder, or set overwrite_output_dir: true."
        )
    return None
