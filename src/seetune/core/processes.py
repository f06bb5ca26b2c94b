"""Facts about this process that the launcher, the ranks and the data workers share."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

FAILURE_FOLDER = "SEETUNE_FAILURES"
"""Set for the ranks by our launcher, which prints the result or the failure itself, after everything else."""
LAUNCHER = "SEETUNE_LAUNCHER"
"""Set for the ranks by our launcher, to its process number."""
STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU")
    if hasattr(signal, name)
)
"""What terminals and schedulers send to end a job. A run saves before it obeys."""
_PR_SET_PDEATHSIG = 1


def is_rank() -> bool:
    """Returns whether a launcher started this process. `RANK` alone may be only the number of the node."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_leader() -> bool:
    return not is_rank() or os.environ["RANK"] == "0"


def leads_node() -> bool:
    return is_leader() or os.environ["LOCAL_RANK"] == "0"


def prints_results() -> bool:
    """Returns whether this process prints the result. A rank leaves that to our launcher, or else to rank 0."""
    return FAILURE_FOLDER not in os.environ and is_leader()


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module. With `child_environment`, it imports nothing from the working folder."""
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    """Returns the environment without empty entries in PYTHONPATH, which Python reads as the working folder."""
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    own_folder = Path(__file__).parents[2]
    with suppress(OSError):  # the working directory is gone
        if own_folder.samefile(os.curdir):  # seetune itself came from there
            entries.insert(0, str(own_folder))
    return os.environ | {"PYTHONPATH": os.pathsep.join(entries)}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def data_moved() -> int:
    """Returns a count that rises while this process reads or writes files."""
    if sys.platform == "win32":
        import psutil

        counters = psutil.Process().io_counters()
        return counters.read_count + counters.write_count
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_oublock


def die_with_parent() -> None:
    """Makes this process end with its parent, even if the parent gets `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
