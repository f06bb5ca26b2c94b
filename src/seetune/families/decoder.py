"""The part of a family that runs the language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from seetune.core.batch import Batch

Packing = Literal["kernels", "positions", "none", "unknown"]
"""How the rows of a batch are kept apart.

- `kernels`: seetune's attention replaces the model's own, and seetune's code runs the vision encoder's layers.
- `positions`: the model keeps its own attention, and starts a row where the positions start again.
- `none`: the model cannot keep them apart, so they are stacked with padding.
- `unknown`: no small copy of the model could be tried, so they are stacked too.
"""


def stacked_weights(module: nn.Module) -> list[str]:
    return [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]


@dataclass(frozen=True)
class Decoder:
    """Where a family's language model lies, and how a batch goes through it."""

    path: str = "model.language_model"
    layers_name: str = "layers"
    """The path of its list of layers, from `path` on."""
    packing: Packing = "kernels"
    uncompiled: tuple[str, ...] = ()
    """The names of the modules in a layer that `torch_compile` leaves alone."""
    expert_shares: Callable[[Tensor], Tensor] = lambda logits: logits.float().softmax(-1)
    """Turns a router's logits into each expert's share of each token. A token's shares add up to 1."""
    adapt: Callable[[nn.Module], None] = lambda model: None
    """Swaps in modules with the same weights that suit packed batches."""
    split_adapter: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """Takes apart an adapter's tensors for the layers that the published model fuses."""

    @property
    def packs(self) -> bool:
        return self.packing in ("kernels", "positions")

    @property
    def shares_prefixes(self) -> bool:
        """Whether rows may share the tokens that they begin with. Only our attention can do that."""
        return self.packing == "kernels"

    def layers(self, model: Any) -> nn.ModuleList:
        return model.get_submodule(f"{self.path}.{self.layers_name}")

    def expert_banks(self, model: nn.Module) -> dict[str, list[str]]:
        """Returns the modules that hold routed experts, by path, with the names of their tensors."""
        named = {path: module for path, module in model.named_modules() if path.endswith(".experts")}
        return {path: stacked_weights(module) for path, module in named.items() if stacked_weights(module)}

    def routers(self, model: nn.Module) -> list[nn.Module]:
        named = [module for path, module in model.named_modules() if path.endswith(".mlp.gate")]
        return [module for module in named if hasattr(module, "num_experts")]

    def forward(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        """Runs the language model with the features in the slots, and returns one hidden state per token."""
        embeddings = model.get_input_embeddings()(batch.input_ids)
        if features is not None:
            embeddings = embeddings.index_copy(0, batch.media_slots, features.to(embeddings.dtype))
        options |= {"position_ids": batch.positions.unsqueeze(-2), "segments": batch.segments, "use_cache": False}
        return model.get_submodule(self.path)(inputs_embeds=embeddings[None], **options).last_hidden_state[0]
