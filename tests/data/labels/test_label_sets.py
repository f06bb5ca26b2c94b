"""Labelled pictures as whole sets: equal rows from every format, splits, the keys, the index and real exports."""

import base64
import json
import os
import shutil
from collections import Counter

import openpyxl
import pytest
from labelled_sets import (
    BOXES,
    NAMES,
    WRITERS,
    coco_of,
    labelme_of,
    picture,
    picture_bytes,
    put,
    read,
    rows,
    shard,
    voc_text,
    write_voc,
    write_yolo,
    yolo_text,
)
from reading import answers, asked, only_error

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.data.formats.columns import FIELDS, SECOND_NAMES

QUESTION = "<image>Locate every object of these classes: big bird, cat, dog."


def expected(split):
    return [
        {
            "image": f"{name}.jpg",
            "question": QUESTION,
            "answer": "<object-list>",
            "objects": {
                "ref": [box[0] for box in boxes],
                "bbox": [list(box[1:]) for box in boxes],
                "bbox_type": "real",
            },
        }
        for name, boxes in sorted(BOXES[split].items())
    ]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_format_gives_the_same_rows_in_each_split(tmp_path, write):
    write(tmp_path)
    assert rows(tmp_path) == expected("train")
    assert rows(f"{tmp_path}@val") == expected("val")
    assert rows(tmp_path, "eval_dataset") == expected("test")


def test_every_format_gives_the_same_tokens_and_evaluates_its_validation_split(job, tmp_path):
    shown = []
    for name, write in WRITERS.items():
        write(tmp_path / name)
        settings = job(dataset=str(tmp_path / name))
        result = seetune.check(settings)
        assert (result.problems, [(one.kept, one.held_out) for one in result.datasets]) == ([], [(3, 0), (1, 1)])
        shown.append([(row.input_ids, row.labels) for row in seetune.show(settings)])
    assert all(one == shown[0] for one in shown)


@pytest.mark.parametrize(
    ("format_", "named"),
    [
        ("VOC", "ImageSets/Main/val.txt"),
        ("COCO", "annotations/instances_val2017.json"),
        ("COCO", "annotations/*val*.json"),
        ("YOLO", "data.yaml@val"),
        ("YOLO", "val"),
        ("LabelMe", "val"),
        ("Label Studio", "val.json"),
        ("imagefolder", "val/metadata.jsonl"),
    ],
)
def test_a_split_named_by_its_path_asks_the_question_of_the_whole_set(tmp_path, format_, named):
    WRITERS[format_](tmp_path)
    assert rows(tmp_path / named) == expected("val")


@pytest.mark.parametrize(("format_", "pattern"), [("LabelMe", "all/*.json"), ("VOC", "Annotations/*.xml")])
def test_the_folder_of_a_pattern_is_not_listed_for_each_match(tmp_path, monkeypatch, format_, pattern):
    splits = {"all" if format_ == "LabelMe" else "train": {f"a{number}": BOXES["val"]["d"] for number in range(30)}}
    WRITERS[format_](tmp_path, splits)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert [row["objects"] for row in rows(tmp_path / pattern)] == [expected("val")[0]["objects"]] * 30
    assert sum(str(folder).startswith(str(tmp_path)) for folder in listed) < 30  # seetune also lists its own code


def test_without_folder_splits_each_picture_is_read_once(tmp_path):
    write_voc(tmp_path)
    assert sorted(row["image"][0] for row in rows(tmp_path, folder_splits=False)) == [*"abcde"]
    assert [row["image"][0] for row in rows(f"{tmp_path}@trainval")] == [*"abcd"]


class TestSplits:
    """No picture of a validation or test split trains, however the set names its splits."""

    @pytest.mark.parametrize(("format_", "place"), [("LabelMe", ""), ("YOLO", "ImageSets/Main"), ("YOLO", "splits")])
    def test_lists_of_names_split_any_format(self, tmp_path, format_, place):
        WRITERS[format_](tmp_path, {"all": BOXES["train"] | BOXES["val"] | BOXES["test"]})
        put(tmp_path / "data.yaml", f"names: {NAMES}")
        for split, pictures in BOXES.items():
            put(tmp_path / place / f"{split}.txt", "\n".join(pictures))
        assert rows(tmp_path) == expected("train")
        assert rows(tmp_path, "eval_dataset") == expected("test")

    def test_lists_split_class_folders_and_a_missing_picture_is_named(self, tmp_path):
        for name in ("cat/0", "cat/1", "dog/0", "dog/1"):
            picture(tmp_path / f"{name}.jpg")
        put(tmp_path / "train.txt", "cat/1.jpg 0\ndog/0.jpg 1\n")
        put(tmp_path / "test.txt", "cat/0.jpg 0\ndog/2.jpg\n")
        assert [(row["answer"], row["image"]) for row in rows(tmp_path)] == [("dog", "0.jpg"), ("cat", "1.jpg")]
        (missing, file, _), (row, _, _) = read(tmp_path, "eval_dataset")
        assert (missing.kind, file, row["answer"]) == ("missing_media", str(tmp_path / "test.txt"), "cat")

    def test_a_caption_is_no_list(self, tmp_path):
        for name, caption in (("test", "cat"), ("cat", "A cat.")):
            picture(tmp_path / f"{name}.jpg")
            put(tmp_path / f"{name}.txt", caption)
        assert [row["answer"] for row in rows(tmp_path)] == ["A cat.", "cat"]

    def test_the_splits_of_a_converted_set_count(self, tmp_path):
        write_voc(tmp_path)
        shutil.rmtree(tmp_path / "ImageSets")
        for split, pictures in BOXES.items():
            put(tmp_path / f"{split}.json", coco_of(pictures))
        assert rows(tmp_path) == expected("train")

    def test_one_file_for_the_pictures_of_several_splits_is_refused(self, tmp_path):
        file = put(tmp_path / "annotations.json", coco_of({"train/a": [], "test/d": BOXES["val"]["d"]}))
        for name in ("train/a", "test/d"):
            picture(tmp_path / f"{name}.jpg")
        with pytest.raises(seetune.ConfigError, match="one file for the pictures of test, train"):
            rows(tmp_path)
        assert len(rows(file)) == 2

    def test_a_split_beside_the_class_folders_is_no_class(self, tmp_path):
        for name in ("cat/a", "dog/b", "test/c", "val/cat/d", "val/dog/e"):
            picture(tmp_path / f"{name}.jpg")
        question = "<image>Which class is this? Answer with one of: cat, dog."
        assert [(row["image"], row["question"]) for row in rows(tmp_path)] == [("a.jpg", question), ("b.jpg", question)]
        assert [row["image"] for row in rows(f"{tmp_path}@val")] == ["d.jpg", "e.jpg"]


def test_rows_win_over_the_labels_beside_them_but_notes_do_not(tmp_path):
    write_yolo(tmp_path)
    put(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "cat"}], "info": {"year": 2024}})
    assert rows(tmp_path) == expected("train")
    put(tmp_path / "rows.json", [{"question": "Q", "answer": "A"}])
    (spec,) = resolve({"model_name_or_path": "m", "dataset": str(tmp_path)})[0].train_sets
    assert (spec.labels, spec.files[-1]) == (None, str(tmp_path / "rows.json"))


def test_rows_with_any_usual_answer_win_over_the_folders_of_their_pictures(tmp_path):
    for name in ("charts", "tables"):
        picture(tmp_path / name / "a.jpg")
    for field in (*FIELDS["messages"], *FIELDS["exchanges"], *FIELDS["response"], *SECOND_NAMES["response"]):
        file = put(tmp_path / "rows.json", [{"image": "charts/a.jpg", field: "A"}])
        (spec,) = resolve({"model_name_or_path": "m", "dataset": str(tmp_path)})[0].train_sets
        assert (field, spec.labels, spec.files) == (field, None, (str(file),))


def test_a_workbook_named_metadata_gives_the_sheet_that_is_named(job, tmp_path):
    book = openpyxl.Workbook()
    for name in ("train", "test"):
        sheet = book.create_sheet(name)
        sheet.append(["question", "answer"])
        sheet.append(["Which sheet?", name])
    book.save(tmp_path / "metadata.xlsx")
    assert answers(seetune.show(job(dataset=f"{tmp_path}/metadata.xlsx@test"))) == ["test"]


@pytest.fixture
def pets(tmp_path):
    for name in (
        "train/cat/a",
        "train/cat/more/b",
        "train/dog/c",
        "val/dog/d",
        "val/owl/e",
        "test/f",
        "train/.cache/g",
    ):
        picture(tmp_path / "pets" / f"{name}.jpg")
    return tmp_path / "pets"


class TestKeys:
    def test_classes_keeps_a_picture_without_boxes(self, tmp_path):
        write_voc(tmp_path)
        found = rows(tmp_path, classes="dog")
        assert [row["objects"]["ref"] for row in found] == [[], ["dog", "dog"], []]
        assert found[0]["question"] == "<image>Locate every object of these classes: dog."

    def test_classes_leaves_out_and_counts_the_pictures_of_others(self, job, pets):
        settings = job(dataset=str(pets), classes="dog,owl")
        result = seetune.check(settings)
        assert (result.refusal, result.datasets[0].dropped) == (None, {"other_class": 2})
        assert answers(seetune.show(settings)) == ["dog", "dog", "owl"]

    def test_an_unknown_class_is_refused_with_the_real_ones(self, job, pets):
        refusal = seetune.check(job(dataset=str(pets), classes="cats")).refusal
        assert "Did you mean 'cat'? The classes are cat, dog, owl." in refusal

    @pytest.mark.parametrize("prompt", ["Which pet?", "<image>Which pet?"])
    def test_prompt_replaces_the_question(self, job, pets, prompt, capsys):
        settings = job(dataset=str(pets), prompt=prompt)
        assert asked(next(seetune.show(settings))) == "<|vision_start|><|vision_end|>Which pet?"
        assert seetune.check(settings).problems == []
        assert "no effect" not in capsys.readouterr().err

    def test_prompt_needs_no_tag_in_ordinary_rows_either(self, job, tmp_path):
        row = {"image": str(picture(tmp_path / "a.jpg")), "answer": "A cat."}
        file = put(tmp_path / "rows.json", [row, row | {"question": "Who?"}])
        settings = job(dataset=str(file), prompt="Which pet?")
        assert asked(next(seetune.show(settings))) == "<|vision_start|><|vision_end|>Which pet?"
        assert [(one.row, one.kind) for one in seetune.check(settings).problems] == [(2, "placeholder_added")]

    def test_very_many_classes_are_not_listed(self, tmp_path):
        for number in range(40):
            picture(tmp_path / f"species {number}/a.jpg")
        assert rows(tmp_path)[0]["question"] == "<image>Which class is this? Answer with its name."

    def test_a_class_that_spells_a_tag_stays_text(self, job, tmp_path):
        for name in ("<image>", "<object-list>", "<video>"):
            picture(tmp_path / "set" / name / "a.jpg")
        shown = list(seetune.show(job(dataset=str(tmp_path / "set"))))
        assert answers(shown) == ["<image>", "<object-list>", "<video>"]
        assert asked(shown[0]).endswith("one of: <image>, <object-list>, <video>.")


class TestAnotherSet:
    def test_it_is_asked_for_the_classes_of_training(self, tmp_path):
        write_voc(tmp_path / "own")
        write_yolo(tmp_path / "other", {"test": BOXES["val"]})
        assert rows(tmp_path / "own", "eval_dataset", eval_dataset=str(tmp_path / "other")) == expected("val")

    def test_it_takes_the_nearest_training_set_and_a_set_of_another_task_keeps_its_question(self, tmp_path):
        for name in ("pets/cat", "pets/dog", "zoo/cat", "zoo/owl", "zoo/yak", "birds/cat", "birds/owl", "a/x", "a/y"):
            picture(tmp_path / name / "a.jpg")
        training = [str(tmp_path / name) for name in ("pets", "zoo")]
        for name, listed in (("birds", "cat, owl, yak"), ("a", "x, y")):
            found = read(training, "eval_dataset", eval_dataset=str(tmp_path / name))
            assert [row["question"].partition(": ")[2] for row, _, _ in found] == [f"{listed}."] * 2

    @pytest.mark.parametrize(("settings", "listed"), [({}, "cat, dog, owl"), ({"classes": "dog,cat"}, "cat, dog")])
    def test_eval_asks_what_the_run_asked(self, job, pets, tmp_path, capsys, settings, listed):
        for name in ("dog/x", "dog/y", "yak/z"):
            picture(tmp_path / f"other/{name}.jpg")
        seetune.train(job(dataset=str(pets), val_size=0, max_steps=1, max_new_tokens=2, **settings))
        result = seetune.eval(tmp_path / "run", eval_dataset=str(tmp_path / "other"), base=False)
        assert [answer.label for answer in result.answers] == ["dog", "dog"]
        assert all(f"Answer with one of: {listed}." in answer.prompt for answer in result.answers)
        assert "since yak is not asked for" in " ".join(capsys.readouterr().err.split())


class TestClassFolders:
    def test_the_classes_take_turns_and_come_from_all_splits(self, pets):
        question = "<image>Which class is this? Answer with one of: cat, dog, owl."
        assert rows(pets) == [
            {"image": f"{name}.jpg", "answer": answer, "question": question}
            for name, answer in (("a", "cat"), ("c", "dog"), ("b", "cat"))
        ]
        assert [row["answer"] for row in rows(pets, "eval_dataset")] == ["dog", "owl"]

    @pytest.mark.parametrize("names", [["invalid", "valid"], ["bus", "car", "train"]])
    def test_a_class_may_be_named_like_a_split(self, tmp_path, names):
        for name in names:
            picture(tmp_path / name / "a.jpg")
        picture(tmp_path / names[-1] / "more/b.jpg")
        assert [row["answer"] for row in rows(tmp_path)] == [*names, names[-1]]


def test_captions_fields_and_embedded_pictures_reach_the_model(job, tmp_path):
    truth = json.dumps({"gt_parse": {"total": "9.10"}})
    for folder in ("donut", "pairs"):
        picture(tmp_path / folder / "a.jpg")
    put(tmp_path / "donut/metadata.jsonl", {"file_name": "a.jpg", "ground_truth": truth})
    put(tmp_path / "pairs/a.txt", "A <bbox> of cats.")
    shard(tmp_path / "shards/0.tar", {"0.jpg": picture_bytes(), "0.cls": b"owl"})
    copy = base64.b64encode(picture_bytes()).decode()
    put(tmp_path / "labelme/a.json", labelme_of("a", [], flags={"dog": True}, imageData=copy))
    names = [str(tmp_path / name) for name in ("donut", "pairs", "shards/{0..0}.tar", "labelme")]
    shown = list(seetune.show(job(dataset=names)))
    assert answers(shown) == ['{"total": "9.10"}', "A <bbox> of cats.", "owl", "dog"]
    assert all(row.image_grid_thw for row in shown)


def test_no_field_beside_a_label_joins_the_question(job, tmp_path):
    found_by = json.dumps({"query": "owl photo", "input": "owl"}).encode()
    shard(tmp_path / "set/0.tar", {"0.jpg": picture_bytes(), "0.txt": b"An owl.", "0.json": found_by})
    (shown,) = seetune.show(job(dataset=str(tmp_path / "set")))
    assert (asked(shown), answers([shown])) == ("<|vision_start|><|vision_end|>Describe this picture.", ["An owl."])


@pytest.mark.parametrize(("category", "warns"), [(3, True), ("owl", False)])
def test_classes_that_are_only_numbers_are_pointed_out(job, tmp_path, capsys, category, warns):
    picture(tmp_path / "set/a.jpg")
    objects = {"bbox": [[1, 2, 30, 40]], "category": [category]}
    put(tmp_path / "set/metadata.jsonl", {"file_name": "a.jpg", "objects": objects})
    seetune.check(job(dataset=str(tmp_path / "set")))
    assert ("are numbers, and are learned as such" in " ".join(capsys.readouterr().err.split())) == warns


class TestIndex:
    def test_a_resume_notices_a_changed_box(self, job, tmp_path):
        write_voc(tmp_path / "set")
        settings = job(dataset=str(tmp_path / "set"), val_size=0, max_steps=2, save_strategy="steps", save_steps=1)
        seetune.train(settings)
        put(tmp_path / "set/Annotations/c.xml", voc_text("c", [("dog", 1, 1, 9, 9)]))
        with pytest.raises(seetune.ConfigError, match="the data"):
            seetune.train(settings | {"resume_from_checkpoint": str(tmp_path / "run/checkpoint-1")})

    def test_it_notices_changed_added_and_removed_files(self, job, tmp_path):
        folder = tmp_path / "set"
        write_yolo(folder)
        changes = [
            lambda: put(folder / "train/labels/c.txt", yolo_text([("cat", 1, 1, 50, 50)])),
            lambda: put(folder / "train/labels/c.txt", yolo_text([("cat", 1, 1, 90, 50)])),
            (folder / "train/labels/b.txt").unlink,
            lambda: picture(folder / "train/images/z.jpg"),
            lambda: picture(folder / "train/images/z.jpg", size=(200, 300)),
            (folder / "train/images/b.jpg").unlink,
            (folder / "test/labels/e.txt").unlink,  # it has the only big bird, which the question names
            lambda: put(folder / "data.yaml", (folder / "data.yaml").read_text().replace("cat", "lynx")),
        ]
        seen = []
        for change in (lambda: None, *changes):
            change()
            seen.append(tuple(row.text for row in seetune.show(job(dataset=str(folder)))))
        assert len(set(seen)) == len(seen)

    def test_a_problem_names_the_label_file(self, job, tmp_path):
        write_voc(tmp_path / "set")
        file = put(tmp_path / "set/Annotations/b.xml", voc_text("b", [("dog", 1, 1, "far", 9)]))
        problem = only_error(job(dataset=str(tmp_path / "set")))
        assert (problem.file, problem.kind) == (str(file), "invalid_label")
        assert "object 1, xmax is 'far'" in problem.message
        assert seetune.check(job(dataset=str(tmp_path / "set"), on_bad_row="skip")).refusal is None

    def test_a_run_within_its_set_is_no_class_and_is_evaluated_with_its_classes(self, job, tmp_path):
        for name in ("cat/a", "cat/b", "dog/c", "dog/d", "owl/e"):
            picture(tmp_path / f"set/{name}.jpg")
        run = tmp_path / "set/run"
        settings = {"output_dir": str(run), "classes": "cat,dog", "val_size": 2, "max_steps": 1, "max_new_tokens": 2}
        seetune.train(job(dataset=str(tmp_path / "set"), **settings))
        picture(run / "training_loss.png")
        assert len(rows(tmp_path / "set")) == 5
        result = seetune.eval(run, eval_dataset=str(tmp_path / "set"))
        assert sorted(answer.label for answer in result.answers) == ["cat", "cat", "dog", "dog"]

    def test_the_set_is_no_output_folder(self, job, tmp_path):
        write_voc(tmp_path / "set")
        with pytest.raises(seetune.ConfigError, match="output_dir"):
            seetune.train(job(dataset=str(tmp_path / "set"), output_dir=str(tmp_path / "set")))


class TestPublishedSets:
    def test_bccd(self, data_folder):
        found = [read(f"{data_folder / 'bccd'}@{split}") for split in ("train", "val", "test")]
        assert list(map(len, found)) == [205, 87, 72]
        names = Counter(name for split in found for row, _, _ in split for name in row["objects"]["ref"])
        assert names == {"RBC": 4153, "WBC": 372, "Platelets": 361}
        warned = {file[-9:]: kinds for split in found for _, file, kinds in split if kinds}
        assert warned == {"00338.xml": ["empty_box"], "00343.xml": ["empty_box"]}

    @pytest.mark.parametrize(("name", "kept"), [("bccd", [205, 87]), ("chess-coco", [2, 1]), ("vqa-rad", [64])])
    def test_they_load_from_their_folders(self, job, data_folder, name, kept):
        result = seetune.check(job(dataset=str(data_folder / name)))
        assert (result.refusal, [account.kept for account in result.datasets]) == (None, kept)

    def test_chess_lacks_roboflows_parent_class(self, data_folder):
        found = rows(data_folder / "chess-coco", folder_splits=False)
        assert sum(len(row["objects"]["bbox"]) for row in found) == 79
        assert "pieces" not in found[0]["question"]
