"""What generation takes and returns, and the arguments that it gives to the stock model's `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seetune.config.schema import GenerationSettings, RowSettings
from seetune.core.conversation import Conversation, Origin, Turn
from seetune.core.device import is_gpu
from seetune.core.example import TokenSequence
from seetune.data.encoding import encode
from seetune.families.base import Family

PROMPT_ORIGIN = Origin("", "the prompt", 1)
SAMPLING_DEFAULTS = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}
"""LLaMA-Factory's defaults."""


@dataclass(frozen=True)
class Sampling:
    """How one call of `Runner.generate` chooses its tokens. The same call always gives the same tokens."""

    settings: GenerationSettings
    seed: int
    with_log_probs: bool = False
    """Whether to return each token's log-probability. All logits are then held until the call ends."""


@dataclass(frozen=True)
class Completion:
    """What a model has generated for one prompt."""

    token_ids: list[int]
    """The stop token is the last of them, if there was one."""
    text: str
    finish_reason: Literal["stop", "length"]
    log_probs: list[float] | None = None
    """The model's own, before temperature and penalties."""


def decoding_options(settings: GenerationSettings) -> dict[str, Any]:
    """Returns transformers' options. Each is named, or the checkpoint's own sampling settings would apply."""
    options = settings.model_dump(include={"num_beams", "repetition_penalty", "length_penalty"})
    if settings.samples:
        options |= SAMPLING_DEFAULTS | settings.model_dump(include=set(SAMPLING_DEFAULTS), exclude_none=True)
    return options | {"do_sample": settings.samples}


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the random generators of the host and of `device`, and restores them at the end."""
    with torch.random.fork_rng([device] if is_gpu(device) else []):
        torch.default_generator.manual_seed(seed)
        if is_gpu(device):
            torch.get_device_module(device).manual_seed(seed)
        yield


def prompt_of(sequence: TokenSequence, family: Family) -> TokenSequence:
    """Returns the sequence up to its last answer, and without the media in that answer."""
    input_ids = sequence.input_ids[: sequence.answer_start]
    slots = np.isin(input_ids, list(family.vision.slot_ids)).sum()
    shown = int((np.cumsum([media.tokens for media in sequence.media]) <= slots).sum())
    return TokenSequence(sequence.origin, input_ids, sequence.learned[: len(input_ids)], sequence.media[:shown])


def next_prompt(turns: Sequence[Turn], family: Family) -> TokenSequence:
    """Returns the tokens up to the answer to the last turn, as training would write them."""
    row = family.renderer.arrange(Conversation(PROMPT_ORIGIN, (*turns, Turn("assistant", ("...",)))), ignore_warning)
    example = encode(row, family.renderer.render(row), family, RowSettings(cutoff_len=2**31), ignore_warning)
    return prompt_of(example.sequences[0], family)


def ignore_warning(kind: str, message: str) -> None:
    """Drops what would be a warning about a row of a data set."""


def completion_of(
    ids: list[int], stops: Sequence[int], family: Family, log_probs: list[float] | None = None
) -> Completion:
    """Cuts the tokens after the first stop token, since a batch pads its shorter answers."""
    stop = next((place for place, token in enumerate(ids) if token in stops), None)
    text = family.renderer.text_of(ids[:stop]).strip()
    if stop is None:
        return Completion(ids, text, "length", log_probs)
    return Completion(ids[: stop + 1], text, "stop", None if log_probs is None else log_probs[: stop + 1])


def stock_inputs(prompts: Sequence[TokenSequence], pixels: Sequence[Tensor], family: Family) -> dict[str, Tensor]:
    """Returns the stock model's arguments for the prompts, padded on the left."""
    rows = [torch.tensor(prompt.input_ids, dtype=torch.long) for prompt in prompts]
    input_ids = pad_sequence(rows, batch_first=True, padding_value=family.stop_id, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    media = [item for prompt in prompts for item in prompt.media]
    return inputs | (family.vision.stock_inputs(media, input_ids, pixels) if pixels else {})


class TokenStreamer:
    """A streamer for transformers that hands on each token of the first answer, except the one that stops it."""

    def __init__(self, on_token: Callable[[int], None], stops: Sequence[int]) -> None:
        self._on_token, self._stops = on_token, stops
        self._after_prompt = False

    def put(self, tokens: Tensor) -> None:
        if self._after_prompt and int(tokens[0]) not in self._stops:  # the first call has the prompt
            self._on_token(int(tokens[0]))
        self._after_prompt = True

    def end(self) -> None:
        pass
