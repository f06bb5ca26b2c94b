"""Runs at the start of each Python that a test or seetune starts, since conftest.py puts it on the path."""

import os
import sys

from children import fork_server

module = sys.orig_argv[sys.orig_argv.index("-m") + 1] if "-m" in sys.orig_argv[1:3] else ""
is_rank = module == "seetune" and "LOCAL_RANK" in os.environ
is_helper = module.startswith(("seetune.inference.", "seetune.commands.", "seetune.server.ui.worker"))

if fork_server.FOLDER in os.environ and (is_helper or (is_rank and fork_server.FOR_RANKS in os.environ)):
    fork_server.hand_over(module, sys.orig_argv[sys.orig_argv.index("-m") + 2 :])
elif "SIMULATED_CARD" in os.environ and (is_helper or module == "seetune"):
    import simulated_cuda

    simulated_cuda.install()
