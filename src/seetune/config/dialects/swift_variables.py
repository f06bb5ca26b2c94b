"""ms-swift's variables, which come from the environment, a config file's `ENV` and `--model_kwargs`."""

import os
from collections.abc import Mapping
from typing import Any

from seetune.config.dialects.reading import Reading
from seetune.config.values import Options, as_type
from seetune.core.events import Note

KEY_OF = {
    "MAX_PIXELS": "image_max_pixels",
    "MIN_PIXELS": "image_min_pixels",
    "VIDEO_MAX_PIXELS": "video_max_pixels",
    "VIDEO_MIN_PIXELS": "video_min_pixels",
    "FPS": "video_fps",
    "FPS_MIN_FRAMES": "video_minlen",
    "FPS_MAX_FRAMES": "video_maxlen",
    "ROOT_IMAGE_DIR": "media_dir",
}
IN_TOKENS = {
    "IMAGE_MAX_TOKEN_NUM": "image_max_pixels",
    "IMAGE_MIN_TOKEN_NUM": "image_min_pixels",
    "VIDEO_MAX_TOKEN_NUM": "video_max_pixels",
    "VIDEO_MIN_TOKEN_NUM": "video_min_pixels",
}
BOX_FORMAT = "QWENVL_BBOX_FORMAT"
_IDLE = {
    "the checkpoint's own processor decides": """
        IMAGE_FACTOR FRAME_FACTOR SPATIAL_MERGE_SIZE MAX_RATIO MAX_NUM INPUT_SIZE VIDEO_MAX_NUM MAX_SLICE_NUMS""",
    "VIDEO_MAX_PIXELS and FPS_MAX_FRAMES limit a video": "VIDEO_TOTAL_PIXELS VIDEO_SEGMENTS MAX_NUM_FRAMES",
}
IDLE = {name: reason for reason, names in _IDLE.items() for name in names.split()}
READ = {*KEY_OF, *IN_TOKENS, *IDLE, BOX_FORMAT, "USE_HF"}


def in_file(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in as_type("ENV", Options, settings.get("env") or {}).items()}


def take_variables(reading: Reading) -> dict[str, str]:
    """Returns the variables. As in ms-swift, `--model_kwargs` wins over the environment, and that over the file."""
    variables = in_file(reading.settings) | os.environ
    reading.settings.pop("env", None)
    for name, value in as_type("--model_kwargs", Options, reading.settings.pop("model_kwargs", {})).items():
        if name.upper() not in READ:
            reading.refuse("model_kwargs", name, "seetune knows no such variable; remove it")
        variables[name.upper()] = str(value)
    variables = {name: value.strip() for name, value in variables.items() if value.strip()}
    reading.notes += [Note(f"{name}: no effect, because {why}.") for name, why in IDLE.items() if name in variables]
    return variables


def unread_variables() -> list[Note]:
    """Returns a note for each of ms-swift's variables that is set although another dialect is read."""
    keys = KEY_OF | IN_TOKENS | {BOX_FORMAT: "box_tokens"}
    return [
        Note(f"{name}: no effect, because it is ms-swift's variable and is read only beside --model. Set {key}.")
        for name, key in keys.items()
        if os.environ.get(name)
    ]
