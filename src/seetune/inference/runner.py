"""All work on a model that needs no gradients: scoring given tokens, and generating new ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seetune.core.batch import Batch, Prediction
from seetune.core.device import synchronize
from seetune.core.events import Reporter, Working, name_rows
from seetune.core.example import TokenSequence
from seetune.core.memory import out_of_memory_explained
from seetune.data.batching.feature_cache import FeatureCache
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference import generation
from seetune.inference.generation import Completion, Sampling, completion_of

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

    def score(self, batches: Sequence[Batch], phase: str, step: int | None = None) -> list[tuple[Prediction, Batch]]:
        """Returns the log-probabilities of each batch's targets, and that batch on the device, without its pixels.

        `phase` and `step` say in messages what is being done. Only the features of a step are cached.
        """
        scored = []
        for host_batch in batches:
            with self.on_device(host_batch, phase, step, between_steps=True) as batch:
                scored.append((self.forward(batch), replace(batch, encoder_inputs={}, cached=None)))
        synchronize(self.ranks.device)  # the features must have reached the host
        if self.ranks.count > 1:
            self.report(Working("waiting for the other ranks' loss", step))
        self.store_features(step)
        return scored

    def generate(
        self,
        prompts: Sequence[TokenSequence],
        pixels: Sequence[Tensor],
        sampling: Sampling,
        on_token: Callable[[int], None] | None = None,
    ) -> list[Completion]:
        """Answers the prompts. `pixels` are those of all their media, in order.

        `on_token` gets each token of the first answer as it comes, unless there are several beams.
        """
        family, settings = self.family, sampling.settings
        inputs = {
            name: value.to(self.ranks.device)
            for name, value in generation.stock_inputs(prompts, pixels, family).items()
        }
        options = generation.decoding_options(settings) | {
            "max_new_tokens": settings.max_new_tokens,
            "use_cache": True,
            "pad_token_id": family.stop_id,
            "suppress_tokens": sorted(family.vision.slot_ids),  # a model would take one for the place of an image
            "synced_gpus": self.in_lockstep,
            "return_dict_in_generate": True,
            "output_logits": sampling.with_log_probs,
        }

        def complete(model: Any) -> list[Completion]:
            stops = model.generation_config.eos_token_id
            stops = stops if isinstance(stops, list) else [stops]
            streamer = generation.TokenStreamer(on_token, stops) if on_token and settings.num_beams == 1 else None
            output = model.generate(**inputs, **options, eos_token_id=stops, streamer=streamer)
            answers = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
            log_probs = [None] * len(answers)
            if sampling.with_log_probs:
                generated = output.sequences, output.logits, output.get("beam_indices")
                log_probs = model.compute_transition_scores(*generated, normalize_logits=True).tolist()
            return [completion_of(ids, stops, family, own) for ids, own in zip(answers, log_probs, strict=True)]

        with generation.seeded(sampling.seed, self.ranks.device):
            return self.with_stock(complete)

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
