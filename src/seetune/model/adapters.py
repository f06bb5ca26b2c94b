"""LoRA adapters in PEFT's format: read strictly, attached in place, and written so that stock PEFT loads them."""

import copy
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from seetune.config.schema import ModelSettings, TuningSettings
from seetune.core.errors import ConfigError
from seetune.core.outside_code import preload_bitsandbytes
from seetune.core.protocols import Family
from seetune.model.experts import expert_banks
from seetune.model.source import adapter_folder

_PREFIX = "base_model.model."
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SIDE_FILES = ("non_lora_state_dict.bin", "non_lora_trainables.bin", "vit.safetensors")
"""Where Qwen-VL-Series-Finetune, LLaVA and ms-swift keep the parts that trained in full."""
_LORA_KEY = re.compile(r"(.+)\.(lora_A\.weight|lora_B\.weight|lora_magnitude_vector)")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def adapted_layer(name: str) -> str:
    """PEFT wraps a bank of experts once for each of its tensors."""
    return name.partition(".lora_")[0].removesuffix(".base_layer")


def stored_key(name: str) -> str:
    """A parameter's name in an adapter file, less the prefix."""
    return name.replace(".default.", ".").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    config: Any
    tensors: dict[str, Tensor]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(adapted_layer(key) for key in self.tensors if _LORA_KEY.fullmatch(key)))

    @property
    def whole(self) -> list[str]:
        """The model's own parameters that the adapter replaces."""
        return [key for key in self.tensors if not _LORA_KEY.fullmatch(key)]


def adapter_weight_files(folder: Path) -> list[Path]:
    """Every file whose tensors are loaded for the adapter in `folder`. PEFT's own comes first."""
    own = [folder / name for name in _PEFT_FILES if (folder / name).is_file()]
    return [*own[:1], *(folder / name for name in _SIDE_FILES if (folder / name).is_file())]


def read_adapter(name: str, settings: ModelSettings) -> StoredAdapter:
    name = str(Path(name).expanduser())
    source = str(adapter_folder(name, settings))
    try:
        config = PeftConfig.from_pretrained(source)
        tensors = load_peft_weights(source, device="cpu")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise ConfigError(
            f"adapter_name_or_path: cannot load '{name}' ({error}). Name a folder with adapter_config.json and "
            "adapter_model.safetensors."
        ) from None
    if not isinstance(config, LoraConfig) or config.bias != "none":
        raise ConfigError(
            f"adapter_name_or_path: {name} is not a plain LoRA or DoRA adapter. Merge it with PEFT first."
        )
    return StoredAdapter(name, config, {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()})


def fitted(adapter: StoredAdapter, skeleton: nn.Module, family: Family) -> StoredAdapter:
    """In the model's present names. PEFT only warns about tensors that match nothing, and then ignores them."""
    layers = {path for path, module in skeleton.named_modules() if isinstance(module, nn.Linear)}
    layers |= expert_banks(skeleton).keys()
    names = skeleton.state_dict().keys()

    def fits(key: str) -> bool:
        return adapted_layer(key) in layers if _LORA_KEY.fullmatch(key) else key in names

    # An adapter from an older transformers has the names that checkpoints still have on disk.
    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    renamed = {key if fits(key) else apply_renamings(key, renamings): value for key, value in adapter.tensors.items()}
    adapter = replace(adapter, tensors=family.split_adapter(renamed))
    if strays := [adapted_layer(key) for key in adapter.tensors if not fits(key)]:
        raise _misfit(adapter, f"the model has no {strays[0]}")
    if not adapter.targets:
        raise _misfit(adapter, "it holds no LoRA weights")
    return adapter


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
    """Serving engines read `lora_alpha` as an integer."""
    return int(number) if number == int(number) else number


def attach(model: Any, config: Any, targets: list[str]) -> Any:
    """Adds the layers to `model` itself, and returns PEFT's handle on them.

    Fully trained modules are not given to PEFT, which would copy each and untie the head. They train in place, and
    become `modules_to_save` only in the saved adapter.
    """
    config = copy.deepcopy(config)
    banks = {path: names for path, names in expert_banks(model).items() if path in targets}
    linears = set(targets) - banks.keys()
    config.target_modules, config.exclude_modules, config.layers_to_transform = set(linears), None, None
    if banks and not config.target_parameters:
        config.target_parameters = [f"{path}.{name}" for path, names in banks.items() for name in names]
    config.modules_to_save, config.ensure_weight_tying, config.inference_mode = None, False, False
    preload_bitsandbytes()
    handle = get_peft_model(model, config)
    # PEFT shortens the paths, and would take a short `gate_proj` for the routed experts' when it loads them again.
    handle.peft_config["default"].target_modules = linears
    return handle


def attach_stored(model: Any, adapter: StoredAdapter) -> Any:
    _untie_if_apart(model, adapter)
    handle = attach(model, adapter.config, adapter.targets)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    parameters = {stored_key(name): tensor for name, tensor in named}
    for key in sorted({*filter(is_adapter_weight, parameters), *adapter.tensors}):
        if key not in adapter.tensors or key not in parameters:
            raise _misfit(adapter, f"only one of the two has {key}")
        if adapter.tensors[key].shape != parameters[key].shape:
            raise _misfit(adapter, f"{key} has another shape")
        parameters[key].data = adapter.tensors[key].to(parameters[key].device, torch.float32, copy=True)
    return handle


def _untie_if_apart(model: Any, adapter: StoredAdapter) -> None:
    """PEFT trains separate copies of a tied embedding and head."""
    head = model.get_output_embeddings()
    stored = [
        adapter.tensors.get(name) for name, p in model.named_parameters(remove_duplicate=False) if p is head.weight
    ]
    present = [tensor for tensor in stored if tensor is not None]
    if len(stored) > 1 and present and not (len(present) == len(stored) and torch.equal(*present)):
        head.weight = nn.Parameter(head.weight.detach().clone())


def write_adapter(folder: Path, config: Any, tensors: dict[str, Tensor]) -> None:
    """`tensors` are by parameter name. Those that are not LoRA's make their modules `modules_to_save`."""
    config = copy.deepcopy(config)
    config.inference_mode = True
    owners = {name.rpartition(".")[0] for name in tensors if not is_adapter_weight(name)}
    outermost = [path for path in owners if not path.startswith(tuple(f"{other}." for other in owners))]
    config.modules_to_save = sorted(outermost) or None
    config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder)
    # Cloned, because safetensors refuses the two names of a tied weight otherwise.
    stored = {_PREFIX + stored_key(name): tensor.clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
