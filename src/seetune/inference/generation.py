"""Answers from the stock model's own `generate`, fed by the same rendering and image code as training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seetune.config.schema import GenerationSettings
from seetune.core.example import TokenSequence
from seetune.core.protocols import Family, Runner

SAMPLING_DEFAULTS = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}
"""LLaMA-Factory's."""


def decoding_options(settings: GenerationSettings) -> dict[str, Any]:
    """Each is named, or the checkpoint's own sampling settings would apply."""
    options = settings.model_dump(include={"num_beams", "repetition_penalty", "length_penalty"})
    if settings.samples:
        options |= SAMPLING_DEFAULTS | settings.model_dump(include=set(SAMPLING_DEFAULTS), exclude_none=True)
    return options | {"do_sample": settings.samples}


@dataclass(frozen=True)
class Reply:
    text: str
    stopped: bool
    """False if it was cut off at `max_new_tokens`."""


def prompt_of(sample: TokenSequence, family: Family) -> TokenSequence:
    """Up to its last answer, and without the media in that."""
    input_ids = sample.input_ids[: sample.answer_start]
    slots = np.isin(input_ids, list(family.slot_ids)).sum()
    shown = int((np.cumsum([media.tokens for media in sample.media]) <= slots).sum())
    return TokenSequence(sample.origin, input_ids, sample.learned[: len(input_ids)], sample.media[:shown])


def reply_in(ids: list[int], stops: Sequence[int], family: Family) -> Reply:
    end = next((place for place, token in enumerate(ids) if token in stops), None)
    return Reply(family.text_of(ids[:end]).strip(), stopped=end is not None)


def stock_inputs(prompts: Sequence[TokenSequence], pixels: Sequence[Tensor], family: Family) -> dict[str, Tensor]:
    rows = [torch.tensor(prompt.input_ids, dtype=torch.long) for prompt in prompts]
    input_ids = pad_sequence(rows, batch_first=True, padding_value=family.stop_id, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    return inputs | (family.stock_inputs(prompts, input_ids, pixels) if pixels else {})


@dataclass(frozen=True)
class Generator:
    runner: Runner
    family: Family
    settings: GenerationSettings
    device: torch.device

    def __call__(
        self,
        prompts: Sequence[TokenSequence],
        pixels: Sequence[Tensor],
        on_tokens: Callable[[list[int]], None] | None = None,
    ) -> list[Reply]:
        """`on_tokens` gets the first prompt's answer so far, each time that it grows."""
        inputs = {name: tensor.to(self.device) for name, tensor in stock_inputs(prompts, pixels, self.family).items()}
        stops: list[int] = []

        def generate(model: Any) -> Tensor:
            own = model.generation_config.eos_token_id
            stops.extend(own if isinstance(own, list) else [own])
            streamer = _Streamer(on_tokens) if on_tokens and self.settings.num_beams == 1 else None
            return model.generate(**inputs, **self._options(), eos_token_id=stops, streamer=streamer)

        answers = self.runner.with_stock(generate)[:, inputs["input_ids"].shape[1] :]
        return [reply_in(ids, stops, self.family) for ids in answers.tolist()]

    def _options(self) -> dict[str, Any]:
        return decoding_options(self.settings) | {
            "max_new_tokens": self.settings.max_new_tokens,
            "use_cache": True,
            "pad_token_id": self.family.stop_id,
            "suppress_tokens": sorted(self.family.slot_ids),  # a model would take one for the place of an image
            "synced_gpus": self.runner.in_lockstep,
        }


class _Streamer:
    """transformers' calling convention, in which the prompt comes first."""

    def __init__(self, on_tokens: Callable[[list[int]], None]) -> None:
        self._on_tokens = on_tokens
        self._ids: list[int] | None = None

    def put(self, tokens: Tensor) -> None:
        self._ids = [] if self._ids is None else [*self._ids, int(tokens[0])]
        self._on_tokens(self._ids)

    def end(self) -> None:
        pass
