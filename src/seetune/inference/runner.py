"""All work on a model that needs no gradients: scoring given tokens, and generating new ones."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from seetune.config.schema import GenerationSettings
from seetune.core.batch import Batch, Drawing, Prediction
from seetune.core.conversation import Origin
from seetune.core.device import synchronize
from seetune.core.events import Reporter, Working, name_rows
from seetune.core.memory import out_of_memory_explained
from seetune.data.batching.feature_cache import FeatureCache
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.constraints import Constraints
from seetune.inference.engine import Engine
from seetune.inference.generation import Completion, Progress, Request
from seetune.inference.media_supply import MediaSupply
from seetune.inference.sampling import require_drawn
from seetune.inference.slots import Slots
from seetune.inference.stock_drawing import StockDrawing
from seetune.inference.stock_generation import StockGeneration, has_own_rules
from seetune.model.packed import PackedModel
from seetune.model.unchanging import unchanging_weights

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    """A model that runs without gradients or dropout. All ranks call the same methods in the same order."""

    module: nn.Module
    """A `PackedModel` on its device, or a training engine's `module`."""
    family: Family
    ranks: Ranks
    report: Reporter
    in_lockstep: bool = False
    """Whether the weights are sharded, so that all ranks must call each layer together."""
    cache: FeatureCache | None = None
    gather: Callable[[], AbstractContextManager[nn.Module]] | None = None
    """A training engine's `gathered`."""

    @contextmanager
    def gathered(self) -> Iterator["Runner"]:
        """Gives a runner that has all weights at hand, so that its passes wait for no other rank."""
        assert self.gather
        with self.gather() as module:
            yield replace(self, module=module, in_lockstep=False)

    def score(self, batches: Sequence[Batch], phase: str, step: int | None = None) -> list[tuple[Prediction, Batch]]:
        """Returns the log-probabilities of each batch's targets, and that batch on the device, without its pixels.

        `phase` and `step` say in messages what is being done. Only the features of a step are cached.
        """
        scored = []
        for host_batch in batches:
            with self.on_device(host_batch, phase, step, between_steps=True) as batch:
                scored.append((self.forward(batch), replace(batch, encoder_inputs={}, cached=None, teaching=None)))
        synchronize(self.ranks.device)  # the features must have reached the host
        if self.ranks.count > 1:
            self.report(Working("waiting for the other ranks' loss", step))
        self.store_features(step)
        return scored

    @cached_property
    def model(self) -> PackedModel:
        """The model inside `module`."""
        return next(inner for inner in self.module.modules() if isinstance(inner, PackedModel))

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self.family, self.stops)

    @property
    def stops(self) -> list[int]:
        stops = self.model.stock.generation_config.eos_token_id
        return stops if isinstance(stops, list) else [stops]

    def runs_on_engine(self, settings: GenerationSettings) -> bool:
        """Whether rows with these settings run on the training path. If not, the stock `generate` answers them."""
        model = self.model
        return model.takes_cache and settings.num_beams == 1 and not has_own_rules(model.stock.generation_config)

    def engine(
        self, media: MediaSupply, slots: Slots, pack_tokens: int, on_progress: Progress = lambda rows, done: None
    ) -> Engine:
        """Returns an engine without requests. Its steps are to be made under `torch.no_grad`."""
        self.module.eval()
        shared = self.family, self.stops, self.ranks, self.in_lockstep, media, self._constraints
        return Engine(self.module, *shared, slots, pack_tokens, on_progress)

    @torch.no_grad()
    def generate(
        self,
        requests: Sequence[Request],
        media: MediaSupply,
        slots: Slots,
        pack_tokens: int = sys.maxsize,
        on_progress: Progress = lambda rows, done: None,
        drawing: Drawing | None = None,
    ) -> list[Completion]:
        """Answers the requests, as many at a time as there are `slots`. The ranks may bring any number of them.

        One pass reads at most `pack_tokens` of new prompts, or one prompt. If a row has no token to sample, all ranks
        raise `NonFiniteError`. With a `drawing`, every token is drawn from that distribution, whatever the settings or
        the checkpoint say. Neighbours whose prompt is the same object then read it once.
        """
        drawing = drawing and drawing.to(self.ranks.device)
        settings = (request.sampling.settings for request in requests)
        on_engine = self.model.takes_cache if drawing else all(map(self.runs_on_engine, settings))
        if not (all(self.ranks.gather(on_engine)) if self.in_lockstep else on_engine):
            shared = self.family, self.stops, self.ranks, self.in_lockstep, media, self._constraints
            stock = StockGeneration(self.with_stock, *shared)
            completions = (StockDrawing(stock, drawing) if drawing else stock).generate(
                requests, slots.count, on_progress
            )
            self._end_together(stock.undrawn)
            return completions
        engine = self.engine(media, slots, pack_tokens, on_progress)
        engine.drawing = drawing
        for number, request in enumerate(requests):
            engine.add(number, request)
        try:
            with unchanging_weights() if drawing and not self.in_lockstep else nullcontext():
                while engine.step():
                    pass
            self._end_together(engine.undrawn)
        except BaseException:
            slots.clear()  # only some layers may have written their keys
            raise
        return [engine.finished[number] for number in range(len(requests))]

    def _end_together(self, undrawn: list[Origin]) -> None:
        if self.ranks.count > 1:
            self.report(Working("waiting for the other ranks' answers", between_steps=True))
        require_drawn(self.ranks.gather(undrawn))

    @torch.no_grad()
    def forward(self, batch: Batch) -> Prediction:
        self.module.eval()
        return self.module(batch)

    @torch.no_grad()
    def with_stock(self, work: Callable[[Any], T]) -> T:
        """Calls `work` on the stock model, with transformers' own attention."""
        self.module.eval()
        return self.module(work)

    @contextmanager
    def on_device(self, batch: Batch, phase: str, step: int | None, between_steps: bool = False) -> Iterator[Batch]:
        """Uploads the batch for one pass, and names its rows if the memory runs out."""
        self.report(Working(phase, step, batch.rows, between_steps=between_steps))
        doing = f"{phase} on {batch.tokens:,} tokens ({name_rows(batch.rows)})"
        fix = "Lower memory_budget or image_max_pixels, set a lower cutoff_len, or raise zero_stage."
        with out_of_memory_explained(doing, self.ranks.rank, fix):
            yield batch.to(self.ranks.device)
        if self.cache and step is not None:
            self.cache.set_aside(step)

    def store_features(self, step: int | None) -> None:
        if self.cache and step is not None:
            self.cache.flush(step)
