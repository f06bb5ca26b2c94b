"""What an export says of its origin and of serving it. Exports get published, so it names no local folder."""

from dataclasses import replace
from pathlib import Path

from seetune.commands.export.engines import Engines, served_name
from seetune.commands.export.licence import licence_of
from seetune.config.model_record import BEFORE_THE_KEY, ModelRecord
from seetune.config.paths import model_name_only
from seetune.config.runs import OpenedRun
from seetune.config.schema import GenerationSettings, MediaSettings
from seetune.core.conversation import Object, ObjectList, Visual
from seetune.core.files import EXPORT_FILE, read_json, write_json, write_text
from seetune.core.results import ExportResult
from seetune.core.source import ModelSource, remember_place
from seetune.core.task import Task
from seetune.families.base import Family
from seetune.families.chat.calling import plain_roles
from seetune.inference.generation import SAMPLING_DEFAULTS, decoding_options
from seetune.inference.records import PROMPT_KEYS, answering_settings
from seetune.inference.tasks import trained_task
from seetune.inference.traits import saw_video
from seetune.reporting.card import Serving, model_card, training_described
from seetune.reporting.evaluations import Evaluation, current_evaluations
from seetune.reporting.usage import Interface

_ONLY_ENGINES_APPLY = ("presence_penalty", "frequency_penalty")
_TWO_OBJECTS = ObjectList(
    Visual("image", (), 448, 448), (Object("CLASS", (0.1, 0.2, 0.4, 0.5)), Object("OTHER CLASS", (0.5, 0.6, 0.9, 0.8)))
)


def write_export_record(staging: Path, run: OpenedRun, source: ModelSource, dtype: str) -> None:
    """Writes the export's settings and origin. `source` is what was merged."""
    config = run.config
    # A fully trained model was made from what its own record names.
    made_from = source if source.adapters or run.record is None else run.record.source
    settings = config.prompt.model_dump(mode="json", include={"template", *PROMPT_KEYS})
    settings |= config.media.model_dump(mode="json", exclude={"allow_media_hosts"}) | {"infer_dtype": dtype}
    settings |= config.rows.model_dump(include={"mask_history", "box_frame"})
    # Without it, `val_size` on the run's data would draw rows that were trained on.
    settings["split_by"] = run.record.settings["split_by"] if run.record else config.data.split_by
    settings |= config.generation.model_dump(mode="json", exclude_defaults=True, exclude={"infer_dtype"})
    if made_from and run.base:
        if made_from.commit:
            settings |= {"model_name_or_path": made_from.base, "model_revision": made_from.commit}
        else:
            base = Path(run.base.model_name_or_path).expanduser()
            remember_place(made_from, str(base.resolve() if base.is_dir() else base))
    traits = {key: value for key, value in run.record.run.items() if key == "traits"} if run.record else {}
    if task := trained_task(run.record):
        traits["task"] = task.model_dump(mode="json", exclude={"constant"})
    record = ModelRecord(settings=settings, source=_without_folders(made_from) if made_from else None, run=traits)
    write_json(
        staging / EXPORT_FILE, record.model_dump(mode="json", include={"format_version", "settings", "source", "run"})
    )


def _without_folders(source: ModelSource) -> ModelSource:
    adapters = tuple(adapter.model_copy(update={"name": model_name_only(adapter.name)}) for adapter in source.adapters)
    return source.model_copy(update={"base": model_name_only(source.base), "adapters": adapters})


def write_card(
    staging: Path,
    run: OpenedRun,
    source: ModelSource,
    family: Family,
    result: ExportResult,
    engines: Engines,
    notes: list[str],
) -> None:
    """Writes the model card. `notes` are its sentences on serving the model."""
    rests_on = run.record.rests_on if run.record and source.adapters else None
    if rests_on and any(rests_on.differences(source.with_first(-1))):
        notes = [*notes, "The adapter was trained on another model than the one that it is merged into here."]
    name = result.folder.resolve().name
    base = run.base.model_name_or_path if run.base else None
    parts = run.record.run.get("parts", []) if run.record else []
    evaluations = _evaluations_of(run, source)
    task, interface = trained_task(run.record) or Task(), _interface(family, run.config.generation)
    if result.format == "gguf":
        interface = replace(interface, served_as=served_name(result.folder))
    serving = Serving(engines.commands(Path(name)), [*notes, *engines.notes()])
    training = training_described(run.record, run.folder)
    card = model_card(
        name, base, family.name, task, interface, result.dtype, parts, evaluations, serving, licence_of(run), training
    )
    write_text(staging / "README.md", card)


def _interface(family: Family, generation: GenerationSettings) -> Interface:
    fixed, vision = family.renderer.fixed_prompt, family.vision
    interface = Interface(
        classes=_stock_classes(family) if family.stock else None,
        end=family.tokenizer.decode([family.stop_id]),
        max_new_tokens=generation.max_new_tokens,
        plain_roles=() if fixed else tuple(plain_roles(family.processor)),
        request=tuple(fixed.request(family.processor.image_token, "") or ()) if fixed else None,
    )
    if "image" not in vision.kinds:
        return interface
    return replace(interface, box_example=vision.list_text(_TWO_OBJECTS), box_units=vision.box_units())


def _stock_classes(family: Family) -> tuple[str, str]:
    if family.config.model_type.endswith("_thinker"):
        return family.model_class.__name__, "AutoProcessor"
    if family.vision.kinds:
        return "AutoModelForImageTextToText", "AutoProcessor"
    return "AutoModelForCausalLM", "AutoTokenizer"


def _evaluations_of(run: OpenedRun, source: ModelSource) -> list[Evaluation]:
    """Returns the stored evaluations of the very weights and settings that are exported."""
    if run.folder is None:
        return []
    weights, settings = source.fingerprint(), answering_settings(run.config)

    def is_of_them(evaluation: Evaluation) -> bool:
        if "settings" not in evaluation:  # format 1 knows only that it is of the folder's weights
            return not run.named_on_purpose
        if "max_new_tokens" in evaluation.get("changed", ()):  # a trial beside an evaluation with longer answers
            return False
        then = MediaSettings().model_dump(mode="json") | BEFORE_THE_KEY | evaluation["settings"]  # newer keys too
        return evaluation.get("weights") == weights and all(then.get(key) == settings[key] for key in settings)

    found = list(filter(is_of_them, current_evaluations(run.folder)))
    whole = {one.get("data_files") for one in found if not one.get("drawn")}
    return [one for one in found if not (one.get("drawn") and one["data_files"] in whole)]


def prepare_serving(run: OpenedRun, family: Family, folder: Path) -> list[str]:
    """Makes engines answer from the folder as `eval` did. Returns what its card is to say of serving it."""
    _save_decoding(folder / "generation_config.json", run.config.generation, family)
    family.vision.save_video_sampling(folder, saw_video(run.record))
    notes = decoding_notes(run.config.generation)
    if family.renderer.written_specials:
        notes.append(
            "Answers may hold special tokens. vLLM keeps them, and SGLang needs "
            '`"skip_special_tokens": false` in each request.'
        )
    return [*notes, *family.serving_notes()]


def decoding_notes(settings: GenerationSettings) -> list[str]:
    how = "samples as the run did" if settings.samples else "is greedy"
    notes = [f"Unless a request says otherwise, decoding {how}."]
    if settings.json_schema:
        notes.append(
            f"seetune holds answers to the JSON Schema under `json_schema` in {EXPORT_FILE}. Other programs do so only "
            "if a request gives them that schema."
        )
    return notes


def _save_decoding(file: Path, settings: GenerationSettings, family: Family) -> None:
    # With `_from_model_config`, transformers 4 may prefer the values in config.json.
    replaced = {*SAMPLING_DEFAULTS, *_ONLY_ENGINES_APPLY, "_from_model_config"}
    options = {key: value for key, value in read_json(file).items() if key not in replaced} | decoding_options(settings)
    if not settings.samples:
        options["temperature"] = 0.0  # engines do not read do_sample
    elif options["top_k"] == 0:
        options["top_k"] = len(family.tokenizer)  # SGLang refuses 0, and transformers takes a missing one for 50
    if family.renderer.written_specials:
        options["skip_special_tokens"] = False
    write_json(file, options)
