"""The processes that seetune starts import nothing from the working directory."""

import json
import os
import subprocess
import sys

import pytest
from harness import ROOT, command, flags
from ranks import free_port
from toys import chat, clip

import seetune


@pytest.fixture
def theirs(tmp_path, fresh_processes):
    """A folder with modules that leave a mark when they run, and an environment whose PYTHONPATH ends in a colon."""
    folder = tmp_path / "theirs"
    folder.mkdir()
    for name in ("safetensors", "av", "pydantic", "torch"):
        (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    yield folder, os.environ | {"PYTHONPATH": os.environ.get("PYTHONPATH", "") + os.pathsep}
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_the_video_decoder(job, theirs, tmp_path):
    clip(tmp_path / "a.mp4", 4)
    settings = job(rows=[chat("<video>", "A", videos=[str(tmp_path / "a.mp4")])])
    result = command("check", *flags(settings), cwd=theirs[0], env=theirs[1])
    assert result.returncode == 0, result.stderr


@pytest.mark.full
@pytest.mark.long
def test_the_process_that_verifies_an_export(job, theirs, tmp_path):
    run = seetune.train(job(max_steps=1)).output_dir
    result = command("export", run, "--to", tmp_path / "merged", cwd=theirs[0], env=theirs[1])
    assert result.returncode == 0, result.stderr


@pytest.mark.long
@pytest.mark.full
@pytest.mark.parametrize("elastic", [False, True])
def test_ranks_load_only_the_metric_that_is_named(job, theirs, elastic):
    folder, environment = theirs
    (folder / "own.py").write_text("def half(answer, label):\n    return 0.5")
    settings = job(max_steps=1, val_size=2, max_new_tokens=1, predict_with_generate=True, custom_metric="own:half")
    environment |= {"NPROC_PER_NODE": "2"} | ({"RDZV_ID": "test", "MASTER_PORT": str(free_port())} if elastic else {})
    result = command("train", *flags(settings), "do_eval=true", cwd=folder, env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["eval_half"] == 0.5


def test_the_program_as_a_module(theirs):
    arguments = [sys.executable, "-m", "seetune", "--version"]
    result = subprocess.run(arguments, cwd=theirs[0], env=theirs[1], capture_output=True)
    assert result.stdout.startswith(b"seetune 0."), result.stderr


def test_children_find_a_seetune_that_runs_from_its_source_folder():
    script = "from seetune.core.processes import *; print(child_environment()['PYTHONPATH'])"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "src", env={}, text=True)
    assert found.strip() == str(ROOT / "src")
