"""The interfaces between the loop and its exchangeable pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from seetune.core.conversation import Box, Conversation, Visual, Warn
from seetune.core.example import Exchange, Media, Passage, TokenSequence
from seetune.core.parts import Part

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    from PIL.Image import Image
    from torch import Tensor, nn

    from seetune.core.batch import Batch


class Family(Protocol):
    """All that is particular to one kind of model. Nothing outside `seetune.families` knows a model type."""

    name: str
    source: str
    """The folder or hub name that the weights load from."""
    config: Any
    model_class: Any
    tokenizer: Any
    """None if only the geometry was loaded."""
    fingerprint: str
    """Changes whenever the same row would give other tokens."""
    slot_ids: frozenset[int]
    """The tokens that media features replace."""
    media_ids: frozenset[int]
    """The slots and the markers around them. They are never targets."""
    stop_id: int
    new_token_ids: list[int]
    """Tokens that this run adds to the vocabulary."""
    written_specials: list[str]
    """The special tokens that an answer may hold."""
    shows_grid: bool
    """Whether the stock model takes `image_grid_thw`."""
    takes_video: bool
    """Whether a video is a kind of its own to the model, not a series of images."""
    known: bool
    """False for the generic family, which keeps the model's own attention and is checked at the start of each run."""
    shares_prefixes: bool
    """Whether tokens meet only in code of ours, so that rows may share the ones they begin with."""
    context: int
    """The most tokens that the model takes."""
    pads: bool
    """Set where a model is found not to keep packed rows apart. They are then stacked with padding."""
    stock: bool
    """Whether transformers loads its folders by itself."""
    carried_tensors: str
    """A pattern for the checkpoint's tensors that training has no use for. They are saved as they came."""

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        """The exact size at which the model sees this, and the markup that stands for it in the text."""

    def box_scale(self, media: Media) -> tuple[float, float]:
        """The coordinates that this family writes for the lower right corner of the image."""

    def box_text(self, box: Box, detail: float = 1.0) -> str:
        """A box or a point in those coordinates, in the row's own words or else as the model writes it."""

    def arrange(self, conversation: Conversation, warn: Warn) -> Conversation:
        """The row as the chat template would have it: system prompt, tools, thoughts and spacing."""

    def render(self, conversation: Conversation, detail: float = 1.0) -> tuple[Passage, list[Exchange]]:
        """An arranged row's opening and exchanges. `detail` below 1 scales the media's area down."""

    def text_of(self, ids: Sequence[int]) -> str:
        """An answer as users would write it: with its special tokens, but without those of roles and media."""

    def without_thought(self, answer: str) -> str: ...

    def positions(self, sample: TokenSequence) -> np.ndarray:
        """Rotary positions of one row, tokens on the last axis."""

    def pixels(self, media: Media, frames: Sequence[Image]) -> Tensor: ...

    def resized(self, media: Media, frames: Sequence[Image]) -> Tensor:
        """The first half of `pixels`: the form in which media wait for their pack, best as bytes."""

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        """The second half."""

    def stand_in(self) -> tuple[Media, Tensor]:
        """The smallest input that the tower accepts. It is not all zeros."""

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        """Runs in the loader, so that the forward pass computes no indices."""

    def stock_inputs(
        self, samples: Sequence[TokenSequence], input_ids: Tensor, pixels: Sequence[Tensor]
    ) -> dict[str, Any]:
        """The media arguments of the stock model's own forward pass."""

    def part_of(self, name: str) -> Part:
        """The part that a parameter or module, by its full path, belongs to."""

    def modules_meant(self, name: str) -> tuple[str, ...]:
        """A module's name as a user wrote it, in this model's names."""

    def unreached(self, skeleton: nn.Module) -> set[str]:
        """The parameters that no loss depends on."""

    def split_adapter(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """An adapter's tensors, with those of layers that the published model fuses taken apart."""

    def adapt(self, model: nn.Module) -> None:
        """Swaps in modules with the same weights that suit packed batches."""

    def language_layers(self, model: nn.Module) -> nn.ModuleList: ...

    def encoder_layers(self, model: nn.Module) -> nn.ModuleList: ...

    def see(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        """The tower: one row per patch."""

    def project(self, model: nn.Module, seen: Tensor, media: Sequence[Media]) -> Tensor:
        """The projector: one row per slot."""

    def read(self, model: nn.Module, batch: Batch, features: Tensor | None) -> Tensor:
        """The language model without its head: one hidden state per token."""

    def expert_shares(self, router_logits: Tensor) -> Tensor:
        """Each token's preference for each expert, adding up to 1."""

    def save_side_files(self, folder: Path) -> None:
        """The tokenizer and processor, with the limits that training used."""

    def save_serving_files(self, folder: Path) -> None:
        """What other programs need besides, to write a prompt as training did."""

    def save_video_sampling(self, folder: Path, saw_video: bool) -> dict[str, str]:
        """Makes the saved processor take training's frames. Returns the flags for engines that take their own."""

    def serving_notes(self) -> list[str]:
        """What the saved files cannot tell an engine, as sentences for the model card."""
