"""What a card says on the hub: the whole card of a run's own result, and how to download an export."""

import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from seetune.config.paths import model_name_only
from seetune.core import VERSION
from seetune.core.source import ModelSource
from seetune.core.task import Task
from seetune.reporting.card import plain
from seetune.reporting.usage import fenced, literal, question_of

_DOWNLOAD = "\n## Download\n\nThe commands above expect the model in a folder:\n\n"


@dataclass(frozen=True)
class Loading:
    """What it takes to load a run's result."""

    is_adapter: bool
    sees: bool
    model_class: str | None
    """transformers' own, if it has one."""
    embedding_rows: int | None
    """Those of an adapter that has more than its base."""
    keys: dict[str, Any]
    """The settings that load an adapter's base as training did."""


def with_download(card: str, name: str, folder: str) -> str:
    """`name` is the repository, with `@` and its branch unless that is the main one."""
    repository, _, branch = name.partition("@")
    command = ["hf", "download", repository, *(["--revision", branch] if branch else []), "--local-dir", folder]
    return card.partition(_DOWNLOAD)[0] + _DOWNLOAD + "\n".join(fenced(shlex.join(command), "sh")) + "\n"


def run_card(
    name: str, source: ModelSource, loading: Loading, task: Task, licence: dict[str, Any], training: str
) -> str:
    """Returns the card of an adapter or of a fully trained model."""
    base = model_name_only(source.base)
    about: dict[str, Any] = {
        "library_name": "peft" if loading.is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if loading.sees else "text-generation",
        "tags": ["seetune"],
    }
    if source.commit:
        about["base_model"] = base
    repository, _, branch = name.partition("@")
    keys = {"model_name_or_path": repository, "model_revision": branch or None}
    if loading.is_adapter:
        keys = {"model_name_or_path": base, "adapter_name_or_path": name} | loading.keys
    what = "A LoRA adapter for" if loading.is_adapter else "Fine-tuned from"
    lines = ["---", yaml.safe_dump(about | licence).strip(), "---", "", f"# {plain(repository.partition('/')[2])}", ""]
    lines += [f"{what} {plain(base)}, made with seetune {VERSION}. The base model's licence applies."]
    lines += [*([training] if training else []), "", "## Use", ""]
    lines += [*question_of(task), "seetune writes prompts and prepares pictures as in training:", ""]
    words = [f"{key}={value}" for key, value in keys.items() if value is not None]
    lines += fenced(shlex.join(["seetune", "chat", *words]), "sh")
    if loading.model_class:
        lines += ["", "Other programs load the weights too, but do not know training's settings for prompts:", ""]
        lines += fenced(_stock_loading(_arguments(repository, branch), source, loading), "python")
    lines += ["", "For a serving engine, give the same keys to `seetune export`, which saves those settings with it."]
    return "\n".join(lines) + "\n"


def _stock_loading(tuned: str, source: ModelSource, loading: Loading) -> str:
    model, processor = loading.model_class, "AutoProcessor" if loading.sees else "AutoTokenizer"
    lines = ["from peft import PeftModel"] if loading.is_adapter else []
    lines += [f"from transformers import {processor}, {model}", ""]
    if loading.is_adapter:
        lines += [f"base = {model}.from_pretrained({_arguments(model_name_only(source.base), source.commit)})"]
        if loading.embedding_rows:
            lines += [f"base.resize_token_embeddings({loading.embedding_rows})"]
        lines += [f"model = PeftModel.from_pretrained(base, {tuned})"]
    else:
        lines += [f"model = {model}.from_pretrained({tuned})"]
    return "\n".join([*lines, f"{processor.removeprefix('Auto').lower()} = {processor}.from_pretrained({tuned})"])


def _arguments(name: str, revision: str | None) -> str:
    return literal(name) + (f", revision={literal(revision)}" if revision else "")
