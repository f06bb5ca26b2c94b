"""This process as one rank of a run: its device, its groups, its watchdog, and how it leaves on a failure."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from seetune.config.schema import HardwareSettings
from seetune.core.device import collective_backend, is_gpu, open_device
from seetune.core.errors import Interrupted, RankError, SeetuneError
from seetune.core.events import CalledOff, Event, Reporter
from seetune.core.files import replacing
from seetune.core.processes import FAILURE_FOLDER, die_with_parent, is_rank
from seetune.core.terminal import harmless_output, say
from seetune.distributed.heartbeats import Failure, Heartbeats, LocalStore
from seetune.distributed.network import choose_gloo_interface, listen, master_address
from seetune.distributed.ranks import Ranks
from seetune.distributed.stall_detector import SLOW_AT_LEAST, SLOW_FACTOR, START_GRACE
from seetune.distributed.watchdog import Watchdog, try_store

NEVER = timedelta(days=7)
"""The watchdog keeps the deadlines. A group's own would blame the rank that waits."""

LastWords = Callable[[SeetuneError], None]
"""It gets the failure where this process may not live to see it raised."""

_servers: dict[tuple[str, int], Any] = {}
"""The stores that this process hosts as rank 0. The process group needs its store until the process ends."""


def host_store(host: str, port: int) -> Any:
    """Starts the server of the run's store, which lasts as long as the result. Port 0 takes any free one."""
    listener = listen(host, port)
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect(host: str, port: int, patience: float) -> Any:
    """Connects to the run's store. Each thread that uses it needs a connection of its own."""
    deadline = time.monotonic() + patience
    while True:
        try:
            socket.create_connection((host, port), timeout=2).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankError(
                    f"rank 0 never joined: nothing answers at {host}:{port} ({error}). Start seetune on node 0 too, "
                    "and check MASTER_ADDR, MASTER_PORT and the firewall."
                ) from None
            time.sleep(0.2)
    store = dist.TCPStore(host, port, timeout=NEVER, wait_for_workers=False)
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"seetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


@contextmanager
def join(hardware: HardwareSettings, last_words: LastWords = lambda _: None) -> Iterator[tuple[Ranks, Reporter]]:
    """Yields the ranks, and the watchdog, which must hear all events."""
    joining = (_among_others if is_rank() else _alone)(hardware, last_words)
    with harmless_output(), joining as joined:
        yield joined


@contextmanager
def _alone(hardware: HardwareSettings, last_words: LastWords) -> Iterator[tuple[Ranks, Reporter]]:
    """Runs as the only rank. A stall is raised in the caller, such as a notebook, or else ends the process."""
    ranks = Ranks(open_device(hardware.use_cpu, tf32=hardware.tf32))
    failures: list[Failure] = []
    called_off, interrupted, left = threading.Event(), threading.Event(), threading.Event()
    interruptible = threading.current_thread() is threading.main_thread() and sys.platform != "win32"

    def interrupt(*_: Any) -> None:
        interrupted.set()
        raise failures[0].error()

    def end(failure: Failure) -> None:
        failures.append(failure)
        if interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        # A main thread that can be interrupted gets the time to save its last step.
        saving_time = max(hardware.stall_timeout * SLOW_FACTOR, SLOW_AT_LEAST)
        if not left.wait(3) and not ((interrupted.is_set() or called_off.is_set()) and left.wait(saving_time)):
            last_words(failure.error())
            _exit(failure, show=True)

    def report(event: Event) -> None:
        if isinstance(event, CalledOff):
            if not interruptible:
                return  # the caller's process would end too, so the run goes on to its next step
            called_off.set()
        watchdog(event)

    previous = signal.signal(signal.SIGUSR2, interrupt) if interruptible else None
    watchdog = Watchdog(Heartbeats(LocalStore(), "this process", 1), 0, hardware.stall_timeout, end)
    try:
        yield ranks, report
    except Exception as error:
        if called_off.is_set() and interrupted.is_set() and not isinstance(error, Interrupted):
            raise failures[0].error() from None  # a library has made its own error of the interruption
        raise
    finally:
        left.set()
        watchdog.stop()
        if interruptible:
            signal.signal(signal.SIGUSR2, previous)


@contextmanager
def _among_others(hardware: HardwareSettings, last_words: LastWords) -> Iterator[tuple[Ranks, Reporter]]:
    rank, count, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if FAILURE_FOLDER in os.environ:
        die_with_parent()
    hosting = False
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        host = master_address(host, several_nodes=os.environ.get("LOCAL_WORLD_SIZE") != str(count))
        hosting = rank == 0
    if hosting and (host, port) not in _servers:
        _servers[host, port] = host_store(host, port)
    patience = hardware.stall_timeout + START_GRACE
    try:
        store = connect(host, port, patience)
    except RankError as error:
        raise _hand_over(Failure(str(error)), show=True) from None
    heartbeats = Heartbeats(connect(host, port, patience), f"{host}:{port}", count)

    def shows_failure() -> bool:
        if FAILURE_FOLDER in os.environ:
            return False  # the launcher does
        first = try_store(lambda: heartbeats.leave(socket.gethostname()), otherwise=True)
        if hosting:
            try_store(heartbeats.await_leaving, otherwise=None)
        return first

    def end(failure: Failure) -> None:
        last_words(failure.error())
        _exit(failure, shows_failure())

    watchdog = Watchdog(heartbeats, rank, hardware.stall_timeout, end)
    try:
        device = open_device(hardware.use_cpu, local_rank, hardware.tf32)
        backend = f"cpu:gloo,{device.type}:{collective_backend(device)}" if is_gpu(device) else "gloo"
        choose_gloo_interface(store, host, rank, count)
        if not dist.is_initialized():
            dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=NEVER)
        host_group = dist.new_group(backend="gloo", timeout=NEVER)
        ranks = Ranks(device, rank, count, host_group)
        yield ranks, watchdog
        ranks.gather(None)
        dist.destroy_process_group(host_group)  # its threads would poll for as long as the process lives
    except Exception as error:
        failure = watchdog.conclude(error)
        last_words(failure.error())  # a launcher may kill this rank as soon as another has left
        raise _hand_over(failure, shows_failure()) from error
    finally:
        watchdog.stop()


def _hand_over(failure: Failure, show: bool) -> SeetuneError:
    """Returns the error to raise. If our launcher started this rank, the failure is left in a file for it."""
    error = failure.error()
    error.shown_elsewhere = not show
    if folder := os.environ.get(FAILURE_FOLDER):
        with replacing(Path(folder, f"{os.getpid()}.failure")) as partial:
            partial.write_text(failure.dump())  # without fsync, since a stuck disk may be what has failed
        error.shown_elsewhere = True
    return error


def _exit(failure: Failure, show: bool) -> None:
    """Ends the process without unwinding anything, since the main thread may be stuck for good."""
    if not _hand_over(failure, show).shown_elsewhere:
        say(f"\nerror: {failure.message}", stderr=True)
    os._exit(failure.exit_code)
