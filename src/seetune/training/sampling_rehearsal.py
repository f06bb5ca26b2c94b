"""Before step 1 of a stage that samples: proof that its keys and values fit, and that sampler and trainer agree."""

from dataclasses import replace

import numpy as np
import torch

from seetune.config.stages.base import RolloutKeys
from seetune.core.errors import ConfigError
from seetune.core.events import Note, name_rows
from seetune.data.batching.step_loader import StepLoader
from seetune.data.batching.step_media import StepMedia
from seetune.inference.runner import Runner
from seetune.model.kv_cache import most_capacity
from seetune.training.memory.planner import MemoryPlan
from seetune.training.memory.prompts import Prompts
from seetune.training.planning import Run
from seetune.training.rollouts import Group, drawing_of, sample
from seetune.training.step_rows import PlacedRow, StepRows

COMPARED_COMPLETIONS, SAMPLED_TOKENS = 2, 4
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
"""A mean gap between log-probabilities that lies well above what rounding gives. A larger one gets a warning."""
REFUSED_AT = 10
"""So many times that gap ends the run."""


def rehearse_sampling(
    run: Run, prompts: Prompts, policy: Runner, feed: StepLoader, memory: MemoryPlan, at_full_size: bool
) -> None:
    """Samples a few tokens for one prompt or, `at_full_size`, for the heaviest ones in all slots at their largest."""
    settings, waves = run.config.stage, memory.waves
    assert isinstance(settings, RolloutKeys)
    assert waves
    ids, count, capacity = [prompts.shortest], min(prompts.group_size, COMPARED_COMPLETIONS), 0
    if at_full_size:
        ids = list(prompts.read_packs(waves.prompt_tokens)[-1])
        count, capacity = -(-waves.slots // len(ids)), most_capacity(prompts.longest_sequence)

    (loaded,), _ = next(feed.load_packs([([[ids]] * feed.ranks.count, None)], [run.augmenter.longest], ahead=0))
    examples = enumerate(zip(ids, loaded.pending.examples, strict=True))
    sound = [
        PlacedRow(place, one, example) for place, (one, example) in examples if example.origin in loaded.outline.rows
    ]
    # These features are not a step's, so the cache is not to see them. No other model has a part in the comparison.
    feed = replace(feed, completed=lambda batch, _: batch)
    media, policy = StepMedia(loaded, feed.loader, 0), replace(policy, cache=None)
    rows = StepRows(0, sound, media, feed, policy, memory, run.keeps_features)
    short = settings.model_copy(update={"max_completion_length": min(settings.max_completion_length, SAMPLED_TOKENS)})
    _compare(run, rows, sample(rows, short, count, capacity=capacity)[-1:], settings.rollout_temperature)


def _compare(run: Run, rows: StepRows, groups: list[Group], temperature: float) -> None:
    """Scores a few completions on the training path. A gap would make every update learn from the wrong samples."""
    drawn = [(group, one) for group in groups for one in group.completions[-COMPARED_COMPLETIONS:]]
    examples = [group.example(one, {}) for group, one in drawn]
    scored = rows.log_probs(examples, drawing_of(run.family, temperature), "rehearsing")
    gaps = [np.abs(own - np.array(one.log_probs)).mean() for own, (_, one) in zip(scored, drawn, strict=True)]
    gap = max(run.ranks.gather(float(np.mean(gaps)) if gaps else 0.0))

    is_coarse = run.config.hardware.tf32 or run.model_spec.quantized
    rounding = ROUNDING[torch.bfloat16 if is_coarse else run.precision.compute] / min(temperature, 1)
    found = (
        f"the sampler's log-probabilities differ from the trainer's by {gap:.3g} on average, for "
        f"{name_rows(example.origin for example in examples[:1])}. Rounding in {run.precision} explains up to "
        f"{rounding:.3g}. Try flash_attn: disabled, or bf16: false for float32. If the gap stays, this model answers "
        "differently token by token than in one pass, so please report it."
    )
    if gap > REFUSED_AT * rounding:
        raise ConfigError(f"The rehearsal found that {found}")
    if gap > rounding:
        run.report(Note(f"In the rehearsal, {found}", warning=True))
