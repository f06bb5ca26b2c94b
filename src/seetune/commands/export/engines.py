"""The commands and flags that make a serving engine answer as training did.

Flags are lists of words, by the engine's name. `shlex.join` writes them for a shell.
"""

import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from seetune.commands.export import engine_table as table
from seetune.config.runs import OpenedRun
from seetune.core.files import GGUF_FILE, MMPROJ_FILE, MODELFILE
from seetune.families.base import Family
from seetune.families.chat.thought_marks import Marks
from seetune.families.chat.tools import TemplateTools, call_style
from seetune.inference.traits import longest_row

SEETUNE, VLLM, SGLANG, LLAMA_CPP, OLLAMA = "seetune", "vLLM", "SGLang", "llama.cpp", "Ollama"
LOOPBACK = ("--host", "127.0.0.1")
LEAST_CONTEXT = 16384
_TOOL_PARSERS = {"json": {VLLM: "hermes", SGLANG: "qwen"}, "xml": {VLLM: "qwen3_coder", SGLANG: "qwen3_coder"}}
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


def context_for(run: OpenedRun, limit: int) -> int:
    """Returns the tokens for an engine that reserves memory for all of them. `limit` is the most that it takes."""
    longest = longest_row(run.record) or run.config.rows.cutoff_len or 0
    return min(max(LEAST_CONTEXT, longest + run.config.generation.max_new_tokens), limit)


def served_name(folder: Path) -> str:
    """Returns the model's name in requests. It keeps to the rules of Ollama, which are the strictest."""
    return "-".join(re.findall("[a-z0-9_]+", folder.resolve().name.lower()))[:64] or "model"


@dataclass(frozen=True)
class StockEngines:
    """The engines for an export in transformers' layout."""

    family: Family
    model_type: str
    dtype: str
    has_gguf: bool
    """Whether the model can be exported as GGUF files too."""

    def commands(self, folder: Path) -> dict[str, str]:
        words = {SEETUNE: ["seetune", "serve", _path(folder)]}
        if self.model_type in table.IN_VLLM:
            words[VLLM] = ["vllm", "serve", _path(folder), *self._flags(VLLM, folder), "--max-model-len", "auto"]
        if self.model_type in table.IN_SGLANG:
            words[SGLANG] = ["sglang", "serve", _path(folder), *self._flags(SGLANG, folder), *self._for_sglang(folder)]
        return {engine: shlex.join(command) for engine, command in words.items()}

    def notes(self) -> list[str]:
        """Returns why an engine has no command, and what a command cannot do."""
        notes = []
        running = _stock_engines(self.model_type)
        if last := table.LAST_VLLM.get(self.model_type):
            notes.append(f"vLLM ran this kind of model only up to version {last}.")
        known = [*running, VLLM] if last else running
        if unknown := [engine for engine in (VLLM, SGLANG) if engine not in known]:
            notes.append(f"seetune knows no command for this kind of model in {' or '.join(unknown)}.")
        if self.model_type in table.OWN_PROMPT_IN_VLLM:
            notes.append("vLLM writes this model's prompts without its chat template, so they differ from training's.")
        if running and self._engine_dtype() != self.dtype:
            notes.append("vLLM and SGLang cannot run linear attention in float32, so their commands ask for bfloat16.")
        if self.has_gguf:
            ollama = "" if self.model_type in table.NOT_IN_OLLAMA else f" and {OLLAMA}"
            notes.append(f"For {LLAMA_CPP}{ollama}, export it as GGUF (`--format gguf`).")
        return notes

    def _engine_dtype(self) -> str:
        layers = getattr(self.family.config.get_text_config(), "layer_types", None) or ()
        return "bfloat16" if self.dtype == "float32" and "linear_attention" in layers else self.dtype

    def _flags(self, engine: str, folder: Path) -> list[str]:
        """Returns the flags that both engines spell alike. They read the pixel limits from the processor's files."""
        flags = [*LOOPBACK, "--served-model-name", served_name(folder), "--dtype", self._engine_dtype()]
        if not self.family.stock:
            flags.append("--trust-remote-code")
        arranger = self.family.renderer.arranger
        # A parser takes an answer for a thought until the end mark comes, so a model that does not think gets none.
        if arranger.thinking.by_default and arranger.thinking.marks.start.strip() == Marks().start.strip():
            flags += ["--reasoning-parser", "qwen3"]
        if isinstance(arranger.tools, TemplateTools) and (style := call_style(arranger.tools)):
            flags += ["--enable-auto-tool-choice"] * (engine == VLLM)
            flags += ["--tool-call-parser", _TOOL_PARSERS[style][engine]]
        return flags + video_flags(self.family).get(engine, [])

    def _for_sglang(self, folder: Path) -> list[str]:
        # Without it, a word such as "points" in the folder's path picks another model's template.
        flags = ["--chat-template", _path(folder / "chat_template.jinja")]
        if self.model_type in table.TEXT_ONLY_IN_SGLANG:
            flags.append("--enable-multimodal")
        if self._engine_dtype() == "float32":  # its default kernels take only half precision
            flags += ["--attention-backend", "triton"]
            flags += ["--mm-attention-backend", "sdpa"] * bool(self.family.vision.kinds)
        return flags


@dataclass(frozen=True)
class GgufEngines:
    """The engines for an export of GGUF files."""

    family: Family
    context: int

    def commands(self, folder: Path) -> dict[str, str]:
        name = served_name(folder)
        files = ["--model", _path(folder / GGUF_FILE)]
        if self.family.vision.kinds:
            files += ["--mmproj", _path(folder / MMPROJ_FILE)]
        flags = [*LOOPBACK, "--alias", name, "--ctx-size", str(self.context), *llama_server_flags(self.family)]
        words = {LLAMA_CPP: ["llama-server", *files, *flags]}
        if self.family.config.model_type not in table.NOT_IN_OLLAMA:
            words[OLLAMA] = ["ollama", "create", name, "--file", _path(folder / MODELFILE)]
        return {engine: shlex.join(command) for engine, command in words.items()}

    def notes(self) -> list[str]:
        *first, last = "`seetune serve`", *_stock_engines(self.family.config.model_type)
        listed = f"{', '.join(first)} and {last}" if first else last
        return [f"For {listed}, export it as safetensors (`--format safetensors`)."]


Engines = StockEngines | GgufEngines


def llama_server_flags(family: Family) -> list[str]:
    """Returns the flags with which llama-server writes training's prompt."""
    flags = pixel_flags(family).get(LLAMA_CPP, [])
    if tokens := family.vision.tokens_of_only_tile():  # later builds than 9222 would cut as many tiles as fit
        flags += ["--image-max-tokens", str(tokens)]
    thinking = family.renderer.arranger.thinking
    if thinking.active:  # it switches thinking on otherwise, whatever the template's default is
        flags += ["--reasoning", "on" if thinking.by_default else "off"]
    return flags


def _stock_engines(model_type: str) -> list[str]:
    return [engine for engine, types in ((VLLM, table.IN_VLLM), (SGLANG, table.IN_SGLANG)) if model_type in types]


def _path(path: Path) -> str:
    """Keeps a program from taking the path for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
