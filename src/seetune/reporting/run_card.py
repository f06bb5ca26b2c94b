"""What a card says on the hub: the whole card of a run's own result, and how to download an export."""

import shlex
from typing import Any

import yaml

from seetune.config.paths import model_name_only
from seetune.core import VERSION
from seetune.core.source import ModelSource
from seetune.core.task import Task
from seetune.reporting.card import plain
from seetune.reporting.usage import fenced, literal, question_of

_TEXT_CLASSES = ("AutoModelForCausalLM", "AutoTokenizer")
_DOWNLOAD = "\n## Download\n\nThe commands above expect the model in a folder:\n\n"


def with_download(card: str, name: str, folder: str) -> str:
    """`name` is the repository, with `@` and its branch unless that is the main one."""
    repository, _, branch = name.partition("@")
    command = ["hf", "download", repository, *(["--revision", branch] if branch else []), "--local-dir", folder]
    return card.partition(_DOWNLOAD)[0] + _DOWNLOAD + "\n".join(fenced(shlex.join(command), "sh")) + "\n"


def run_card(
    name: str, source: ModelSource, is_adapter: bool, sees: bool, task: Task | None, licence: dict[str, Any]
) -> str:
    """Returns the card of an adapter or of a fully trained model. `sees` is false for a text model."""
    base = model_name_only(source.base)
    about: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "tags": ["seetune"],
    }
    if source.commit:
        about["base_model"] = base
    repository, _, branch = name.partition("@")
    if is_adapter:
        what, keys = "A LoRA adapter for", [f"model_name_or_path={base}", f"adapter_name_or_path={name}"]
    else:
        what, keys = (
            "Fine-tuned from",
            [f"model_name_or_path={repository}", *[f"model_revision={branch}"] * bool(branch)],
        )
    lines = ["---", yaml.safe_dump(about | licence).strip(), "---", "", f"# {plain(repository.partition('/')[2])}", ""]
    lines += [f"{what} {plain(base)}, made with seetune {VERSION}. The base model's licence applies.", "", "## Use", ""]
    lines += question_of(task or Task())
    lines += ["seetune writes prompts and prepares pictures as in training:", ""]
    lines += fenced(shlex.join(["seetune", "chat", *keys]), "sh")
    lines += ["", "Other programs load the weights too, but do not know training's settings for prompts:", ""]
    lines += fenced(_loading(repository, branch, source if is_adapter else None, sees), "python")
    lines += ["", "For a serving engine, give the same keys to `seetune export`, which saves those settings with it."]
    return "\n".join(lines) + "\n"


def _loading(repository: str, branch: str, base: ModelSource | None, sees: bool) -> str:
    model, processor = ("AutoModelForImageTextToText", "AutoProcessor") if sees else _TEXT_CLASSES
    tuned = _arguments(repository, branch)
    lines = ["from peft import PeftModel"] if base else []
    lines += [f"from transformers import {model}, {processor}", ""]
    if base:
        lines += [f"base = {model}.from_pretrained({_arguments(model_name_only(base.base), base.commit)})"]
        lines += [f"model = PeftModel.from_pretrained(base, {tuned})"]
    else:
        lines += [f"model = {model}.from_pretrained({tuned})"]
    return "\n".join([*lines, f"{processor.removeprefix('Auto').lower()} = {processor}.from_pretrained({tuned})"])


def _arguments(name: str, revision: str | None) -> str:
    return literal(name) + (f", revision={literal(revision)}" if revision else "")
