"""Runs one seetune command and records its exit code, which nobody else may be there to see."""

import signal
import subprocess
import sys
from pathlib import Path

from seetune.core.files import write_json
from seetune.core.processes import python_command

if __name__ == "__main__":
    ending, *arguments = sys.argv[1:]
    command = subprocess.Popen(python_command("seetune", *arguments))
    signal.signal(signal.SIGTERM, lambda *_: command.terminate())
    write_json(Path(ending), {"exit_code": command.wait()})
