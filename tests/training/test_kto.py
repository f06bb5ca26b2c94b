"""`stage: kto`: the loss against TRL's values and a textbook one, the mismatched answers, and the marks in files."""

import json
import re
import shutil
from pathlib import Path

import faults
import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from feedback import textbook, with_marks
from harness import (
    ALL_FULL,
    assert_identical,
    assert_matches_reference,
    command,
    flags,
    learned,
    log_of,
    modes,
    problems_of,
)
from measuring import measured_peak
from ranks import ENGINES, train_on
from toys import FAMILIES, chat
from watching import watching

import seetune
from seetune.cli.printing import print_check
from seetune.config.stages.kto import KtoSettings
from seetune.training.stages.kto import Kto, baseline_of

LORA = modes("frozen", "full", "lora")
WEIGHTED = {"pref_beta": 0.3, "pref_ftx": 0.5, "kto_chosen_weight": 1.5, "kto_rejected_weight": 0.4}


@pytest.fixture
def marked(mixed_rows):
    return with_marks(mixed_rows)


def assert_is_the_textbook(settings, rows, frozen=None, **options):
    loss_of = textbook(settings, rows, frozen)
    assert_matches_reference(settings, rows, loss_of=loss_of, **options)
    lines = [line for line in log_of(settings["output_dir"]) if "loss" in line]
    for line, wanted in zip(lines, loss_of.measures, strict=True):
        if len(wanted) == 3:
            wanted["rewards/margins"] = wanted["rewards/chosen"] - wanted["rewards/rejected"]
        logged = {name: value for name, value in line.items() if name == "kl" or name.startswith("rewards/")}
        assert logged == pytest.approx(wanted, rel=1e-3, abs=1e-4)
    return lines


def test_the_loss_and_its_gradient_are_those_of_trl(reference_folder):
    expected = json.loads((reference_folder.parent / "sketches/expected.json").read_text())
    cases = [case for case in expected["cases"] if case["function"] == "kto_loss"]
    assert len(cases) == 4
    keys = {"beta": "pref_beta", "desirable_weight": "kto_chosen_weight", "undesirable_weight": "kto_rejected_weight"}
    for case in cases:
        given = {name: torch.tensor(expected["inputs"][source]) for name, source in case["inputs"].items()}
        stage = Kto(KtoSettings(**{keys[name]: value for name, value in case["options"].items()}), "token")
        sums = given["log_probs"].requires_grad_()
        baseline = torch.tensor(baseline_of((given["mismatched"] - given["mismatched_reference"]).numpy()))
        loss, _ = stage.row_losses(sums, torch.ones_like(sums), given["reference"], baseline, given["label"] > 0)
        (loss / len(sums)).backward()
        assert loss.item() / len(sums) == pytest.approx(case["value"], abs=1e-6)
        assert sums.grad.tolist() == pytest.approx(case["gradient"], abs=1e-7)


@pytest.mark.parametrize(
    ("engine", "choice"),
    tiers(quick=[("alone", "full"), ("fsdp3", "lora")], full=[("alone", "lora"), *in_turn(ENGINES, ("full", "lora"))]),
)
def test_the_update_is_the_textbook_one(job, marked, engine, choice):
    settings = job(rows=marked, stage="kto", **(ALL_FULL if choice == "full" else LORA), **WEIGHTED)
    if engine != "alone":
        settings |= ENGINES[engine] | {"per_device_train_batch_size": 2}
    lines = assert_is_the_textbook(settings, marked, run=seetune.train if engine == "alone" else train_on(2))
    assert lines[-1]["kl"] > 0.01


@pytest.mark.parametrize("engine", tiers(quick=["fsdp3"], full=["deepspeed3"]))
def test_one_row_for_each_rank(job, marked, engine):
    """One rank has only text, then the step has only bad answers, and at last one rank has no row."""
    pictured, texts = ([row for row in marked if bool(row.get("images")) == has] for has in (True, False))
    rows = zip([pictured[0], texts[0], pictured[1], texts[1], pictured[2]], (1, 1, 0, 0, 1), strict=True)
    rows = [row | {"label": label} for row, label in rows]
    settings = job(rows=rows, stage="kto", per_device_train_batch_size=1, **ALL_FULL, **ENGINES[engine])
    lines = assert_is_the_textbook(settings, rows, run=train_on(2), step_rows=2)
    assert ["rewards/chosen" in line for line in lines] == [True, False, True]
    assert lines[1]["kl"] > 0.01


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(job, marked, family):
    assert_is_the_textbook(job(family, marked, stage="kto", **LORA), marked)


@pytest.mark.full
def test_video(job, rows_with_video):
    rows = [row | {"label": number != 1} for number, row in enumerate(rows_with_video)]
    assert_is_the_textbook(job(rows=rows, stage="kto", per_device_train_batch_size=2, **ALL_FULL), rows, step_rows=2)


@pytest.mark.full
def test_another_reference_model(job, marked, tmp_path):
    first = job(rows=toys.drawn_rows(tmp_path, [1, 0]), learning_rate=0.01, output_dir=tmp_path / "other")
    other = seetune.train(first, finetuning_type="full").output_dir
    settings = job(rows=marked, stage="kto", ref_model=str(other), **ALL_FULL)
    assert_is_the_textbook(settings, marked, reference.load(other))


@pytest.mark.parametrize("cache_size", [0, 1])
def test_a_step_encodes_a_picture_at_most_once_and_learns_only_its_own_answers(job, marked, cache_size):
    settings = job(rows=marked, stage="kto", max_steps=1, disable_shuffling=True, feature_cache_size=cache_size)
    with watching(evaluations=True) as every, watching() as trained:
        seetune.train(settings, per_device_train_batch_size=3)
    pictures = sum(len(row.get("images", ())) for row in marked[:3])
    assert (sum(len(batch.sequence_rows) for batch in trained), sum(batch.fresh for batch in trained)) == (3, 0)
    assert (pictures, sum(batch.fresh for batch in every if batch.wants_features)) == (4, 0 if cache_size else 4)


def test_a_mismatched_answer_leaves_its_picture_behind_and_keeps_to_cutoff_len(job, tmp_path):
    picture = str(toys.noise(tmp_path / "a.png", 56, 56))
    rows = [chat("Q", "<image>" + "x" * 60, images=[picture], label=True), chat("Q" * 60, "No", label=False)]
    with watching(evaluations=True) as batches:
        result = seetune.train(job(rows=rows, stage="kto", cutoff_len=130, max_steps=1))
    mismatched = [batch for batch in batches if batch.wants_features]
    assert max(length for batch in mismatched for length in batch.segments.key_lengths) == 130
    assert [media for batch in mismatched for media in batch.media] == []
    assert result.metrics["train_loss"] == pytest.approx(0.5, abs=1e-5)


def test_a_single_row(job):
    result = seetune.train(job(rows=[chat("Q", "A", label=True)], stage="kto", max_steps=2, learning_rate=0.01))
    *_, last = (line for line in log_of(result.output_dir) if "loss" in line)
    assert last["rewards/chosen"] == pytest.approx(0.1 * last["kl"], rel=1e-3)
    assert last["kl"] > 0


def test_a_file_that_is_named_twice_keeps_each_rows_own_reference(job, tmp_path):
    """Its rows have other mismatched answers each time. Untrained, the model gains nothing on any of them."""
    rows = [chat(f"Q{n}", "x" * n**2, label=n % 2 == 0) for n in range(1, 7)]
    settings = job(rows=rows, stage="kto", per_device_train_batch_size=2, num_train_epochs=1, learning_rate=1e-12)
    twice = [settings["dataset"]] * 2
    result = seetune.train(settings, dataset=twice, eval_dataset=settings["dataset"])
    lines = [line for line in log_of(result.output_dir) if "kl" in line]
    assert [line["kl"] for line in lines] == pytest.approx([0] * 6, abs=1e-3)
    assert result.metrics["eval_kl"] == pytest.approx(0, abs=1e-3)


def test_a_row_that_fails_to_decode_is_left_out_but_lends_its_answer(job, marked, tmp_path):
    broken = toys.noise(tmp_path / "broken.png", 200, 200)
    broken.write_bytes(broken.read_bytes()[:2000])
    rows = [*marked[:3], chat("<image>Q", "It is gone.", images=[str(broken)], label=True)]
    settings = job(rows=rows, stage="kto", on_bad_row="skip", max_bad_share=0.5, max_steps=1, **WEIGHTED)
    base = settings["model_name_or_path"]
    wanted = textbook(settings, rows)(reference.load(base), reference.processor_of(base), rows[:3]).item()
    result = seetune.train(settings, eval_dataset=settings["dataset"], learning_rate=1e-9)
    assert [result.metrics["train_loss"], result.metrics["eval_loss"]] == pytest.approx([wanted] * 2, rel=1e-4)


def test_evaluation_has_one_baseline_and_scores_answers_only_against_good_ones(job, marked):
    settings = job(rows=marked, stage="kto", learning_rate=3e-3, max_steps=3, max_new_tokens=2, **WEIGHTED)
    result = seetune.train(settings, eval_dataset=settings["dataset"], do_predict=True, plot_loss=True)
    base, output = settings["model_name_or_path"], result.output_dir
    loss_of = textbook(settings, marked)
    wanted = {"loss": loss_of(reference.load(base, output), reference.processor_of(base), marked).item()}
    wanted |= loss_of.measures[0]
    wanted["rewards/margins"] = wanted["rewards/chosen"] - wanted["rewards/rejected"]
    assert {name: result.metrics[f"eval_{name}"] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert wanted["kl"] > 0.01
    assert "Reward margin" in (output / "report.html").read_text()

    good = [row for row in marked if row["label"]]
    labels = [row["messages"][-1]["content"] for row in good]
    predictions = (output / "generated_predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["label"] for line in predictions] == labels
    evaluated = seetune.eval(output, max_new_tokens=2)
    assert sorted(answer.label for answer in evaluated.answers) == sorted(labels)


@pytest.mark.full
def test_a_run_that_only_evaluates_sets_an_adapter_against_its_base(job, marked, tmp_path):
    settings = job(rows=marked, stage="kto", learning_rate=3e-3, max_steps=2)
    trained = seetune.train(settings, eval_dataset=settings["dataset"])
    settings |= {"eval_dataset": settings.pop("dataset"), "do_train": False, "do_eval": True}
    again = seetune.train(settings, adapter_name_or_path=trained.output_dir, output_dir=tmp_path / "again")
    assert again.metrics == pytest.approx({name: trained.metrics[name] for name in again.metrics}, rel=1e-4)
    assert again.metrics["eval_rewards/margins"] != 0


def test_an_evaluation_set_of_bad_answers_alone(job, marked, tmp_path):
    held_out = toys.write_rows(tmp_path / "bad.jsonl", [chat("Q", "No", label=False), chat("R", "Nay", label=False)])
    settings = job(rows=marked, stage="kto", max_steps=1, eval_dataset=str(held_out), predict_with_generate=True)
    result = seetune.train(settings, do_predict=True)
    assert {name for name in result.metrics if name.startswith("eval_")} == {
        *("eval_loss", "eval_kl", "eval_rewards/rejected", "eval_logps/rejected")
    }
    with pytest.raises(seetune.DataError, match="No held-out row is left"):
        seetune.eval(result.output_dir)


@pytest.mark.full
@pytest.mark.parametrize("choice", ["lora", "another reference"])
def test_a_resume_is_exact(job, marked, tmp_path, checkpoint, choice):
    settings = job(rows=marked, stage="kto", save_strategy="steps", save_steps=3, per_device_train_batch_size=4)
    settings |= {"learning_rate": 1e-3, "lora_dropout": 0.1, "val_size": 2, "eval_strategy": "epoch"}
    copy = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "reference")
    settings |= {} if choice == "lora" else {"ref_model": copy, **ALL_FULL}
    whole = seetune.train(settings).output_dir
    shutil.rmtree(copy)
    again = seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "again")
    assert_identical(again.output_dir, whole)

    toys.write_rows(Path(settings["dataset"]), [row | {"label": not row["label"]} for row in marked])
    with pytest.raises(seetune.ConfigError, match="data|rows"):
        seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "other")


@pytest.mark.full
def test_the_guard_names_a_row(job, marked):
    with faults.on_row(2, faults.nan_loss(2)):
        result = seetune.train(job(rows=marked, stage="kto", per_device_train_batch_size=4, num_train_epochs=1))
    skipped = [line for line in log_of(result.output_dir) if line.get("skipped")]
    assert [[row["row"] for row in line["rows"]] for line in skipped] == [[2]]


@pytest.mark.full
def test_the_estimate_holds(job, marked):
    settings = job(rows=marked, stage="kto", num_train_epochs=1, **ALL_FULL)
    assert seetune.estimate(settings).bytes["total"] == pytest.approx(measured_peak(settings), rel=0.1)


def parts(role, *content):
    return {"role": role, "content": [{"type": "image"} if c is None else {"type": "text", "text": c} for c in content]}


LAYOUTS = {
    "alpaca": {"instruction": "<image>Q", "input": "", "output": "No", "kto_tag": False, "images": ["a.png"]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "No"}],
        "kto_tag": False,
        "images": ["a.png"],
    },
    "trl": {
        "prompt": [parts("user", None, "Q")],
        "completion": [parts("assistant", "No")],
        "label": False,
        "images": ["a.png"],
    },
    "trl as text": {"prompt": "<image>Q", "completion": "No", "label": 0, "image": "a.png"},
    "ms-swift": chat("<image>Q", "No", images=["a.png"], label=False),
}


class TestMarksInFiles:
    def test_every_layout_gives_the_same(self, shown):
        (plain,) = shown(chat("<image>Q", "No", images=["a.png"]))
        found = [(row.input_ids, row.labels, row.kto_tag) for row in shown(*LAYOUTS.values(), stage="kto")]
        assert found == [(plain.input_ids, plain.labels, False)] * len(LAYOUTS)
        assert plain.kto_tag is None

    def test_marks_as_people_type_them_in_a_table(self, job, tmp_path):
        marks = {"True": True, "FALSE": False, "1": True, "0": False, " yes ": True, "No": False, "0.0": False}
        lines = ["Prompt;Completion;Label", *(f"Q{n};A;{mark}" for n, mark in enumerate(marks))]
        (tmp_path / "marks.csv").write_text("\r\n".join(lines), "utf-8-sig")
        settings = job(stage="kto", dataset=str(tmp_path / "marks.csv"))
        assert [row.kto_tag for row in seetune.show(settings)] == list(marks.values())
        assert "row 2, bad answer" in command("show", *flags(settings), "--row", "2").stdout

    def test_a_registered_set_with_its_own_name(self, job, tmp_path):
        toys.write_rows(tmp_path / "own.jsonl", [{"instruction": "Q", "output": "A", "liked": False, "label": True}])
        entry = {"file_name": "own.jsonl", "columns": {"kto_tag": "liked"}}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"own": entry}))
        settings = job(dataset="own", dataset_dir=tmp_path)
        assert next(seetune.show(settings, stage="kto")).kto_tag is False
        assert "set stage: kto" in seetune.check(settings).problems[0].message

    def test_rows_without_a_clear_mark_or_an_answer(self, job):
        rows = [
            chat("Q", "A", label=True),
            chat("Q", "B", label=False),
            chat("Q", "A"),
            chat("Q", "A", label=None),
            chat("Q", "A", label="maybe"),
            chat("Q", "A", label=0.7),
            chat("Q", "A", label=[True]),
            {"prompt": "Q", "label": "yes"},
            {"prompt": "Q", "chosen": "A", "rejected": "B"},
        ]
        kinds = [*["missing_tag"] * 2, *["unclear_tag"] * 3, "empty_answer", "preference_pair"]
        assert problems_of(job(rows=rows, stage="kto")) == [(n, "error", kind) for n, kind in enumerate(kinds, start=3)]

    def test_the_marked_answer_alone_is_learned_and_outlasts_a_cut(self, shown):
        row = chat("Old" * 20, "Earlier", "Q", "Last", label=False)
        (whole,), (cut,) = shown(row, stage="kto"), shown(row, stage="kto", cutoff_len=130)
        assert learned(whole) == learned(cut) == ["Last<|im_end|>\n"]
        assert ["Old" in one.text for one in (whole, cut)] == [True, False]

    @pytest.mark.parametrize(
        ("good", "bad", "settings", "advice"),
        [
            (3, 3, {}, None),
            (4, 3, {}, None),
            (3, 0, {}, "KTO needs both"),
            (0, 3, {}, "KTO needs both"),
            (1, 3, {}, "kto_chosen_weight between 3 and 4"),
            (1, 3, {"kto_chosen_weight": 3}, None),
            (8, 2, {}, "kto_rejected_weight between 3 and 4"),
            (8, 2, {"kto_rejected_weight": 3}, None),
        ],
    )
    def test_check_warns_of_an_imbalance(self, job, capsys, good, bad, settings, advice):
        rows = [chat(f"Q{n}", "A", label=n < good) for n in range(good + bad)]
        result = seetune.check(job(rows=rows, stage="kto", **settings))
        assert [(one.kind, advice in one.message) for one in result.problems] == [("imbalance", True)] * bool(advice)
        print_check(result)
        assert (advice or "Ready to train") in " ".join(capsys.readouterr().out.split())

    def test_thumbs_are_marks(self, shown):
        marks = ["up", "Thumbs Up", "👍", "like", "Down", "thumbs_down", "👎", "dislike"]
        rows = shown(*(chat(f"Q{mark}", "A", label=mark) for mark in marks), stage="kto")
        assert [row.kto_tag for row in rows] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": True}, "packing does not go with stage: kto"),
        ({"augment": "hflip"}, "augment does not go with stage: kto"),
        ({"kto_chosen_weight": 0, "kto_rejected_weight": 0}, "are both 0"),
    ],
)
def test_what_is_refused(job, settings, message):
    with pytest.raises(seetune.ConfigError, match=re.escape(message)):
        seetune.train(job(stage="kto") | settings)
