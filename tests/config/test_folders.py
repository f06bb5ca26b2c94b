"""Which files a name stands for: folders and their splits, patterns, and entries of dataset_info.json."""

import json
import os
import re
from pathlib import Path

import pytest

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import ConfigError


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(names, folder="set"):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text('{"question": "Q", "answer": "A"}')


def resolved(**settings):
    return resolve({"model_name_or_path": "m", "dataset": "set"} | settings)


def files_of(specs):
    return " ".join(os.path.relpath(file, "set") for spec in specs for file in spec.files)


def register(**entry):
    Path("dataset_info.json").write_text(json.dumps({"mine": entry}))
    return {"dataset": "mine", "dataset_dir": "."}


LAYOUTS = {
    "hub": ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "data/validation-0.parquet",
            "data/test-0.parquet", "README.md dataset_infos.json labels.json"),
    "Roboflow": ("train/annotations.jsonl", "valid/annotations.jsonl", "test/annotations.jsonl", "README.roboflow.txt"),
    "imagefolder": ("train/cats/metadata.csv train/dogs/metadata.csv", "val/metadata.jsonl", "test/metadata.csv", ""),
    "VQA-RAD": ("trainset.json", "", "testset.json", "images/a.jpg"),
    "words": ("MyTrain2014.json", "qa.dev.jsonl.gz", "qa_test-dev.csv", "trainval.json train/a.json"),
    "Chinese": ("训练集.xlsx", "验证集.xlsx", "测试集.xlsx", "~$训练集.xlsx"),
    "only what is held out is named": ("contest.json rows.json", "val.json", "", ""),
    "two splits in one sub-folder": ("train_data/rows.json", "", "test/train-0.parquet", "train_data/test.json"),
    "copies": ("train.csv train2.jsonl", "", "test.csv", "train.xlsx train2.jsonl.gz train.txt"),
}  # fmt: skip


@pytest.mark.parametrize(("train", "validation", "test", "others"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_folder_gives_the_split_for_the_purpose(train, validation, test, others):
    lay_out(f"{train} {validation} {test} {others}")
    config, _ = resolved()
    assert (files_of(config.train_sets), files_of(config.eval_sets)) == (train, validation)
    assert files_of(resolved(eval_dataset="set")[0].eval_sets) == (test or validation)
    assert [resolved(val_size=size)[0].eval_sets for size in (0, 0.5)] == [(), ()]


def test_the_files_that_are_taken_and_left_are_named():
    lay_out("train.json val.json test.json extra.json")
    assert [(note.text, note.warning) for note in resolved(eval_strategy="epoch")[1]] == [
        ("set: reading train.json, and not extra.json, test.json, val.json.", True),
        ("set@validation: reading val.json, and not extra.json, test.json, train.json.", False),
    ]


def test_a_missing_folder_is_blamed_and_not_the_key_that_wants_its_validation_split():
    with pytest.raises(ConfigError, match=r"^dataset: 'set' is neither a file or folder"):
        resolved(eval_strategy="epoch")


def test_a_split_or_a_pattern_by_name():
    lay_out("train-0.json train-1.json test-0.json val.json extra/deep/a.json cache-1.arrow a-0.txt")
    for name, wanted in {
        "set@test": "test-0.json",
        "set@dev#5%50": "val.json",
        "set@train": "train-0.json train-1.json",
        "set/train-*.json": "train-0.json train-1.json",
        "set/*-0.*": "test-0.json train-0.json",
        "set/*.txt": "a-0.txt",
        "set/**/a.json": "extra/deep/a.json",
    }.items():
        config, _ = resolved(dataset=name)
        assert (files_of(config.train_sets), config.eval_sets) == (wanted, ())


def test_signs_in_a_name_that_exists_mean_nothing():
    lay_out("a@b[1].json c.json", "v[2]@x")
    assert resolved(dataset="v[2]@x/a@b[1].json")[0].train_sets[0].files == ("v[2]@x/a@b[1].json",)
    assert resolved(dataset="v[2]@x/c*")[0].train_sets[0].files == ("v[2]@x/c.json",)


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ("test.json val.json", {}, "set has no training split, only test.json, val.json"),
        ("train.json", {"eval_dataset": "set"}, "set has no test or validation split"),
        ("train.json", {"dataset": "set@test"}, "set has no split 'test'"),
        ("train.json", {"dataset": "set/train.json@test"}, "is one file"),
        ("train.json", {"dataset": "set/*.csv"}, "matches no file"),
        ("a.png", {"dataset": "~nobody-here/a@test"}, "is neither a file or folder"),
        ("a.png", {"dataset": "set/*"}, "matches no data file, only a.png"),
        ("en/train.json fr/train.json", {}, "Name one of its sub-folders: en, fr"),
        ("metadata.csv train/a.png test/a.png", {}, "is one table for test, train"),
        ("a.xml", {}, "only Pascal VOC is read"),
        ("data.yaml train/labels/a.txt", {}, "as YOLO's data.yaml (names: Field required)"),
        ("cat/a.png", {}, "a folder per class with at least two"),
        ("images/a.png masks/a.png", {}, "a folder per class with at least two"),
        ("train/a.png test/a.png", {}, "a folder per class with at least two"),
        ("pets/cat/a.png pets/dog/a.png", {}, "a folder per class further down. Name that, such as set/pets"),
        ("VOC2007/ImageSets/Main/val.txt", {}, "in a sub-folder. Name that, such as set/VOC2007"),
        ("test/cat/a.png test/dog/a.png", {}, "name it, as in set@test"),
        ("a.xls", {"dataset": "set/a.xls"}, "Save it as .xlsx or as CSV"),
        ("a.ods", {}, "Save it as .xlsx or as CSV"),
        ("a.tar.gz", {"dataset": "set/a.tar.gz"}, "Unpack it"),
        ("a.xml", {"dataset": "set/a.xml"}, "only Pascal VOC is read"),
    ],
)
def test_what_holds_no_such_rows_is_explained(files, settings, message):
    lay_out(files)
    with pytest.raises(seetune.ConfigError, match=re.escape(message)):
        resolved(**settings)


def test_the_splits_of_vqa_rad(data_folder):
    folder = data_folder / "vqa-rad"
    config, _ = resolved(dataset=str(folder), eval_dataset=str(folder))
    found = [spec.files for spec in (*config.train_sets, *config.eval_sets)]
    assert found == [(str(folder / "trainset.json"),), (str(folder / "testset.json"),)]


class TestEntries:
    def test_the_validation_split_has_the_entrys_columns_and_not_its_count(self):
        lay_out("train.json val.json")
        (spec,) = resolved(**register(file_name="set", num_samples=9, columns={"prompt": "q"}))[0].eval_sets
        assert (files_of([spec]), spec.columns, spec.num_samples) == ("val.json", {"prompt": "q"}, None)

    def test_a_remark_gets_a_note(self):
        lay_out("a.json")
        (note,) = resolved(**register(file_name="set/a.json", additional_info="x", description="y", source="z"))[1]
        assert note.text.endswith("additional_info, description, source: no effect, because entries have no such key.")

    @pytest.mark.parametrize(
        ("entry", "message"),
        [
            ({"colums": {}}, "Did you mean 'columns'?"),
            ({"Ranking": True}, "Did you mean 'ranking'?"),
            ({"images": "photo"}, "Put it under columns"),
            ({"split": "train[90%:]"}, "not 'train[90%:]'"),
            ({"split": "test"}, "has no split 'test'"),
            ({"subset": "en"}, "subset and folder are for hub sets"),
        ],
    )
    def test_what_would_have_no_effect_is_refused(self, entry, message):
        lay_out("a.json")
        with pytest.raises(seetune.ConfigError, match=re.escape(message)):
            resolved(**register(file_name="set/a.json", **entry))
