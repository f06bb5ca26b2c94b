"""How gradients are summed and weights are held. Nothing else calls a collective."""

from dataclasses import dataclass
from typing import Any

from seetune.config.schema import HardwareSettings
from seetune.core.events import Note, Reporter
from seetune.core.protocols import Engine
from seetune.distributed.ranks import Ranks


@dataclass(frozen=True)
class Sharding:
    """What really runs."""

    engine: str
    stage: int
    offload: bool

    def describe(self, ranks: int) -> str:
        native = "FSDP2" if self.stage > 1 else "DDP" if ranks > 1 else "one device"
        name = "DeepSpeed" if self.engine == "deepspeed" else f"PyTorch, {native}"
        return name + f", ZeRO stage {self.stage}" * bool(self.stage) + ", offloaded to the CPU" * self.offload


def choose_sharding(hardware: HardwareSettings, ranks: int, report: Reporter) -> Sharding:
    stage, offload = hardware.zero_stage, hardware.offload == "cpu"
    if hardware.engine == "deepspeed":
        return Sharding("deepspeed", stage, offload)
    if offload and stage == 1:
        report(Note("PyTorch offloads through FSDP2, so zero_stage 1 runs as 2."))
        stage = 2
    if stage and ranks == 1 and not offload:
        report(Note(f"zero_stage {stage}: no effect, because one rank has nobody to share with."))
        stage = 0
    return Sharding("torch", stage, offload)


def start_engine(sharding: Sharding, model: Any, recipe: Any, ranks: Ranks) -> Engine:
    """Each engine is imported only when it is used, since FSDP2 and DeepSpeed take seconds to."""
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

        return (ShardedOptimizerEngine if sharding.stage else DdpEngine)(model, recipe, ranks)
    from seetune.training.engines.base import NativeEngine

    return NativeEngine(model, recipe, ranks)
