"""The host's peak memory is measured with torch's profiler, whose library must not write to the user's terminal."""

import os
import subprocess
import sys

PROGRAM = """
import sys, torch
from seetune.core.device import peak_during
print(peak_during(lambda: print(len(torch.ones(1000)), file=sys.stderr), torch.device("cpu")))
"""


def test_only_the_work_writes_to_standard_error():
    environment = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("4000\n", "1000\n")
