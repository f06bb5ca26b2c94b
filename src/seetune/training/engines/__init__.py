"""Engines hold the weights and the optimizer, and sum the gradients over the ranks."""

from seetune.distributed.ranks import Ranks
from seetune.model.packed import PackedModel
from seetune.training.engines.base import Engine, NativeEngine
from seetune.training.engines.optimizer import OptimizerRecipe
from seetune.training.engines.sharding import Sharding


def start_engine(sharding: Sharding, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks) -> Engine:
    """Returns the engine around the model. Only that one is imported, since FSDP2 and DeepSpeed take seconds."""
    if sharding.engine == "deepspeed":
        from seetune.training.engines.deepspeed import DeepSpeedReplicas, DeepSpeedZero

        if sharding.stage == 0:
            return DeepSpeedReplicas(model, recipe, ranks)
        return DeepSpeedZero(model, recipe, ranks, sharding.stage, sharding.offload)
    if sharding.stage > 1:
        from seetune.training.engines.fsdp import FsdpEngine

        return FsdpEngine(model, recipe, ranks, sharding.stage, sharding.offload)
    if ranks.count > 1:
        from seetune.training.engines.ddp import DdpEngine, ShardedOptimizerEngine

        if sharding.stage == 1:
            return ShardedOptimizerEngine(model, recipe, ranks)
        return DdpEngine(model, recipe, ranks)
    return NativeEngine(model, recipe, ranks)
