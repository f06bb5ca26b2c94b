"""Files that are made once for all tests of a session, whichever worker needs them first."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

FOLDER = "SHARED_TEST_FILES"
"""The variable that names their folder."""


def made_once(name, make):
    """The folder of that name, which `make(folder)` has filled. No test may change it."""
    folder = Path(os.environ[FOLDER], name)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            try:
                make(folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
    return folder


def holds(path):
    return Path(path).is_relative_to(os.environ[FOLDER])
