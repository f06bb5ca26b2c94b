"""LoRA adapters in PEFT's format: read strictly, attached in place, and written so that stock PEFT loads them."""

import copy
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.modeling_utils import load_state_dict

from seetune.config.schema import ModelSettings, TuningSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.folders import require_readable
from seetune.core.hubs import model_source
from seetune.core.manifest import MANIFEST
from seetune.core.outside_code import preload_bitsandbytes
from seetune.families.base import Family
from seetune.families.decoder import stacked_weights
from seetune.model.weights import name_strays, stray_weights

_PREFIX = "base_model.model."
_FETCHED = ("*.json", "*.safetensors", "*.bin")
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SIDE_FILES = ("non_lora_state_dict.bin", "non_lora_trainables.bin", "vit.safetensors")
"""Where Qwen-VL-Series-Finetune, LLaVA and ms-swift keep the parts that trained in full."""
_SECOND_SET = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_LLAVA_NAMES = {
    r"^model\.mm_projector\.0\.": "multi_modal_projector.linear_1.",
    r"^model\.mm_projector\.2\.": "multi_modal_projector.linear_2.",
    r"^model\.vision_tower\.vision_tower\.": "vision_tower.",
    r"^model\.(layers|embed_tokens|norm)\.": r"language_model.model.\1.",
}
"""From the names in LLaVA's own code to those of its checkpoints for transformers."""
_LORA_KEY = re.compile(r"(.+)\.(lora_A\.weight|lora_B\.weight|lora_magnitude_vector)")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def adapted_layer(name: str) -> str:
    """Returns the path of the layer that a LoRA weight adapts. PEFT wraps a bank of experts once per tensor."""
    return name.partition(".lora_")[0].removesuffix(".base_layer")


def plain_name(name: str) -> str:
    """Returns what one of the model's own parameters is called while no adapter wraps its layer."""
    return name.replace(".base_layer", "")


def stored_key(name: str) -> str:
    """Returns a parameter's name in an adapter file, less the prefix."""
    return name.replace(".default.", ".").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter as its files hold it: PEFT's config, and its tensors by the model's names."""

    name: str
    config: Any
    tensors: dict[str, Tensor]
    beside: frozenset[str] = frozenset()
    """The keys that only a file beside PEFT's has."""

    @cached_property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(adapted_layer(key) for key in self.tensors if _LORA_KEY.fullmatch(key)))

    @property
    def whole(self) -> list[str]:
        """The model's own parameters that the adapter replaces."""
        return [key for key in self.tensors if not _LORA_KEY.fullmatch(key)]

    def without_lora(self) -> "StoredAdapter":
        return replace(self, tensors={key: self.tensors[key] for key in self.whole})


def _unreadable(name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"adapter_name_or_path: cannot load '{name}' ({error}). Name a folder with adapter_config.json and "
        "adapter_model.safetensors."
    )


def adapter_folder(name: str, settings: ModelSettings) -> Path:
    """Returns the folder with the adapter's files. A hub name may end in `@` and a revision, and is fetched."""
    subfolder = settings.adapter_folder or ""
    require_readable(Path(name, subfolder), "adapter_name_or_path")  # a record may name it
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser() / subfolder
    named, _, own_subfolder = name.partition("//")
    subfolder = own_subfolder or subfolder
    repository, _, revision = named.partition("@")
    if inside := re.fullmatch(r"([0-9a-f]{40})/(.+)", revision):
        revision, subfolder = inside.groups()
    hub, token = settings.model_hub, settings.ms_hub_token
    source = model_source(repository, hub, settings.cache_dir, token, revision or "main", with_weights=True)
    if not Path(source).is_dir():
        try:
            source = snapshot_download(
                source,
                allow_patterns=[Path(subfolder, pattern).as_posix() for pattern in _FETCHED],
                ignore_patterns=Path(subfolder, "*/*").as_posix(),
                revision=revision or "main",
                cache_dir=settings.cache_dir,
                token=settings.hf_hub_token,
            )
        except (OSError, ValueError) as error:
            raise _unreadable(name, error) from None
    return Path(source, subfolder)


def adapter_weight_files(folder: Path) -> list[Path]:
    """Returns every file whose tensors are loaded for the adapter in `folder`. PEFT's own comes first."""
    own = [folder / name for name in _PEFT_FILES if (folder / name).is_file()]
    return [*own[:1], *(folder / name for name in _SIDE_FILES if (folder / name).is_file())]


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """Returns the file's tensors by the model's own names, and LoRA's by the names in PEFT's file."""
    refusal = ConfigError(
        f"adapter_name_or_path: {file} holds more than tensors, and code in a pickle is never run. Save a plain "
        "dictionary of tensors in its place."
    )
    try:
        stored = load_state_dict(str(file))
    except pickle.UnpicklingError:
        raise refusal from None
    except (OSError, ValueError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        raise ConfigError(f"adapter_name_or_path: cannot load {file} ({error}). Copy or download it again.") from None
    if not (isinstance(stored, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items())):
        raise refusal
    tensors = {}
    for key, tensor in stored.items():
        # A trainer that saves frozen parameters too also saves the packed ones, and those that PEFT has replaced.
        frozen = ".original_module." in key or (file.name in _SIDE_FILES and tensor.dtype in (torch.uint8, torch.int8))
        if not frozen:
            own = stored_key(key.removeprefix(_PREFIX)).replace(".modules_to_save.", ".")
            tensors[own if is_adapter_weight(own) else plain_name(own)] = tensor.detach()
    return tensors


def _review_folder(folder: Path, files: list[Path], report: Reporter) -> None:
    loaded = [file.name for file in files]
    strays = stray_weights(folder, loaded)
    # Of its own folders seetune knows that the adapter is complete.
    if not (folder / MANIFEST).exists() and (unknown := [name for name in strays if not _SECOND_SET.fullmatch(name)]):
        raise ConfigError(
            f"adapter_name_or_path: {folder} holds {', '.join(unknown)}, which may be trained weights that seetune "
            "cannot place. Merge the adapter with the tool that made it, or move that away if it is no part of it."
        )
    name_strays(folder, strays, " with ".join(loaded), report)
    if loaded[1:]:
        report(Note(f"{folder}: the weights in {', '.join(loaded[1:])} are loaded with the adapter."))


def read_adapter(name: str, settings: ModelSettings, report: Reporter) -> StoredAdapter:
    folder = adapter_folder(name, settings)
    name = str(Path(name).expanduser())
    files = adapter_weight_files(folder)
    try:
        if not (files and files[0].name in _PEFT_FILES and (folder / "adapter_config.json").is_file()):
            raise FileNotFoundError("a file is missing")
        config = PeftConfig.from_pretrained(str(folder))
    except (OSError, ValueError, TypeError) as error:
        raise _unreadable(name, error) from None
    if not isinstance(config, LoraConfig) or config.bias != "none":
        raise ConfigError(
            f"adapter_name_or_path: {name} is not a plain LoRA or DoRA adapter. Merge it with PEFT first."
        )
    _review_folder(folder, files, report)
    own = _read_tensors(files[0])
    tensors = dict(own)
    for file in files[1:]:
        for key, tensor in _read_tensors(file).items():
            if tensors.setdefault(key, tensor) is not tensor and not torch.equal(tensors[key], tensor):
                raise ConfigError(
                    f"adapter_name_or_path: {file} and another file in that folder hold different values of {key}. "
                    "Move away the one that is not from this adapter's run."
                )
    return StoredAdapter(name, config, tensors, frozenset(tensors.keys() - own.keys()))


def fitted(adapter: StoredAdapter, skeleton: Any, family: Family) -> StoredAdapter:
    """Returns the adapter in the model's present names. It refuses tensors that fit nothing, which PEFT ignores."""
    layers = {path for path, module in skeleton.named_modules() if isinstance(module, nn.Linear)}
    layers |= family.decoder.expert_banks(skeleton).keys()
    held = skeleton.state_dict(keep_vars=True)
    # An adapter from an older transformers has the names that checkpoints still have on disk.
    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]

    def fits(key: str) -> bool:
        return adapted_layer(key) in layers if _LORA_KEY.fullmatch(key) else key in held

    def present_name(key: str) -> str:
        if fits(key):
            return key
        if skeleton.config.model_type.startswith("llava"):
            for old, new in _LLAVA_NAMES.items():
                key = re.sub(old, new, key)
        return apply_renamings(key, renamings)

    own, beside = (
        family.decoder.split_adapter(
            {present_name(k): t for k, t in adapter.tensors.items() if (k in adapter.beside) == side}
        )
        for side in (False, True)
    )
    if strays := sorted(adapted_layer(key) for key in own | beside if not fits(key)):
        raise _misfit(adapter, f"the model has no {strays[0]}")
    # Those tools train a tied weight in place, and save it under one of its names.
    shared = {id(held[key]): tensor for key, tensor in beside.items() if key in held}
    beside = {name: shared[id(tensor)] for name, tensor in held.items() if id(tensor) in shared} | beside
    adapter = replace(adapter, tensors=beside | own, beside=frozenset(beside.keys() - own.keys()))
    if misshapen := [key for key in adapter.whole if adapter.tensors[key].shape != held[key].shape]:
        raise _misfit(adapter, f"{misshapen[0]} has another shape")
    if not adapter.targets:
        raise _misfit(adapter, "it holds no LoRA weights")
    return adapter


def without_unchanged(adapter: StoredAdapter, model: nn.Module) -> StoredAdapter:
    """Drops the tensors that equal the model's. Qwen-VL-Series-Finetune may save all of them beside the adapter."""
    held = model.state_dict()
    same = {key for key in adapter.beside if key in held and torch.equal(adapter.tensors[key], held[key])}
    tensors = {key: tensor for key, tensor in adapter.tensors.items() if key not in same}
    return replace(adapter, tensors=tensors, beside=adapter.beside - same)


def _misfit(adapter: StoredAdapter, cause: str) -> ConfigError:
    return ConfigError(
        f"adapter_name_or_path: {adapter.name} does not fit this model: {cause}. It was made for "
        f"{adapter.config.base_model_name_or_path}; name that as model_name_or_path."
    )


def new_config(tuning: TuningSettings) -> Any:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.lora_rank,
        lora_alpha=_whole_if_possible(tuning.lora_alpha or 2 * tuning.lora_rank),
        lora_dropout=tuning.lora_dropout,
        use_rslora=tuning.use_rslora,
        use_dora=tuning.use_dora,
    )


def _whole_if_possible(number: float) -> float:
    """Returns an int if it can, since serving engines read `lora_alpha` as an integer."""
    return int(number) if number == int(number) else number


def attach(model: Any, config: Any, targets: list[str]) -> Any:
    """Adds the layers to `model` itself, and returns PEFT's handle on them.

    Fully trained modules are not given to PEFT, which would copy each and untie the head. They train in place, and
    become `modules_to_save` only in the saved adapter.
    """
    config = copy.deepcopy(config)
    stacked = {path: stacked_weights(module) for path, module in model.named_modules()}
    banks = {path: names for path, names in stacked.items() if names and path in targets}
    linears = set(targets) - banks.keys()
    config.target_modules, config.exclude_modules, config.layers_to_transform = set(linears), None, None
    if banks and not config.target_parameters:
        config.target_parameters = [f"{path}.{name}" for path, names in banks.items() for name in names]
    config.modules_to_save, config.ensure_weight_tying, config.inference_mode = None, False, False
    config.base_model_name_or_path = None  # PEFT warns if it differs from the model's
    if not hasattr(model, "config"):  # a single layer
        config.task_type = None
        config.target_parameters = config.target_parameters if banks else None
    with _bitsandbytes_only_if_used(config):
        handle = get_peft_model(model, config)
    # PEFT shortens the paths, and would take a short `gate_proj` for the routed experts' when it loads them again.
    handle.peft_config["default"].target_modules = linears
    return handle


@contextmanager
def _bitsandbytes_only_if_used(config: Any) -> Iterator[None]:
    """PEFT imports it to see whether a layer is one of its own, which takes seconds. Until it is imported, none is."""
    with ExitStack() as hidden:
        if config.init_lora_weights == "loftq":
            preload_bitsandbytes()
        elif "bitsandbytes" not in sys.modules:
            for module in ("peft.tuners.lora.model", "peft.utils.quantization_utils"):
                for check in ("is_bnb_available", "is_bnb_4bit_available"):
                    hidden.enter_context(patch(f"{module}.{check}", lambda: False))
        yield


def attach_new(model: Any, config: Any, targets: list[str]) -> Any:
    handle = attach(model, config, targets)
    for layer in model.modules():
        if config.use_dora and isinstance(layer, LoraLayer):
            # PEFT takes the norms in the weight's type. Rounded, they would change the model before step 1.
            weight = dequantize_module_weight(layer.get_base_layer()).detach()
            layer.lora_magnitude_vector["default"].weight.data = weight.float().norm(dim=1)
    return handle


def attach_stored(model: Any, adapter: StoredAdapter) -> Any:
    """Adds its LoRA layers. The tensors that it holds whole must be in the model already."""
    if str(adapter.config.init_lora_weights).lower().startswith(("pissa", "olora")):
        for layer in map(model.get_submodule, adapter.targets):
            if type(layer) is nn.Linear:  # PEFT takes the adapter's start out of the weight again
                layer.weight.data = layer.weight.data.float()
    handle = attach(model, adapter.config, adapter.targets)
    parameters = {stored_key(name): tensor for name, tensor in model.named_parameters() if is_adapter_weight(name)}
    for key in sorted({*parameters, *filter(is_adapter_weight, adapter.tensors)}):
        if key not in adapter.tensors or key not in parameters:
            raise _misfit(adapter, f"only one of the two has {key}")
        if adapter.tensors[key].shape != parameters[key].shape:
            raise _misfit(adapter, f"{key} has another shape")
        parameters[key].data = adapter.tensors[key].to(parameters[key].device, torch.float32, copy=True)
    return handle


def write_adapter(folder: Path, config: Any, tensors: dict[str, Tensor]) -> None:
    """Writes PEFT's files. `tensors` are by parameter name, and any but LoRA's become `modules_to_save`.

    A weight under a LoRA layer cannot be one of those. PEFT loads it by its `base_layer` name.
    """
    config = copy.deepcopy(config)
    config.inference_mode = True
    owners = {name.rpartition(".")[0] for name in tensors if not is_adapter_weight(name) and name == plain_name(name)}
    outermost = [path for path in owners if not path.startswith(tuple(f"{other}." for other in owners))]
    config.modules_to_save = sorted(outermost) or None
    for key, value in list(vars(config).items()):
        if isinstance(value, set):  # its order differs between processes
            setattr(config, key, sorted(value))
    config.save_pretrained(folder)
    # Cloned, because safetensors refuses the two names of a tied weight otherwise.
    stored = {_PREFIX + stored_key(name): tensor.clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
