"""Which layers get LoRA and which parameters train in full. Decided on a model without weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from seetune.config.schema import TuningSettings
from seetune.core.errors import ConfigError, did_you_mean
from seetune.core.events import Note, Reporter
from seetune.core.parts import PARTS, Part
from seetune.families.base import Family


@dataclass(frozen=True)
class Selection:
    """The layers and parameters that a run trains."""

    lora: list[str]
    """Paths of the linear layers, and of the banks of experts, whose adapters train."""
    full: list[str]
    """Names of the parameters that train themselves. A tied weight stands under each of its names."""
    parts: frozenset[Part]
    """The parts that hold any of those."""

    def layers_in_backward(self, skeleton: Any, family: Family) -> list[int]:
        """Returns the layers that gradients flow through, numbered as in `blocks_of`."""
        paths = {module: f"{path}." for path, module in skeleton.named_modules()}
        encoder = tuple(paths[block] for block in family.vision.layers(skeleton))
        language = tuple(paths[block] for block in family.decoder.layers(skeleton))
        trained = (*self.lora, *self.full)
        embedding = paths[skeleton.get_input_embeddings()]
        # What a vision encoder has outside its layers is taken to come before them.
        before_encoder = any(family.part_of(name) == "vision" and not name.startswith(encoder) for name in trained)
        before_language = self.parts != {"language"} or any(name.startswith(embedding) for name in trained)
        reached = []
        for first, layers, flows in ((0, encoder, before_encoder), (len(encoder), language, before_language)):
            for number, layer in enumerate(layers, first):
                flows = flows or any(name.startswith(layer) for name in trained)
                if flows:
                    reached.append(number)
        return reached


def select(
    skeleton: nn.Module,
    family: Family,
    tuning: TuningSettings,
    continued: Sequence[str] | None,
    new_words: bool,
    report: Reporter,
) -> Selection:
    """Chooses what trains.

    `continued` are the layers of an adapter that goes on training. With `new_words`, the embedding and head train too.
    """
    tuning = _for_present_parts(_in_own_names(tuning, family, report), skeleton, family, report)
    full = _full_parameters(skeleton, family, tuning, new_words, report)
    whole_modules = {name.rpartition(".")[0] for name in full}
    if continued is None:
        lora = _lora_targets(skeleton, family, tuning, whole_modules, report) if tuning.uses_lora else []
    else:
        lora = _continued_targets(continued, family, tuning, whole_modules)
    unused = family.usage.never
    lora, full = ([name for name in names if not name.startswith(family.audio_paths)] for names in (lora, full))
    if idle := {name for name in lora if f"{name}.weight" in unused} | unused.intersection(full):
        report(Note(f"{len(idle)} tensors stay as they are, because the model never uses them; {min(idle)} is one."))
    if bypassed := {name for name in lora if name in unused or _ends_a_mamba_layer(skeleton, name)} - idle:
        reason = "the model may read their weights without calling them"
        report(Note(f"{len(bypassed)} layers get no LoRA, because {reason}; {min(bypassed)} is one."))
    left_out = idle | bypassed
    lora, full = ([name for name in names if name not in left_out] for names in (lora, full))
    if not (lora or full):
        raise ConfigError("The settings train nothing that this model has. Set train_language to lora or full.")
    return Selection(lora, full, frozenset(family.part_of(name) for name in (*lora, *full)))


def _ends_a_mamba_layer(skeleton: nn.Module, path: str) -> bool:
    """Mamba's CUDA kernel takes this layer's weight itself, and would pass over an adapter. PEFT refuses most."""
    owner, _, name = path.rpartition(".")
    return name == "out_proj" and all(hasattr(skeleton.get_submodule(owner), own) for own in ("A_log", "D"))


def _for_present_parts(tuning: TuningSettings, skeleton: nn.Module, family: Family, report: Reporter) -> TuningSettings:
    present = {family.part_of(name) for name, _ in skeleton.named_parameters()}
    absent = [part for part in PARTS if part not in present and tuning.modes[part] != "frozen"]
    for part in absent:
        report(Note(f"This model has no {part} part, so the key that asks to train it has no effect."))
    return tuning.model_copy(update={f"train_{part}": "frozen" for part in absent})


def _in_own_names(tuning: TuningSettings, family: Family, report: Reporter) -> TuningSettings:
    meant = {}
    for key in ("lora_target", "additional_target", "freeze_trainable_modules", "freeze_extra_modules"):
        written = getattr(tuning, key)
        meant[key] = tuple(own for name in written for own in family.modules_meant(name))
        if meant[key] != written:
            report(Note(f"{key}: {', '.join(written)} is {', '.join(meant[key])} in this model."))
    return tuning.model_copy(update=meant)


def _named(paths: Iterable[str], name: str) -> list[str]:
    """Returns the paths that end in the name, in whole components: `proj` is not `q_proj`."""
    return [path for path in paths if path == name or path.endswith(f".{name}")]


def _last_names(paths: Iterable[str]) -> list[str]:
    return sorted({".".join(path.split(".")[-2 if path[-1].isdigit() and "." in path else -1 :]) for path in paths})


def _modules_for(key: str, names: Iterable[str], paths: list[str]) -> list[str]:
    found = []
    for name in names:
        if not (matches := _named(paths, name)):
            choices = [choice for choice in _last_names(paths) if not choice[-1].isdigit()]
            raise ConfigError(
                f"{key}: '{name}' matches no module.{did_you_mean(name, choices)} There are: {', '.join(choices)}."
            )
        found += matches
    return found


def _full_parameters(
    skeleton: Any, family: Family, tuning: TuningSettings, new_words: bool, report: Reporter
) -> list[str]:
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    paths = [path for path, module in skeleton.named_modules() if path and any(True for _ in module.parameters())]
    modules = _modules_for("additional_target", tuning.additional_target, paths)
    if new_words:
        vocabulary = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        modules += [path for path, module in skeleton.named_modules() if module in vocabulary]
    whole_parts = {part for part, mode in tuning.modes.items() if mode == "full"}
    if tuning.finetuning_type == "freeze":
        modules += _modules_for("freeze_extra_modules", tuning.freeze_extra_modules, paths)
        if "language" in whole_parts:
            whole_parts.remove("language")
            modules += _chosen_layers(skeleton, family, tuning, paths)
    inside = tuple(f"{path}." for path in modules)
    asked = {name for name in parameters if family.part_of(name) in whole_parts or name.startswith(inside)}
    tensors = {id(parameters[name]) for name in asked}
    full = [name for name, parameter in parameters.items() if id(parameter) in tensors]
    if tied := set(full) - asked:
        report(Note(f"{', '.join(tied)} trains too, because the model ties it to a weight that was asked for."))
    return full


def _chosen_layers(skeleton: nn.Module, family: Family, tuning: TuningSettings, paths: list[str]) -> list[str]:
    layers = list(family.decoder.layers(skeleton))
    count = tuning.freeze_trainable_layers
    if not 0 < abs(count) <= len(layers):
        raise ConfigError(f"freeze_trainable_layers: {count} does not fit a model of {len(layers)} language layers.")
    chosen = layers[-count:] if count > 0 else layers[:-count]
    chosen_paths = [path for path, module in skeleton.named_modules() if module in chosen]
    if "all" in tuning.freeze_trainable_modules:
        return chosen_paths
    within = [path for path in paths if path.startswith(tuple(f"{layer}." for layer in chosen_paths))]
    return _modules_for("freeze_trainable_modules", tuning.freeze_trainable_modules, within)


def _is_plain_linear(module: nn.Module) -> bool:
    """Llama 4's router is a linear layer that returns more than its product, so LoRA cannot add to it."""
    return type(module).forward is nn.Linear.forward


def _lora_targets(
    skeleton: Any, family: Family, tuning: TuningSettings, whole_modules: set[str], report: Reporter
) -> list[str]:
    head = skeleton.get_output_embeddings()
    linears = [path for path, module in skeleton.named_modules() if _is_plain_linear(module) and module is not head]
    banks = family.decoder.expert_banks(skeleton)
    linears += banks
    open_to_lora = [path for path in linears if tuning.modes[family.part_of(path)] == "lora"]
    if not linears:
        raise ConfigError("This model has no linear layer that seetune can give LoRA. Set finetuning_type: full.")
    targets: list[str] = []
    for name in tuning.lora_target:
        matches = [p for p in open_to_lora if p not in banks] if name.lower() == "all" else _named(open_to_lora, name)
        if not matches:
            raise ConfigError(f"lora_target: '{name}' {_why_unmatched(name, linears, open_to_lora, family)}")
        targets += matches
    if banks.keys() & targets and (unfit := tuning.changed("lora_dropout", "use_dora")):
        raise ConfigError(f"{unfit[0]} does not work on routed experts. Remove it, or experts from lora_target.")
    if banks.keys() & open_to_lora and not banks.keys() & targets:
        report(Note("The routed experts get no LoRA. Add experts to lora_target to reach them."))
    for part in PARTS:
        if tuning.modes[part] == "lora" and not any(family.part_of(path) == part for path in targets):
            own = _last_names(path for path in linears if family.part_of(path) == part)
            if not own:
                raise ConfigError(f"The {part} part has no linear layer for LoRA. Set train_{part} to full or frozen.")
            raise ConfigError(
                f"lora_target reaches no layer of the {part} part, which is to train with LoRA. Add some of "
                f"{', '.join(own)}, use lora_target: all, or set train_{part}: frozen."
            )
    if overlap := whole_modules.intersection(targets):
        report(Note(f"{len(overlap)} layers that lora_target matches train in full instead, by additional_target."))
    if not (adapted := set(targets) - whole_modules):
        raise ConfigError("additional_target covers every LoRA layer. Use finetuning_type: full instead.")
    return [path for path in linears if path in adapted]


def _why_unmatched(name: str, linears: list[str], open_to_lora: list[str], family: Family) -> str:
    if elsewhere := _named(linears, name):
        part = family.part_of(elsewhere[0])
        return f"is in the {part} part, which does not train with LoRA. Set train_{part}: lora, or remove the name."
    if name in ("lm_head", "embed_tokens"):
        return "takes no LoRA. Name it under additional_target to train it in full."
    choices = _last_names(open_to_lora)
    return f"matches no linear layer.{did_you_mean(name, choices)} There are: {', '.join(choices)}."


def _continued_targets(layers: Sequence[str], family: Family, tuning: TuningSettings, whole: set[str]) -> list[str]:
    fix = "Set create_new_adapter: true to merge it and start a new one."
    if overlap := whole.intersection(layers):
        raise ConfigError(f"adapter_name_or_path: {min(overlap)} has LoRA weights, so it cannot train in full. {fix}")
    for part in PARTS:
        if tuning.modes[part] == "lora" and not any(family.part_of(path) == part for path in layers):
            raise ConfigError(f"adapter_name_or_path: the adapter has no layer in the {part} part to train. {fix}")
    return [path for path in layers if tuning.modes[family.part_of(path)] == "lora"]
