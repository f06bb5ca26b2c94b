"""Checks that an export loads in a fresh process, and computes what the trained model did."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from seetune.commands.export import reloading
from seetune.commands.export.prompt_check import QUESTION, differences, probe_prompts
from seetune.config.schema import MediaSettings
from seetune.core.conversation import Turn, Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.processes import child_environment, python_command
from seetune.families.base import Family
from seetune.inference.dialogue import next_prompt
from seetune.inference.generation import stock_inputs

TOLERANCES = {"merge": (1e-3, 0.2), "reload": (1e-5, 2e-2)}
"""In float32, and in half precision, where merging rounds every weight."""
RELOAD_SECONDS = 3600
PROBE_SIZE = 112, 84


def probe_inputs(family: Family) -> dict[str, Tensor]:
    """Returns the stock model's arguments for a question about an image of noise."""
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
        _reload(str(folder), scratch, device.type, "stock" if family.stock else "ours")
        result = {name: tensor.clone() for name, tensor in load_file(Path(scratch, "result")).items()}
    for difference in differences(prompts, result, family):
        report(Note(difference, warning=True))
    return result["logits"]


def _reload(*arguments: str) -> None:
    command = python_command(reloading.__name__, *arguments)
    run = partial(subprocess.run, env=child_environment(), stdin=subprocess.DEVNULL, capture_output=True)
    try:
        run(command, check=True, timeout=RELOAD_SECONDS)
    except subprocess.SubprocessError as error:
        said = (getattr(error, "stderr", None) or str(error).encode()).decode(errors="replace").strip()
        raise ConfigError(f"The merged model does not load again, so nothing was exported: {said[-600:]}") from None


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
