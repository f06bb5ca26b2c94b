"""ms-swift's media limits and box format, which depend on the kind of model, as keys that a run stores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from seetune.config.dialects.reading import Reading
from seetune.config.dialects.swift_variables import BOX_FORMAT, IN_TOKENS, KEY_OF
from seetune.config.rules import no_effect
from seetune.config.values import as_type
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.files import read_json
from seetune.core.hubs import model_source

TOKEN_SIDE = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), 28),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), 32),
}
"""The side of one token in pixels, for the model types whose media ms-swift sizes with qwen_vl_utils."""
DEFAULT_TOKENS = {"image_max_pixels": 16_384, "image_min_pixels": 4, "video_max_pixels": 768, "video_min_pixels": 128}
DEFAULT_FRAMES = {"video_minlen": 4, "video_maxlen": 768}


def model_type_of(settings: Mapping[str, Any]) -> str:
    """Returns the model's type. It is empty for a folder without a config, which loading refuses later."""
    name, hub = str(settings["model_name_or_path"]), settings.get("model_hub")
    cache, revision = settings.get("cache_dir"), str(settings.get("model_revision", "main"))
    if name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir():
        raise ConfigError(f"--model: there is no folder {name}. Give a model folder or a hub name.")
    try:
        source = model_source(name, hub, cache, settings.get("ms_hub_token"), revision, with_weights=False)
    except ConfigError as error:
        raise ConfigError(f"--model: {error}\nFor the Hugging Face hub, add --use_hf true.") from None
    file = Path(source, "config.json")
    if not Path(source).is_dir():
        from huggingface_hub import hf_hub_download  # only here, since its import takes a while

        try:
            token = settings.get("hf_hub_token")
            file = Path(hf_hub_download(name, file.name, revision=revision, cache_dir=cache, token=token))
        except (OSError, ValueError) as error:
            raise ConfigError(f"--model: cannot load '{name}'. Give a model folder or a hub name.\n{error}") from None
    return str(read_json(file).get("model_type", ""))


def take_media(reading: Reading, variables: Mapping[str, str], model_type: str) -> None:
    """Translates the media limits and the box format. A key of ours that is given wins over the variables."""
    side = TOKEN_SIDE.get(model_type)
    values, sources = _limits(reading, variables, side)
    if side:
        box_format = variables.get(BOX_FORMAT, "legacy")
        values["box_tokens"] = box_format == "legacy"
        if box_format not in ("legacy", "new"):
            reading.refusals.append(f"{BOX_FORMAT} is '{box_format}'. Write legacy or new.")
    else:
        idle = [name for name in (*IN_TOKENS, BOX_FORMAT) if name in variables]
        reading.notes += no_effect(dict.fromkeys(idle, "it is for Qwen2-VL and its successors"))
    for key, name in sources.items():
        if key in reading.settings:
            reading.notes.append(Note(f"{name}: no effect, because {key} wins."))
        else:
            reading.written_as[key] = name
            reading.notes.append(Note(f"{name} sets {key}: {values[key]}."))
    reading.default(**values)
    own_norm = "none" if model_type == "qwen2_5_vl" else "norm1000"
    norm = reading.word("norm_bbox", own_norm)
    if norm != own_norm and model_type:
        reading.refuse("norm_bbox", norm, "boxes are scaled as the model was trained to read them; remove the flag")


def _limits(reading: Reading, variables: Mapping[str, str], side: int | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the value of each key, and the variable or flag that it comes from unless it is a default."""
    values: dict[str, Any] = {}
    sources = {}
    if side:
        values = {key: tokens * side**2 for key, tokens in DEFAULT_TOKENS.items()} | DEFAULT_FRAMES
    for name, key in KEY_OF.items():
        if name in variables:
            values[key] = variables[name]
            sources[key] = name
    for name, key in IN_TOKENS.items():
        if name in variables and side:
            values[key] = as_type(name, PositiveInt, variables[name]) * side**2
            sources[key] = name
    if "max_pixels" in reading.settings:  # ms-swift applies it first, and the model's own limit after it
        limit = as_type("--max_pixels", PositiveInt, reading.settings.pop("max_pixels"))
        if limit <= as_type("MAX_PIXELS", PositiveInt, values.get("image_max_pixels", limit)):
            values["image_max_pixels"] = limit
            sources["image_max_pixels"] = "--max_pixels"
    if side and "video_minlen" not in sources:
        most = reading.settings.get("video_maxlen", values["video_maxlen"])
        values["video_minlen"] = min(values["video_minlen"], as_type("FPS_MAX_FRAMES", PositiveInt, most))
    return values, sources
