"""The commands and flags that make a serving engine answer as training did.

Flags are lists of words, by the engine's name. `shlex.join` writes them for a shell.
"""

import json
import math

from seetune.families.base import Family

VLLM, SGLANG, LLAMA_CPP, OLLAMA = "vLLM", "SGLang", "llama.cpp", "Ollama"
Flags = dict[str, list[str]]


def pixel_flags(family: Family) -> Flags:
    """Returns the flags that give an image the run's pixel limits. An engine that has none is left out."""
    if (areas := family.vision.image_areas()) is None:
        return {}
    limits = {"min_pixels": areas.min_pixels, "max_pixels": areas.max_pixels}
    most = max(areas.max_pixels // areas.per_token, 1)
    fewest = min(math.ceil(areas.min_pixels / areas.per_token), most)
    return {
        VLLM: ["--mm-processor-kwargs", json.dumps({"images_kwargs": limits})],
        SGLANG: ["--mm-process-config", json.dumps({"image": limits})],
        LLAMA_CPP: ["--image-min-tokens", str(fewest), "--image-max-tokens", str(most)],
    }


def video_flags(family: Family) -> Flags:
    """Returns the flags that sample and scale a video as the run did. An engine that has none is left out."""
    if (video := family.vision.video_sampling()) is None:
        return {}
    once = {"do_sample_frames": False} if video.samples_again else {}
    areas = {"min_pixels": video.min_pixels, "max_pixels": video.max_pixels}  # vLLM reads them from the processor
    for_processor = ["--mm-processor-kwargs", json.dumps(once)] if once else []
    return {
        VLLM: ["--media-io-kwargs", json.dumps({"video": video.frames}), *for_processor],
        SGLANG: ["--mm-process-config", json.dumps({"video": video.frames | areas | once})],
    }
