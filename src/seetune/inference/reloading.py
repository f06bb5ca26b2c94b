"""Loads an exported folder as another program would, and answers a probe: `python -m ... FOLDER SCRATCH DEVICE LOADER`.

Only the two families that transformers lacks go through seetune's loader.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from seetune.core.device import open_device
from seetune.core.outside_code import OWN_CODE_ONLY, forget_kernel_names

QUESTION = "What is this?"
IMAGE_SIZES = {"small": (112, 84), "large": (1920, 1080)}
"""The first goes through the model. The second shows whether the saved pixel limits hold."""


def probe_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    with torch.no_grad():
        logits = model.eval()(
            **{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False
        ).logits
    return logits[0, -32:].float().cpu()


def _stock(folder: str) -> tuple[Any, dict[str, Tensor]]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    has_start = text.startswith(processor.tokenizer.bos_token or "\0")
    inputs = processor(text=[text], images=[Image.new("RGB", IMAGE_SIZES["large"])], add_special_tokens=not has_start)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    forget_kernel_names(config)
    model, found = AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype="auto", output_loading_info=True, **OWN_CODE_ONLY
    )
    if faults := [*found["missing_keys"], *found["unexpected_keys"]]:
        raise SystemExit(f"the tensor {faults[0]} is missing or unexpected")
    return model, {"input_ids": torch.tensor(list(inputs["input_ids"][0]))}


def _ours(folder: str) -> tuple[Any, dict[str, Tensor]]:
    from seetune.config.schema import SECTIONS, RunConfig
    from seetune.core.events import ignore
    from seetune.families import load_family
    from seetune.model.weights import BaseWeights

    config = RunConfig.model_validate({name: {} for name in SECTIONS} | {"model": {"model_name_or_path": folder}})
    return BaseWeights(config.model, load_family(config, ignore)).load(), {}


if __name__ == "__main__":
    folder, scratch, device, loader = sys.argv[1:]
    model, written = (_stock if loader == "stock" else _ours)(folder)
    logits = probe_logits(model.to(open_device(use_cpu=device == "cpu")), load_file(Path(scratch, "probe")))
    save_file(written | {"logits": logits.contiguous()}, Path(scratch, "result"))
