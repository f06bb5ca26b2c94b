"""Runs this node's ranks as child processes. It passes on their exit code, and leaves none behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from seetune.config.stored_yaml import to_yaml
from seetune.core.processes import (
    FAILURE_FOLDER,
    LAUNCHER,
    STOP_SIGNALS,
    child_environment,
    python_command,
    usable_cores,
)
from seetune.core.terminal import harmless_output, say
from seetune.distributed.heartbeats import Failure, Heartbeats
from seetune.distributed.layout import NodeLayout, number
from seetune.distributed.network import master_address
from seetune.distributed.process_group import connect, host_store
from seetune.distributed.watchdog import try_store

LINGER = 2.0
"""After a failure, the seconds that the other ranks and nodes get to read the failure."""


@harmless_output()
def launch(command: list[str], settings: dict[str, Any], layout: NodeLayout) -> None:
    """Runs the command on the settings in every rank. A failure is raised once all are gone, so it is shown last."""
    while True:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="seetune-", suffix=".yaml") as file:
            file.write(to_yaml(settings))
            file.flush()
            failure = run_ranks([*command, file.name], layout)
        if failure is None:
            return
        if failure.retry_with is None:
            raise failure.error()
        say(f"note: {failure.message} All ranks start again with that.", stderr=True)
        settings = settings | failure.retry_with


def run_ranks(arguments: list[str], layout: NodeLayout, variables: dict[str, str] | None = None) -> Failure | None:
    """Runs `seetune` with those arguments in each of this node's ranks."""
    with tempfile.TemporaryDirectory(prefix="seetune-") as name:
        threads = {"OMP_NUM_THREADS": str(max(usable_cores() // layout.per_node, 1))}
        own = {FAILURE_FOLDER: name, LAUNCHER: str(os.getpid())}
        environment = threads | child_environment() | (variables or {}) | own
        run = _run_elastic if "RDZV_ID" in os.environ else _run_fixed
        return run(python_command("seetune", *arguments), environment, layout, Path(name))


def _run_fixed(command: list[str], environment: dict[str, str], layout: NodeLayout, folder: Path) -> Failure | None:
    # The store lives here, not in rank 0, so that it still answers when rank 0 is the one that hangs.
    host = master_address(layout.host, several_nodes=True) if layout.nodes > 1 else "127.0.0.1"
    store = host_store(host, layout.port) if layout.node == 0 else None
    host, port = (store.host, store.port) if store else (host, layout.port)
    shared = environment | {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(layout.count),
        "LOCAL_WORLD_SIZE": str(layout.per_node),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    first = layout.node * layout.per_node
    environments = [shared | {"RANK": str(first + i), "LOCAL_RANK": str(i)} for i in range(layout.per_node)]
    with _children(command, environments) as (children, forwarded):
        while True:
            codes = [child.poll() for child in children]
            if any(codes):
                break
            if None not in codes:
                return None
            time.sleep(0.05)
        local_rank, code = min(((i, code) for i, code in enumerate(codes) if code), key=lambda found: found[1])
        failure = _written_failure(folder) if code > 0 else None
        stopped_by = -code if code < 0 else code - 128
        if failure is None and stopped_by in forwarded:
            failure = Failure(
                f"Stopped by {signal.Signals(stopped_by).name}, with no new checkpoint.", 128 + stopped_by
            )
        if failure is None:
            failure = _announce_death(first + local_rank, code, host, port, layout.count)
        if layout.nodes > 1 or failure.exit_code != Failure.exit_code:
            deadline = time.monotonic() + LINGER
            while time.monotonic() < deadline and (layout.nodes > 1 or None in [child.poll() for child in children]):
                time.sleep(0.05)
        return failure


def _run_elastic(command: list[str], environment: dict[str, str], layout: NodeLayout, folder: Path) -> Failure | None:
    """Leaves a changing set of nodes to torchrun. Each restart resumes from the newest checkpoint."""
    torchrun = [
        *python_command("torch.distributed.run", "--rdzv-backend=c10d", f"--rdzv-id={os.environ['RDZV_ID']}"),
        f"--rdzv-endpoint={layout.host}:{layout.port}",
        f"--nnodes={number('MIN_NNODES', layout.nodes, lowest=1)}:{number('MAX_NNODES', layout.nodes, lowest=1)}",
        f"--nproc-per-node={layout.per_node}",
        f"--max-restarts={number('MAX_RESTARTS', 0)}",
        f"--signals-to-handle={','.join(kind.name for kind in STOP_SIGNALS)}",
        "--no-python",  # the command names it, with its options
    ]
    # A line left in torchrun's buffer by a dead pipe would change its exit code.
    with _children([*torchrun, *command], [environment | {"PYTHONUNBUFFERED": "1"}]) as ((child,), _):
        if child.wait() == 0:
            return None
    return _written_failure(folder) or Failure("A rank died; torchrun's report above names it.")


def _written_failure(folder: Path) -> Failure | None:
    files = sorted(folder.glob("*.failure"), key=lambda file: file.stat().st_mtime)
    return Failure.parse(files[-1].read_text()) if files else None


def _announce_death(rank: int, code: int, host: str, port: int, count: int) -> Failure:
    how = f"ended with exit code {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
    if code == -signal.SIGKILL:
        how += ", which is also how the system ends a process when host memory runs out"
    unheard = Failure(f"rank {rank} {how}, before it joined the run.")

    def announce() -> Failure:
        heartbeats = Heartbeats(connect(host, port, patience=0), f"{host}:{port}", count)
        beat = heartbeats.beats().get(rank)
        return heartbeats.post(Failure(beat.describe(rank, how)) if beat else unheard)

    return try_store(announce, otherwise=unheard)


@contextmanager
def _children(
    command: list[str], environments: list[dict[str, str]]
) -> Iterator[tuple[list[subprocess.Popen[bytes]], set[int]]]:
    """Yields the children and the signals passed on. Each has its own session, so Ctrl-C reaches it only once."""
    forwarded: set[int] = set()
    children: list[subprocess.Popen[bytes]] = []

    def forward(kind: int, _: Any) -> None:
        forwarded.add(kind)
        for child in children:
            child.send_signal(kind)

    kinds = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # What is ignored, as under nohup, stays so, in the children too. A handler set outside Python cannot be restored.
    heeded = [kind for kind in kinds if signal.getsignal(kind) not in (signal.SIG_IGN, None)]
    previous = {kind: signal.signal(kind, forward) for kind in heeded}
    # If Python started without standard error, its number may be some file's by now.
    output = 2 if sys.__stderr__ else subprocess.DEVNULL
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    try:
        for environment in environments:
            children.append(subprocess.Popen(command, env=environment, start_new_session=True, **streams))
        yield children, forwarded
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        for kind, handler in previous.items():
            signal.signal(kind, handler)
