"""The steps from a merged export to the files of llama.cpp."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGUFWriter
from transformers import PreTrainedConfig

from seetune.commands.export.engines import context_for
from seetune.commands.export.gguf.architectures import require_table
from seetune.commands.export.gguf.language import context_of, language_metadata
from seetune.commands.export.gguf.language_tensors import language_tensors
from seetune.commands.export.gguf.modelfile import modelfile, ollama_notes
from seetune.commands.export.gguf.overview import substitutes_of
from seetune.commands.export.gguf.quantize import quantize, quantizer
from seetune.commands.export.gguf.splitting import splitter_of
from seetune.commands.export.gguf.template import chat_template
from seetune.commands.export.gguf.tokenizer import add_name, add_tokenizer, described, token_notes
from seetune.commands.export.gguf.towers import tower_metadata, tower_of
from seetune.commands.export.gguf.verify import Verifier
from seetune.commands.export.gguf.vision import picture_notes, vision_tensors
from seetune.commands.export.gguf.weights import Weights
from seetune.commands.export.gguf.writer import TYPES, Written, write_gguf
from seetune.commands.export.record import licence_of
from seetune.config.runs import OpenedRun
from seetune.config.schema import GenerationSettings, RunConfig
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import GGUF_FILE, MMPROJ_FILE, MODELFILE, read_json, write_text
from seetune.core.results import ServerCheck, Verified
from seetune.families.base import Family
from seetune.inference.generation import decoding_options
from seetune.inference.traits import saw_video


@dataclass(frozen=True)
class Converted:
    """How far the files were verified, and what the card is to say of serving them."""

    verified: Verified
    notes: list[str]
    server_check: ServerCheck | None


def refuse_unconvertible(family: Family, config: RunConfig) -> None:
    """Raises the errors that need no weights to be found."""
    # The config object of a model that came with code of its own may be that of a relative.
    require_table(PreTrainedConfig.get_config_dict(family.source, **config.model.hub_options)[0]["model_type"])
    language_metadata(family.config)
    splitter_of(described(family))
    if tower := tower_of(family.config):
        tower_metadata(tower, family.config, family.processor.image_processor)
    if config.export.gguf_type not in ("auto", *TYPES):
        quantizer(config.export.gguf_type)


def convert(merged: Path, staging: Path, run: OpenedRun, family: Family, report: Reporter) -> Converted:
    """Writes the files into `staging`. `merged` is the ordinary export, and may take scratch files too."""
    weights = Weights(merged)
    metadata, licence = model_metadata(merged, run, family), licence_of(run)
    _add_licence(metadata, licence)
    add_name(metadata, staging.parent.resolve().name)  # it lies in the export's folder
    substitutes = substitutes_of(family)
    metadata.add_chat_template(chat_template(merged, family, substitutes))
    gguf_type = run.config.export.gguf_type
    report(Working(f"writing {GGUF_FILE}"))
    tensors = partial(substitutes.applied, partial(language_tensors, weights, family.config))
    if gguf_type in TYPES:
        written = write_gguf(staging / GGUF_FILE, metadata, tensors, gguf_type)
    else:
        unquantized = write_gguf(merged / GGUF_FILE, metadata, tensors, "f16")
        report(Working(f"quantizing to {gguf_type}"))
        written = quantize(merged / GGUF_FILE, staging / GGUF_FILE, unquantized, tensors, gguf_type)
    report(_account_of(GGUF_FILE, written, gguf_type))
    mmproj = _write_mmproj(staging, weights, family, gguf_type if gguf_type in TYPES else "f16", report)
    weights.require_accounted()
    for reason, count in Counter(weights.left_out.values()).items():
        report(Note(f"{count} of the model's tensors are left out, because {reason}."))
    context = context_for(run, context_of(family.config)[0])
    write_text(staging / MODELFILE, modelfile(family, run.config.generation, context, licence))
    notes = _serving_notes(merged, run, family, report)
    report(Working("comparing the files with the merged model"))
    verifier = Verifier(merged, family, substitutes, run.config.export.gguf_check_seconds)
    checked = verifier.check(staging / GGUF_FILE, mmproj, gguf_type)
    if gguf_type not in TYPES and checked.differs:  # a K-quant's own rounding would hide a fault of the conversion
        verifier.check(merged / GGUF_FILE, mmproj, "f16")
    for note in (*checked.notes(), *map(Note, picture_notes(family, substitutes))):
        report(note)
        notes.append(note.text.partition("\n")[0])  # the lines of a log name this machine's paths
    return Converted("tensors" if checked.misses else "llama-server", notes, checked.figures)


def _write_mmproj(staging: Path, weights: Weights, family: Family, gguf_type: str, report: Reporter) -> Path | None:
    if not (tower := tower_of(family.config)):
        return None
    report(Working(f"writing {MMPROJ_FILE}"))
    metadata = tower_metadata(tower, family.config, family.processor.image_processor)
    tensors = partial(vision_tensors, weights, tower, family.config)
    report(_account_of(MMPROJ_FILE, write_gguf(staging / MMPROJ_FILE, metadata, tensors, gguf_type), gguf_type))
    return staging / MMPROJ_FILE


def _serving_notes(merged: Path, run: OpenedRun, family: Family, report: Reporter) -> list[str]:
    """Warns of what the files cannot carry. Returns the card's sentences on that and on the tokenizer."""
    lost = []
    context, cause = context_of(family.config)
    if cause:
        lost.append(f"The context is limited to {context:,} tokens, because {cause}.")
    if run.config.generation.num_beams > 1:
        lost.append("The run answered by beam search, which llama.cpp does not have.")
    if saw_video(run.record, unknown=False):
        lost.append("The run was trained on video, which llama.cpp's build 9222 and Ollama do not take.")
    lost += ollama_notes(family, run.config.generation)
    for text in lost:
        report(Note(text, warning=True))
    return [*lost, *token_notes(family, _stops(merged))]


def _stops(merged: Path) -> list[int]:
    stops = read_json(merged / "generation_config.json")["eos_token_id"]
    return stops if isinstance(stops, list) else [stops]


def model_metadata(merged: Path, run: OpenedRun, family: Family) -> GGUFWriter:
    """Returns the keys of model.gguf, but for its name, its licence and its chat template."""
    metadata = language_metadata(family.config)
    metadata.add_type("model")
    _add_sampling(metadata, run.config.generation)
    config = type(family.config).from_pretrained(merged)  # its vocabulary may have grown
    add_tokenizer(metadata, family, config.get_text_config().vocab_size, _stops(merged))
    return metadata


def _add_licence(metadata: GGUFWriter, licence: dict[str, Any]) -> None:
    for key, value in licence.items():
        metadata.add_string(
            f"general.{key.replace('_', '.')}", ",".join(value) if isinstance(value, list) else str(value)
        )


def _add_sampling(metadata: GGUFWriter, settings: GenerationSettings) -> None:
    """Every value is named, since llama.cpp's own defaults sample."""
    options: dict[str, Any] = {"temperature": 0.0, "top_k": 0, "top_p": 1.0} | decoding_options(settings)
    metadata.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")  # the order of transformers
    metadata.add_sampling_temp(options["temperature"])
    metadata.add_sampling_top_k(options["top_k"])
    metadata.add_sampling_top_p(options["top_p"])
    metadata.add_sampling_min_p(0.0)
    metadata.add_sampling_penalty_repeat(options["repetition_penalty"])
    if options["repetition_penalty"] != 1:
        metadata.add_sampling_penalty_last_n(-1)  # the whole context


def _account_of(file: str, written: Written, gguf_type: str) -> Note:
    counts = Counter(kind.name for kind in written.types.values())
    shares = ", ".join(f"{count} in {kind}" for kind, count in counts.most_common())
    text = f"{file} has {len(written.types)} tensors: {shares}"
    if written.fell_back:
        text += f". {len(written.fell_back)} of them fell back to other types, since {gguf_type} cannot hold them"
    return Note(f"{text}.")
