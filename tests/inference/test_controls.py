"""An evaluation finds its task, and says whether the model has learned from the pictures."""

import json
import shutil
import statistics
from dataclasses import replace

import pytest
import toys
from harness import command, flags, json_of
from PIL import Image
from toys import chat

import seetune
from seetune.core.errors import ConfigError
from seetune.core.results import Answer
from seetune.inference.scoring import said_to

COLOURS = {"r": (220, 20, 20), "g": (20, 220, 20), "b": (20, 20, 220)}
LEARNS = {"finetuning_type": "full", "train_projector": "full", "learning_rate": 1e-2, "max_new_tokens": 2}


def swatches(folder, names, start=0, question="<image>Colour?"):
    rows = []
    for number, name in enumerate(names, start):
        path = folder / f"{number}.png"
        Image.new("RGB", (56, 56), tuple(value + number % 30 for value in COLOURS[name])).save(path)
        rows.append(chat(question.format(number % 2), name, images=[str(path)]))
    return rows


@pytest.fixture(scope="module")
def sees_colours(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    seetune.train(
        LEARNS,
        model_name_or_path=str(checkpoint("qwen2_5_vl")),
        dataset=swatches(folder, "rgbg" * 6),
        eval_dataset=swatches(folder, "rrrgbb" * 3, start=100),
        output_dir=str(folder / "run"),
        max_steps=60,
        use_cpu=True,
        plot_loss=False,
        metric_for_best_model="macro_f1",
    )
    return folder / "run"


def test_a_model_that_sees_beats_both_controls(sees_colours):
    at_the_end = json_of(sees_colours, "evaluation.json")
    result = seetune.eval(sees_colours)
    assert (result.task, result.learned, result.warnings, result.distinct_answers) == ("classes", True, [], 3)
    assert (
        set(result.tuned) - {"loss", "teacher_forced_accuracy"}
        == set(result.intervals)
        == set(result.controls["shuffled"])
    )
    assert set(result.intervals) == {"class_accuracy", "macro_f1", "exact_match", "anls", "stop_rate"}
    assert (result.tuned["class_accuracy"], result.intervals["class_accuracy"]) == (1, (1, 1))
    assert result.controls["constant"]["class_accuracy"] == pytest.approx(1 / 6)  # g is the most frequent in training
    assert result.controls["shuffled"]["class_accuracy"] < 0.6
    assert (at_the_end["controls"], at_the_end["verdict"]) == (result.controls, result.verdict)
    mean_loss = sum(answer.loss for answer in result.answers) / 18
    assert mean_loss == pytest.approx(result.tuned["loss"], rel=1e-4)
    assert all(0.5 < answer.confidence <= 1 and answer.media[0].endswith(".png") for answer in result.answers)
    printed = command("eval", sees_colours, "--no-base").stdout
    for text in ("Constant answer", "Shuffled pictures", "100.0% (100.0% to 100.0%)", "The model has learned to see"):
        assert text in printed


def test_a_verdict_on_training_rows_says_so(sees_colours, tmp_path):
    rows = swatches(tmp_path, "rgbg" * 2) + swatches(tmp_path, "rb", start=28)
    result = seetune.eval(sees_colours, eval_dataset=rows, base=False, output_dir=str(tmp_path / "scores"))
    assert result.verdict.endswith("But it was trained on 8 of these rows, and may only know them by heart.")


def test_a_kept_base_keeps_its_warning(sees_colours, job, tmp_path):
    settings = job(rows=swatches(tmp_path, "r" * 4), **LEARNS, max_steps=10) | {"model_name_or_path": str(sees_colours)}
    run, rows = seetune.train(settings).output_dir, swatches(tmp_path, "gb" * 4, start=100)
    warning = "Tuning made the model worse: its accuracy is 0.0%, against 100.0% before."
    for base in (True, False):
        seetune.eval(run, eval_dataset=rows, base=base, task="classes")
        assert (run / "report.html").read_text().count(warning) == 1


def test_the_shuffled_control_is_what_the_model_says_to_the_other_pictures(sees_colours, tmp_path):
    """Of two pictures, each takes the place of the other. Their sizes differ, and so do the questions."""
    rows = swatches(tmp_path, "rb", question="<image>Colour{}?")
    Image.open(rows[0]["images"][0]).resize((112, 84)).save(rows[0]["images"][0])
    said = []
    result = seetune.eval(
        sees_colours,
        eval_dataset=rows,
        base=False,
        output_dir=str(tmp_path / "scores"),
        custom_metric=lambda answer, label: said.append((answer, label)) or 0,
    )
    assert said == [("r", "r"), ("b", "b"), ("g", "r"), ("g", "b"), ("b", "r"), ("r", "b")]
    assert (result.task, result.learned) == ("classes", None)


def test_copies_count_as_one_picture_or_one_question(sees_colours, tmp_path):
    copies = [
        chat(f"<image>Colour{n}?", name, images=[str(shutil.copy(row["images"][0], tmp_path / f"{name}{n}.png"))])
        for name, row in zip("rgb", swatches(tmp_path, "rgb"), strict=True)
        for n in range(4)
    ]
    for name, rows in (("pictures", copies), ("text", [chat("Sky?", "b"), chat("Blood?", "r")] * 6)):
        result = seetune.eval(sees_colours, eval_dataset=rows, base=False, output_dir=str(tmp_path / name))
        assert (len(result.answers), result.learned) == (12, None)
        assert "fewer than 6 different" in seetune.compare(tmp_path / name, tmp_path / name).warnings[-1]


def test_videos_of_other_lengths_are_shuffled_too(job, tmp_path):
    clips = [
        str(toys.clip(tmp_path / f"{frames}.mp4", frames, size=size))
        for frames, size in ((12, (84, 56)), (40, (56, 56)))
    ]
    frames = [str(toys.noise(tmp_path / f"{number}.png", 56, 84)) for number in range(3)]
    rows = [chat(f"<video>Q{number}", "A", videos=[video]) for number, video in enumerate([*clips, frames])]
    model = job(rows=rows)["model_name_or_path"]
    result = seetune.eval(model_name_or_path=model, eval_dataset=rows, max_new_tokens=1, use_cpu=True)
    assert (len(result.answers), set(result.controls)) == (3, {"constant", "shuffled"})


def test_one_box_for_every_picture_is_called_out(job, tmp_path):
    """The pictures do not show where the box is, so the model can learn only the form of the answer."""
    rows = swatches(tmp_path, "r" * 16, question="<image>Where?")
    for number, row in enumerate(rows):
        row["messages"][1]["content"] = "<ref-object><bbox>"
        row["objects"] = {"ref": ["c"], "bbox": [[1, 1, 9, 9] if number % 4 else [30, 30, 50, 50]]}
    settings = job(rows=rows[:8], **LEARNS | {"max_new_tokens": 20}, max_steps=50, metric_for_best_model="map50")
    settings["eval_dataset"] = str(toys.write_rows(tmp_path / "test.jsonl", rows[8:]))
    said = command("train", *flags(settings)).stderr
    assert "one and the same answer to all 8 rows" in said
    assert "no better than one constant answer: its box F1 is 0.750, against 0.750." in said
    assert "no better than with shuffled pictures: its box F1 is 0.750, against 0.750." in said
    result = seetune.eval(settings["output_dir"], base=False)
    assert (result.task, result.learned, len(result.warnings), result.distinct_answers) == ("boxes", False, 3, 1)
    assert not {"bleu-4", "exact_match"} & result.tuned.keys()
    worst = result.answers[0]
    assert (worst.label_boxes, worst.boxes[0]["bbox"]) == ([{"label": "c", "bbox": [30, 30, 50, 50]}], [1, 1, 9, 9])


@pytest.mark.parametrize(("other_text", "wanted"), [("c [1, 1, 9, 9]", 9), ("c [2, 2, 18, 18]", 36)])
def test_a_shuffled_box_follows_the_pictures_size_unless_the_answer_is_the_same(other_text, wanted):
    def answer(text, side):
        boxes = [{"label": "c", "bbox": json.loads(text[2:])}]
        return Answer("", "", 1, "Where?", "c", text, {}, boxes=boxes, picture_size=[side, side])

    assert said_to(answer("c [1, 1, 9, 9]", 112), answer(other_text, 56)).boxes[0]["bbox"][2:] == [wanted, wanted]


@pytest.mark.parametrize(
    ("labels", "questions", "keys", "wanted"),
    [
        (["cat", "dog", "Cat"] * 2, 1, {}, "classes"),
        (["cat", "dog", "Cat"] * 2, 1, {"task": "Text"}, "text"),
        (["yes", "no"] * 4, 8, {}, "text"),
        (["yes", "no"] * 4, 8, {"task": "classes"}, "classes"),
        ([f"No. {number}" for number in range(8)], 1, {}, "text"),
        ([json.dumps({"total": number % 2}) for number in range(8)], 1, {}, "json"),
        (["cat [1, 2, 30, 40]", "There is no cat.", "none"], 1, {"box_frame": "pixels"}, "boxes"),
        (['[{"bbox_2d": [1, 2, 30, 40], "label": "cat"}]', "[]"], 1, {"box_frame": "pixels"}, "boxes"),
        (['{"cats": [{"bbox_2d": [1, 2, 30, 40]}]}', '{"cats": []}'], 1, {"box_frame": "pixels"}, "boxes"),
        (['{"No": 1, "logo": [1, 2, 30, 40]}', '{"No": 2}', '{"No": 3}'], 1, {"box_frame": "pixels"}, "json"),
        (["mass [1, 2, 30, 40]", "No effusion. " + "The heart is normal. " * 5], 2, {"box_frame": "pixels"}, "text"),
        (["cat [1, 2, 30, 40]", "A cat sleeps.", "Blue."], 3, {"box_frame": "pixels"}, "text"),
    ],
)
def test_the_task_is_told_from_the_rows(checkpoint, tmp_path, labels, questions, keys, wanted):
    picture = str(toys.noise(tmp_path / "a.png", 56, 56))
    rows = [chat(f"<image>Q{number % questions}", label, images=[picture]) for number, label in enumerate(labels)]
    model = {"model_name_or_path": str(checkpoint("qwen2_5_vl")), "use_cpu": True, "max_new_tokens": 1}
    result = seetune.eval(model, eval_dataset=rows, loss=False, **keys)
    assert (result.task, list(result.controls)) == (wanted, ["constant"])


def length(answer, label):
    return {"answer": len(answer), "label": len(label)}


def variety(answers, labels):
    return len(set(answers)) / len(set(labels))


def test_own_metrics_may_be_several_functions_and_may_score_the_whole_set(sees_colours, tmp_path):
    (tmp_path / "a,b.py").write_text("def macro_f1(answer, label):\n    return 0.25\n")
    own = [length, variety, f"{tmp_path}/a,b.py:macro_f1"]
    result = seetune.eval(sees_colours, base=False, output_dir=str(tmp_path / "scores"), custom_metric=own)
    names = ("length_answer", "length_label", "variety", "macro_f1")
    assert [result.tuned[name] for name in names] == [1, 1, 1, 0.25]
    assert (result.controls["constant"]["variety"], result.intervals["variety"]) == (pytest.approx(1 / 3), (1, 1))
    with pytest.raises(ConfigError, match="with a new name"):
        seetune.eval(sees_colours, custom_metric=[length, f"{__file__}:length"])


def test_a_control_goes_without_an_own_score_that_it_cannot_have(sees_colours, tmp_path):
    def correlation(answers, labels):
        return statistics.correlation(list(map(ord, answers)), list(map(ord, labels)))

    result = seetune.eval(sees_colours, base=False, output_dir=str(tmp_path), custom_metric=correlation)
    assert (result.tuned["correlation"], result.learned) == (pytest.approx(1), True)
    assert [name for name, scores in result.controls.items() if "correlation" in scores] == ["shuffled"]


def test_any_own_score_picks_the_best_checkpoint(job):
    settings = job(val_size=2, max_steps=1, max_new_tokens=1, custom_metric={"size": length})
    assert seetune.train(settings, metric_for_best_model="size_answer").metrics["eval_size_label"] > 0
    with pytest.raises(ConfigError, match=r"no 'eval_size_other'.*eval_size_answer"):
        seetune.train(settings, metric_for_best_model="size_other", overwrite_output_dir=True)
    for metric, lacking in (("field_f1", "JSON"), ("map", "a box")):
        assert lacking in seetune.check(settings, metric_for_best_model=metric).refusal


@pytest.mark.full
def test_two_ranks_give_the_same_controls_and_get_a_function_from_python(sees_colours, tmp_path, monkeypatch):
    rows, offset = swatches(tmp_path, "rgbrg", question="<image>Colour{}?"), 2
    keys = {"eval_dataset": rows, "custom_metric": lambda answer, label: offset + (answer == label), "loss": False}
    alone = seetune.eval(sees_colours, output_dir=str(tmp_path / "one"), **keys)
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    together = seetune.eval(sees_colours, output_dir=str(tmp_path / "two"), **keys)
    assert alone.tuned["custom"] >= offset
    assert replace(together, answers=[], base_answers=[]) == replace(alone, answers=[], base_answers=[])
