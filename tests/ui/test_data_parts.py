"""What the Data view works out without a model: what lies nearby, what starts a new check, and the fields."""

import json
import os
import shlex
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from openpyxl import Workbook

from seetune.config.dialects.arguments import merge, split_arguments
from seetune.core.events import ignore
from seetune.core.folders import Folders
from seetune.server.ui.data import nearby
from seetune.server.ui.data.fields import survey, with_use
from seetune.server.ui.data.inputs import inputs_of
from seetune.server.ui.data.problems import Problems
from seetune.server.ui.draft import settings_of

ROW = '{"question": "Q", "answer": "A"}\n'


@pytest.fixture
def folders(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    return Folders(home)


def write(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_data_and_models_near_the_top_are_found(folders, tmp_path):
    home = folders.home
    write(home, "rows.jsonl", "sets/a/table.csv", ".hidden/rows.jsonl", "run/log.jsonl", "env/rows.jsonl", text=ROW)
    write(home, "pets/cat/1.jpg", "pets/dog/1.jpg", "yolo/data.yaml", "captions/1.png", "captions/1.txt", "plain/1.png")
    write(home, "run/seetune_config.yaml", "env/pyvenv.cfg", "toy/model.safetensors", "a/b/c/d/deep.jsonl")
    write(home, "package.json", "toy/config.json", text='{"name": "x"}')
    write(tmp_path, "outside/rows.jsonl", text=ROW)
    (home / "link").symlink_to(tmp_path / "outside")
    found = nearby.nearby(folders)
    assert list(map(folders.name_of, found.data)) == ["rows.jsonl", "captions", "pets", "yolo", "sets/a/table.csv"]
    assert found.models == [home / "toy"]


def test_a_long_listing_is_cut_and_the_filter_finds_the_rest(folders):
    write(folders.home, *(f"{n:03}.xml" for n in range(300)), "z.jsonl", "1.png", "2.JPG")
    whole = nearby.listing_of(folders, folders.home)
    assert (whole.files[:2], len(whole.files), whole.pictures, whole.is_whole) == (
        ["z.jsonl", "000.xml"],
        200,
        2,
        False,
    )
    assert nearby.listing_of(folders, folders.home, "299.X") == nearby.Listing(files=["299.xml"])


def test_only_keys_that_decide_the_rows_start_a_new_check(folders):
    first = inputs_of("dataset: rows.jsonl", folders)
    others = "learning_rate: 1", "output_dir: b", "lora_rank: 4", "num_train_epochs: 1", "bf16: true", "save_steps: 5"
    assert inputs_of("\n".join(["dataset: rows.jsonl", *others]), folders) == first
    for line in ("seed: 1", "val_size: 2", "image_size: 64", "stage: dpo", "prompt: Q", "misspelt: 1"):
        assert inputs_of(f"dataset: rows.jsonl\n{line}", folders) != first


@pytest.mark.parametrize(
    "name",
    ["data/set/train/a.jsonl", "data/set", "data/set@train#5", "data/set/train/*.jsonl", "data/*/t*/a.jsonl", "own"],
)
def test_a_changed_file_starts_a_new_check(folders, name):
    write(folders.home, "data/set/train/a.jsonl", text=ROW)
    write(folders.home, "data/dataset_info.json", text=json.dumps({"own": {"file_name": "set"}}))
    first = inputs_of(f"dataset: {name}", folders)
    write(folders.home, "saves/run/trainer_log.jsonl")
    assert inputs_of(f"dataset: {name}", folders) == first
    write(folders.home, "data/set/train/a.jsonl", text=2 * ROW)
    assert inputs_of(f"dataset: {name}", folders) != first


def test_the_command_has_the_same_settings_and_no_secret(folders):
    inputs = inputs_of("dataset: ['a, b.csv']\nprompt: it's \\${x}\nhf_hub_token: hf_secret", folders)
    given = merge(*split_arguments(shlex.split(inputs.command("check"))[2:]))
    assert given == {"dataset": '["a, b.csv"]', "prompt": "it's ${x}"}


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx", "rows.jsonl"])
def test_unknown_fields_are_found_and_mapped(folders, name):
    write(folders.home, "rows.csv", text="Ask;Say, please;n\nQ;A;1\n")
    write(folders.home, "rows.jsonl", text='{"Ask": "Q", "Say, please": "A", "n": 1}\n')
    book = Workbook()
    for cells in (["Ask", "Say, please", "n"], ["Q", "A", 1]):
        book.active.append(cells)
    book.save("rows.xlsx")
    draft = f"dataset: {name}\n"
    found = survey(ignore, inputs_of(draft, folders))
    assert (found.examples, found.uses, found.is_stuck) == ({"Ask": "Q", "Say, please": "A", "n": "1"}, {}, True)
    mapped = with_use(with_use(draft, "Say, please", "response"), "Ask", "prompt")
    found = survey(ignore, inputs_of(mapped, folders))
    assert (found.uses, found.is_stuck) == ({"Ask": "prompt", "Say, please": "response"}, False)
    assert with_use(with_use(mapped, "Ask", ""), "Say, please", "") == draft


def test_a_field_has_one_use_and_a_column_may_have_several_fields():
    draft = yaml.safe_dump({"columns": {"images": ["a", "b"]}, "ignore_columns": "c,d"})
    assert settings_of(with_use(draft, "c", "images")) == {"columns": {"images": "a,b,c"}, "ignore_columns": ["d"]}
    left = settings_of(with_use(draft, "a", "ignore_columns"))
    assert (left["columns"], sorted(left["ignore_columns"])) == ({"images": "b"}, ["a", "c", "d"])


def test_old_tables_of_problems_leave_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path))
    old, recent = (Path(Problems(pa.table({"id": [number]})).store()) for number in (1, 2))
    os.utime(old, (0, 0))
    new = Path(Problems(pa.table({"id": [3]})).store())
    assert set(new.parent.iterdir()) == {recent, new}
