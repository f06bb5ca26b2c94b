"""Generation through the stock model's `generate`, in fixed batches, for what the engine does not run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from seetune.core.conversation import Origin
from seetune.data.batching.collation import blank_pixels
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.constraints import Constraint, Constraints, restrict
from seetune.inference.generation import (
    Completion,
    Progress,
    Request,
    completion_of,
    decoding_options,
    seeded,
    stock_inputs,
)
from seetune.inference.media_supply import MediaSupply
from seetune.inference.sampling import NO_TOKEN, Sampler, choices_of, choose

CHECKPOINT_RULES = (
    *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty", "max_time", "stop_strings"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "remove_invalid_values", "watermarking_config"),
)
"""Keys of generation_config.json that change even a greedy answer, and that only the stock `generate` knows."""
CHECKPOINT_FACTORS = ("encoder_repetition_penalty", "guidance_scale")
"""More of them, which do nothing at 1."""


def has_own_rules(generation_config: Any) -> bool:
    value = partial(getattr, generation_config)
    return any(value(key, None) for key in CHECKPOINT_RULES) or any(
        value(key, None) not in (None, 1) for key in CHECKPOINT_FACTORS
    )


@dataclass(frozen=True)
class StockGeneration:
    """What one call of `Runner.generate` needs to answer through the stock model."""

    with_stock: Callable[[Callable[[Any], Any]], Any]
    family: Family
    stops: list[int]
    ranks: Ranks
    in_lockstep: bool
    media: MediaSupply
    constraints: Constraints
    undrawn: list[Origin] = field(default_factory=list)
    """The rows that had no token to sample."""

    def generate(self, requests: Sequence[Request], at_once: int, on_progress: Progress) -> list[Completion]:
        finished: dict[int, Completion] = {}
        for numbers, stand_in in self.batches(requests, at_once):
            own = [requests[number] for number in numbers]
            on_progress(tuple(request.prompt.origin for request in own), len(finished))
            completions, undrawn = self._complete(own or [stand_in], self.inputs(own, stand_in))
            if own:
                finished |= zip(numbers, completions, strict=True)
                self.undrawn.extend(undrawn)
        return [finished[number] for number in range(len(requests))]

    def inputs(self, requests: Sequence[Request], stand_in: Request) -> dict[str, Tensor]:
        """Returns the stock model's arguments on the device. Without requests, the stand-in gets blank pixels."""
        prompts = [request.prompt for request in requests or [stand_in]]
        media = [item for prompt in prompts for item in prompt.media]
        if requests:
            self.media.expect(media)
        pixels = [self.media.pixels(item) if requests else blank_pixels(item, self.family.vision) for item in media]
        return {name: value.to(self.ranks.device) for name, value in stock_inputs(prompts, pixels, self.family).items()}

    def batches(self, requests: Sequence[Request], at_once: int) -> Iterator[tuple[list[int], Request]]:
        """Yields the numbers of each batch's requests, and a request like them for a rank that has none.

        Sharded ranks must call the vision encoder equally often, so all have the same kinds of media at one time. The
        rows of a batch also have the same settings, and are alike in length, which saves padding. They have equally
        many media, since Llama 3.2 Vision would attend to those that pad a row.
        """
        groups = defaultdict(list)
        for number in sorted(range(len(requests)), key=lambda number: -len(requests[number].prompt)):
            request = requests[number]
            sources = [media.source for media in request.prompt.media]
            clips = {one.frames for one in sources if one.kind == "video" and not self.family.vision.mixes_clips}
            kinds = frozenset({one.kind for one in sources} | clips)
            size = 1 if self._runs_alone(request) else at_once
            groups[size, kinds, len(sources), request.sampling.settings.model_dump_json()].append(number)
        own = {key: (len(group), replace(requests[group[-1]], on_token=None)) for key, group in groups.items()}
        by_rank = self.ranks.gather(own) if self.in_lockstep else [own]
        for key, (_, stand_in) in {key: found for theirs in by_rank for key, found in theirs.items()}.items():
            size = key[0]
            for start in range(0, max(theirs[key][0] for theirs in by_rank if key in theirs), size):
                yield groups[key][start : start + size], stand_in

    def _runs_alone(self, request: Request) -> bool:
        """LongRoPE changes the frequencies of a whole batch once one of its rows passes a certain length."""
        settings = request.sampling.settings
        rope = getattr(self.family.config.get_text_config(), "rope_parameters", None) or {}
        limit = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        return settings.num_beams > 1 or len(request.prompt) + settings.max_new_tokens > limit

    def _complete(self, requests: list[Request], inputs: dict[str, Tensor]) -> tuple[list[Completion], list[Origin]]:
        """Also returns the rows that had no token to sample."""
        family, sampling = self.family, requests[0].sampling
        asked = [request.sampling.with_log_probs for request in requests]
        options = decoding_options(sampling.settings)
        drawn: list[Tensor] = []
        prompt_length, beams = inputs["input_ids"].shape[1], sampling.settings.num_beams
        starts = [start for request in requests if (start := self.constraints.start(request))]
        processors = LogitsProcessorList([_UnderSchema(starts, prompt_length)] if starts else [])
        if beams == 1:
            options = {key: options[key] for key in ("num_beams", "repetition_penalty")} | {"do_sample": False}
            if sampling.settings.samples:
                samplers = [Sampler(request.sampling) for request in requests]
                processors.append(partial(_only_the_drawn, samplers, drawn, family.stop_id))
            if any(request.on_token for request in requests):
                options["streamer"] = _Streamer([request.on_token for request in requests], self.stops)
        options |= {
            "max_new_tokens": sampling.settings.max_new_tokens,
            "use_cache": True,
            "pad_token_id": family.stop_id,
            "eos_token_id": self.stops,
            "suppress_tokens": sorted(family.vision.slot_ids),  # a model would take one for the place of an image
            "synced_gpus": self.in_lockstep,
            "return_dict_in_generate": True,
            "logits_processor": processors,
            "output_logits": any(asked) and beams > 1,
        }

        def complete(model: Any) -> list[Completion]:
            chosen, follows = _ChosenLogProbs(requests), any(asked) and beams == 1
            generating = getattr(model, "get_base_model", lambda: model)()  # an adapter's wrapper is not called
            with generating.register_forward_hook(chosen.note_logits) if follows else nullcontext():
                criteria = StoppingCriteriaList([chosen] if follows else [])
                output = model.generate(**inputs, **options, stopping_criteria=criteria)
            answers = output.sequences[:, prompt_length:].tolist()
            log_probs: list[Any] = [None] * len(answers)
            if follows:
                log_probs = torch.cat(chosen.log_probs, dim=1)[:, : len(answers[0])].tolist()
            elif any(asked):
                steps = zip(output.logits, output.beam_indices[0].tolist(), answers[0], strict=False)
                log_probs = [[float(logits[beam].log_softmax(0)[token]) for logits, beam, token in steps]]
            rows = zip(answers, log_probs, asked, strict=True)
            return [completion_of(ids, self.stops, family, own if wanted else None) for ids, own, wanted in rows]

        with seeded(sampling.seed, self.ranks.device):  # beams draw from torch's generator, and come one row at a time
            completions = self.with_stock(complete)
        if starts:
            completions = [
                start.after(one.token_ids).judged(one) for start, one in zip(starts, completions, strict=True)
            ]
        by_row = torch.stack(drawn, dim=1).tolist() if drawn else [[] for _ in requests]
        rows = zip(requests, completions, by_row, strict=True)
        return completions, [one.prompt.origin for one, done, own in rows if NO_TOKEN in own[: len(done.token_ids)]]


def _only_the_drawn(
    samplers: list[Sampler], drawn: list[Tensor], stop: int, input_ids: Tensor, scores: Tensor
) -> Tensor:
    """Leaves a greedy `generate` no choice but the token that each row has drawn. A row without one stops."""
    drawn.append(choose(scores, samplers))
    tokens = drawn[-1].masked_fill(drawn[-1] == NO_TOKEN, stop)
    return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)


class _UnderSchema:
    """A logits processor that holds each row to its schema. Beams change places, so they are known by their tokens."""

    def __init__(self, starts: list[Constraint], prompt_length: int) -> None:
        self._count, self._prompt_length = len(starts), prompt_length
        self._known: dict[tuple[int, ...], Constraint] = {(number,): start for number, start in enumerate(starts)}
        """By the number of the request and the tokens of its answer so far."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answers, beams = input_ids[:, self._prompt_length :].tolist(), len(input_ids) // self._count
        keys = [(row // beams, *answer) for row, answer in enumerate(answers)]
        if answers[0]:
            self._known = {key: self._known[key[:-1]].after(key[-1:]) for key in keys}
        return restrict(scores.clone(), [self._known[key] for key in keys])


class _ChosenLogProbs:
    """A stopping criterion that stops nothing, and notes the log-probability of each new token.

    `output_logits` would keep the logits of every step, which are gigabytes for a batch of long answers.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self.log_probs: list[Tensor] = []
        self._logits: Tensor | None = None

    def note_logits(self, module: Any, arguments: Any, output: Any) -> None:
        if self._logits is None:  # guidance makes a second pass in each step
            self._logits = output.logits[:, -1].to(torch.float32, copy=True)

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        assert self._logits is not None
        log_softmax, self._logits = self._logits.log_softmax(1), None
        self.log_probs.append(log_softmax.gather(1, input_ids[:, -1:]))
        if any(request.on_choice for request in self._requests):
            choices = choices_of(self._requests, input_ids[:, -1], log_softmax)
            for request, choice in zip(self._requests, choices, strict=True):
                if request.on_choice:
                    request.on_choice(choice)
        return torch.zeros_like(input_ids[:, 0], dtype=torch.bool)


class _Streamer:
    """A streamer for transformers that hands on each row's tokens, up to and without the one that stops it."""

    def __init__(self, listeners: list[Callable[[int], None] | None], stops: Sequence[int]) -> None:
        self._listeners, self._stops = listeners, stops
        self._after_prompt = False

    def put(self, tokens: Tensor) -> None:
        for row, token in enumerate(tokens.tolist() if self._after_prompt else ()):  # the first call has the prompts
            if token in self._stops:
                self._listeners[row] = None
            elif listener := self._listeners[row]:
                listener(token)
        self._after_prompt = True

    def end(self) -> None:
        pass
