"""What each engine keeps on a device between steps, and beside the activations during one."""

from collections.abc import Sequence
from dataclasses import dataclass

from seetune.config.schema import OptimizerSettings
from seetune.model.precision import Precision
from seetune.training.engines.sharding import DEEPSPEED_BUCKET, VOCABULARY_PIECES, Sharding, reduces_once

DEEPSPEED_LIVE_VALUES = 10**9
"""At stage 3, DeepSpeed keeps up to this many gathered weights for their next use."""


@dataclass(frozen=True)
class Group:
    """The parameters that are gathered together: those of one layer, the embedding, the head, or all the rest."""

    frozen_bytes: float
    trained: int


@dataclass(frozen=True)
class Footprint:
    """The bytes that a run needs on one device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int = 0
    other_models: int = 0
    """The weights of those that stay beside the one that trains."""
    sampling: int = 0
    """It ends before the training pass, so it takes the place of the gradients and the activations."""

    @property
    def lasting(self) -> int:
        """What neither sampling nor training frees."""
        return self.weights + self.optimizer + self.other_models

    @property
    def total(self) -> int:
        return self.lasting + max(self.gradients + self.activations, self.sampling)

    @property
    def planned(self) -> int:
        """The part of the total that depends on the plan."""
        return self.total - self.lasting - self.gradients


def footprint(
    rest: Group,
    layers: list[Group],
    sharding: Sharding,
    ranks: int,
    optimizer: OptimizerSettings,
    precision: Precision,
    vocabulary: Sequence[Group] = (),
) -> Footprint:
    """Returns the bytes of all but the activations.

    `vocabulary` has the embedding and the head if each is gathered only while it is used. They are part of `rest` too.
    """
    compute, master = precision.compute.itemsize, precision.master.itemsize
    frozen = sum(group.frozen_bytes for group in (rest, *layers))
    trained = sum(group.trained for group in (rest, *layers))
    moments = trained * _moment_bytes(optimizer, master)
    stage = sharding.stage
    share = 0 if sharding.offload else 1 / ranks

    def gathered(group: Group) -> float:
        return group.frozen_bytes + group.trained * compute

    if sharding.engine == "deepspeed" and stage:
        whole = frozen + trained * compute
        weights = whole if stage < 3 else whole * share + min(whole, DEEPSPEED_LIVE_VALUES * compute)
        bucket = min(trained, DEEPSPEED_BUCKET) * compute
        # Stage 3 copies a bucket to reduce it. That adds to the peak only if one fills while activations are held.
        buckets = 2 if stage == 3 and trained > DEEPSPEED_BUCKET else 1
        gradients = trained * compute * (1 if stage == 1 else share) + bucket * buckets
        state = (4 * trained + moments * 4 / master) * share
    elif stage > 1:
        root_trained = rest.trained - sum(group.trained for group in vocabulary)
        largest = max(map(gathered, layers), default=0)
        # Each moment has gathered weights and unreduced gradients. A layer's are reduced through a float32 copy.
        in_layer = (
            sum(map(gathered, layers)) if stage == 2 else 2 * largest,
            max((layer.trained for layer in layers), default=0) * (compute + 4),
        )
        # The whole gradient of the embedding or the head is traced with the activations.
        in_vocabulary = [(gathered(group) + largest, group.trained * 4 / VOCABULARY_PIECES) for group in vocabulary]
        in_use, unreduced = max([in_layer, *in_vocabulary], key=sum)
        in_use += gathered(rest) - sum(map(gathered, vocabulary))
        unreduced += root_trained * compute
        if reduces_once(trained * compute, frozen):
            unreduced = trained * 4
        weights = (frozen + trained * master) * share + in_use
        gradients = trained * master * share + unreduced
        state = moments * share
    else:
        copies = 2 if sharding.engine == "deepspeed" and ranks > 1 else 1  # it reduces a flat copy
        weights = frozen + trained * master
        gradients = trained * master * copies
        state = moments / ranks if stage else moments
    return Footprint(round(weights), round(gradients), round(state))


def while_sampling(
    fixed: Footprint, groups: list[Group], sharding: Sharding, ranks: int, precision: Precision
) -> tuple[int, int | None]:
    """Returns the gradients' bytes between steps, and what it adds to gather all weights, or None if all are whole."""
    compute, master = precision.compute.itemsize, precision.master.itemsize
    frozen, trained = sum(group.frozen_bytes for group in groups), sum(group.trained for group in groups)
    has_buffers = sharding.engine == "deepspeed" or (sharding.stage < 2 and ranks > 1)
    held = fixed.gradients if has_buffers else 0
    if not sharding.gathers_layers:
        return held, None
    shards = frozen + trained * (compute if sharding.engine == "deepspeed" else master)
    on_device = 0 if sharding.offload else shards / ranks
    return held, max(round(on_device + frozen + trained * compute) - fixed.weights, 0)


def _moment_bytes(optimizer: OptimizerSettings, master: int) -> float:
    if optimizer.optim == "sgd":
        return 0
    if optimizer.eight_bit:
        return 2 + 8 / 256  # with two float32 scales for each block of 256
    return 2 * master
