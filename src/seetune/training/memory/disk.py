"""The disk space that a run's checkpoints and result will take."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from seetune.config.schema import RunConfig
from seetune.config.values import in_steps
from seetune.core.errors import ResourceError
from seetune.core.events import Note, Reporter
from seetune.data.batching.plan import Plan
from seetune.model.loading import ModelSpec
from seetune.training.memory.planner import GB


@dataclass(frozen=True)
class DiskNeed:
    """The bytes of a run's result and of one checkpoint, and the number of checkpoints."""

    model: int
    checkpoint: int
    checkpoints: int
    """The most at one time, with the one that is being written."""

    @property
    def total(self) -> int:
        return self.model + self.checkpoint * self.checkpoints


def disk_need(config: RunConfig, model_spec: ModelSpec, plan: Plan | None, steps_done: int = 0) -> DiskNeed:
    total_steps, epoch_steps = (plan.total_steps, plan.steps_per_epoch) if plan else (1, 1)
    output, sizes = config.output, model_spec.trained_sizes()
    trained = sum(sizes.values())
    model = trained * (2 if config.hardware.pure_bf16 else 4)
    if not config.tuning.uses_lora:
        model += sum(p.nbytes for name, p in model_spec.skeleton.named_parameters() if name not in sizes)
    state = 0 if output.save_only_model else trained * (4 if config.optimizer.optim == "sgd" else 12)
    every = epoch_steps if output.save_strategy == "epoch" else in_steps(output.save_steps, total_steps)
    saves = 0 if output.save_strategy == "no" else math.ceil((total_steps - steps_done) / every)
    return DiskNeed(model, model + state, min(saves, (output.save_total_limit or saves) + 1))


def check_disk(need: DiskNeed, output: Path, report: Reporter) -> None:
    free = shutil.disk_usage(output).free
    if free >= need.total:
        return
    text = (
        f"output_dir: {output} has {free / GB:.3g} GB free, and the run needs {need.total / GB:.3g} GB of disk: "
        f"{need.model / GB:.3g} for the model, and {need.checkpoint / GB:.3g} for each of {need.checkpoints} "
        "checkpoints. Free some space, or set save_total_limit or save_only_model."
    )
    least = need.model + need.checkpoint if need.checkpoints else need.model
    if free < least:
        raise ResourceError(text)
    report(Note(text, warning=True))
