"""What makes each engine write prompts and answers as training did."""

import shlex
from dataclasses import dataclass

from seetune.commands.evaluate.served.discovery import TRANSFORMERS
from seetune.commands.export.engines import LLAMA_CPP, OLLAMA, SEETUNE, SGLANG, VLLM, Flags, pixel_flags, video_flags
from seetune.config.schema import RunConfig
from seetune.families.base import Family

_TEMPLATE = "EXPORT/chat_template.jinja"
_THE_EXPORT = "serve this run's export with its files unchanged"


@dataclass(frozen=True)
class Cures:
    """Each is a sentence for the engine, or one for each engine if it is not known."""

    engine: str | None
    family: Family
    config: RunConfig

    def pixels(self) -> str:
        keys = self.config.media.model_dump(include={"image_size", "image_max_pixels"}, exclude_none=True)
        if areas := self.family.vision.image_areas():
            keys = {"image_min_pixels": areas.min_pixels, "image_max_pixels": areas.max_pixels}
        fixed = {OLLAMA: "there is no flag; scale large pictures down before you send them, or use another engine"}
        if not areas:
            fixed[LLAMA_CPP] = "serve the mmproj.gguf of `seetune export --format gguf`"
        return self._said(_started_with(pixel_flags(self.family)) | fixed | _with_keys(keys))

    def video(self) -> str:
        keys = self.config.media.model_dump(include={"video_fps", "video_minlen", "video_maxlen", "video_max_pixels"})
        without = dict.fromkeys((LLAMA_CPP, OLLAMA), "there is no flag, since it takes no video; use another engine")
        return self._said(_started_with(video_flags(self.family)) | without | _with_keys(keys))

    def template(self, *for_llama_cpp: str) -> str:
        flags = {engine: ["--chat-template", _TEMPLATE] for engine in (VLLM, SGLANG)}
        with_own = shlex.join(["--jinja", *for_llama_cpp])
        return self._said(
            _started_with(flags)
            | {
                LLAMA_CPP: f"start it with `{with_own}` on this run's GGUF export, and with no --chat-template",
                OLLAMA: "create the model from the export's Modelfile, with `ollama create NAME -f Modelfile`",
            }
        )

    def thinking(self, is_wanted: bool) -> str:
        return self.template("--reasoning", "on" if is_wanted else "off")

    def projector(self) -> str:
        return self._said({LLAMA_CPP: "start it with `--mmproj mmproj.gguf`"})

    def special_tokens(self) -> str:
        in_request = dict.fromkeys((VLLM, SGLANG), 'send `"skip_special_tokens": false` with each request')
        no_way = dict.fromkeys((OLLAMA, TRANSFORMERS), "there is no flag, so use another engine")
        return self._said(in_request | _started_with({LLAMA_CPP: ["--special"]}) | no_way)

    def precision(self, dtype: str) -> str:
        as_gguf = dict.fromkeys((LLAMA_CPP, OLLAMA), "export with a gguf_type of more bits, such as f16")
        flags = {engine: ["--dtype", dtype] for engine in (VLLM, SGLANG, TRANSFORMERS)}
        return self._said(_started_with(flags) | as_gguf)

    def _said(self, cures: dict[str, str]) -> str:
        if self.engine:
            otherwise = "serve this run without changing its settings" if self.engine == SEETUNE else _THE_EXPORT
            return f"For {self.engine}, {cures.get(self.engine, otherwise)}."
        return " ".join([*(f"For {engine}, {cure}." for engine, cure in cures.items()), f"Elsewhere, {_THE_EXPORT}."])


def _started_with(flags: Flags) -> dict[str, str]:
    return {engine: f"start it with `{shlex.join(words)}`" for engine, words in flags.items()}


def _with_keys(keys: dict[str, object]) -> dict[str, str]:
    return _started_with({SEETUNE: [f"{key}={value}" for key, value in keys.items()]} if keys else {})
