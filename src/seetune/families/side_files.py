"""Changes to the files that transformers saves beside the weights, for the other programs that read them."""

import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from seetune.core.files import read_json, replacing, write_json

OWN_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
"""transformers 4 looks for each part of a processor in a file of its own."""
_NAMES_A_PLACE = re.compile(r"(path|_file|_dir)$")


def change_processor(folder: Path, part: str, values: dict[str, Any]) -> None:
    """Sets the values in both files that describe that part of the processor."""
    if own := read_json(folder / OWN_FILES[part]):
        write_json(folder / OWN_FILES[part], own | values)
    if part in (whole := read_json(folder / "processor_config.json")):
        write_json(folder / "processor_config.json", whole | {part: whole[part] | values})


def use_older_tokenizer_keys(folder: Path, input_names: list[str]) -> None:
    """Rewrites the tokenizer's config for transformers 4. Release 5 reads both spellings."""
    config = read_json(folder / "tokenizer_config.json")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = input_names  # 4 would add token_type_ids, which `generate` refuses
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    write_json(folder / "tokenizer_config.json", config)


def remove_local_paths(folder: Path) -> None:
    """Removes the paths that older releases of transformers noted in a base's files, which an export copies."""
    for file in folder.glob("*config.json"):
        stored = read_json(file)
        if (cleaned := _without_paths(stored)) != stored:
            write_json(file, cleaned)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(inner) for key, inner in value.items() if not _is_local_path(key, inner)}


def _is_local_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not _NAMES_A_PLACE.search(key):
        return False
    return value.startswith(("~", ".")) or value.count("/") > 1 or bool(PureWindowsPath(value).anchor)


def change_tensor(folder: Path, ending: str, change: Callable[[Tensor], Tensor]) -> None:
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            names, metadata = [name for name in stored.keys() if name.endswith(ending)], stored.metadata()  # noqa: SIM118
        for name in names:
            tensors = load_file(file)
            old = tensors[name]
            tensors[name] = change(old)
            # The tensors are mapped from the file, so it cannot be written in place.
            with replacing(file) as partial:
                save_file(tensors, partial, metadata)
            if index := read_json(folder / "model.safetensors.index.json"):
                totals, fewer = index["metadata"], old.numel() - tensors[name].numel()
                totals["total_size"] -= fewer * old.itemsize
                if "total_parameters" in totals:
                    totals["total_parameters"] -= fewer
                write_json(folder / "model.safetensors.index.json", index)
