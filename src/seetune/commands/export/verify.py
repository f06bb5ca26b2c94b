"""Checks that an export loads in a fresh process, with the trained model's logits and the prompts of training."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from seetune.commands.export import reloading
from seetune.config.schema import MediaSettings
from seetune.core.conversation import Role, Turn, Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import read_json
from seetune.core.processes import child_environment, python_command
from seetune.families.base import Family
from seetune.families.chat.calling import plain_for, plain_roles
from seetune.inference.generation import next_prompt, stock_inputs

TOLERANCES = {"merge": (1e-3, 0.2), "reload": (1e-5, 2e-2)}
"""In float32, and in half precision, where merging rounds every weight."""
RELOAD_SECONDS = 3600
PROBE_SIZE = 112, 84
QUESTION = "What is this?"
IMAGE_SIZE, VIDEO_SIZE = (1920, 1080), (640, 360)
"""Large enough to show whether the saved pixel limits hold."""
CONVERSATION = (" Hello.\n", "<think>\nA greeting.\n</think>\n\nHi.", "Why?", "Because.", QUESTION)
SHOWN_TOKENS = 12


def probe_inputs(family: Family) -> dict[str, Tensor]:
    """Returns the stock model's arguments for a question, which is about an image of noise if it takes one."""
    if not family.vision.kinds:
        return stock_inputs([next_prompt([Turn("user", (QUESTION,))], family)], [], family)
    width, height = PROBE_SIZE
    prompt = next_prompt([Turn("user", (Visual("image", ("a probe",), width, height), QUESTION))], family)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    inputs = stock_inputs([prompt], [family.vision.pixels(prompt.media[0], [noise])], family)
    return {name: tensor.clone() for name, tensor in inputs.items()}


def reloaded_logits(
    folder: Path, probe: dict[str, Tensor], family: Family, media: MediaSettings, device: torch.device, report: Reporter
) -> Tensor:
    """Returns the probe's logits from a fresh process. Warns where the saved processor writes other prompts."""
    prompts = probe_prompts(family, media, folder)
    report(Working("loading the result in a fresh process"))
    with tempfile.TemporaryDirectory(prefix="seetune-") as scratch:
        save_file({name: tensor.contiguous() for name, tensor in probe.items()}, Path(scratch, "probe"))
        Path(scratch, "prompts").write_text(json.dumps({name: prompt.request for name, prompt in prompts.items()}))
        loader = "stock" if family.stock else "ours"
        command = python_command(reloading.__name__, str(folder), scratch, device.type, loader)
        run = partial(subprocess.run, env=child_environment(), stdin=subprocess.DEVNULL, capture_output=True)
        try:
            run(command, check=True, timeout=RELOAD_SECONDS)
        except subprocess.SubprocessError as error:
            said = (getattr(error, "stderr", None) or str(error).encode()).decode(errors="replace").strip()
            raise ConfigError(f"The merged model does not load again, so nothing was exported: {said[-600:]}") from None
        result = {name: tensor.clone() for name, tensor in load_file(Path(scratch, "result")).items()}
    for difference in differences(prompts, result, family):
        report(Note(difference, warning=True))
    return result["logits"]


def checked_error(step: str, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> float:
    """Returns the relative error of the logits after the merge or the reload, and refuses one that is too large."""
    got, wanted = (logits - logits.mean(-1, keepdim=True) for logits in (got, wanted))
    error = float((got - wanted).norm() / wanted.norm())
    exact, rounded = TOLERANCES[step]
    tolerance = exact if dtype == torch.float32 else rounded
    if not error <= tolerance:  # NaN too
        fix = "" if dtype == torch.float32 else " Try infer_dtype=float32."
        raise ConfigError(
            f"After the {step}, the logits differ by {error:.1e}, and {tolerance:g} is allowed, so nothing was "
            f"exported.{fix}"
        )
    return error


@dataclass(frozen=True)
class Prompt:
    """A probe for the saved processor, with the tokens that training writes for it."""

    request: dict[str, Any]
    """As `reloading.written_by` takes it."""
    ids: list[int]


def probe_prompts(family: Family, media: MediaSettings, folder: Path) -> dict[str, Prompt]:
    """Returns the probes by their names in messages. There are none if transformers lacks the model's processor."""
    if not family.stock:
        return {}
    roles: tuple[Role, Role] = "user", "assistant"
    image = Visual("image", ("a probe",), *IMAGE_SIZE)
    prompts = {}
    if "image" in family.vision.kinds:
        prompts["a large image"] = _prompt([Turn("user", (image, QUESTION))], family, image=IMAGE_SIZE)
    if not family.renderer.fixed_prompt:
        prompts["a conversation"] = _prompt([Turn(roles[n % 2], (one,)) for n, one in enumerate(CONVERSATION)], family)
    if family.vision.takes_video:
        samples = read_json(folder / "video_preprocessor_config.json").get("do_sample_frames")
        prompts["a video"] = _video_prompt(family, media, stride=3 if samples and not family.spec.generic else 1)
        if family.spec.generic:  # its model card says which frames to send
            prompts["a video"].request["options"] = {"do_sample_frames": False, "return_metadata": True}
    return prompts


def _video_prompt(family: Family, media: MediaSettings, stride: int) -> Prompt:
    """Returns a probe with a clip of which training takes every `stride`-th frame, without any rounding."""
    taken = min(max(8, media.video_minlen), media.video_maxlen)
    frames = stride * (taken - 1) + 1
    seconds = (taken + 0.5) / media.video_fps
    rate = frames / seconds
    times = tuple(number / rate for number in range(0, frames, stride))
    video = Visual("video", ("a probe",), *VIDEO_SIZE, times=times, rate=taken / seconds)
    return _prompt([Turn("user", (video, QUESTION))], family, video=(*VIDEO_SIZE, frames, rate))


def _prompt(turns: list[Turn], family: Family, **media: Any) -> Prompt:
    def part(item: Any) -> dict[str, str]:
        return {"type": item.kind} if isinstance(item, Visual) else {"type": "text", "text": item}

    ids = next_prompt(turns, family).input_ids.tolist()
    if fixed := family.renderer.fixed_prompt:
        return Prompt({"text": fixed.request(family.processor.image_token, QUESTION), **media}, ids)
    messages = [{"role": turn.role, "content": [part(item) for item in turn.content]} for turn in turns]
    return Prompt({"messages": plain_for(plain_roles(family.processor), messages), **media}, ids)


def differences(prompts: Mapping[str, Prompt], written: Mapping[str, Tensor], family: Family) -> Iterator[str]:
    """Yields a warning for each probe that the saved processor has `written` in other tokens."""
    for name, prompt in prompts.items():
        ours, theirs = prompt.ids, written[name].tolist()
        if ours == theirs:
            continue
        slots = [sum(token in family.vision.slot_ids for token in ids) for ids in (ours, theirs)]
        if slots[0] != slots[1]:
            one, other = (f"{count:,} tokens of media" for count in slots)
        else:
            one, other = first_difference(ours, theirs, family)
        yield f"For {name}, training writes {one} where the saved processor writes {other}. Engines will do as it does."


def first_difference(ours: list[int], theirs: list[int], family: Family) -> list[str]:
    """Returns the quoted text of each around the first token in which they differ."""
    common = min(len(ours), len(theirs))
    place = next((n for n in range(common) if ours[n] != theirs[n]), common)
    near = slice(max(place - SHOWN_TOKENS, 0), place + SHOWN_TOKENS)
    return [repr(family.tokenizer.decode(ids[near])) for ids in (ours, theirs)]
