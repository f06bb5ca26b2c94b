"""The decoders of the generic family. Both run the model's own `forward`: on a whole pack, or on one row as it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from seetune.core.batch import Batch
from seetune.core.errors import model_error
from seetune.core.example import Media
from seetune.families.base import Family
from seetune.families.decoder import Decoder, Reach
from seetune.families.features import Layout, as_encoder_output


@dataclass(frozen=True, kw_only=True)
class PackDecoder(Decoder):
    """A model that gets its features, positions and attention from us, and does all else itself."""

    reaches: Mapping[str, Reach] = field(default_factory=dict)
    """By the path of an attention module."""
    layout: Layout = field(default_factory=dict)
    image_slot: int = 0

    def prepare(self, model: nn.Module) -> None:
        super().prepare(model)
        for path, reach in self.reaches.items():
            model.get_submodule(path).reach = reach  # type: ignore[assignment]

    def forward(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        input_ids = batch.input_ids
        if features is not None:
            # A video's features go in as an image's. Positions and attention, which tell them apart, are ours.
            input_ids = input_ids.index_fill(0, batch.media_slots, self.image_slot)
            options["mm_encoder_outputs"] = {"image": as_encoder_output(self.layout, features)}
        hidden = []

        def take(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            hidden.append(given[0])
            return given[0][:, :0]

        options |= {"position_ids": batch.positions.unsqueeze(-2), "segments": batch.segments, "use_cache": False}
        with model.get_output_embeddings().register_forward_pre_hook(take):
            model(input_ids=input_ids[None], **options)
        return hidden[0][0]


@dataclass(frozen=True, kw_only=True)
class StockDecoder(Decoder):
    """A model that takes the processor's output for one row, and computes that row's logits by itself."""

    packs: bool = False
    text_skips_weights: bool = True
    """Whether a row without media may leave some of the language model unused, as it does cross-attention."""
    answer_types: bool = False
    """Whether `token_type_ids` mark the answer, since all before it attends both ways."""

    def logits(self, model: Any, batch: Batch, passes: list[dict[str, Any] | None]) -> Tensor:
        """Returns the logits at the batch's predictors.

        `passes` has the inputs of each pass, with None in the place of the batch's own.
        """
        inputs = dict(batch.encoder_inputs)
        places = inputs.pop("places")[batch.predictors]
        if self.answer_types:
            types = torch.zeros_like(inputs["input_ids"])
            inputs["token_type_ids"] = types.flatten().index_fill(0, places + 1, 1).view_as(types)
        # A dummy's logits add nothing, but they give the weights that only it reaches a gradient of zero.
        unused: Any = 0.0
        for dummy in passes:
            if dummy is None:
                logits = logits_at(model, inputs, places)
            else:
                unused = unused + logits_at(model, dummy, places[:0]).sum()
        return logits + unused


def stock_batch(
    family: Family, rows: Sequence[Tensor], media: Sequence[Media], pixels: Sequence[Tensor]
) -> dict[str, Any]:
    """Returns the stock model's arguments for the sequences of one row. No token sees the padding after it."""
    input_ids = pad_sequence(list(rows), batch_first=True, padding_value=family.stop_id)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    of_media = family.vision.stock_inputs(media, input_ids, pixels) if media else {}
    return {"input_ids": input_ids, "attention_mask": mask, **of_media}


def dummy_row(family: Family, kinds: Collection[str]) -> dict[str, Any]:
    """Returns the stock model's arguments for a short row with one medium of each kind."""
    vision: Any = family.vision
    items = [vision.dummy(kind) for kind in sorted(kinds)]
    markup = "".join(vision.measure(media.source, 1)[1] for media, _ in items)
    ids = [*family.tokenizer.encode(markup, add_special_tokens=False), family.stop_id, family.stop_id]
    return stock_batch(family, [torch.tensor(ids)], [media for media, _ in items], [pixels for _, pixels in items])


def logits_at(model: Any, inputs: dict[str, Any], places: Tensor) -> Tensor:
    """Runs the stock model, whose head sees only those places of the flattened rows."""

    def pick(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
        if given[0].ndim != 3:
            raise model_error("its output head takes several states for each token, which seetune cannot train.")
        return given[0].flatten(0, 1)[None, places]

    with model.get_output_embeddings().register_forward_pre_hook(pick):
        return model(**inputs, use_cache=False).logits[0]
