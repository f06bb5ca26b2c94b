"""What a rank tells the user's rewards about the completions, their rows and the run."""

import math
import re
from pathlib import Path
from typing import Any

from seetune.config.schema import RunConfig
from seetune.config.stages.grpo import GrpoSettings
from seetune.core.cache import cache_folder
from seetune.core.conversation import Visual
from seetune.core.processes import is_leader, leads_node
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.inference.generation import Completion, prompt_of
from seetune.training.rewards.built_in import END_THINK, THINK, Turn
from seetune.training.rewards.calls import Sample

SWIFT_DEFAULTS = {
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
}


def sample_of(turn: Turn, completion: Completion) -> Sample:
    example, family = turn.row.example, turn.row.judge.family
    written, marks = example.written, family.renderer.marks
    assert written is not None
    images = [one for one in prompt_of(example.sequences[0], family).media if one.source.kind == "image"]
    plain_text = turn.text
    for token in family.renderer.written_specials:
        if token in plain_text and token not in f"{marks.start}{marks.end}{THINK}{END_THINK}<answer></answer>":
            plain_text = plain_text.replace(token, "")
    return Sample(
        text=turn.text,
        plain_text=plain_text,
        token_ids=list(completion.token_ids),
        finish_reason=completion.finish_reason,
        prompt_id=str(example.origin),
        prompt=written.prompt,
        fields=dict(written.fields),
        solution=written.solution,
        labels=turn.row.solutions,
        images=[one.source.files[0] for one in images],
        embedded=[one.source.files[0] for one in images if _is_embedded(one.source)],
        grid=images[0].grid if images else None,
    )


def _is_embedded(image: Visual) -> bool:
    return not any(image.urls) and Path(image.files[0]).is_relative_to(cache_folder("media"))


def column_names(corpus: Corpus) -> tuple[str, ...]:
    """Returns those of all data sets, since a step may lack the rows that have one."""
    uses = (paths for account in corpus.accounts for paths in (*account.fields.values(), account.ignored))
    names = (re.split(r"[.\[]", path)[0] for paths in uses for path in paths)
    return tuple(dict.fromkeys(name for name in names if name.isidentifier()))


def trainer_state(config: RunConfig, plan: Plan | None, step: int) -> dict[str, Any]:
    """Returns the fields of transformers' `TrainerState` that say how far a run is. `step` is not done yet."""
    done, total = max(step - 1, 0), plan.total_steps if plan else max(config.schedule.max_steps, step, 1)
    steps_per_epoch = plan.steps_per_epoch if plan else total
    return {
        "global_step": done,
        "max_steps": total,
        "epoch": done / steps_per_epoch,
        "num_train_epochs": math.ceil(total / steps_per_epoch),
        "is_world_process_zero": is_leader(),
        "is_local_process_zero": leads_node(),
    }


def swift_flags(config: RunConfig, settings: GrpoSettings) -> dict[str, Any]:
    """Returns what a class of ms-swift may read from its `args`."""
    longest, margin = settings.overlong_range
    return {
        **SWIFT_DEFAULTS,
        **settings.model_dump(),
        "model": config.model.model_name_or_path,
        "output_dir": config.output.output_dir,
        "temperature": settings.rollout_temperature,
        "cosine_max_len": settings.max_completion_length,
        "soft_max_length": longest,
        "soft_cache_length": margin,
    }
