"""A model with its adapters, loaded as an export loads it."""

import torch

from seetune.config.runs import open_run
from seetune.core.device import CPU
from seetune.core.events import ignore
from seetune.families import load_family
from seetune.model.loading import TrainableModel, inference_spec


def opened(base, *adapters, **keys):
    config = open_run(
        None, {"model_name_or_path": str(base), "adapter_name_or_path": list(map(str, adapters))} | keys
    ).config
    return config, load_family(config, ignore)


def tuned(base, *adapters, dtype=torch.float32, **keys):
    config, family = opened(base, *adapters, **keys)
    return TrainableModel(
        inference_spec(config.model, config.prompt, family), family, CPU, dtype, config.schedule.seed, unpacked=True
    )
