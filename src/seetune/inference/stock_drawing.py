"""Sampling under a `Drawing` with the stock model and its own cache, for what the engine does not run.

The stock `generate` prepares the inputs, and then calls our loop in place of its own. That loop reads each prompt once,
copies its cache for each completion, and drops the rows that have ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from seetune.core.batch import Drawing
from seetune.inference.generation import Completion, Progress, Request, completion_of
from seetune.inference.sampling import NO_TOKEN, Sampler, draw
from seetune.inference.stock_generation import StockGeneration


@dataclass
class _Row:
    """A completion while it is drawn."""

    request: Request
    sampler: Sampler
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class StockDrawing:
    """What one call of `Runner.generate` needs to sample through the stock model."""

    stock: StockGeneration
    drawing: Drawing

    def generate(self, requests: Sequence[Request], at_once: int, on_progress: Progress) -> list[Completion]:
        rows, done = [_Row(request, Sampler(request.sampling)) for request in requests], 0
        by_prompt = [list(same) for _, same in groupby(rows, lambda row: id(row.request.prompt))]
        groups = [same[start : start + at_once] for same in by_prompt for start in range(0, len(same), at_once)]
        firsts = [group[0].request for group in groups]
        for numbers, stand_in in self.stock.batches(firsts, at_once // max(map(len, groups), default=1)):
            on_progress(tuple(firsts[number].prompt.origin for number in numbers), done)
            inputs = self.stock.inputs([firsts[number] for number in numbers], stand_in)
            self.stock.with_stock(partial(self._start, inputs, [groups[number] for number in numbers], stand_in))
            done += sum(len(groups[number]) for number in numbers)
        self.stock.undrawn.extend(row.request.prompt.origin for row in rows if NO_TOKEN in row.tokens)
        return [] if self.stock.undrawn else list(map(self._completion, rows))

    def _completion(self, row: _Row) -> Completion:
        completion = completion_of(row.tokens, self.stock.stops, self.stock.family, row.log_probs)
        return replace(completion, entropies=row.entropies)

    def _start(self, inputs: dict[str, Tensor], groups: list[list[_Row]], stand_in: Request, model: Any) -> None:
        model = getattr(model, "get_base_model", lambda: model)()
        # Any key of the checkpoint's would apply that is not given a value here, and some of them ask for other loops.
        own, model.generation_config = model.generation_config, GenerationConfig()
        options = {"max_new_tokens": stand_in.sampling.settings.max_new_tokens, "use_cache": True}
        try:
            model.generate(**inputs, **options, custom_generate=partial(self._loop, groups))
        finally:
            model.generation_config = own

    def _loop(
        self,
        groups: list[list[_Row]],
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **arguments: Any,
    ) -> None:
        """Has the arguments that `generate` gives. A sharded rank without rows goes on with one that is not used."""
        output = model._prefill(input_ids, generation_config, arguments)
        while True:
            if groups:
                self._advance(groups, output.logits[:, -1])
            going = [(row, place) for place, group in enumerate(groups) for row in group if not self._has_ended(row)]
            rows, places = [row for row, _ in going], [place for _, place in going]
            if not (any(self.stock.ranks.gather(bool(rows))) if self.stock.in_lockstep else rows):
                return
            tokens = input_ids.new_tensor([[row.tokens[-1]] for row in rows] or [[self.stock.family.stop_id]])
            arguments = model._update_model_kwargs_for_generation(output, arguments, is_encoder_decoder=False)
            if (kept := places or [0]) != list(range(len(input_ids))):
                input_ids, arguments = _of_rows(input_ids.new_tensor(kept), input_ids, arguments)
            input_ids, groups = torch.cat([input_ids, tokens], 1), [[row] for row in rows]
            inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **arguments)
            output = model(**inputs, return_dict=True)

    def _advance(self, groups: list[list[_Row]], logits: Tensor) -> None:
        drawn = draw(logits, self.drawing, [[row.sampler for row in group] for group in groups])
        for row, token, log_prob, entropy in zip(chain(*groups), *drawn, strict=True):
            row.tokens.append(token)
            row.log_probs.append(log_prob)
            row.entropies.append(entropy)

    def _has_ended(self, row: _Row) -> bool:
        is_full = len(row.tokens) == row.request.sampling.settings.max_new_tokens
        return is_full or row.tokens[-1] == NO_TOKEN or row.tokens[-1] in self.stock.stops


def _of_rows(kept: Tensor, input_ids: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Takes those rows of the batch, each as often as it is named. `arguments` are ready for the next token.

    Only the cache and the tensors with an entry for each token are still read. The media have been used.
    """
    arguments["cache"].reorder_cache(kept)
    rows, length = input_ids.shape

    def taken(name: str, value: Any) -> Any:
        if name == "position_ids" and value is not None:  # it may have several axes of position in front
            return value.index_select(-2, kept)
        by_token = isinstance(value, Tensor) and value.shape[:2] in ((rows, length), (rows, length + 1))
        return value[kept] if by_token else value

    return input_ids[kept], {name: taken(name, value) for name, value in arguments.items()}
