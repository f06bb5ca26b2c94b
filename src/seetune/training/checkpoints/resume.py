"""Whether a run starts anew or goes on, and from where."""

from pathlib import Path
from typing import Any

from seetune.config.model_record import read_record
from seetune.config.schema import OutputSettings, RunConfig
from seetune.core import files
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.lineage import line_of
from seetune.core.manifest import MANIFEST, damage
from seetune.training.checkpoints.folder import Checkpoint, checkpoint_folders, read_checkpoint

FREE_TO_CHANGE = {
    *("cache_dir", "media_timeout", "template", "enable_thinking", "print_param_status", "max_nonfinite_steps"),
    # Their effect is in the step size and the data's digest, which are compared instead.
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataset", "dataset_dir", "media_dir"),
    *("encoding", "columns", "ignore_columns", "prompt", "box_frame", "pixel_range", "split_by", "folder_splits"),
    *("eval_dataset", "eval_on_each_dataset", "on_bad_row", "max_bad_share", "allow_media_hosts"),
    *("dataloader_num_workers", "preprocessing_num_workers", "overwrite_cache"),
}
NAME_WEIGHTS = {
    *("model_name_or_path", "model_revision", "model_hub", "adapter_name_or_path", "adapter_folder"),
    *("ref_model", "ref_model_adapters"),
}
"""The weights themselves are compared, so these may change. Only format 1 has nothing but the names."""
THE_DATA = "the data"
START_AGAIN = "set overwrite_output_dir: true or another output_dir to start again"


def identity(config: RunConfig, step_size: int, data_digest: str) -> dict[str, Any]:
    """All that decides the updates. A resume with any of it changed would not be the same run."""
    sections = (
        config.model,
        config.prompt,
        config.media,
        config.rows,
        config.data,
        config.tuning,
        *config.stages.values(),
        config.reference,
        config.optimizer,
        config.schedule,
    )
    settings = {
        k: v for section in sections for k, v in section.model_dump(mode="json", exclude=FREE_TO_CHANGE).items()
    }
    precision = config.hardware.model_dump(include={"bf16", "fp16", "pure_bf16"})
    return (
        settings | precision | {"the step size (batch size x accumulation x ranks)": step_size, THE_DATA: data_digest}
    )


def differences(one: dict[str, Any], other: dict[str, Any], one_is: str, other_is: str) -> list[str]:
    """A key that only one side knows was added by a later release, and is no difference."""
    changed = [key for key in one if key in other and one[key] != other[key]]
    return [f"  {key}: {one[key]} {one_is}, {other[key]} {other_is}" for key in changed]


def check_resumable(checkpoint: Checkpoint, changes: list[str], settings: OutputSettings, report: Reporter) -> None:
    if not checkpoint.pieces:
        raise ConfigError(
            f"{checkpoint.folder} was saved with save_only_model, so it cannot be resumed; {START_AGAIN}."
        )
    changed = "\n".join(changes)
    start_again = "remove resume_from_checkpoint to start again" if settings.resume_from_checkpoint else START_AGAIN
    if changed and not settings.force_resume:
        raise ConfigError(
            f"{checkpoint.folder} is from a run with other settings:\n{changed}\n"
            f"Set force_resume: true to go on with the new ones, or {start_again}."
        )
    if changed:
        report(Note(f"force_resume: going on with changed settings:\n{changed}", warning=True))


def find_checkpoint(settings: OutputSettings, output: Path, report: Reporter) -> Checkpoint | None:
    """The one to go on from. It has been read in full, and is whole."""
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
    """Going back within a folder replaces what came after, as is meant. A branch must not replace another branch."""
    run = files.read_versioned(output / files.RUN_FILE)
    inside = checkpoint.folder.resolve().parent == output.resolve()
    if inside:
        belongs = run.get("run_id") in (None, checkpoint.progress.run_id)
    else:
        same_settings = run.get("identity") == digest_of(checkpoint.identity) and not settings.force_resume
        belongs = checkpoint.is_on(line_of(run)) and same_settings
    result = files.matching(output, files.WEIGHT_FILES)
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
    run = files.read_versioned(output / files.RUN_FILE)
    found = {folder: read_checkpoint(folder) for folder in reversed(checkpoint_folders(output))}
    last_saved = max(filter(None, found.values()), key=lambda one: one.saved_at, default=None)
    line = line_of(run) or (last_saved.progress.line if last_saved else [])
    # A start that has saved nothing yet may have gone on from a checkpoint in another folder.
    if run.get("resumed_from") and Path(run["resumed_from"]).parent != output.resolve():
        found[Path(run["resumed_from"])] = read_checkpoint(Path(run["resumed_from"]))
    damaged, foreign = list[str](), list[Path]()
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
    if damaged:
        raise ConfigError(f"{damaged[0]}. No other checkpoint can be resumed. Restore that file, or {START_AGAIN}.")
    if held := foreign or files.matching(output, files.WEIGHT_FILES):
        raise ConfigError(
            f"output_dir: {output} holds {held[0].name}, but no checkpoint that seetune can resume. "
            "Choose another folder, or set overwrite_output_dir: true."
        )
    return None
