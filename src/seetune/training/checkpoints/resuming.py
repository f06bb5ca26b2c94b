"""How this start of a run relates to the checkpoint that it goes on from, if there is one."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.schema import SECTION_OF, SECTIONS, STAGES
from seetune.core.digests import digest_of, file_digest
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.files import RUN_FILE, read_json
from seetune.core.findings import counted
from seetune.core.manifest import damage
from seetune.data.corpus import Corpus
from seetune.data.known_rows import KnownRows, read_known_rows, trained_in
from seetune.distributed.ranks import Ranks
from seetune.inference.metrics import metric_file
from seetune.model.pinning import TrainingSources
from seetune.training.checkpoints import format1
from seetune.training.checkpoints.folder import Checkpoint
from seetune.training.checkpoints.resume import START_AGAIN, THE_DATA, check_resumable, differences
from seetune.training.history import choice_of_best, outdate
from seetune.training.progress import Progress
from seetune.training.schedule import Course, Intervals
from seetune.training.start import Start

MEASURE_KEYS = (
    *SECTIONS["generation"].model_fields,
    *("loss_average", "custom_metric", "predict_with_generate", "compute_accuracy"),
    *(key for stage in STAGES.values() for key in stage.evaluation_keys),
)
"""With the rows, they decide what an evaluation reports."""
_ONLY_START = ("overwrite_output_dir", "resume_from_checkpoint", "force_resume")


@dataclass(frozen=True)
class Resuming:
    start: Start
    corpus: Corpus
    course: Course
    ranks: Ranks
    report: Reporter

    def progress(self) -> Progress:
        start_id, checkpoint = self.ranks.leader_only(lambda: uuid.uuid4().hex), self.start.checkpoint
        if checkpoint is None:
            return Progress(start_id, [(start_id, 0)])
        earlier = checkpoint.progress
        return replace(earlier, line=[*earlier.line, (start_id, earlier.step)])

    def check(self, identity: dict[str, Any], sources: TrainingSources) -> None:
        checkpoint, record = self.start.checkpoint, self.start.record
        if checkpoint is None:
            return
        if checkpoint.format_version == 1:
            as_asked = self.start.asked.model.model_dump(
                mode="json", include={"model_revision", "adapter_name_or_path"}
            )
            identity = identity | as_asked | {THE_DATA: format1.data_digest(self.corpus, self.corpus.train)}
        changes = differences(checkpoint.identity, {**identity, THE_DATA: checkpoint.identity[THE_DATA]}, "then", "now")
        if identity[THE_DATA] != checkpoint.identity[THE_DATA]:
            changes.append(f"  {THE_DATA}: the training rows now have other tokens or media{self._new_rows()}")
        if checkpoint.format_version == 1 and self.start.config.data.group_by_media and format1.regroups(self.corpus):
            changes.append("  group_by_media: pictures are now grouped by their content, which gives another order")
        changes += sources.changes_since(record) if record else []
        check_resumable(checkpoint, changes, self.start.config.output, self.report)
        shortened = ("  max_steps:", "  num_train_epochs:")
        if checkpoint.progress.step >= self.course.plan.total_steps and not all(
            c.startswith(shortened) for c in changes
        ):
            raise ConfigError(
                f"force_resume: no step is left after {checkpoint.folder}, so nothing would be trained with the new "
                f"settings. Name an earlier checkpoint, raise max_steps, or {START_AGAIN}."
            )

    def _new_rows(self) -> str:
        checkpoint, corpus = self.start.checkpoint, self.corpus
        then = self.ranks.leader_only(lambda: read_known_rows(checkpoint.folder) if checkpoint else None)
        if then is None:
            return ""
        used = self.course.plan.used_rows()
        new = np.sort(used[~np.isin(corpus.column("content")[used], then.trained)])
        return f". New or changed: {counted(len(new), 'row')}, such as {corpus.origin(int(new[0]))}" if len(new) else ""

    @property
    def asked(self) -> str:
        """The digest of all that this command asks for."""
        return self._asked_without(())

    def _asked_without(self, keys: Collection[str]) -> str:
        settings = {key: value for key, value in self.start.config.flat().items() if key not in (*_ONLY_START, *keys)}
        return digest_of([settings, self._measured_with()])

    def has_finished(self, output: Path) -> bool:
        """Whether the folder holds the result of this very command, from a later step than its newest checkpoint."""
        checkpoint, settings = self.start.checkpoint, self.start.config.output
        if checkpoint is None or settings.resume_from_checkpoint or settings.force_resume:
            return False

        def last_step() -> int:
            run = read_json(output / RUN_FILE)
            # If a key that the run did not know changes its rows, `check` has refused already.
            finished, newer = run.get("finished", {}), SECTION_OF.keys() - run.get("settings", {}).keys()
            later = finished.get("asked") == self._asked_without(newer) and finished["step"] > checkpoint.progress.step
            return finished["step"] if later and not damage(output) else 0

        if step := self.ranks.leader_only(last_step):
            self.report(Note(f"The run in {output} has finished at step {step}, so nothing is left to do."))
        return bool(step)

    def outdate_evaluations(self, progress: Progress) -> bool:
        """Returns whether the best step must be chosen again."""
        settings, checkpoint = self.start.config.output, self.start.checkpoint
        measured_with, best_by = self._measured_with(), choice_of_best(self.course.best_metric, settings)
        if checkpoint and checkpoint.format_version == 1 and self._measures_as_format_1_did():
            progress.measured_with, progress.best_by = measured_with, best_by
        lost_best = outdate(progress, measured_with, best_by)
        return lost_best and bool(settings.load_best_model_at_end or settings.early_stopping_steps)

    def contenders(self, earlier: list[Checkpoint]) -> list[Checkpoint]:
        """Those that a run with the present settings would have evaluated."""
        plan = self.course.plan
        calendar = Intervals(self.start.config, plan.steps_per_epoch, plan.total_steps)
        return [
            one for one in earlier if one.pieces and calendar.evaluates(one.progress.step) and not damage(one.folder)
        ]

    def known_rows(self) -> KnownRows:
        checkpoint, content = self.start.checkpoint, self.corpus.column("content")
        used = self.course.plan.used_rows()
        own, held_out = np.unique(content[used]), content[self.corpus.set_aside]

        def known() -> KnownRows:
            before = trained_in(self.start.earlier_folders())
            if seen := int(np.isin(held_out, np.setdiff1d(before.trained, own)).sum()):
                text = f"The model was trained on {counted(seen, 'evaluation row')} before, so its scores are too good."
                self.report(Note(text, warning=True))
            then = read_known_rows(checkpoint.folder) if checkpoint else None
            if then and (moved := int(np.isin(then.held_out, np.setdiff1d(own, then.trained)).sum())):
                text = f"Training now takes {moved:,} of the rows that were held out, since the split has changed."
                self.report(Note(text, warning=True))
            places = np.union1d(self.corpus.column("place")[used], before.places)
            pictures = np.union1d(self.corpus.pictures(used)[1], before.pictures)
            return KnownRows(np.union1d(own, before.trained), places, pictures, held_out, before.complete)

        return self.ranks.leader_only(known)

    def _measured_with(self) -> str:
        settings, corpus = self.start.config.flat(), self.corpus
        rows = {name: corpus.digest(ids) for name, ids in corpus.evaluation.items()}
        measure = {key: settings[key] for key in MEASURE_KEYS}
        if any(accepted := list(map(corpus.accepted, corpus.held_out().tolist()))):
            measure["accepted"] = accepted
        if code := metric_file(settings["custom_metric"]):
            measure["custom_metric"] += file_digest(code)
        return digest_of([rows, measure])

    def _measures_as_format_1_did(self) -> bool:
        record, settings = self.start.record, self.start.config.flat()
        if record is None:
            return False
        keys = (*MEASURE_KEYS, "metric_for_best_model", "greater_is_better", "eval_on_each_dataset")
        same_rows = record.run.get("held_out_digest") == format1.data_digest(self.corpus, self.corpus.held_out())
        return same_rows and all(record.settings.get(key, settings[key]) == settings[key] for key in keys)
