"""How many ranks to start here, and where they meet. The variables are LLaMA-Factory's."""

import os
import sys
from dataclasses import dataclass

from seetune.config.schema import HardwareSettings
from seetune.core.device import gpu_count
from seetune.core.errors import ConfigError
from seetune.core.hubs import switched_on
from seetune.core.processes import is_rank


@dataclass(frozen=True)
class NodeLayout:
    """The nodes of a run, the ranks on each, this node's number, and the address where they meet."""

    per_node: int
    nodes: int
    node: int
    host: str
    port: int
    """0 for any free one."""

    @property
    def count(self) -> int:
        return self.per_node * self.nodes


def number(name: str, default: int, lowest: int = 0, highest: int = 65_535) -> int:
    """Returns the whole number in an environment variable."""
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and lowest <= int(text) <= highest):
        raise ConfigError(f"{name} is '{text}', but must be a whole number from {lowest} to {highest}.")
    return int(text) if text else default


def node_layout(hardware: HardwareSettings) -> NodeLayout | None:
    """Returns the ranks to start, or None if this process is to do the work itself."""
    if is_rank():
        return None
    gpus = 0 if hardware.use_cpu else gpu_count()
    nodes = number("NNODES", 1, lowest=1)
    if number("SLURM_STEP_NUM_TASKS", 1) > 1 and nodes == 1:
        raise ConfigError(
            "srun started several tasks, which would each train alone into the same folder. Start one task per node, "
            "with NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT set."
        )
    layout = NodeLayout(
        per_node=number("NPROC_PER_NODE", max(gpus, 1), lowest=1),
        nodes=nodes,
        node=number("NODE_RANK", 0, highest=nodes - 1),
        host=os.environ.get("MASTER_ADDR") or "127.0.0.1",
        port=number("MASTER_PORT", 0),
    )
    if nodes > 1 and not layout.port:
        raise ConfigError("NNODES is above 1, so MASTER_ADDR and MASTER_PORT must say where node 0 can be reached.")
    forced = switched_on("FORCE_TORCHRUN") or "RDZV_ID" in os.environ
    needs_group = hardware.engine == "deepspeed" or hardware.offload == "cpu"
    if not (layout.count > 1 or forced or needs_group):
        return None
    if sys.platform == "win32":
        raise ConfigError(
            "On Windows seetune runs as one process, without DeepSpeed or offload. Set the variable NPROC_PER_NODE to "
            "1 and remove those keys, or run it under WSL."
        )
    return layout
