"""Which engine runs and what it shards. The memory planner reads this too, so it imports no engine."""

from dataclasses import dataclass

from seetune.config.schema import HardwareSettings
from seetune.core.events import Note, Reporter

DEEPSPEED_BUCKET = 200_000_000
"""The most values that DeepSpeed reduces or gathers at once."""
VOCABULARY_PIECES = 32
"""At stage 3, the gradient of the embedding or the head is reduced in about so many pieces."""


@dataclass(frozen=True)
class Sharding:
    """The engine, ZeRO stage and offloading that really run, which may differ from the settings."""

    engine: str
    stage: int
    offload: bool

    @property
    def gathers_layers(self) -> bool:
        """Whether each call of a layer gathers its weights, so that all ranks must call the same layers."""
        return self.stage == 3 if self.engine == "deepspeed" else self.stage > 1

    def describe(self, ranks: int) -> str:
        if self.engine == "deepspeed":
            text = "DeepSpeed"
        elif self.stage > 1:
            text = "PyTorch, FSDP2"
        else:
            text = "PyTorch, DDP" if ranks > 1 else "PyTorch, one device"
        if self.stage:
            text += f", ZeRO stage {self.stage}"
        if self.offload:
            text += ", offloaded to the CPU"
        return text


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


def reduces_once(trained_bytes: float, frozen_bytes: float) -> bool:
    """Returns whether FSDP keeps whole gradients until a step's last pack. Under LoRA they are too small to matter."""
    return trained_bytes < 0.05 * frozen_bytes
