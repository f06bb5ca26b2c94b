"""What `train` settles before it loads a model: the checkpoint to go on from, its settings, and the folder."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.dialects.dataset_info import with_datasets
from seetune.config.model_record import ModelRecord, keys_at_default, read_record
from seetune.config.rules import local_inputs
from seetune.config.schema import ModelSettings, RunConfig
from seetune.core import files
from seetune.core.device import spec_of
from seetune.core.errors import ConfigError, model_named_by
from seetune.core.events import Note, Reporter, Working
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.output import LEDGER, LOCK, OutputFolder
from seetune.core.source import ModelSource
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.model.pinning import TrainingSources, folders_of, identified
from seetune.model.precision import precision_keys
from seetune.model.source import check_adapters, digest_ahead, pinned, pinned_for_its_adapters
from seetune.training.checkpoints.folder import Checkpoint, find_checkpoint

_OF_A_TRAINER = (*files.WEIGHT_FILES, files.TRAINER_STATE, files.LOG_FILE, "all_results.json")
"""If one of these is not ours, the folder is another trainer's output."""


@dataclass(frozen=True)
class Start:
    """One start of `train`: its settings, and the checkpoint that it goes on from, if there is one."""

    asked: RunConfig
    """As given, with the defaults of the run's own time."""
    config: RunConfig
    """The same with the precision chosen, and with commits in place of hub branches."""
    reference: ModelSettings | None
    """The reference model, if the stage needs one and it is another than the one that trains."""
    checkpoint: Checkpoint | None
    record: ModelRecord | None
    """The checkpoint's."""
    await_digests: Callable[[], None]
    """Waits for the digests of the weights, which are being taken in the background."""
    notes: list[Note]

    def earlier_folders(self) -> list[Path]:
        """Returns the folders of the models that this start goes on from."""
        folders = folders_of(self.config.model)
        return [*folders, self.checkpoint.folder] if self.checkpoint else folders

    def record_of_run(self, sources: TrainingSources, run: dict[str, Any]) -> ModelRecord:
        earlier = self.record or ModelRecord(settings={})
        settings = self.config.flat()
        kept = [key for key in earlier.defaults if key in settings and settings[key] == earlier.settings.get(key)]
        return ModelRecord(
            settings=settings,
            defaults=sorted({*keys_at_default(self.config), *kept}),
            working_directory=str(Path.cwd()),
            source=sources.start,
            reference=sources.reference,
            run=run,
        )

    def sources(self, ranks: Ranks, report: Reporter) -> TrainingSources:
        """Identifies the weights that the run starts from, and those of its reference."""
        model = self.config.model
        forced = self.config.output.force_resume
        report(Working("checking the model's weights", slow=True))
        self.await_digests()
        start = identified(model, ranks, report, self.asked.model.model_revision)
        fix = "To train on it as it is, set force_resume: true."
        ranks.leader_only(lambda: check_adapters(model, start, lambda found: forced or found.renamed, fix, report))
        return TrainingSources(start, self._reference_source(ranks, report))

    def _reference_source(self, ranks: Ranks, report: Reporter) -> ModelSource | None:
        if self.reference is None:
            return None
        stage = self.config.stage
        try:
            with model_named_by(stage.reference_role.model):
                return identified(self.reference, ranks, report, _reference_revision(self.asked))
        except ConfigError:
            same = self.record and self.record.settings.get("ref_model") == self.config.reference.ref_model
            runs_in_steps = stage.completion_tokens or stage.reference_role.stands_alone
            if self.record and same and not runs_in_steps:  # its scores are kept, so a resume can do without it
                return self.record.reference
            raise


def reference_model(config: RunConfig, model: ModelSettings) -> ModelSettings | None:
    """Returns the settings of the reference model, or None if that is the model as it starts to train."""
    role, settings = config.stage.reference_role, config.flat()
    if config.changed(role.model, role.adapters, role.bits):
        names = {
            "model_name_or_path": settings[role.model] or model.model_name_or_path,
            "adapter_name_or_path": tuple(settings[role.adapters]),
            "adapter_folder": None,
            "quantization_bit": settings[role.bits],
        }
        if names["model_name_or_path"] != model.model_name_or_path:
            names["model_revision"] = _reference_revision(config)
        return model.model_copy(update=names)
    if model.adapter_name_or_path and not (model.create_new_adapter or config.stage.reference_keeps_adapter):
        return model.model_copy(update={"adapter_name_or_path": model.adapter_name_or_path[:-1]})
    return None


def _reference_revision(asked: RunConfig) -> str:
    """A revision of the model means nothing in the repository of an unrelated one."""
    role = asked.stage.reference_role
    is_unrelated = role.stands_alone and asked.flat()[role.model] != asked.model.model_name_or_path
    return "main" if is_unrelated else asked.model.model_revision


def find_start(config: RunConfig, notes: list[Note], output: OutputFolder, ranks: Ranks, report: Reporter) -> Start:
    """Finds the checkpoint to go on from, and fixes the settings that a resume must find the same."""

    def find() -> tuple[Checkpoint | None, ModelRecord | None]:
        checkpoint = find_checkpoint(config.output, output.path, report) if config.output.do_train else None
        return checkpoint, read_record(checkpoint.folder) if checkpoint else None

    checkpoint, record = ranks.leader_only(find)
    asked = config
    if record:
        asked, notes = _as_it_began(config, notes, record)
    earlier = record.source if record else None
    model = ranks.leader_only(lambda: pinned(asked.model, earlier) if earlier else pinned_for_its_adapters(asked.model))
    chosen = _with_precision(asked.with_model(model), checkpoint, ranks)
    reference = reference_model(asked, model) if asked.stage.needs_reference else None
    if reference:
        own = reference
        reference = ranks.leader_only(lambda: pinned(own, record.reference if record else None))
    return Start(asked, chosen, reference, checkpoint, record, digest_ahead(model), notes)


def _as_it_began(config: RunConfig, notes: list[Note], record: ModelRecord) -> tuple[RunConfig, list[Note]]:
    """Returns the settings with the defaults of the run's time, which may give it other files, and their notes."""
    then = record.with_its_defaults(config)
    if (then.data.folder_splits, then.data.eval_dataset) == (config.data.folder_splits, config.data.eval_dataset):
        return then, notes
    _, outdated = with_datasets(config)
    then, on_data = with_datasets(then)
    return then, [note for note in notes if note not in outdated] + on_data


def _with_precision(config: RunConfig, checkpoint: Checkpoint | None, ranks: Ranks) -> RunConfig:
    """Returns the settings with the precision named, so that the run resumes and answers alike on any machine."""
    oldest = min(ranks.gather(spec_of(ranks.device)), key=lambda device: device.has_bf16)
    keys = precision_keys(config.hardware, oldest, checkpoint.identity if checkpoint else None)
    if checkpoint and checkpoint.identity["bf16"] and keys["bf16"] and oldest.is_gpu and not oldest.has_bf16:
        raise ConfigError(
            f"{checkpoint.folder} is from a run in bfloat16, which the {oldest.name} lacks. To go on in float16, set "
            "fp16: true and force_resume: true, without bf16."
        )
    return config.with_changes(**keys)


def protect_files(config: RunConfig, family: Family, output: OutputFolder) -> None:
    """Refuses a run that would replace one of its inputs, or a file of the user's."""
    settings = config.output
    if not settings.do_train and files.matching(output.path, files.OF_A_MODEL) and read_record(output.path):
        raise ConfigError(
            f"output_dir: {output.path} holds a model whose results this evaluation would replace. Choose another "
            f"folder, or run `seetune eval {output.path}`."
        )
    written = _names_written(config, family, output)
    output.refuse_inputs(local_inputs(config), [*written, "checkpoint-[0-9]*"] if settings.do_train else written)
    another_trainers = not all(map(output.once_wrote, files.matching(output.path, _OF_A_TRAINER)))
    # With overwrite_output_dir, another trainer's files are renamed when their names are needed.
    if not (another_trainers and settings.overwrite_output_dir):
        output.require_free(written)


def _names_written(config: RunConfig, family: Family, output: OutputFolder) -> list[str]:
    """Returns the names and patterns of the files that the run may write into the output folder."""
    if not config.output.do_train:
        return list(files.SCORE_RECORDS)
    names = [*files.RUN_RECORDS, *files.RESULT_RECORDS, *files.WEIGHT_FILES, *read_manifest(output.path)]
    names += [MANIFEST, files.MODEL_FILE, files.ROWS_FILE, files.ADAPTER_CONFIG, "generation_config.json"]
    names.append(f"training_*{config.stage.main_measure}.png")
    if not config.tuning.uses_lora:
        names += ["config.json", "model.safetensors.index.json"]
    if config.stage.needs_reference:
        names.append(files.REFERENCE_FILE)
    if config.stage.logs_completions:
        names += [files.COMPLETIONS_FILE, files.GROUPS_FILE]
    if config.output.do_predict:
        names.append(files.EVALUATION_FILE)
    # Only the tokenizer and the processor know what their files are called.
    if any(path.is_file() and path.name not in (LOCK, LEDGER, files.STATUS_FILE) for path in output.foreign(["*"])):
        with tempfile.TemporaryDirectory(prefix="seetune-") as scratch, files.writing(Path(scratch)):
            family.save_side_files(Path(scratch))
            names += [path.name for path in Path(scratch).iterdir()]
    return names
