"""Loads an exported folder as another program would, and answers a probe: `python -m ... FOLDER SCRATCH DEVICE LOADER`.

Only the two families that transformers lacks go through seetune's loader.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)
from transformers.video_utils import VideoMetadata

from seetune.core.device import open_device
from seetune.core.outside_code import OWN_CODE_ONLY, forget_kernel_names
from seetune.families.chat.calling import on_fixed_day


def probe_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    if "pixel_values" in inputs:  # Kimi-VL does not cast them itself
        inputs = inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)}
    with torch.no_grad():
        logits = model.eval()(
            **{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False
        ).logits
    return logits[0, -32:].float().cpu()


def written_by(processor: Any, prompt: dict[str, Any]) -> list[int]:
    """Returns the tokens that the processor writes for a prompt.

    It has `messages`, or the `text` for a processor that writes the prompt by itself. It may have the size of an
    `image`, or the size, frames and rate of a `video`.
    """
    media: dict[str, Any] = dict(prompt.get("options", {}))
    if "image" in prompt:
        media["images"] = [Image.new("RGB", tuple(prompt["image"]))]
    if "video" in prompt:
        width, height, frames, rate = prompt["video"]
        media["videos"] = [np.zeros((frames, height, width, 3), dtype=np.uint8)]
        media["video_metadata"] = [
            VideoMetadata(frames, rate, duration=frames / rate, frames_indices=list(range(frames)))
        ]
    if "text" in prompt:
        return [*map(int, processor(text=prompt["text"], **media)["input_ids"][0])]
    template = on_fixed_day(processor.chat_template)
    if template == processor.chat_template:  # SmolVLM2 has another for video, which it takes only if none is named
        template = None
    text = processor.apply_chat_template(
        prompt["messages"], chat_template=template, add_generation_prompt=True, tokenize=False
    )
    has_start = text.startswith(getattr(processor, "tokenizer", processor).bos_token or "\0")
    return [*map(int, processor(text=[text], **media, add_special_tokens=not has_start)["input_ids"][0])]


def stock_model(folder: str) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, "thinker_config", config)  # the part of an Omni model that writes text
    forget_kernel_names(config)
    takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model, found = (AutoModelForImageTextToText if takes_images else AutoModelForCausalLM).from_pretrained(
        folder, config=config, dtype="auto", output_loading_info=True, **OWN_CODE_ONLY
    )
    if faults := [*found["missing_keys"], *found["unexpected_keys"]]:
        raise SystemExit(f"the tensor {faults[0]} is missing or unexpected")
    return model


def _stock(folder: str, prompts: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    model = stock_model(folder)
    takes_images = type(model.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    processor = (AutoProcessor if takes_images else AutoTokenizer).from_pretrained(folder, trust_remote_code=False)
    return model, {name: torch.tensor(written_by(processor, prompt)) for name, prompt in prompts.items()}


def _ours(folder: str, prompts: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    from seetune.config.schema import RunConfig
    from seetune.core.events import ignore
    from seetune.families import load_family
    from seetune.model.weights import BaseWeights

    config = RunConfig.from_keys({"model_name_or_path": folder})
    return BaseWeights(config.model, load_family(config, ignore)).load(), {}


if __name__ == "__main__":
    folder, scratch, device, loader = sys.argv[1:]
    prompts = json.loads(Path(scratch, "prompts").read_bytes())
    model, written = (_stock if loader == "stock" else _ours)(folder, prompts)
    logits = probe_logits(model.to(open_device(use_cpu=device == "cpu")), load_file(Path(scratch, "probe")))
    save_file(written | {"logits": logits.contiguous()}, Path(scratch, "result"))
