"""What generation takes and returns, and the arguments that it gives to the stock model's `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seetune.config.schema import GenerationSettings, RowSettings, RunConfig
from seetune.core.batch import Prediction
from seetune.core.conversation import Conversation, Origin, Turn, Warn
from seetune.core.device import is_gpu
from seetune.core.digests import digest_of
from seetune.core.example import TokenSequence
from seetune.data.encoding import encode
from seetune.families.base import Family
from seetune.families.own_forward import StockDecoder

PROMPT_ORIGIN = Origin("", "the prompt", 1)
OPEN_ANSWER = Turn("assistant", ("...",))
"""It stands for the answer that is to come, so that the turns before it are written as in training."""
SAMPLING_DEFAULTS = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}
"""LLaMA-Factory's defaults."""


@dataclass(frozen=True)
class Sampling:
    """How one row chooses its tokens. They are the same whichever rows are answered with it, up to rounding."""

    settings: GenerationSettings
    seed: int
    with_log_probs: bool = False
    """Whether to return each token's log-probability."""
    alternatives: int = 0
    """How many of the most likely tokens come with each `Choice`."""


class Choice(NamedTuple):
    """One generated token. The log-probabilities are the model's own, before temperature, penalties and schemas."""

    token: int
    log_prob: float
    most_likely: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Request:
    """One prompt to answer."""

    prompt: TokenSequence
    sampling: Sampling
    on_token: Callable[[int], None] | None = None
    """Gets each token but the stop token as it comes, unless there are several beams."""
    scored: TokenSequence | None = None
    """A sequence that begins with the prompt. The pass that reads the prompt scores its targets too.

    Only the engine does so. `Runner.runs_on_engine` tells whether it is used.
    """
    thinks: bool = False
    """Whether `json_schema` leaves room for a thought even if the chat template has none."""
    on_choice: Callable[[Choice], None] | None = None
    """Gets every token as it comes, unless there are several beams. It needs `Sampling.with_log_probs`."""
    grammar: str | None = None
    """A grammar of llguidance that holds in place of `json_schema`."""
    begun: int = 0
    """So many of the prompt's last tokens are the start of the answer, which the engine goes on with."""

    @property
    def sequence(self) -> TokenSequence:
        """All that is read before the first token is chosen."""
        return self.scored or self.prompt

    @property
    def first_read(self) -> int:
        """The first place whose hidden state is needed, so that a cache cannot stand in for it."""
        targets = np.flatnonzero(self.scored.learned)[:1].tolist() if self.scored else []
        return min([len(self.prompt), *targets]) - 1


Progress = Callable[[tuple[Origin, ...], int], None]
"""Takes the rows that are being answered, and the number of those that are done."""


@dataclass(frozen=True)
class Completion:
    """What a model has generated for one prompt."""

    token_ids: list[int]
    """The stop token is the last of them, if there was one."""
    text: str
    finish_reason: Literal["stop", "length", "schema"]
    """With `schema`, the answer was ended where no token could continue it under `json_schema`."""
    log_probs: list[float] | None = None
    """The model's own, before temperature and penalties. Under a `Drawing`, they are those of that distribution."""
    scores: Prediction | None = None
    """Of the targets of `Request.scored`, on the host."""
    entropies: list[float] | None = None
    """Under a `Drawing`: that of the distribution from which each token was drawn."""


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


def next_prompt(turns: Sequence[Turn], family: Family, tools: tuple[str, ...] = ()) -> TokenSequence:
    """Returns the tokens up to the answer to the last turn, as training would write them."""
    row = family.renderer.arrange(Conversation(PROMPT_ORIGIN, (*turns, OPEN_ANSWER), tools), ignore_warning)
    return prompt_before_answer(row, family, ignore_warning)


def prompt_before_answer(arranged: Conversation, family: Family, warn: Warn) -> TokenSequence:
    """Returns the tokens up to the row's last answer. Nothing is cut."""
    example = encode(arranged, family.renderer.render(arranged), family, RowSettings(cutoff_len=2**31), warn)
    return prompt_of(example.sequences[0], family)


def longest_prompt(family: Family, settings: RowSettings) -> int:
    """Returns the model's context, unless it was trained beyond that."""
    return max(family.context, settings.cutoff_len or 0)


def seed_of(prompt: TokenSequence, config: RunConfig) -> int:
    """Unlike its id, a row's place in its file is the same in a run, in `eval` and in `predict`.

    Its pictures count too, since in a folder with a label file for each picture, every row is the first of its file.
    """
    pictures = [media.source.digests for media in prompt.media]
    return int(digest_of([config.schedule.seed, prompt.origin.row, pictures])[:16], 16)


def ignore_warning(kind: str, message: str) -> None:
    """Drops what would be a warning about a row of a data set."""


def completion_of(
    ids: list[int],
    stops: Sequence[int],
    family: Family,
    log_probs: list[float] | None = None,
    scores: Prediction | None = None,
) -> Completion:
    """Cuts the tokens after the first stop token, since a batch pads its shorter answers."""
    stop = next((place for place, token in enumerate(ids) if token in stops), None)
    text = family.renderer.text_of(ids[:stop]).strip()
    if stop is None:
        return Completion(ids, text, "length", log_probs, scores)
    return Completion(ids[: stop + 1], text, "stop", None if log_probs is None else log_probs[: stop + 1], scores)


def stock_inputs(prompts: Sequence[TokenSequence], pixels: Sequence[Tensor], family: Family) -> dict[str, Tensor]:
    """Returns the stock model's arguments for the prompts, padded on the left."""
    rows = [torch.tensor(prompt.input_ids, dtype=torch.long) for prompt in prompts]
    input_ids = pad_sequence(rows, batch_first=True, padding_value=family.stop_id, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    media = [item for prompt in prompts for item in prompt.media]
    inputs |= family.vision.stock_inputs(media, input_ids, pixels) if pixels else {}
    if isinstance(family.decoder, StockDecoder) and family.decoder.answer_types:  # as in training, it sees both ways
        inputs["token_type_ids"] = torch.zeros_like(input_ids)
    return inputs
