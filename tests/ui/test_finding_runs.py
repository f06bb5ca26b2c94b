"""The search for the runs under the page's folders."""

import os
import shutil
from pathlib import Path

from seetune.core.folders import Folders
from seetune.server.ui.runs.finding import DEEPEST, MOST_ENTRIES, MOST_FILES, find_runs, has_result

TESTS = Path(__file__).parents[1]


def run_in(folder: Path, written: int = 1) -> Path:
    folder.mkdir(parents=True)
    shutil.copy(TESTS / "format2/finished/run.json", folder)
    os.utime(folder / "run.json", (written, written))
    return folder


def test_runs_are_found_newest_first_and_nothing_else_is(tmp_path):
    home, allowed = tmp_path / "home", tmp_path / "allowed"
    old, new = run_in(home / "saves/qwen/lora/sft", 1), run_in(allowed / "new", 3)
    inner, deepest = run_in(old / "again", 2), run_in(home.joinpath(*"d" * DEEPEST), 0)
    (home / "starting/seetune_commands").mkdir(parents=True)
    for name in (
        ".hidden/run",
        "env/lib/run",
        "saves/qwen/lora/sft/checkpoint-2",
        "pictures/run",
        "e/" * DEEPEST + "e",
    ):
        run_in(home / name)
    (home / "env/pyvenv.cfg").touch()
    for number in range(MOST_FILES + 1):
        (home / f"pictures/{number}.png").touch()
    (home / "sacred").mkdir()
    (home / "sacred/run.json").write_text('{"status": "COMPLETED"}')
    (home / "outside").symlink_to(run_in(tmp_path / "elsewhere"))
    (home / "twice").symlink_to(old)
    (home / "loop").symlink_to(home / "loop")
    assert find_runs(Folders(home, (allowed,))) == [home / "starting", new, inner, old, deepest]


def test_runs_are_found_in_a_folder_full_of_pictures_and_as_they_come(tmp_path):
    for number in range(2 * MOST_ENTRIES):
        (tmp_path / f"{number}.png").touch()
    first = run_in(tmp_path / "saves/first")
    os.utime(first.parent, (1, 1))
    assert find_runs(Folders(tmp_path)) == [first]
    second = run_in(tmp_path / "saves/second", 2)
    assert find_runs(Folders(tmp_path)) == [second, first]


def test_only_a_trained_model_is_a_result():
    assert has_result(TESTS / "format1/finished")
    assert has_result(TESTS / "format2/finished")
    assert not has_result(TESTS / "format1/run")
