"""Whether a command may go on from a checkpoint, and which of the checkpoint's evaluations still hold."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.model_record import ModelRecord
from seetune.config.schema import SECTION_OF, SECTIONS, ModelSettings, RunConfig
from seetune.config.stages.base import ALWAYS_COMPARED, ALWAYS_MEASURED
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.files import RUN_FILE, read_json
from seetune.core.findings import counted
from seetune.core.manifest import damage
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.data.known_rows import read_known_rows
from seetune.distributed.ranks import Ranks
from seetune.inference.records import rewards_digest
from seetune.metrics.functions import code_digest
from seetune.model.pinning import TrainingSources
from seetune.training.checkpoints import format1
from seetune.training.checkpoints.folder import START_AGAIN, Checkpoint
from seetune.training.progress import Progress

FREE_TO_CHANGE = {
    *("cache_dir", "media_timeout", "template", "enable_thinking", "print_param_status", "max_nonfinite_steps"),
    # Their effect is in the step size and the data's digest, which are compared instead.
    *("per_device_train_batch_size", "gradient_accumulation_steps", "dataset", "dataset_dir", "media_dir"),
    *("encoding", "columns", "ignore_columns", "prompt", "box_frame", "pixel_range", "split_by", "folder_splits"),
    *("classes", "eval_dataset", "eval_on_each_dataset", "on_bad_row", "max_bad_share", "allow_media_hosts"),
    *("dataloader_num_workers", "preprocessing_num_workers", "overwrite_cache"),
}
NAME_WEIGHTS = {
    *("model_name_or_path", "model_revision", "model_hub", "adapter_name_or_path", "adapter_folder"),
    *("ref_model", "ref_model_adapters", "teacher_model", "teacher_adapters"),
}
"""The weights themselves are compared, so these may change. Only format 1 has nothing but the names."""
THE_DATA = "the data"
FIXED_ROWS = "the rows that augment does not move"
MEASURE_KEYS = (
    *SECTIONS["generation"].model_fields,
    *("loss_average", "custom_metric", "predict_with_generate", "compute_accuracy"),
    *ALWAYS_MEASURED,
)
"""With the rows, they decide what an evaluation reports."""
_ONLY_START = ("overwrite_output_dir", "resume_from_checkpoint", "force_resume")


def identity(config: RunConfig, plan: Plan, corpus: Corpus) -> dict[str, Any]:
    """Returns all that decides the updates. A resume with any of it changed would not be the same run."""
    found: dict[str, Any] = {}
    stages, free = (ALWAYS_COMPARED, config.stage.name), {*FREE_TO_CHANGE, *config.stage.free_keys}
    for name in ("model", "prompt", "media", "rows", "data", "tuning", *stages, "reference", "optimizer", "schedule"):
        found |= config.sections[name].model_dump(mode="json", exclude=free)
    found |= config.stage.compared_as()
    found |= config.hardware.model_dump(include={"bf16", "fp16", "pure_bf16"})
    if config.data.augment:
        found[FIXED_ROWS] = int(corpus.column("fixed")[corpus.train].sum())  # box_frame may change it, and no token
    else:
        del found["augment"]  # stored runs hold digests of an identity without it
    found["the step size (batch size x accumulation x ranks)"] = plan.step_size
    found[THE_DATA] = corpus.digest(corpus.train)
    return found


def stored_identity(config: RunConfig, plan: Plan, corpus: Corpus) -> dict[str, Any]:
    """Returns the identity that a checkpoint keeps. It lacks the weights' names, since their digests are compared."""
    return {key: value for key, value in identity(config, plan, corpus).items() if key not in NAME_WEIGHTS}


def differences(one: dict[str, Any], other: dict[str, Any], one_is: str, other_is: str) -> list[str]:
    """Returns a line for each key that differs. One that only one side knows is from a later release, and is none."""
    changed = [key for key in one if key in other and one[key] != other[key]]
    return [f"  {key}: {one[key]} {one_is}, {other[key]} {other_is}" for key in changed]


def evaluation_digest(config: RunConfig, corpus: Corpus) -> str:
    """Returns the digest of the rows and settings that decide what an evaluation reports."""
    settings = config.flat()
    rows = {name: corpus.digest(ids) for name, ids in corpus.evaluation.items()}
    rewards = rewards_digest(config)
    measure = {key: settings[key] for key in (*MEASURE_KEYS, *(() if rewards else config.stage.evaluation_keys()))}
    if rewards:
        measure["rewards"] = rewards
    accepted = [corpus.example(example_id).accepted for example_id in corpus.held_out().tolist()]
    if any(accepted):
        measure["accepted"] = accepted
    if code := code_digest(settings["custom_metric"]):
        measure["custom_metric"] += code
    if settings["task"] != "auto":
        measure["task"] = settings["task"]
    if measure["json_schema"] is None:  # stored runs hold digests without it
        del measure["json_schema"]
    return digest_of([rows, measure])


def command_digest(config: RunConfig, corpus: Corpus, without: Collection[str] = ()) -> str:
    """Returns the digest of all that the command asks for, less the keys in `without`."""
    settings = {key: value for key, value in config.flat().items() if key not in (*_ONLY_START, *without)}
    return digest_of([settings, evaluation_digest(config, corpus)])


@dataclass(frozen=True)
class Resume:
    """A checkpoint, and the command that is to go on from it. All ranks call its methods together."""

    checkpoint: Checkpoint
    record: ModelRecord | None
    """The checkpoint's."""
    config: RunConfig
    corpus: Corpus
    plan: Plan
    ranks: Ranks
    report: Reporter
    was_ungrouped: bool = False
    """Whether format 1 did not group this model's rows by their media, as we do now."""

    def check(self, sources: TrainingSources, asked: ModelSettings) -> None:
        """Refuses other settings, rows or weights than the checkpoint's, unless `force_resume` is set."""
        folder, settings = self.checkpoint.folder, self.config.output
        if not self.checkpoint.pieces:
            raise ConfigError(f"{folder} was saved with save_only_model, so it cannot be resumed; {START_AGAIN}.")
        changes = self._changes(sources, asked)
        if not changes:
            return
        changed = "\n".join(changes)
        if not settings.force_resume:
            fix = "remove resume_from_checkpoint to start again" if settings.resume_from_checkpoint else START_AGAIN
            raise ConfigError(
                f"{folder} is from a run with other settings:\n{changed}\n"
                f"Set force_resume: true to go on with the new ones, or {fix}."
            )
        self.report(Note(f"force_resume: going on with changed settings:\n{changed}", warning=True))
        only_shortened = all(change.startswith(("  max_steps:", "  num_train_epochs:")) for change in changes)
        if self.checkpoint.progress.step >= self.plan.total_steps and not only_shortened:
            raise ConfigError(
                f"force_resume: no step is left after {folder}, so nothing would be trained with the new "
                f"settings. Name an earlier checkpoint, raise max_steps, or {START_AGAIN}."
            )

    def _changes(self, sources: TrainingSources, asked: ModelSettings) -> list[str]:
        """Returns a line for each difference. Format 1 stored the model's settings as `asked`, not pinned."""
        corpus = self.corpus
        then, now = self.checkpoint.identity, identity(self.config, self.plan, corpus)
        is_format_1 = self.checkpoint.format_version == 1
        if is_format_1:
            now |= asked.model_dump(mode="json", include={"model_revision", "adapter_name_or_path"})
            now[THE_DATA] = format1.data_digest(corpus, corpus.train)
        data_digest = now.pop(THE_DATA)
        changes = differences({"augment": {}} | then, {"augment": {}} | now, "then", "now")
        if data_digest != then[THE_DATA]:
            changes.append(f"  {THE_DATA}: the training rows now have other tokens or media{self._new_rows()}")
        if is_format_1 and self.config.data.group_by_media and (self.was_ungrouped or format1.regroups(corpus)):
            changes.append("  group_by_media: pictures are now grouped by their content, which gives another order")
        if self.record:
            changes += sources.changes_since(self.record, self.config.stage.reference_role.name)
        return changes

    def _new_rows(self) -> str:
        corpus = self.corpus
        then = self.ranks.leader_only(lambda: read_known_rows(self.checkpoint.folder))
        if then is None:
            return ""
        used = self.plan.used_rows()
        new = np.sort(used[~np.isin(corpus.column("content")[used], then.trained)])
        return f". New or changed: {counted(len(new), 'row')}, such as {corpus.origin(int(new[0]))}" if len(new) else ""

    def has_finished(self, output: Path) -> bool:
        """Returns whether the folder holds the result of this very command, from a later step than the checkpoint."""
        if self.config.output.resume_from_checkpoint or self.config.output.force_resume:
            return False
        step = self.ranks.leader_only(lambda: self._finished_at(output))
        if step is not None:
            self.report(Note(f"The run in {output} has finished at step {step}, so nothing is left to do."))
        return step is not None

    def _finished_at(self, output: Path) -> int | None:
        run = read_json(output / RUN_FILE)
        finished = run.get("finished", {})
        # If a key that the run did not know changes its rows, `check` has refused already.
        newer_keys = SECTION_OF.keys() - run.get("settings", {}).keys()
        if finished.get("asked") != command_digest(self.config, self.corpus, without=newer_keys):
            return None
        if finished["step"] <= self.checkpoint.progress.step or damage(output):
            return None
        return finished["step"]

    def continued(self, fresh: Progress) -> Progress:
        """Returns the checkpoint's progress, less the evaluations and best step that `fresh` would find another way."""
        earlier = self.checkpoint.progress
        line = [*earlier.line, (fresh.run_id, earlier.step)]
        progress = replace(earlier, line=line, measured_with=fresh.measured_with, best_by=fresh.best_by)
        if self.checkpoint.format_version == 1 and self._measures_as_format_1_did():
            return progress
        other_rows = progress.measured_with != earlier.measured_with
        if other_rows:
            for entry in progress.history:
                if any(name.startswith("eval_") for name in entry):
                    entry["outdated"] = True
        if earlier.best_step is not None and (other_rows or progress.best_by != earlier.best_by):
            return replace(progress, best_metric=None, best_step=None, evaluations_since_best=0)
        return progress

    def _measures_as_format_1_did(self) -> bool:
        record, settings = self.record, self.config.flat()
        if record is None:
            return False
        keys = (*MEASURE_KEYS, "metric_for_best_model", "greater_is_better", "eval_on_each_dataset")
        same_rows = record.run.get("held_out_digest") == format1.data_digest(self.corpus, self.corpus.held_out())
        return same_rows and all(record.settings.get(key, settings[key]) == settings[key] for key in keys)
