"""Makes `python -m seetune` import nothing from the working directory, as the `seetune` program does not.

Python imports this package, and so its dependencies, before it runs `__main__`. This module must come first.
"""

import sys

# Until the module has been found, `-m` stands in its place among the arguments.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("seetune", "-mseetune") and not sys.flags.safe_path:
    # An empty entry of PYTHONPATH puts it there a second time.
    sys.path[:] = [entry for entry in sys.path if entry != sys.path[0]]
