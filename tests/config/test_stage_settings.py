"""A new stage needs one class in config/stages, and nothing else in config."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import seetune

# LLaMA-Factory's table refuses its first key, and ms-swift's renames its second.
STAGE = """
class NoisySettings(StageSettings):
    name = "noisy"
    neftune_noise_alpha: PositiveFloat = 5
    label_smoothing: float = 1
"""
RESOLVE = """
import json
from seetune.config.dialects.llamafactory import resolve
from seetune.config.runs import open_run

found = {}
for stage in ("noisy", "sft"):
    config, notes = resolve({"model_name_or_path": "m", "stage": stage, "neftune_noise_alpha": "2"}, needs_data=False)
    found[stage] = config.stage.model_dump(), config.flat()["neftune_noise_alpha"], [note.text for note in notes]
evaluated = {"model_name_or_path": "m", "stage": "noisy", "neftune_noise_alpha": 2, "eval_dataset": "rows.jsonl"}
found["eval"] = open_run(evaluated, {}, with_data=True).config.stage.model_dump()
flags = {"model": ".", "stage": "noisy", "label_smoothing": "3", "neftune_noise_alpha": "2"}
found["swift"] = resolve(flags, needs_data=False)[0].stage.model_dump()
print(json.dumps(found))
"""


def resolved_with(stage, folder):
    shutil.copytree(Path(seetune.__file__).parent, folder / "seetune")
    with (folder / "seetune/config/stages/base.py").open("a") as file:
        file.write(stage)
    (folder / "rows.jsonl").write_text("{}")
    (folder / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(
        [sys.executable, "-c", RESOLVE], env=environment, cwd=folder, capture_output=True, text=True, check=False
    )


def test_one_class_adds_a_stage(tmp_path):
    done = resolved_with(STAGE, tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "noisy": [{"neftune_noise_alpha": 2, "label_smoothing": 1}, 2, []],
        "sft": [{}, 2, ["neftune_noise_alpha: no effect, because stage is not noisy."]],
        "eval": {"neftune_noise_alpha": 2, "label_smoothing": 1},
        "swift": {"neftune_noise_alpha": 2, "label_smoothing": 3},
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('name = "noisy"', "", "needs a name of its own"), ("neftune_noise_alpha", "seed", "both have seed")],
    ids=["no name", "a key that is taken"],
)
def test_a_mistake_in_the_class_is_named(tmp_path, old, new, message):
    assert message in resolved_with(STAGE.replace(old, new), tmp_path).stderr
