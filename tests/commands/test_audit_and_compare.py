"""`audit` and `compare`, on toy models that have learned to name a picture's colour."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
import toys
from harness import ALL_FULL, command, json_of, processor_of
from PIL import Image
from scipy.stats import bootstrap
from toys import chat

import seetune

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
WRONG = {5: "red", 22: "blue"}
"""The wrong label of each of those training rows."""


def coloured(folder, numbers, wrong=None):
    rows = []
    for number in numbers:
        name, colour = list(COLOURS.items())[(number - 1) % 3]
        pixels = np.random.default_rng(number).integers(-25, 25, (28, 28, 3)) + colour
        Image.fromarray(pixels.astype(np.uint8)).save(path := folder / f"{number}.png")
        rows.append({"image": str(path), "question": "Colour?", "answer": (wrong or {}).get(number, name)})
    return rows


@pytest.fixture(scope="module")
def recipe(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    return ALL_FULL | {
        "model_name_or_path": str(checkpoint("qwen2_vl")),
        "dataset": str(toys.write_rows(folder / "train.jsonl", coloured(folder, range(1, 37), WRONG))),
        "eval_dataset": str(toys.write_rows(folder / "val.jsonl", coloured(folder, range(37, 49), {40: "green"}))),
        "output_dir": str(folder / "good"),
        "per_device_train_batch_size": 12,
        "learning_rate": 1e-2,
        "max_steps": 24,
        "max_new_tokens": 8,
        "save_steps": 2,
        "use_cpu": True,
        "plot_loss": False,
    }


@pytest.fixture(scope="module")
def trained(recipe):
    run = seetune.train(recipe).output_dir
    for folder in (run, run / "checkpoint-2"):
        seetune.eval(folder, base=False)
    return run


@pytest.fixture
def good(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "good"))


@pytest.fixture
def early(good):
    return good / "checkpoint-2"


def places(suspects):
    return sorted((Path(one.file).name, one.row, one.trained_on) for one in suspects)


def test_the_wrong_labels_come_first_and_the_evaluation_stays(good):
    evaluation = (good / "evaluation.json").read_bytes()
    result = seetune.audit(good)
    first = result.suspects[:3]
    assert places(first) == [("train.jsonl", 5, True), ("train.jsonl", 22, True), ("val.jsonl", 4, False)]
    assert (len(result.suspects), result.conflicts, result.warnings) == (48, [], [])
    (held_out,) = (one for one in first if not one.trained_on)
    assert (Path(*held_out.media).name, held_out.label, held_out.predict) == ("40.png", "green", "red")
    assert held_out.reason == 'The model answers "red", where the label is "green". It is sure of the difference.'
    assert (good / "evaluation.json").read_bytes() == evaluation
    assert [one["score"] for one in json_of(good, "audit.json")["suspects"]] == [one.score for one in result.suspects]


@pytest.mark.parametrize("beams", [1, 2], ids=["on the engine", "by the stock generate"])
def test_loss_and_margin_are_those_of_the_stock_model(good, tmp_path, beams):
    pictures = [row["image"] for row in coloured(tmp_path, (1, 2, 3))]
    rows = [
        chat("<image>Colour?", label, images=[file]) for file, label in zip(pictures, ("red", "grey", "b"), strict=True)
    ]
    suspects = seetune.audit(good, dataset=rows, num_beams=beams).suspects
    model = reference.load(good)
    for row, suspect in zip(rows, sorted(suspects, key=lambda one: one.row), strict=True):
        inputs, labels = reference.encode(processor_of(good), row)
        with torch.no_grad():
            learned = labels[0, 1:] >= 0
            chances = model(**inputs).logits[0, :-1][learned].softmax(1)
        own = chances.gather(1, labels[0, 1:][learned][:, None])[:, 0]
        assert suspect.loss == pytest.approx(-own.log().mean().item(), abs=1e-4)
        assert suspect.margin == pytest.approx((chances.amax(1) - own).max().item(), abs=1e-4)


def test_only_answers_that_really_differ_are_a_conflict(good, tmp_path):
    a, b, c, d, e = (row["image"] for row in coloured(tmp_path, range(1, 6)))
    copy = str(shutil.copy(a, tmp_path / "copy.png"))
    asked = [
        *((a, "Colour?", "red"), (copy, "colour ?", "blue"), (a, "Shape?", "square")),
        *((b, "Colour?", "Dark  green"), (b, "Colour?", "darkgreen")),
        *((c, "Colour?", ["blue", "navy"]), (c, "Colour?", "Navy")),
        *((d, "Facts?", '{"a": 1, "b": 2}'), (d, "Facts?", '{"b":2,"a":1}')),
        *((e, "Sizes?", "1 23"), (e, "Sizes?", "12 3")),
    ]
    rows = [{"image": image, "question": question, "answer": answer} for image, question, answer in asked]
    printed = command("audit", good, f"eval_dataset={toys.write_rows(tmp_path / 'asked.jsonl', rows)}", "--top", 1)
    assert "2 questions with different answers" in printed.stdout
    assert "asked.jsonl row 2 (held out): blue" in printed.stdout
    stored = json_of(good, "audit.json")
    groups = [[stored["suspects"][place] for place in group] for group in stored["conflicts"]]
    assert sorted(sorted(one["row"] for one in group) for group in groups) == [[1, 2], [10, 11]]
    assert groups[0][0]["reason"].endswith("Another row asks the same and has another answer.")


def test_named_rows_replace_the_runs_and_a_poor_judge_is_called_one(early, recipe):
    result = json.loads(command("audit", early, f"dataset={recipe['eval_dataset']}", "--json").stdout)
    assert sorted(one["row"] for one in result["suspects"]) == list(range(1, 13))
    assert "Audit with a model that has learned the task" in result["warnings"][0]


@pytest.mark.full
def test_two_ranks_give_the_ranking_of_one(good, tmp_path):
    alone = seetune.audit(good)
    two = os.environ | {"NPROC_PER_NODE": "2"}
    result = command("audit", good, f"output_dir={tmp_path / 'two'}", "use_cpu=true", "--json", env=two)
    scores = {(one["file"], one["row"]): one["score"] for one in json.loads(result.stdout)["suspects"]}
    assert scores == pytest.approx({(one.file, one.row): one.score for one in alone.suspects}, abs=1e-4)


@pytest.mark.full
def test_an_export_holds_no_rows_and_is_compared_by_the_folder_beside_it(good, recipe, tmp_path):
    export = seetune.export(good, tmp_path / "export").folder
    before = sorted(export.iterdir())
    result = seetune.audit(export, eval_dataset=recipe["eval_dataset"])
    assert (result.file, result.suspects[0].trained_on) == (tmp_path / "export-evaluation/audit.json", None)
    follow(seetune.compare(good, export).commands)
    compared = seetune.compare(good, export)
    assert (compared.rows, compared.trained_on, compared.disagreements) == (12, [0, None], [])
    assert compared.settings == {}
    assert sorted(export.iterdir()) == before
    shutil.rmtree(export)
    seetune.export(good / "checkpoint-2", export)
    assert seetune.compare(good, export).scores == {}


def test_the_chosen_answer_of_a_pair_is_audited(good, tmp_path):
    rows = coloured(tmp_path, (1, 2, 3), {2: "blue"})
    pairs = [
        {"images": [row["image"]], "question": "Colour?", "chosen": row["answer"], "rejected": "grey"} for row in rows
    ]
    first, second, _ = seetune.audit(good, dataset=pairs, stage="dpo").suspects
    assert (first.row, first.label, first.predict, second.disagreement) == (2, "blue", "green", 0)
    assert second.margin == 0


@pytest.mark.full
def test_a_wrong_field_is_named(recipe, tmp_path):
    rows = coloured(tmp_path, range(1, 37), WRONG)
    rows = [row | {"answer": {"kind": "plain", "colour": row["answer"]}} for row in rows]
    changes = {"max_steps": 70, "max_new_tokens": 50, "save_strategy": "no", "eval_dataset": None}
    run = seetune.train(recipe | changes, dataset=rows, output_dir=tmp_path / "run").output_dir
    reasons = {one.row: one.reason for one in seetune.audit(run).suspects[:2]}
    assert reasons.keys() == WRONG.keys()
    assert reasons[5].startswith('The model reads colour as "green", not "red".')


def test_audit_leaves_a_file_that_it_did_not_write(good):
    (good / "audit.json").write_text("mine")
    with pytest.raises(seetune.ConfigError, match=r"holds audit\.json, which seetune did not write"):
        seetune.audit(good)


def follow(commands):
    assert commands
    for line in commands:
        program, *arguments = shlex.split(line)
        result = command(*arguments, cwd="/")
        assert (program, result.returncode) == ("seetune", 0), result.stderr


def test_the_paired_difference_is_that_of_scipys_bootstrap(good, early):
    result = seetune.compare(early, good, early)
    right = [
        np.array([row["tuned"]["scores"]["class_accuracy"] for row in sorted(rows, key=lambda row: row["content"])])
        for rows in (json_of(folder, "evaluation.json")["rows"] for folder in (early, good))
    ]
    first, second, same = result.scores["class_accuracy"]
    assert (first.value, second.value) == pytest.approx((right[0].mean(), 11 / 12))
    wanted = bootstrap([right[1] - right[0]], np.mean, method="percentile", rng=0).confidence_interval
    assert second.difference_interval == pytest.approx(tuple(wanted), abs=1.01 / 12)
    assert (second.verdict, same.verdict, same.difference_interval) == ("better", "not told apart", (0, 0))
    assert result.verdicts[0].startswith(f"{good} is better than {early}. Accuracy is 91.7%")
    assert result.verdicts[1].startswith("These rows do not tell")
    assert seetune.compare(good, early).scores["class_accuracy"][1].verdict == "worse"
    assert (result.rows, result.trained_on, result.settings) == (12, [0, 0, 0], {"step": [2, 24, 2]})
    assert len(result.disagreements) == 5
    assert all(ours.predict == ours.label != theirs.predict for theirs, ours, _ in result.disagreements)


def test_rows_are_matched_by_content_and_trained_ones_are_named(good, early, recipe, tmp_path):
    (tmp_path / "copies").mkdir()
    rows = coloured(tmp_path / "copies", (99, 4, 3, 3, 2, 1))
    seetune.eval(good, eval_dataset=toys.write_rows(tmp_path / "some.jsonl", rows), base=False)
    seetune.eval(early, eval_dataset=recipe["dataset"], base=False)
    usual = seetune.compare(good, early)
    assert (usual.data, usual.notes) == (
        "val.jsonl",
        ["The runs also have rows of 'some.jsonl' in common. --data chooses them."],
    )
    result = seetune.compare(good, early, data="some.jsonl")
    assert (result.rows, result.trained_on) == (4, [4, 4])
    assert f"Only 4 of the 6 rows of {good} are in every run's evaluation." in result.notes
    assert (usual.commands, result.commands) == (
        [],
        [f"seetune eval {early} eval_dataset={tmp_path}/some.jsonl --no-base"],
    )
    assert f"{good} was trained on 4 of these rows, so its scores are too good." in result.warnings
    assert result.scores["class_accuracy"][1].verdict == "not told apart"  # four rows are too few
    with pytest.raises(seetune.ConfigError, match=r"It has them on 'some\.jsonl', 'val\.jsonl'"):
        seetune.compare(good, early, data="other")


def test_the_commands_that_compare_gives_lead_to_scores(good, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.write_rows(Path("my rows.jsonl"), coloured(tmp_path, range(100, 112)))
    changes = {"dataset": "my rows.jsonl", "eval_dataset": None, "val_size": 7, "max_steps": 1, "seed": 3}
    other = seetune.train(
        recipe | changes, output_dir=tmp_path / "other", logging_steps=7, hf_hub_token="hf_secret"
    ).output_dir
    result = seetune.compare(other, good)
    assert result.settings.keys() == {*changes, "step"}
    assert result.notes == [f"The training rows of {good} differ from those of {other}: 36 new, 5 left out."]
    assert (result.scores, len(result.commands)) == ({}, 1)
    (good / "evaluation.json").unlink()
    follow(seetune.compare(other, good).commands)
    assert seetune.compare(other, good).rows == 7

    shutil.copy(good / "checkpoint-4/model.safetensors", good)
    assert seetune.compare(other, good).warnings == [
        f"No scores can be compared, since there is no current evaluation of {good}."
    ]


def test_all_runs_are_evaluated_again_once_the_file_has_changed(good, early, tmp_path):
    for run, numbers in ((good, (1, 2)), (early, (2, 3))):
        seetune.eval(run, eval_dataset=toys.write_rows(tmp_path / "a.jsonl", coloured(tmp_path, numbers)), base=False)
    assert [shlex.split(line)[2] for line in seetune.compare(good, early, data="a.jsonl").commands] == [
        str(good),
        str(early),
    ]


def test_runs_that_held_out_other_rows_get_no_command_that_cannot_help(recipe, tmp_path):
    rows, runs = coloured(tmp_path, range(1, 17)), []
    for kept, seed in ((rows, 1), (rows[1:], 1), (rows[1:], 2)):
        keys = {"dataset": str(toys.write_rows(tmp_path / "rows.jsonl", kept)), "eval_dataset": None, "val_size": 8}
        keys |= {"seed": seed, "max_steps": 1, "max_new_tokens": 1, "output_dir": tmp_path / f"run{len(runs)}"}
        runs.append(seetune.train(recipe | keys).output_dir)
    seetune.eval(runs[0], base=False)
    assert seetune.compare(*runs).commands == [f"seetune eval {run} --no-base" for run in runs[1:]]
    for run in runs[1:]:
        seetune.eval(run, base=False)
    held_out = [{row["content"] for row in json_of(run, "evaluation.json")["rows"]} for run in runs]
    for other in (1, 2):
        result = seetune.compare(runs[0], runs[other])
        assert 0 < result.rows == len(held_out[0] & held_out[other]) < len(held_out[0])
        assert (result.commands, result.trained_on) == ([], [0, 0])
        assert "a separate eval_dataset" in result.notes[-1]


@pytest.mark.parametrize("with_pictures", [True, False])
def test_the_same_rows_get_the_metrics_and_intervals_of_eval(good, tmp_path, with_pictures):
    rows = coloured(tmp_path, range(50, 65), {50: "r", 52: "re", 53: "bl", 57: "gree", 61: "a red one"})
    if not with_pictures:
        rows = [{"question": f"Colour {number}?", "answer": row["answer"]} for number, row in enumerate(rows)]
    alone = seetune.eval(good, eval_dataset=toys.write_rows(tmp_path / "a.jsonl", rows), base=False, task="text")
    scores = seetune.compare(good, good, data="a.jsonl").scores
    assert scores.keys() == alone.intervals.keys()
    assert any(low < high for low, high in alone.intervals.values())
    for name, (score, _) in scores.items():
        assert (score.value, *score.interval) == pytest.approx((alone.tuned[name], *alone.intervals[name]))


def test_runs_of_earlier_formats_are_compared_by_their_settings():
    stored = Path(__file__).parents[1]
    result = seetune.compare(
        stored / "format2/finished", stored / "format1/finished", stored / "format1/run/checkpoint-2"
    )
    assert result.settings["stage"] == ["dpo", "dpo", "sft"]
    assert (result.scores, len(result.commands)) == ({}, 3)


def test_compare_prints_its_verdict_without_torch(good, early):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import seetune.__main__"
    result = subprocess.run([sys.executable, "-c", script, "compare", early, good], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "False", result.stderr
    assert f"{good} is better than {early}." in result.stdout
    assert json.loads(command("compare", early, good, "--json").stdout)["scores"]["macro_f1"][1]["verdict"] == "better"


def test_compare_names_what_is_no_run(good, tmp_path):
    for arguments, message in (
        ((good,), "two runs or more"),
        ((good, tmp_path), "holds no trained model|has not finished"),
        ((good, "learning_rate=1"), "does not exist"),
    ):
        with pytest.raises(seetune.ConfigError, match=message):
            seetune.compare(*arguments)


@pytest.mark.full
def test_a_missing_box_ranks_above_boxes_that_cannot_be_known_exactly(recipe, tmp_path):
    """Red pictures have a box whose last digits are drawn, and the others have none."""
    random, rows = np.random.default_rng(0), coloured(tmp_path, range(1, 97))
    for number, row in enumerate(rows, start=1):
        box = [*random.integers(2, 6, 2).tolist(), *random.integers(22, 26, 2).tolist()]
        has_box = row["answer"] == "red" and number != 4
        row |= {"question": "Where?", "answer": "<bbox>" if has_box else "none"}
        row |= {"objects": {"bbox": [box]}} if has_box else {}
    changes = {"max_steps": 80, "max_new_tokens": 40, "save_strategy": "no", "eval_dataset": None}
    run = seetune.train(recipe | changes, dataset=rows, output_dir=tmp_path / "run", augment="color").output_dir
    first, second, *_ = seetune.audit(run).suspects
    assert (first.row, first.label_boxes, len(first.boxes)) == (4, [], 1)
    assert first.reason == "The model finds 1 box, where the label has no box. It is sure of the difference."
    assert second.reason.startswith("The model's boxes overlap the label's by")
    assert first.score > 2 * second.score
