"""Installed into a new environment outside the checkout, with only its declared dependencies, it trains."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, flags


@pytest.mark.long
@pytest.mark.full
@pytest.mark.timeout(1800)
def test_from_a_wheel_and_from_a_git_url(job, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run(*arguments):
        result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("git", "clone", ROOT, "clone")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "wheels", "clone")
    run(sys.executable, "-m", "venv", "new")
    try:
        for source in (next((tmp_path / "wheels").iterdir()), f"git+{ROOT.as_uri()}"):
            run("new/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
            printed = run(
                "new/bin/seetune", "train", *flags(job(max_steps=2, overwrite_output_dir=True, plot_loss=True))
            )
            assert json.loads(printed)["train_loss"] > 0
            run("new/bin/pip", "uninstall", "--yes", "seetune")
    finally:
        shutil.rmtree(tmp_path / "new")  # several gigabytes
