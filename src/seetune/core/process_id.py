"""A process, named so that another one can tell later whether it still runs."""

import os
import socket
import sys
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ProcessId:
    """Process numbers are used again, so the time of the start belongs to the name."""

    host: str
    pid: int
    started: float
    """In seconds, in a form that no change of the clock moves."""

    @classmethod
    def of(cls, pid: int | None = None) -> "ProcessId":
        process = psutil.Process(pid or os.getpid())
        # Only Linux counts from the machine's start. On Windows, that time differs by a second between readings.
        origin = psutil.boot_time() if sys.platform == "linux" else 0
        return cls(socket.gethostname(), process.pid, round(process.create_time() - origin, 2))

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self) -> bool:
        """Returns whether it runs on this machine."""
        try:
            is_same = self.is_here and self.pid > 0 and abs(self.of(self.pid).started - self.started) < 0.5
            return is_same and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False
