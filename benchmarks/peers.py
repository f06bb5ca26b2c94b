"""Other tools, each installed from its package into an environment of its own that borrows this one's torch."""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

HOME = Path(__file__).parents[1] / ".peers"
BORROWED = ("torch*", "functorch", "nvidia*", "cuda*", "triton*")
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False", "WANDB_MODE": "disabled"}


def environment_with(cache):
    """For a trainer that is offline, and keeps all its caches in that folder."""
    caches = dict.fromkeys(("SEETUNE_CACHE", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE"), str(cache))
    # Without USE_HUB_KERNELS, a peer on a GPU would look for kernels on the hub.
    return os.environ | NO_TELEMETRY | caches | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def _folder_of(requirement):
    return HOME / requirement.replace("==", "-")


def is_installed(requirement):
    return (_folder_of(requirement) / "installed").exists()


def python_with(requirement, *helpers):
    folder = _folder_of(requirement)
    python = folder / "bin/python"
    if not is_installed(requirement):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        ours, theirs = Path(sysconfig.get_path("purelib")), next(folder.glob("lib/*/site-packages"))
        # Only torch and its libraries: our other packages would change what the peer imports.
        for borrowed in {path for pattern in BORROWED for path in ours.glob(pattern)}:
            (theirs / borrowed.name).symlink_to(borrowed)
        same_torch = [f"{package}=={version(package)}" for package in ("torch", "torchvision")]
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, *helpers, *same_torch], check=True)
        (folder / "installed").touch()
    return python
