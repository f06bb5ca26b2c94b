"""completions.jsonl: what it holds, and that resuming, overwriting and a full disk keep to the folder's rules."""

import json
import resource
import shutil
import signal
from pathlib import Path
from statistics import fmean

import faults
import pytest
from harness import log_of

import seetune
from seetune.core.events import ignore
from seetune.core.output import OutputFolder

NAME = "completions.jsonl"
REWARDS = """
def fifths(completions, completion_ids, **_):
    return [sum(ids) % 5 / 4 for ids in completion_ids]
"""


@pytest.fixture
def settings(job, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    keys = {"stage": "grpo", "reward_funcs": f"{tmp_path}/rewards.py:fifths", "max_completion_length": 3}
    keys |= {"num_generations": 3, "per_device_train_batch_size": 2, "max_steps": 3, "disable_shuffling": True}
    return job(**keys, save_strategy="steps", save_steps=1)


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, NAME).read_bytes().splitlines()]


def test_every_way_of_resuming_gives_the_file_of_an_unbroken_run(settings, tmp_path):
    run, killed = tmp_path / "run", tmp_path / "killed"

    def copy_folder(*_):
        shutil.copytree(run, killed, dirs_exist_ok=True)

    with faults.in_step_of(5, copy_folder):
        seetune.train(settings)
    whole, lines = (run / NAME).read_bytes(), lines_of(run)
    assert [(line["step"], line["group"], line["row"]) for line in lines[::3]] == [
        (row // 2 + 1, row % 2 + 1, row + 1) for row in range(6)
    ]
    for entry in log_of(run):
        own = [line for line in lines if line["step"] == entry["current_steps"]]
        assert fmean(line["reward"] for line in own) == pytest.approx(entry["reward"])
    for line in lines:
        assert (line["file"], line["rewards"]) == (settings["dataset"], {"fifths": sum(line["token_ids"]) % 5 / 4})

    # The folder as a kill leaves it, in the middle of a line of step 3.
    (killed / NAME).write_bytes(whole[: whole.index(b'{"step": 3,') + 30])
    seetune.train(settings | {"output_dir": killed})
    assert (killed / NAME).read_bytes() == whole

    for folder in (tmp_path / "branch", run):
        seetune.train(settings | {"output_dir": folder, "resume_from_checkpoint": run / "checkpoint-2"})
        assert (folder / NAME).read_bytes() == whole
        assert (folder / "seetune_groups.jsonl").read_bytes() == (killed / "seetune_groups.jsonl").read_bytes()


def test_the_steps_of_another_run_never_stand_in_the_file(settings, tmp_path):
    run = seetune.train(settings | {"max_steps": 2}).output_dir
    first = lines_of(run)
    seetune.train(settings | {"max_steps": 1, "seed": 7, "overwrite_output_dir": True, "save_strategy": "no"})
    assert len(lines_of(run)) == 6
    assert lines_of(run) != first[:6]

    again = {"max_steps": 2, "resume_from_checkpoint": run / "checkpoint-1", "output_dir": tmp_path / "branch"}
    assert lines_of(seetune.train(settings | again).output_dir) == first[6:]

    seetune.train(settings | {"max_steps": 1, "overwrite_output_dir": True, "log_completions": False})
    assert [file.name for file in run.glob("*.jsonl*")] == ["trainer_log.jsonl"]


def test_a_file_that_is_not_ours(settings, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / NAME).write_text("mine")
    with pytest.raises(seetune.ConfigError, match=f"holds {NAME}, which seetune did not write"):
        seetune.train(settings)
    seetune.train(settings | {"max_steps": 1, "log_completions": False})
    assert (tmp_path / "run" / NAME).read_text() == "mine"


def test_a_full_disk_does_not_end_the_run(settings, tmp_path, capsys):
    file = tmp_path / "run" / NAME

    def fill_up(*_):
        file.unlink()
        file.symlink_to("/dev/full")

    with faults.in_step_of(1, fill_up):
        assert seetune.train(settings | {"save_strategy": "no"}).metrics["skipped_steps"] == 0
    assert capsys.readouterr().err.count(f"warning: Cannot write {file}") == 1


def test_a_write_that_fails_halfway_leaves_no_half_line(tmp_path):
    output = OutputFolder(tmp_path, ignore)
    output.append(NAME, b"one\n")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6, limits[1]))
    try:
        with pytest.raises(seetune.ResourceError):
            output.append(NAME, b"two\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    output.append(NAME, b"three\n")
    assert (tmp_path / NAME).read_text() == "one\nthree\n"
