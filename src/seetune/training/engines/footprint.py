"""What each engine keeps on a device between steps, and beside the activations during one."""

from dataclasses import dataclass

from seetune.config.schema import OptimizerSettings
from seetune.training.engines import Sharding

DEEPSPEED_BUCKET = 200_000_000
DEEPSPEED_LIVE_VALUES = 10**9
"""At stage 3, DeepSpeed keeps up to this many gathered weights for their next use."""


@dataclass(frozen=True)
class Group:
    """The parameters that are gathered together: those of one layer, or all the rest."""

    frozen_bytes: float
    trained: int


@dataclass(frozen=True)
class Footprint:
    weights: int
    gradients: int
    optimizer: int
    activations: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


def footprint(
    rest: Group,
    layers: list[Group],
    sharding: Sharding,
    ranks: int,
    optimizer: OptimizerSettings,
    sizes: tuple[int, int],
) -> Footprint:
    """`sizes` are the bytes of a value that is computed with, and of a trained one."""
    compute, master = sizes
    frozen, trained = (sum(getattr(g, name) for g in (rest, *layers)) for name in ("frozen_bytes", "trained"))
    moments = trained * (0 if optimizer.optim == "sgd" else 2 + 8 / 256 if optimizer.eight_bit else 2 * master)
    stage, share = sharding.stage, 0 if sharding.offload else 1 / ranks

    def gathered(group: Group) -> float:
        return group.frozen_bytes + group.trained * compute

    if sharding.engine == "deepspeed" and stage:
        whole, bucket = frozen + trained * compute, min(trained, DEEPSPEED_BUCKET) * compute
        weights = whole if stage < 3 else whole * share + min(whole, DEEPSPEED_LIVE_VALUES * compute)
        # Stage 3 copies a bucket to reduce it. That adds to the peak only if one fills while activations are held.
        buckets = 2 if stage == 3 and trained > DEEPSPEED_BUCKET else 1
        gradients = trained * compute * (1 if stage == 1 else share) + bucket * buckets
        held = weights, gradients, (4 * trained + moments * 4 / master) * share
    elif stage > 1:
        largest = max(layers, key=gathered, default=Group(0, 0))
        in_use = gathered(rest) + (sum(map(gathered, layers)) if stage == 2 else 2 * gathered(largest))
        # A layer's gradients are whole until they are reduced, in float32, and the rest's until the pass ends.
        unreduced = rest.trained * compute + max((layer.trained for layer in layers), default=0) * (compute + 4)
        if reduces_once(trained * compute, frozen):
            unreduced = trained * 4
        held = (frozen + trained * master) * share + in_use, trained * master * share + unreduced, moments * share
    else:
        copies = 2 if ranks > 1 else 1  # DDP's buckets are apart from the gradients that a step adds up
        held = frozen + trained * master, trained * master * copies, moments / (ranks if stage else 1)
    return Footprint(*map(round, held))


def reduces_once(trained_bytes: float, frozen_bytes: float) -> bool:
    """Whether FSDP keeps whole gradients until a step's last pack. Under LoRA they are too small to matter."""
    return trained_bytes < 0.05 * frozen_bytes
