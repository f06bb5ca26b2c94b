"""A checkpoint's weight files: loaded strictly, and written back in the layout that they came in."""

import copy
import pickle
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.files import read_json, write_json
from seetune.core.hubs import model_source
from seetune.core.outside_code import OWN_CODE_ONLY
from seetune.core.protocols import Family

SHARD_BYTES = 5 * 10**9
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_UNREADABLE = (OSError, SafetensorError, RuntimeError, ValueError, EOFError)


def _refusal(source: str, cause: object) -> ConfigError:
    return ConfigError(f"model_name_or_path: cannot load the weights of {source}: {cause}")


def weight_files(source: str, settings: ModelSettings) -> list[Path]:
    """The files that hold the tensors of `source`, which is a family's. They are fetched if need be."""
    # ModelScope adds the weights to the folder that the family was read from.
    access = settings.cache_dir, settings.ms_hub_token, settings.model_revision
    model_source(settings.model_name_or_path, *access, with_weights=True)
    hub = settings.hub_options
    try:
        for name in _ENTRY_FILES:
            if file := cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub):
                found = get_checkpoint_shard_files(source, file, **hub)[0] if name.endswith(".json") else [file]
                break
        else:
            raise _refusal(source, "it has neither model.safetensors nor pytorch_model.bin, whole or in shards")
    except (*_UNREADABLE, KeyError) as error:
        raise _refusal(source, error) from None
    files = [Path(file) for file in found]
    if absent := [file.name for file in files if not file.is_file()]:
        raise _refusal(source, f"{absent[0]} is missing. Download it again.")
    return files


class BaseWeights:
    def __init__(self, settings: ModelSettings, family: Family) -> None:
        self._family, self._hub = family, settings.hub_options
        files = weight_files(family.source, settings)
        try:
            headers = {file: load_state_dict(str(file), map_location="meta") for file in files}
        except pickle.UnpicklingError:
            cause = "a .bin file holds more than tensors, and a model's own code is never run"
            raise _refusal(family.source, cause) from None
        except _UNREADABLE as error:
            raise _refusal(family.source, error) from None
        self._file_of = {name: str(file) for file, tensors in headers.items() for name in tensors}
        self._stored = {name: tensor for tensors in headers.values() for name, tensor in tensors.items()}
        self._conversions: Any = None

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """In the type that most values are stored in, weights stay mapped from their files, and ranks share them."""
        family, values = self._family, Counter[torch.dtype]()
        for tensor in self._stored.values():
            values[tensor.dtype] += tensor.numel()
        try:
            model, found = family.model_class.from_pretrained(
                family.source,
                config=copy.deepcopy(family.config),
                dtype=dtype or max(values, key=values.__getitem__),
                output_loading_info=True,
                **OWN_CODE_ONLY,
                **self._hub,
            )
        except _UNREADABLE as error:
            raise _refusal(family.source, error) from None
        for kind, fault in (("missing_keys", "lacks"), ("unexpected_keys", "has no place for")):
            if names := sorted(found[kind]):
                raise ConfigError(
                    f"model_name_or_path: {family.source} {fault} {len(names)} tensors, such as {names[0]}. "
                    "Its weights and config.json do not belong together; download it again."
                )
        # Private. It lists the renamings that this checkpoint needed; without it, all known ones would be undone.
        self._conversions = model._weight_conversions
        return model

    def save(
        self,
        folder: Path,
        skeleton: Any,
        tensors: dict[str, Tensor],
        shard_bytes: int = SHARD_BYTES,
        as_given: bool = False,
    ) -> None:
        """The skeleton writes the tensors, since the live model may be sharded.

        Unless `as_given`, one that was only rounded while it was loaded gets its stored values back.
        """
        skeleton._weight_conversions = self._conversions
        tensors = revert_weight_conversion(skeleton, tensors)
        carried = {name for name in self._stored if re.search(self._family.carried_tensors, name)}
        rounded = set()
        for name in tensors.keys() & self._stored.keys():
            tensor, stored = tensors[name], self._stored[name]
            if tensor.ndim == 3 and tensor.shape != stored.shape == tensor.mT.shape:  # Qwen3-VL's experts
                tensors[name] = tensor.mT.contiguous()
            if tensor.dtype.itemsize < stored.dtype.itemsize and not as_given:
                rounded.add(name)
        for file in {self._file_of[name] for name in carried | rounded}:
            for name, stored in load_state_dict(file).items():
                if name in carried or (name in rounded and torch.equal(stored.to(tensors[name].dtype), tensors[name])):
                    tensors[name] = stored.clone()
        skeleton.save_pretrained(folder, state_dict=tensors, max_shard_size=shard_bytes, save_original_format=False)
        # transformers writes a config in its own newest layout, which serving engines may not know yet.
        shutil.copyfile(cached_file(self._family.source, "config.json", **self._hub), folder / "config.json")
        if (rows := skeleton.get_input_embeddings().num_embeddings) != self._family.config.get_text_config().vocab_size:
            change_config(folder, {"vocab_size": rows})


def change_config(folder: Path, values: dict[str, Any]) -> None:
    """At the top, and in the text model's part if it has one."""
    config = read_json(folder / "config.json") | values
    if "text_config" in config:
        config["text_config"] |= values
    write_json(folder / "config.json", config)
