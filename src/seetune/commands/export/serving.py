"""What makes an engine answer from an export as `eval` did, and what it must be told besides."""

from pathlib import Path

from seetune.config.runs import OpenedRun
from seetune.config.schema import GenerationSettings
from seetune.core.events import Note, Reporter
from seetune.core.files import read_json, write_json
from seetune.families.base import Family
from seetune.inference.generation import SAMPLING_DEFAULTS, decoding_options
from seetune.inference.traits import saw_video

_ONLY_ENGINES_APPLY = ("presence_penalty", "frequency_penalty")


def prepare_serving(run: OpenedRun, family: Family, folder: Path, report: Reporter) -> list[str]:
    """Completes the folder of a merged model. Returns what its card is to say of serving it."""
    settings = run.config.generation
    _save_decoding(folder / "generation_config.json", settings, family)
    how = "samples as the run did" if settings.samples else "is greedy"
    notes = [f"Unless a request says otherwise, decoding {how}."]
    if family.renderer.written_specials:
        notes.append(
            "Answers may hold special tokens. vLLM keeps them, and SGLang needs "
            '`"skip_special_tokens": false` in each request.'
        )
    has_video = saw_video(run.record)
    for engine, flags in family.vision.save_video_sampling(folder, has_video).items():
        notes.append(f"To sample video as in training, start {engine} with `{flags}`.")
        if has_video:
            report(Note(f"To sample video as in training, start {engine} with {flags}"))
    return [*notes, *family.serving_notes()]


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
