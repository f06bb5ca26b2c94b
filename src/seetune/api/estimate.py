"""`seetune estimate`."""

from dataclasses import dataclass
from typing import Any

from seetune.core.errors import ConfigError, system_failures_explained
from seetune.dialects.arguments import ConfigSource, merge
from seetune.dialects.llamafactory import resolve


@dataclass(frozen=True)
class Alternative:
    settings: dict[str, Any]
    """To add to the config."""
    gpus: int
    total: int
    """Bytes per device."""


@dataclass(frozen=True)
class EstimateResult:
    parameters: int
    trainable_parameters: int
    fits: bool
    bytes: dict[str, int]
    """Per device: `weights`, `gradients`, `optimizer`, `activations` and `total`, as `train` would plan it."""
    least_bytes: int
    """The total of the leanest plan."""
    budget_bytes: int
    gpus: int
    pack_tokens: int
    recomputed_layers: int
    checkpoint_bytes: int
    disk_bytes: int | None
    """For the result and all checkpoints. None without the data, which decides the number of steps."""
    alternatives: list[Alternative]
    """If it does not fit: the nearest settings that do, fastest first."""


@system_failures_explained()
def estimate(
    config: ConfigSource = None, /, *, gpus: int | None = None, gpu_memory: float | None = None, **overrides: Any
) -> EstimateResult:
    """Memory per device, without weights or a GPU. `gpu_memory` is in GB; unset, both are this machine's."""
    if (gpus is not None and gpus < 1) or (gpu_memory is not None and not 0 < gpu_memory < 2**20):
        raise ConfigError("--gpus and --gpu-memory must be above 0.")
    run_config, notes = resolve(merge(config, overrides), for_real=False, ranks=gpus)

    from seetune.api.estimating import run_estimate

    return run_estimate(run_config, notes, gpus, gpu_memory)
