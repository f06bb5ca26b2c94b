"""Whether a run starts anew or goes on, and from where."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.files import RUN_FILE, STATE_FILE, WEIGHT_FILES, is_whole, read_json, read_versioned
from seetune.training.progress import Progress

FREE_TO_CHANGE = {
    *("cache_dir", "media_timeout", "template", "enable_thinking", "print_param_status", "max_nonfinite_steps"),
    # Their effect is in the step size and the data's digest, which are compared instead.
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataset", "dataset_dir", "media_dir"),
    *("eval_dataset", "eval_on_each_dataset", "on_bad_row", "max_bad_share"),
    *("dataloader_num_workers", "preprocessing_num_workers", "overwrite_cache"),
}


def identity(config: RunConfig, step_size: int, data_digest: str) -> dict[str, Any]:
    """All that decides the updates. A resume with any of it changed would not be the same run."""
    sections = (
        config.model,
        config.media,
        config.data,
        config.tuning,
        config.preference,
        config.optimizer,
        config.schedule,
    )
    settings = {
        k: v for section in sections for k, v in section.model_dump(mode="json", exclude=FREE_TO_CHANGE).items()
    }
    precision = config.hardware.model_dump(include={"bf16", "fp16", "pure_bf16"})
    return (
        settings | precision | {"the step size (batch size x accumulation x ranks)": step_size, "the data": data_digest}
    )


def differences(one: dict[str, Any], other: dict[str, Any], one_is: str, other_is: str) -> str:
    """A key that only one side knows was added by a later release, and is no difference."""
    changed = [key for key in one if key in other and one[key] != other[key]]
    return "\n".join(f"  {key}: {one[key]} {one_is}, {other[key]} {other_is}" for key in changed)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    identity: dict[str, Any]
    pieces: list[list[str]]
    """The parameters in each piece of the stored state. Empty if only the model was saved."""


def read_checkpoint(folder: Path) -> Checkpoint | None:
    state = read_versioned(folder / STATE_FILE)
    if not state or not is_whole(folder):
        return None
    return Checkpoint(folder, Progress(**state["progress"]), state["identity"], state["pieces"])


def checkpoint_folders(output: Path) -> list[Path]:
    """Oldest first."""
    named = [path for path in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(named, key=lambda path: int(path.name.split("-")[1]))


def find_checkpoint(config: RunConfig, output: Path, report: Reporter) -> Checkpoint | None:
    settings = config.output
    if not settings.do_train:
        return None
    if settings.resume_from_checkpoint:
        checkpoint = read_checkpoint(Path(settings.resume_from_checkpoint).expanduser())
        if checkpoint is None:
            raise ConfigError(
                f"resume_from_checkpoint: {settings.resume_from_checkpoint} is not a whole checkpoint of seetune's. "
                "To start from its weights alone, name it as model_name_or_path or adapter_name_or_path."
            )
        return checkpoint
    return None if settings.overwrite_output_dir else _newest(output, report)


def check_resumable(checkpoint: Checkpoint, config: RunConfig, now: dict[str, Any], report: Reporter) -> None:
    fresh = "set overwrite_output_dir: true or another output_dir to start again"
    if not checkpoint.pieces:
        raise ConfigError(f"{checkpoint.folder} was saved with save_only_model, so it cannot be resumed; {fresh}.")
    if changed := differences(checkpoint.identity, now, "then", "now"):
        if not config.output.force_resume:
            raise ConfigError(
                f"{checkpoint.folder} is from a run with other settings:\n{changed}\n"
                f"Set force_resume: true to go on with the new ones, or {fresh}."
            )
        report(Note(f"force_resume: going on with changed settings:\n{changed}", warning=True))


def _newest(output: Path, report: Reporter) -> Checkpoint | None:
    run_id = read_json(output / RUN_FILE).get("run_id")
    foreign = []
    for folder in reversed(checkpoint_folders(output)):
        checkpoint = read_checkpoint(folder)
        if checkpoint and run_id in (None, checkpoint.progress.run_id):
            return checkpoint
        if (folder / "training_args.bin").exists():
            foreign.append(folder)
        else:
            why = "is from an earlier run in this folder" if checkpoint else "is not whole"
            report(Note(f"{folder} {why}, and is passed over.", warning=True))
    if found := foreign or [path for pattern in WEIGHT_FILES for path in output.glob(pattern)]:
        raise ConfigError(
            f"output_dir: {output} holds {found[0].name}, but no checkpoint that seetune can resume. "
            "Choose another folder, or set overwrite_output_dir: true."
        )
    return None
