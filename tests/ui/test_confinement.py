"""What the page starts neither reads nor writes outside its folders, and does not tell what lies there."""

import json
import os
import shutil
import sys
from pathlib import Path

import labelled_sets
import pytest
from labelled_sets import picture, put
from toys import chat, write_rows

import seetune
from seetune.config.dialects import swift_flags
from seetune.config.dialects.keys import KNOWN_KEYS
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.scripts import SCRIPTS
from seetune.config.paths import PATH_KEYS
from seetune.config.runs import open_run
from seetune.config.schema import SECTION_OF, SECTIONS
from seetune.core.errors import BadRow, DataError, SeetuneError
from seetune.core.folders import VARIABLE, Folders, OutsideError

ROW = chat("Q", "A")
READ_AS_TEXT = {"json_schema", "format_prompt", "deepspeed"}
NO_PATHS = """
    model_revision hf_hub_token ms_hub_token quantization_method template default_system add_tokens add_special_tokens
    allow_media_hosts columns ignore_columns prompt classes encoding split_by augment lora_target additional_target
    freeze_trainable_modules freeze_extra_modules lr_scheduler_kwargs metric_for_best_model report_to run_name project
    swanlab_workspace swanlab_mode swanlab_api_key hub_model_id export_hub_model_id hub_revision hub_token
    commit_message reward_function_kwargs"""
STAGE_OF = {"ref": "dpo", "teacher": "distill", "reward": "grpo", "external": "grpo", "format": "grpo"}
_watchers = []


def _audit(event, arguments):
    if _watchers and event in ("open", "os.scandir", "os.listdir", "os.mkdir") and not isinstance(arguments[0], int):
        _watchers[0].saw(os.fsdecode(arguments[0] or "."))


sys.addaudithook(_audit)


class Place:
    """A home folder, in which this process is confined as one of the page's is, and a folder beside it."""

    def __init__(self, folder, monkeypatch):
        self.home, self.outside, self._monkeypatch = folder / "home", folder / "outside", monkeypatch
        self.opened, self.is_confined = [], False
        write_rows(self.home / "rows.jsonl", [ROW])
        write_rows(self.outside / "secret.jsonl", [ROW])
        monkeypatch.chdir(self.home)

    def confine(self, *others):
        self.is_confined = self.outside not in others
        self._monkeypatch.setenv(VARIABLE, Folders(self.home, others).environment()[VARIABLE])

    def free(self):
        self.is_confined = False
        self._monkeypatch.delenv(VARIABLE, raising=False)

    def saw(self, path):
        if self.is_confined and Path(os.path.realpath(path)).is_relative_to(self.outside):
            self.opened.append(path)

    def refusal(self, work, *others):
        """It must be the same whether anything lies outside or not."""
        texts, hidden = [], self.outside.with_name("hidden")
        self.confine(*others)
        for old, new in ((self.outside, hidden), (hidden, self.outside)):
            with pytest.raises(OutsideError) as raised:
                work()
            texts.append(str(raised.value))
            old.rename(new)
        assert texts[0] == texts[1]
        assert "--allow" in texts[0]
        self.free()
        return texts[0]


@pytest.fixture
def place(tmp_path, monkeypatch):
    _watchers.append(place := Place(tmp_path, monkeypatch))
    yield place
    _watchers.clear()
    assert place.opened == []


def resolved(**settings):
    return resolve({"model_name_or_path": "org/model", "dataset": "rows.jsonl"} | settings)[0]


def test_every_key_that_takes_text_is_known_to_name_a_path_or_not():
    fields = {key: SECTIONS[section].model_fields[key] for key, section in SECTION_OF.items()}
    take_text = {key for key, field in fields.items() if "str" in str(field.annotation).replace("Strict", "")}
    assert take_text - PATH_KEYS - READ_AS_TEXT - {"adapter_folder"} == set(NO_PATHS.split())


@pytest.mark.parametrize("key", sorted(PATH_KEYS | READ_AS_TEXT))
def test_a_key_that_names_a_path_outside_is_refused(place, key):
    name = "x.py:f" if key in ("custom_metric", "reward_funcs") else "x.py"
    stage = {"stage": STAGE_OF.get(key.partition("_")[0], "sft")}
    (place.home / "link").symlink_to(place.outside)
    put(place.outside / "x.py", "")
    for folder in (place.outside, "../outside", "link", "missing/../link"):
        assert place.refusal(lambda: resolved(**stage, **{key: f"{folder}/{name}"})).startswith(f"{key}: ")  # noqa: B023


def test_no_key_or_flag_of_any_tool_opens_a_file_outside(place):
    """The fixture fails the test if one does."""
    put(place.home / "model/config.json", {})
    put(place.outside / "config.json", {})
    dialects = [({"model_name_or_path": "model"}, KNOWN_KEYS), ({swift_flags.SIGN: "model"}, swift_flags.FLAGS)]
    dialects = [(base | {"dataset": "rows.jsonl"}, keys) for base, keys in dialects]
    dialects += [({"model_name_or_path": "model", one.sign: "rows.jsonl"}, one.flags) for one in SCRIPTS]
    values, refused = [str(put(place.outside / "secret.txt", "text")), str(place.outside)], set()
    place.confine()
    for base, key, value in ((base, key, value) for base, keys in dialects for key in keys for value in values):
        try:
            resolve(base | {key: value})
        except SeetuneError as error:
            refused |= {key} if isinstance(error, OutsideError) else set()
    assert refused >= {"model", "system", "new_special_tokens", "val_dataset", "adapters", "data_path", "deepspeed"}


@pytest.mark.parametrize(
    "settings",
    [
        {"dataset": "rows.jsonl,../outside/secret.jsonl#1%50"},
        {"dataset": "../outside@train"},
        {"dataset": "../outside/*.jsonl"},
        {"dataset": "**/../outside/*.jsonl"},
        {"dataset": "~/secret.jsonl"},
        {"dataset": "link@train"},
        {"dataset": "linked_file"},
        {"dataset": "linked_file/*.jsonl"},
        {"dataset": "hf::../outside"},
        {"dataset": "by_file"},
        {"dataset": "by_media"},
        {"dataset": "by_hub"},
        {"dataset": "by_file", "dataset_dir": "linked_registry"},
        {"adapter_name_or_path": "adapter", "adapter_folder": "../../outside"},
        {"custom_metric": "own.py:a,../outside/x.py:b"},
    ],
    ids=json.dumps,
)
def test_other_ways_to_name_what_is_outside(place, monkeypatch, settings):
    monkeypatch.setenv("HOME", str(place.outside))
    entries = {
        "by_file": {"file_name": "../../outside/secret.jsonl"},
        "by_media": {"file_name": "../rows.jsonl", "data_path": str(place.outside)},
        "by_hub": {"hf_hub_url": "json", "folder": "../outside"},
    }
    put(place.home / "data/dataset_info.json", entries)
    links = {"link": place.outside, "linked_file/a.jsonl": place.outside / "secret.jsonl"}
    links["linked_registry/dataset_info.json"] = put(place.outside / "dataset_info.json", entries)
    for name, target in links.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)
    place.refusal(lambda: resolved(**settings))


def test_a_loop_of_links_hides_no_later_link(place):
    Path("loop").symlink_to("loop")
    Path("link").symlink_to(place.outside)
    folders = Folders(place.home)
    assert not folders.holds("loop/../link/secret.jsonl")
    assert not folders.holds_quickly("loop/../link/secret.jsonl")
    assert folders.refusal("loop") == "'loop' is a link that leads in a circle. Correct it."


def test_a_link_to_a_data_disk_names_its_fix_and_is_no_hindrance_to_other_data(place):
    (place.home / "data").symlink_to(place.outside)
    assert place.refusal(lambda: resolved(dataset="data/secret.jsonl")) == (
        f"dataset: 'data' is a link to {place.outside}, which is outside {place.home}. To use it, restart "
        f"`seetune ui` with --allow {place.outside}."
    )
    place.confine()
    assert resolved().train_sets[0].files == ("rows.jsonl",)
    place.confine(place.outside)
    assert resolved(dataset="data/secret.jsonl").train_sets[0].files == ("data/secret.jsonl",)
    assert resolved(dataset=f"{place.outside}#1").train_sets[0].files == (str(place.outside / "secret.jsonl"),)


@pytest.mark.parametrize("format_", labelled_sets.WRITERS)
def test_labelled_sets_are_read_alike_but_not_through_links(place, format_):
    labelled_sets.WRITERS[format_](place.home / "set")
    plain = labelled_sets.rows("set")
    place.confine()
    assert labelled_sets.rows("set") == plain
    for path in sorted(Path("set").rglob("*")):
        moved = path.rename(place.outside / path.name)
        path.symlink_to(moved)
        try:
            found = [row for row, _, _ in labelled_sets.read("set")]
            texts = [str(row) for row in found if isinstance(row, BadRow)]
            assert texts or labelled_sets.rows("set") == plain  # it belongs to another split
        except OutsideError as error:
            texts = [str(error)]
        assert all(f"is a link to {moved}" in text for text in texts), path
        path.unlink()
        moved.rename(path)


def test_the_paths_in_a_yolo_set_stay_inside(place):
    labelled_sets.write_yolo(place.outside)
    labelled_sets.write_yolo(place.home / "copy")
    names = f"names: {labelled_sets.NAMES}\n"
    put("a/data.yaml", f"train: {place.outside}/train/images\n{names}")
    put("b/data.yaml", f"path: {place.outside}\ntrain: train/images\n{names}")
    put("c/data.yaml", f"train: train.txt\n{names}")
    put("c/train.txt", f"{place.outside}/train/images/b.jpg\n")
    for folder in "abc":
        place.refusal(lambda: labelled_sets.read(folder))  # noqa: B023
    shutil.copy("b/data.yaml", "copy")  # as if it came from another machine
    place.confine()
    assert len(labelled_sets.rows("copy")) == 3


def errors_of(settings):
    return [(one.row, one.kind, one.message) for one in seetune.check(settings).problems if one.severity == "error"]


def test_media_outside_are_bad_rows_whatever_index_is_cached(place, checkpoint):
    model, secret = checkpoint("qwen2_5_vl"), picture(place.outside / "a.jpg")
    picture(place.home / "own.jpg")
    Path("link.jpg").symlink_to(secret)
    names = [str(secret), "../outside/a.jpg", f"file://{secret}", "link.jpg", "own.jpg"]
    rows = [chat("<image>Q", "A", images=[name]) for name in names] + [chat("<video>Q", "A", videos=["../outside"])]
    write_rows(place.home / "rows.jsonl", rows)
    settings = {"model_name_or_path": str(model), "dataset": "rows.jsonl", "preprocessing_num_workers": 1}
    assert errors_of(settings) == []
    place.confine(model)
    errors = errors_of(settings)
    assert [row for row, kind, text in errors if kind == "outside_media" and "--allow" in text] == [1, 2, 3, 4, 6]
    with pytest.raises(DataError, match="cannot be skipped"):
        seetune.train(settings, output_dir="run", on_bad_row="skip", max_bad_share=0.9, use_cpu=True)
    place.confine(model, place.outside)
    assert errors_of(settings) == []
    place.confine(model)
    assert errors_of(settings) == errors
    place.free()
    assert errors_of(settings) == []
    secret.unlink()
    assert len(errors_of(settings)) == 5
    place.confine(model)
    assert errors_of(settings) == errors


def test_a_run_goes_on_with_or_without_confinement_and_keeps_inside(place, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    (model := place.home / "snapshot").mkdir()
    for file in checkpoint("qwen2_5_vl").iterdir():
        (model / file.name).symlink_to(file)
    rows = [chat("<image>Q", name, images=[picture(f"{name}.jpg").name]) for name in "abcd"]
    write_rows(place.home / "rows.jsonl", rows)
    settings = {"model_name_or_path": "snapshot", "dataset": "rows.jsonl", "output_dir": "run", "use_cpu": True}
    settings |= {"max_steps": 3, "save_steps": 1, "plot_loss": False, "per_device_train_batch_size": 1}
    seetune.train(settings)
    weights, indexes = Path("run/adapter_model.safetensors").read_bytes(), {*tmp_path.glob("cache/index/*.arrow")}
    built = {index.stat().st_ino for index in indexes}
    for turn, step in ((place.confine, 1), (place.free, 2)):
        turn()
        seetune.train(settings, resume_from_checkpoint=f"run/checkpoint-{step}")
        assert Path("run/adapter_model.safetensors").read_bytes() == weights
        assert {index.stat().st_ino for index in tmp_path.glob("cache/index/*.arrow")} == built

    shutil.copytree("run", place.outside / "run")
    place.refusal(lambda: open_run("../outside/run", {}))
    place.refusal(lambda: seetune.export("run", to="../outside/export"))
    place.refusal(lambda: seetune.eval("run", eval_dataset="rows.jsonl", output_dir="../outside"))
    stored = json.loads(Path("run/run.json").read_text())
    put("branch/run.json", stored | {"resumed_from": str(place.outside / "run/checkpoint-2")})
    assert place.refusal(lambda: seetune.train(settings, output_dir="branch")).startswith("resume_from_checkpoint")
    record = json.loads(Path("run/seetune_model.json").read_text())
    for key, path in (("model_name_or_path", str(place.outside)), ("dataset", [str(place.outside / "secret.jsonl")])):
        put("run/seetune_model.json", record | {"settings": record["settings"] | {key: path}})
        assert place.refusal(lambda: seetune.audit("run")).startswith(key)
    put("run/seetune_model.json", record | {"working_directory": str(place.outside)})
    write_rows(place.outside / "rows.jsonl", [ROW])
    place.confine()
    assert open_run("run", {}, "all").config.train_sets[0].files == ("rows.jsonl",)
    Path("run/trainer_log.jsonl").unlink()
    Path("run/trainer_log.jsonl").symlink_to(place.outside / "secret.jsonl")
    assert "trainer_log.jsonl' is a link" in place.refusal(lambda: seetune.train(settings))
