"""Rows and pictures that are given in Python are read as the same ones in files."""

import io
import shutil
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pytest
from harness import assert_identical
from observing import pixels_of_answer
from PIL import ExifTags, Image
from reading import answers
from toys import chat

import seetune
from seetune.data.media.downloads import as_file
from seetune.data.media.images import decode_image


def picture(seed=0, size=(56, 84)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


def pictured(count):
    return [{"question": "Is it ${x}, 猫?", "answer": f"A{n}", "image": picture(n)} for n in range(count)]


def fed(rows):
    return [(row.input_ids, row.labels, row.image_grid_thw) for row in rows]


def png(image):
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


HOLDERS = {
    "list": list,
    "generator": iter,
    "bytes": lambda rows: [row | {"image": png(row["image"])} for row in rows],
    "parts": lambda rows: [chat([{"type": "image", "image": r["image"]}, r["question"]], r["answer"]) for r in rows],
    "bare parts": lambda rows: [chat([row["image"], row["question"]], row["answer"]) for row in rows],
    "Dataset": datasets.Dataset.from_list,
    "DatasetDict": lambda rows: datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[:1])
    ),
    "DataFrame": pd.DataFrame,
    "indexed DataFrame": lambda rows: pd.DataFrame(rows).set_index("question"),
    "several": lambda rows: [datasets.Dataset.from_list(rows[:1]), pd.DataFrame(rows[1:])],
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_every_holder_feeds_what_a_file_does(shown, job, tmp_path, hold):
    picture().save(tmp_path / "b.png")
    wanted = shown(*(row | {"image": "b.png"} for row in pictured(2)))
    got = list(seetune.show(job(), dataset=hold(pictured(2)), encoding="utf-16"))
    assert fed(got) == fed(wanted)
    assert ("Is it ${x}, 猫?" in got[0].text, got[0].image_grid_thw) == (True, [[1, 4, 6]])


def test_a_dataset_as_it_is_now(shown):
    names = [f"class {n}" for n in range(100)]
    rows = datasets.Dataset.from_dict({"question": ["Q"] * 100, "answer": range(100)})
    rows = rows.cast_column("answer", datasets.ClassLabel(names=names))
    rows = rows.shuffle(0).filter(lambda row: row["answer"] % 10).select(range(70))
    assert answers(shown(dataset=rows.with_format("torch"))) == [names[n] for n in rows["answer"]]
    changed = rows.select([0]).with_transform(lambda batch: batch | {"answer": ["changed"] * len(batch["answer"])})
    assert answers(shown(dataset=changed)) == ["changed"]


def test_the_values_of_pandas_and_numpy(shown):
    cells = [np.int64(7), np.float32(9.1), Decimal("9.10"), pd.Timestamp("2024-02-01"), np.str_("a")]
    images = [np.nan, None, pd.NA, pd.NaT, np.array([], dtype=object)]
    frame = pd.DataFrame({"question": "Q", "answer": cells, "images": images}, dtype=object)
    assert answers(shown(dataset=frame)) == ["7", "9.1", "9.10", "2024-02-01", "a"]
    for column, wanted in (([7, None], "7"), (np.array([9.1, np.nan], np.float32), "9.1"), ([7.0, 8.0], "7.0")):
        frame = pd.DataFrame({"question": "Q", "answer": column})
        assert answers(shown(dataset=frame, on_bad_row="skip"))[0] == wanted


def closed_picture():
    with Image.open(io.BytesIO(png(picture()))) as image:
        return image


def within_itself():
    row = {}
    row["row"] = row
    return [row]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: [chat("Q", "A"), chat("Q", {1, 2})], "dataset, row 2: the field 'content' holds a value of the type"),
        (lambda: [{"image": np.asarray(picture())}], "PIL.Image.fromarray"),
        (lambda: [{"image": closed_picture()}], "call its load() while its file is open"),
        (within_itself, "nested more than 64 levels"),
        (lambda: {"question": ["Q"]}, "the type dict is not allowed. Give paths, a list of rows"),
        (lambda: datasets.Dataset.from_list([chat("Q", "A")]).to_iterable_dataset(), "IterableDataset is not allowed"),
        (lambda: pd.DataFrame([["Q", "A"]], columns=["answer", "answer"]), "two columns are named 'answer'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_rows_is_explained(job, given, message):
    assert message in seetune.check(job(dataset=given())).refusal


@pytest.mark.parametrize("hold", [list, datasets.Dataset.from_list])
def test_a_picture_under_an_unknown_name_is_never_passed_over(shown, job, hold):
    rows = hold([{"question": "Q", "answer": "A", "scan": {"front": picture()}}])
    assert "scan.front" in str(seetune.check(job(dataset=rows)).problems)
    assert seetune.check(job(dataset=rows)).refusal
    assert shown(dataset=rows, columns={"images": "scan.front"})[0].image_grid_thw == [[1, 4, 6]]


@pytest.mark.full
def test_check_and_estimate(job):
    result = seetune.check(job(dataset=[*pictured(2), {"question": "Q"}]))
    assert (result.rows_read, [p.row for p in result.problems if p.severity == "error"]) == (3, [3])
    assert seetune.estimate(job(dataset=pictured(2))).disk_bytes > 0


@pytest.mark.parametrize("mode", [*Image.MODES])
def test_a_picture_of_any_mode_keeps_its_pixels(mode):
    image = Image.frombytes(mode, (6, 4), np.random.default_rng(0).integers(0, 120, 96, dtype=np.uint8).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(picture().tobytes()[:768])
    with Image.open(as_file(image)) as kept:
        if mode.startswith(("I", "F")) or kept.mode == mode:
            assert np.array_equal(np.asarray(kept), np.asarray(image))
            assert kept.getpalette() == image.getpalette()
        else:
            assert kept.tobytes() == image.convert(kept.mode).tobytes()


@pytest.mark.parametrize("name", ["turned.jpg", "turned.tiff", "turned.png", "transparent.gif", "transparent.png"])
def test_an_opened_file_gives_the_pixels_of_that_file(tmp_path, name):
    if name.startswith("turned"):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
        picture().save(tmp_path / name, exif=exif)
    else:
        picture().quantize(8).save(tmp_path / name, transparency=3)
    with Image.open(tmp_path / name) as image:
        got = decode_image(as_file(image))
    assert np.array_equal(np.asarray(got), np.asarray(decode_image(str(tmp_path / name))))
    assert got.size == ((56, 84) if name.startswith("turned") else (84, 56))


@pytest.mark.full
def test_a_run_resumes_evaluates_and_chats(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    settings = job(max_steps=2, per_device_train_batch_size=2, save_strategy="steps", save_steps=1)

    def train(count=4):
        return seetune.train(settings, dataset=pictured(count), eval_dataset=pictured(6)[4:]).output_dir

    run = train()
    whole = shutil.copytree(run, tmp_path / "whole")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(seetune.ConfigError, match="given in Python, and their copy .* is no longer in the cache"):
        seetune.eval(run)
    with pytest.raises(seetune.ConfigError, match="the data"):
        train(3)
    settings["resume_from_checkpoint"] = str(run / "checkpoint-1")
    assert_identical(train(), whole)

    brief = {"base": False, "max_new_tokens": 1}
    assert sorted(answer.label for answer in seetune.eval(run, **brief).answers) == ["A4", "A5"]
    assert seetune.eval(run, eval_dataset=pd.DataFrame(pictured(5)), **brief).trained_on == 4

    talk = seetune.Chat(run, max_new_tokens=1)
    files = [tmp_path / "1.png", tmp_path / "2.png"]
    picture(1).save(files[0])
    picture(2).save(files[1])
    seen = [pixels_of_answer(talk, image=image) for image in (files[0], picture(1), [png(picture(1))], picture(2))]
    assert seen[0] == seen[1] == seen[2] != seen[3]
    video = pixels_of_answer(talk, video=[picture(1), picture(2)])
    assert video == pixels_of_answer(talk, video=[files])
    assert len(video) == len(seen[0])  # two frames make one layer of patches
    with pytest.raises(seetune.DataError, match="not values of the type ndarray"):
        seetune.chat(run, "What?", image=np.zeros((4, 4)))


@pytest.mark.full
def test_on_two_ranks(job, tmp_path, monkeypatch, forked_ranks):
    rows = datasets.Dataset.from_list(pictured(4))
    alone = seetune.train(job(max_steps=1, per_device_train_batch_size=4), dataset=rows, eval_dataset=pictured(2))
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    settings = job(max_steps=1, per_device_train_batch_size=2, output_dir=str(tmp_path / "two"))
    spread = seetune.train(settings, dataset=rows, eval_dataset=pictured(2))
    for name in ("train_loss", "eval_loss"):
        assert spread.metrics[name] == pytest.approx(alone.metrics[name], rel=1e-4)
    assert len(seetune.eval(spread.output_dir, eval_dataset=pictured(3), base=False, max_new_tokens=1).answers) == 3
