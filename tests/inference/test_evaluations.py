"""An evaluation belongs to its weights and its rows, and rows that were trained on are never called held out."""

import json
from pathlib import Path

import pytest
import toys
from harness import command, json_of
from toys import chat

import seetune

ROWS = [chat(f"Question {number}", f"Answer {number}") for number in range(30)]


@pytest.fixture
def settings(job):
    return job(rows=ROWS[:20], num_train_epochs=1, learning_rate=1e-2, max_new_tokens=1)


def labels(result):
    return sorted(answer.label for answer in result.answers)


def test_the_rows_that_were_held_out_are_scored_after_the_file_has_changed(settings):
    trained = seetune.train(settings, val_size=5)
    first = seetune.eval(trained.output_dir, base=False)
    toys.write_rows(Path(settings["dataset"]), ROWS[::-1])
    again = seetune.eval(trained.output_dir, base=False)
    assert (labels(again), again.trained_on) == (labels(first), 0)
    assert again.tuned["loss"] == pytest.approx(trained.metrics["eval_loss"], rel=1e-5)
    assert "On 5 held-out rows" in (trained.output_dir / "report.html").read_text()

    toys.write_rows(
        Path(settings["dataset"]), [row for row in ROWS if row["messages"][1]["content"] != labels(first)[0]]
    )
    assert labels(seetune.eval(trained.output_dir, base=False)) == labels(first)[1:]


@pytest.mark.full
def test_trained_rows_are_named_in_console_report_and_card(settings, tmp_path):
    run = seetune.train(settings).output_dir
    mixed, fresh = (
        toys.write_rows(tmp_path / "mixed.jsonl", ROWS[17:22]),
        toys.write_rows(tmp_path / "new.jsonl", ROWS[25:]),
    )
    headings = "5 rows, 3 of which the model was trained on", "5 held-out rows"
    for file, heading in zip((mixed, fresh), headings, strict=True):
        assert f"On {heading}" in command("eval", run, f"eval_dataset={file}", "--no-base").stdout
    other_prompt = seetune.eval(run, eval_dataset=settings["dataset"], base=False, default_system="Other.")
    assert other_prompt.trained_on == 20
    page, card = (
        (run / "report.html").read_text(),
        (seetune.export(run, tmp_path / "out").folder / "README.md").read_text(),
    )
    for text in (page, card):
        assert f"{headings[0]} (mixed.jsonl)" in text
        assert f"{headings[1]} (new.jsonl)" in text
    assert ("20 rows" in page, "20 rows" in card) == (True, False)  # the export has not that system prompt


def test_rows_of_an_earlier_stage_count_as_trained(settings, tmp_path):
    first = seetune.train(settings, finetuning_type="full", output_dir=tmp_path / "first").output_dir
    later = toys.write_rows(tmp_path / "later.jsonl", ROWS[25:])
    second = seetune.train(settings, model_name_or_path=first, dataset=later).output_dir
    assert seetune.eval(second, eval_dataset=settings["dataset"], base=False).trained_on == 20


def test_a_stage_that_has_left_no_rows_may_have_been_trained_on_any(settings, tmp_path):
    first = seetune.train(settings, finetuning_type="full", output_dir=tmp_path / "first").output_dir
    (first / "seetune_rows.npz").unlink()  # as in an export
    later = toys.write_rows(tmp_path / "later.jsonl", ROWS[25:])
    second = seetune.train(settings, model_name_or_path=first, dataset=later).output_dir
    assert seetune.eval(second, eval_dataset=settings["dataset"], base=False).trained_on is None
    assert "On 20 rows (rows.jsonl)" in (second / "report.html").read_text()


def test_nothing_is_called_held_out_for_another_tools_model(settings):
    result = command(
        "eval", *(f"{key}={settings[key]}" for key in ("model_name_or_path", "dataset", "max_new_tokens")), "--json"
    )
    assert json.loads(result.stdout)["trained_on"] is None


@pytest.mark.full
def test_one_evaluation_is_kept_for_each_data_set(settings, tmp_path):
    run = seetune.train(settings, val_size=2).output_dir
    test = toys.write_rows(tmp_path / "test.jsonl", ROWS[25:])
    for options in ({}, {"eval_dataset": test, "rows": 4}, {"eval_dataset": test}, {"eval_dataset": test}):
        seetune.eval(run, base=False, **options)
    for trial in ({"eval_dataset": test, "rows": 3}, {"default_system": "A trial."}):
        seetune.eval(run, base=False, **trial)
    stored = json_of(run, "evaluation.json")
    assert [(one["data"], len(one["rows"])) for one in (stored, *stored["earlier"])] == [
        *(("val_size of rows.jsonl", 2), ("test.jsonl", 3), ("test.jsonl", 5), ("val_size of rows.jsonl", 2))
    ]


def test_a_training_row_whose_picture_was_saved_anew_is_not_held_out(job, tmp_path):
    picture = toys.noise(tmp_path / "a.jpg", 60, 60)
    settings = job(rows=[chat("<image>Q", "A", images=[str(picture)])], max_steps=1, max_new_tokens=1)
    run = seetune.train(settings).output_dir
    toys.Image.open(picture).save(picture, quality=20)
    assert seetune.eval(run, eval_dataset=settings["dataset"], base=False).trained_on is None


@pytest.mark.full
def test_a_folder_of_its_own_keeps_only_the_evaluations_of_one_model(settings, tmp_path):
    test = toys.write_rows(tmp_path / "test.jsonl", ROWS[25:])
    run = seetune.train(settings, val_size=2).output_dir
    seetune.eval(run, base=False, output_dir=tmp_path / "scores")
    seetune.train(settings, val_size=2, seed=1, overwrite_output_dir=True)
    seetune.eval(run, base=False, output_dir=tmp_path / "scores", eval_dataset=test)
    assert json_of(tmp_path, "scores/evaluation.json")["earlier"] == []


@pytest.mark.full
def test_answers_go_when_a_rollback_changes_the_weights(settings):
    settings |= {"val_size": 2, "save_strategy": "steps", "save_steps": 1}
    run = seetune.train(settings).output_dir
    seetune.eval(run, base=False)
    seetune.train(settings)
    assert "<article>" in (run / "report.html").read_text()
    seetune.train(settings, resume_from_checkpoint=run / "checkpoint-1", learning_rate=1e-3, force_resume=True)
    assert "<article>" not in (run / "report.html").read_text()


def test_the_users_own_metric_picks_the_best_whatever_it_is_called(settings, tmp_path):
    (tmp_path / "own.py").write_text(
        "calls = []\ndef accuracy(answer, label):\n    calls.append(1)\n    return 7 - len(calls)\n"
    )
    watching = {"val_size": 1, "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "accuracy"}
    state = json_of(
        seetune.train(settings | watching, custom_metric=f"{tmp_path}/own.py:accuracy").output_dir, "trainer_state.json"
    )
    assert (state["best_metric"], state["best_global_step"]) == (6, 1)


def test_accepted_answers_reach_every_metric_and_the_stored_predictions(job, tmp_path):
    (tmp_path / "own.py").write_text("def length(answer, label):\n    return len(label)\n")
    tests = tmp_path / "test.jsonl"
    settings = job(eval_dataset=tests, do_train=False, do_predict=True)
    settings |= {"custom_metric": f"{tmp_path}/own.py:length", "max_new_tokens": 3}

    def predict(answer, **changes):
        toys.write_rows(tests, [{"question": "Total?", "answer": answer}])
        seetune.train(settings | changes)
        return json_of(settings["output_dir"], "generated_predictions.jsonl")

    alone = predict("31.00")
    assert (alone["scores"]["exact_match"], alone["accepted"]) == (0, [])
    right = ["31.00", alone["predict"], "thirty-one ringgit"]
    several = predict(right)
    assert [several["label"], *several["accepted"]] == right
    assert [several["scores"][name] for name in ("exact_match", "cer", "length")] == [1, 0, 18]
    smallest = predict(right, metric_for_best_model="length", greater_is_better=False)
    assert smallest["scores"]["length"] == len(alone["predict"])


def results_in_card(run, folder):
    return (seetune.export(run, folder).folder / "README.md").read_text().split("## Results on ")[1:]


def test_shorter_answers_are_a_trial_and_longer_ones_the_evaluation(settings, tmp_path):
    run = seetune.train(settings, val_size=2, max_new_tokens=8).output_dir

    def limits_after(limit, **options):
        seetune.eval(run, max_new_tokens=limit, **options)
        stored = json_of(run, "evaluation.json")
        return [(one["max_new_tokens"], one["changed"]) for one in (stored, *stored["earlier"])]

    assert limits_after(2) == [(2, [])]
    assert limits_after(3, base=False) == [(3, [])]
    assert limits_after(1, base=False, loss=False) == [(1, ["max_new_tokens"]), (3, [])]
    (results,) = results_in_card(run, tmp_path / "out")
    assert "with answers cut off at 3 tokens\n" in results
    assert "|  | Tuned | Constant answer |\n" in results  # the base's answers were cut off at another limit


def test_scores_that_an_evaluation_skips_are_kept_while_they_hold(settings, tmp_path):
    (tmp_path / "own.py").write_text("def length(answer, label):\n    return len(label)\n")
    run = seetune.train(settings, val_size=3).output_dir
    seetune.eval(run, custom_metric=f"{tmp_path}/own.py:length")
    whole = json_of(run, "evaluation.json")
    for scores in (*whole["metrics"].values(), *(row["base"]["scores"] for row in whole["rows"])):
        del scores["length"]
    for _ in range(2):
        quick = seetune.eval(run, base=False, loss=False)
        assert (quick.base, quick.base_answers, "loss" in quick.tuned) == ({}, [], False)
    stored = json_of(run, "evaluation.json")
    assert (stored["metrics"], stored["earlier"]) == (whole["metrics"], [])
    now, then = ({row["tuned"]["row"]: row["base"] for row in one["rows"]} for one in (stored, whole))
    assert now == then
    (results,) = results_in_card(run, tmp_path / "out")
    assert "|  | Base | Tuned |" in results
    assert all(cell.strip() for line in results.splitlines() for cell in line.split("|")[2:4])  # of base and tuned

    seetune.eval(run, base=False, train_on_prompt=True)
    assert list(json_of(run, "evaluation.json")["metrics"]) == ["tuned"]


def test_the_pictures_of_a_label_folder_are_each_sampled_with_their_own_numbers(checkpoint, tmp_path):
    """Each is the first row of its file. At this temperature, only the random numbers decide an answer."""
    for number in range(6):
        toys.noise(tmp_path / f"{number}.png", 56 + number, 56)
        (tmp_path / f"{number}.txt").write_text("Some noise.")
    model = {"model_name_or_path": str(checkpoint("qwen2_5_vl")), "use_cpu": True, "max_new_tokens": 6}
    result = seetune.eval(model, eval_dataset=str(tmp_path), loss=False, temperature=1e6, top_p=1, top_k=0)
    assert result.distinct_answers == 6
