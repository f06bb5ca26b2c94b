"""What makes an engine answer from an export as `eval` did, and what it must be told besides."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from huggingface_hub import metadata_load
from transformers.utils.hub import cached_file

from seetune.config.model_record import ModelRecord, read_record
from seetune.config.runs import OpenedRun
from seetune.config.schema import GenerationSettings, RunConfig
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.files import read_json, write_json
from seetune.core.hubs import model_source
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.generation import SAMPLING_DEFAULTS, decoding_options

ROWS_LOOKED_AT = 1000
_ONLY_ENGINES_APPLY = ("presence_penalty", "frequency_penalty")


def traits_of(corpus: Corpus, family: Family, earlier: Sequence[Path]) -> dict[str, bool]:
    """What serving must know of a run's rows and no setting tells. It is kept in run.json, under `traits`.

    `earlier` are the folders of the models that the run goes on from.
    """
    ids = np.unique(corpus.train)
    drawn = np.random.default_rng(0).permutation(ids)[:ROWS_LOOKED_AT].tolist()
    samples = (corpus.example(example_id).sequences[0] for example_id in drawn)
    answers = (family.renderer.text_of(sample.input_ids[sample.answer_start :].tolist()).strip() for sample in samples)
    records = filter(None, map(read_record, earlier))
    return {
        "video": bool(corpus.column("videos")[ids].any()) or any(map(_saw_video, records)),
        "always_thinks": all(family.renderer.without_thought(answer) != answer for answer in answers),
    }


def _traits(record: ModelRecord | None) -> dict[str, bool]:
    return record.run.get("traits", {}) if record else {}


def _saw_video(record: ModelRecord | None) -> bool:
    """If nothing says, it may have."""
    return _traits(record).get("video", True)


def with_trained_thinking(run: OpenedRun) -> RunConfig:
    """Unset, `enable_thinking` follows each row. If all of them think, the model never saw a prompt that does not."""
    if run.config.prompt.enable_thinking is None and _traits(run.record).get("always_thinks"):
        return run.config.with_changes(enable_thinking=True)
    return run.config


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
    saw_video = _saw_video(run.record)
    for engine, flags in family.vision.save_video_sampling(folder, saw_video).items():
        notes.append(f"To sample video as in training, start {engine} with `{flags}`.")
        if saw_video:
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


def licence_of(run: OpenedRun) -> dict[str, Any]:
    """The keys of the base's model card that state it. A base without a readable card has none."""
    settings, stated = run.base or run.config.model, None
    with suppress(OSError, ValueError, yaml.YAMLError, ConfigError):
        access = *settings.modelscope_access, settings.model_revision
        source = model_source(settings.model_name_or_path, *access, with_weights=False)
        stated = metadata_load(cached_file(source, "README.md", **settings.hub_options) or "")
    if not stated or not stated.get("license"):
        return {}
    if not str(stated.get("license_link")).startswith("https://"):  # else it names a file beside the base
        stated.pop("license_link", None)
    return {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}
