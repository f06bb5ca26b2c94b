"""Labelled folders as people keep them: with notes, predictions, numbered or empty classes, and misfiled pictures."""

import json

import numpy as np
import pytest
from harness import command, flags
from labelled_sets import BOXES, WRITERS, picture, picture_bytes, put, rows, shard, write_coco, write_voc, write_yolo
from PIL import Image
from toys import chat, noise

import seetune
from seetune.config.dialects.llamafactory import resolve

PREDICTION = {"image": "a.jpg", "label": "dog", "predict": "cat", "stamp": "9ae6f17f-fbfadb13-c43eeaf8"}
SIDE_FILES = {
    "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {"version": "1.0", "contributor": "Label Studio"}},
    "dataset_meta.json": {"label_map": {"0": "caption"}, "labels": [{"label": "question", "color": [0, 0, 9]}]},
    "class_map.json": {"question": 0, "answer": 1, "caption": 2},
    "train_stats.json": [{"label": "cat", "images": 30}],
    "metadata.json": {"author": "us", "output": "yolo"},
    "classes.csv": "id,label\n0,question\n1,answer\n",
    "counts.csv": "label;images\ncat;30\n",
    "predictions.jsonl": PREDICTION,
}
ROW_FILES = {
    "numbers.csv": "image,label\n0001,3\n",
    "titled.csv": 'Our rows\n\n"Question";"Answer"\nWhy?;4\n',
    "other_name.json": [{"scan": "cat/a.jpg", "label": 3}],
    "addresses.json": [{"images": ["cat/a"], "caption": "A cat."}],
    "pandas.json": {"question": {"0": "Why?"}, "answer": {"0": 4}},
    "quoted.json": [{"text": json.dumps({"question": "Q", "chosen": "A", "rejected": "B"})}],
    "talk.json": {"data": [{"messages": [{"role": "user", "content": "Q"}]}]},
    "metadata.json": [{"file_name": "cat/a.jpg", "text": "A cat."}],
    "corrected.jsonl": {"image": "cat/a.jpg", "answer": "cat", "stamp": PREDICTION["stamp"]},
}


def resolved(folder):
    config, notes = resolve({"model_name_or_path": "m", "dataset": str(folder)})
    return config, [note.text for note in notes if note.warning]


def write_classes(folder, names=("cat", "dog")):
    for name, stem in zip(names, "abc", strict=False):
        picture(folder / name / f"{stem}.jpg")


def write_captions(folder, metadata=None):
    picture(folder / "a.jpg")
    put(folder / (metadata or "a.txt"), {"file_name": "a.jpg", "text": "A cat."} if metadata else "A cat.")


OTHER_WRITERS = {
    "class folders": write_classes,
    "caption pairs": write_captions,
    "one metadata file": lambda folder: write_captions(folder, "metadata.jsonl"),
    "metadata below": lambda folder: write_captions(folder / "day1", "metadata.jsonl"),
    "LabelMe without splits": lambda folder: WRITERS["LabelMe"](folder, {".": BOXES["train"]}),
    "WebDataset": lambda folder: shard(folder / "0.tar", {"0.jpg": picture_bytes(), "0.txt": b"A cat."}),
}


@pytest.mark.parametrize("write", (WRITERS | OTHER_WRITERS).values(), ids=WRITERS | OTHER_WRITERS)
def test_a_file_without_rows_changes_nothing(tmp_path, write):
    write(tmp_path)
    clean = rows(tmp_path)
    assert clean
    for name, content in SIDE_FILES.items():
        file = put(tmp_path / name, content)
        assert (name, rows(tmp_path)) == (name, clean)
        file.unlink()


@pytest.mark.parametrize("name", ROW_FILES)
def test_a_file_of_rows_wins(tmp_path, name):
    write_classes(tmp_path)
    file = put(tmp_path / name, ROW_FILES[name])
    assert resolved(tmp_path)[0].train_sets[0].files == (str(file),)


@pytest.mark.parametrize("format_", ["VOC", "LabelMe"])
def test_without_a_training_list_trainval_less_val_trains(tmp_path, monkeypatch, format_):
    monkeypatch.chdir(tmp_path)
    if format_ == "VOC":
        write_voc(tmp_path / "set")
        (tmp_path / "set/ImageSets/Main/train.txt").unlink()
        (tmp_path / "set/ImageSets/Main/dog_train.txt").unlink()
    else:
        WRITERS[format_](tmp_path / "set", {"all": BOXES["train"] | BOXES["val"]})
        put("set/trainval.txt", "a.v2\nb\nc\nd"), put("set/val.txt", "d")
    names = ("set", "set@train", "set@val", "set@trainval")
    assert ["".join(row["image"][0] for row in rows(name)) for name in names] == ["abc", "abc", "d", "abcd"]
    assert [spec.name for spec in resolved("set")[0].eval_sets] == ["set@validation"]


@pytest.mark.parametrize(
    ("folders", "answers"),
    [("012", ["owl", "cat", "dog"]), ("123", ["owl", "cat", "dog"]), ("02", ["owl", "dog"]), ("12", ["1", "2"])],
)
def test_a_list_names_numbered_class_folders_if_it_fits(tmp_path, folders, answers):
    write_classes(tmp_path / "train", folders)
    put(tmp_path / "classes.txt", "owl\ncat\ndog\n")
    assert [row["answer"] for row in rows(tmp_path)] == [row["answer"] for row in rows(tmp_path / "train")] == answers
    assert any("list of classes is not used" in text for text in resolved(tmp_path)[1]) == (folders == "12")


def test_a_class_folder_without_pictures_is_pointed_out(tmp_path):
    write_classes(tmp_path, ("cat", "dog/young"))
    assert resolved(tmp_path)[1] == []
    (tmp_path / "owl").mkdir()
    assert resolved(tmp_path)[1] == [f"{tmp_path} has no picture in owl, so nothing is learned from there."]


def test_check_finds_misfiled_and_unreadable_pictures(job, tmp_path):
    for name in ("cat/a", "cat/b", "cat/c", "dog/d", "dog/e"):
        picture(tmp_path / f"set/{name}.jpg")
    put(tmp_path / "set/dog/twin.jpg", picture_bytes("a"))
    put(tmp_path / "set/dog/phone.HEIC", b"\0\0\0\x18ftypmif1" + bytes(99))
    put(tmp_path / "set/dog/renamed.jpg", b"\0\0\0\x18ftypheic" + bytes(99))
    noise(tmp_path / "set/dog/torn.png", 99, 99)
    put(tmp_path / "set/dog/torn.png", (tmp_path / "set/dog/torn.png").read_bytes()[:500])
    result = seetune.check(job(dataset=str(tmp_path / "set")))
    assert [(one.file.rpartition("/")[2], one.kind) for one in result.problems] == [
        ("phone.HEIC", "unsupported_media"),
        ("renamed.jpg", "unsupported_media"),
        ("torn.png", "damaged_media"),
        ("twin.jpg", "conflicting_answers"),
    ]
    assert "is HEIC, which seetune cannot read; convert it to JPEG" in result.problems[0].message
    assert "cat/a.jpg" in result.problems[-1].message
    assert sum(result.lengths.values()) == result.rows_kept == 6


def test_several_captions_of_each_picture_get_one_note(job, tmp_path, capsys):
    files = [str(picture(tmp_path / f"{name}.jpg")) for name in "ab"]
    for asked, notes in (("<image>Describe.", 1), ("<image>Question {}?", 0)):
        data = [chat(asked.format(n), f"Caption {n}", images=[file]) for file in files for n in range(3)]
        assert seetune.check(job(rows=data)).problems == []
        assert " ".join(capsys.readouterr().err.split()).count("That suits captions") == notes


@pytest.mark.full
def test_show_names_the_picture(job, tmp_path):
    write_coco(tmp_path / "set", {"val": BOXES["val"]})
    settings = flags(job(dataset=f"{tmp_path}/set@val"))
    assert f"media: {tmp_path}/set/val2017/d.jpg" in command("show", *settings, "--pictures", tmp_path / "seen").stdout
    assert [file.name for file in (tmp_path / "seen").iterdir()] == ["instances_val2017-row1-1-d.png"]


def test_show_writes_each_class_above_its_own_box(job, tmp_path):
    def red_widths(left, right):
        write_yolo(tmp_path / left, {"train": {"a": [(left, 5, 40, 15, 60), (right, 70, 40, 80, 60)]}})
        (row,) = seetune.show(job(dataset=str(tmp_path / left)), pictures=tmp_path / "seen")
        pixels = np.asarray(Image.open(row.pictures[0]))
        is_red = (pixels[: len(pixels) // 2] == (255, 0, 0)).all(axis=2).any(axis=0)
        return [int(half.sum()) for half in np.array_split(is_red, 2)]

    long, short = red_widths("big bird", "cat")
    assert long > 1.5 * short > 0
    assert red_widths("cat", "big bird") == pytest.approx([short, long], abs=1)
