"""`stage: dpo`: the losses against textbook ones, the layouts of pairs, and the reference model."""

import csv
import json
import math
import re
import shutil

import faults
import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from harness import (
    ALL_FULL,
    assert_identical,
    assert_matches_reference,
    learned,
    log_of,
    modes,
    problems_of,
)
from measuring import measured_peak
from preferences import said, textbook
from ranks import ENGINES, train_on
from toys import FAMILIES, KNOWN, chat
from watching import after_pass, watching

import seetune

LORA = modes("frozen", "full", "lora")
LOSSES = {
    "sigmoid": {},
    "smoothed": {"dpo_label_smoothing": 0.2, "pref_ftx": 0.3, "pref_beta": 0.2},
    "hinge": {"pref_loss": "hinge"},
    "ipo": {"pref_loss": "ipo", "pref_beta": 1.0},
    "orpo": {"pref_loss": "orpo", "pref_beta": 0.5},
    "simpo": {"pref_loss": "simpo", "pref_beta": 2.0, "simpo_gamma": 0.8},
}


def pair(*texts, **fields):
    *before, chosen, rejected = texts
    return chat(*before, **fields) | {"chosen": said(chosen), "rejected": said(rejected)}


@pytest.mark.parametrize(
    ("loss", "engine"),
    tiers(
        quick=[*((loss, "alone") for loss in LOSSES if loss != "smoothed"), ("smoothed", "fsdp3")],
        full=[("smoothed", "alone"), *in_turn(LOSSES, ENGINES), ("ipo", "deepspeed3"), ("orpo", "deepspeed3")],
    ),
)
def test_each_loss_is_the_textbook_one(job, pairs, loss, engine):
    settings = job(rows=pairs, stage="dpo", **ALL_FULL, **LOSSES[loss])
    if engine != "alone":
        settings |= ENGINES[engine] | {"per_device_train_batch_size": 2}
    run = seetune.train if engine == "alone" else train_on(2)
    assert_matches_reference(settings, pairs, run, loss_of=textbook(settings))


@pytest.mark.parametrize(
    ("family", "choice"),
    tiers(
        quick=[("qwen3_5", "lora"), ("gemma3", "lora"), ("smolvlm", "projector")],
        full=in_turn(FAMILIES, ("projector", "lora")),
    ),
)
def test_every_family(job, pairs, family, choice):
    settings = job(family, pairs, stage="dpo", **(LORA if choice == "lora" else modes("frozen", "full", "frozen")))
    with watching() as batches:
        assert_matches_reference(settings, pairs, loss_of=textbook(settings))
    last = batches[-1]
    assert len(last.segments.lengths) == 2 * len(last.rows)
    if family in KNOWN:  # each prompt is there once, and its images were seen in the reference pass
        assert (len(last.input_ids) < 0.6 * last.tokens, last.fresh) == (True, 0)


@pytest.mark.full
def test_rewards_are_logged_plotted_and_reported(job, pairs, checkpoint):
    settings = job(rows=pairs, stage="dpo", learning_rate=3e-3, max_steps=6, plot_loss=True, pref_beta=0.5)
    result = seetune.train(settings, eval_dataset=settings["dataset"])
    first, *_, last = (line for line in log_of(result.output_dir) if "loss" in line)
    assert (first["loss"], first["rewards/margins"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert last["accuracy"] == last["rewards/accuracies"] == 1
    base = checkpoint("qwen2_5_vl")
    models, processor = (reference.load(base, result.output_dir), reference.load(base)), reference.processor_of(base)
    scores = torch.tensor(
        [
            [
                [reference.answer_log_probs(m, processor, row, s)[0].item() for s in ("chosen", "rejected")]
                for row in pairs
            ]
            for m in models
        ]
    )
    rewards = 0.5 * (scores[0] - scores[1])
    assert result.metrics["eval_rewards/margins"] == pytest.approx(
        (rewards[:, 0] - rewards[:, 1]).mean().item(), rel=1e-4
    )
    assert (result.output_dir / "training_rewards_accuracies.png").exists()
    assert "Reward margin" in (result.output_dir / "report.html").read_text()
    evaluated = seetune.eval(result.output_dir, max_new_tokens=2)
    likelier = (scores[..., 0] > scores[..., 1]).float().mean(1).tolist()
    assert [evaluated.tuned["preference_accuracy"], evaluated.base["preference_accuracy"]] == likelier


class TestTheReferenceModel:
    @pytest.mark.parametrize("kind", tiers(quick=["ref_model_adapters"], full=["ref_model"]))
    def test_another_one(self, job, pairs, tmp_path, kind):
        settings = job(rows=toys.drawn_rows(tmp_path, [1, 0]), learning_rate=0.01, output_dir=tmp_path / "other")
        other = seetune.train(settings, finetuning_type="full" if kind == "ref_model" else "lora").output_dir
        frozen = reference.load(*([other] if kind == "ref_model" else [settings["model_name_or_path"], other]))
        settings = job(rows=pairs, stage="dpo", **ALL_FULL, **{kind: str(other)})
        assert_matches_reference(settings, pairs, loss_of=textbook(settings, frozen))

    @pytest.mark.full
    def test_it_lacks_the_adapter_that_goes_on_training(self, job, pairs, tmp_path):
        adapter = seetune.train(job(learning_rate=0.01), output_dir=tmp_path / "sft").output_dir
        settings = job(rows=pairs, stage="dpo", max_steps=1)
        base = settings["model_name_or_path"]
        wanted = textbook(settings)(reference.load(base, adapter), reference.processor_of(base), pairs).item()
        assert seetune.train(settings, adapter_name_or_path=adapter).metrics["train_loss"] == pytest.approx(
            wanted, 1e-5
        )

    def test_one_with_another_vocabulary_is_refused(self, job, pairs, checkpoint):
        with pytest.raises(seetune.ConfigError, match="ref_model: .* must be a Qwen2.5-VL"):
            seetune.train(job(rows=pairs, stage="dpo", ref_model=checkpoint("smolvlm")))

    def test_one_without_weights_is_refused_under_its_own_key(self, job, pairs, tmp_path):
        (tmp_path / "empty").mkdir()
        with pytest.raises(seetune.ConfigError, match=r"^ref_model: cannot load the weights of .*empty"):
            seetune.train(job(rows=pairs, stage="dpo", ref_model=tmp_path / "empty"))

    @pytest.mark.full
    def test_a_resume_uses_the_stored_values(self, job, pairs, tmp_path, checkpoint):
        copy = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "reference")
        settings = job(rows=pairs, stage="dpo", ref_model=copy, save_strategy="steps", save_steps=3, **ALL_FULL)
        settings |= {"per_device_train_batch_size": 4, "learning_rate": 1e-3}
        whole = seetune.train(settings).output_dir
        shutil.rmtree(copy)
        again = seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "again")
        assert_identical(again.output_dir, whole)


def test_the_guard_names_a_pair(job, pairs):
    with faults.on_row(2, faults.nan_loss(2)):
        output = seetune.train(
            job(rows=pairs, stage="dpo", per_device_train_batch_size=4, num_train_epochs=1)
        ).output_dir
    assert [[row["row"] for row in line["rows"]] for line in log_of(output) if line.get("skipped")] == [[2]]


def test_a_held_out_pair_that_is_not_finite_shows_in_the_measures(job, pairs):
    settings = job(rows=pairs[:3], stage="dpo", pref_loss="simpo", max_steps=1)
    settings |= {"per_device_train_batch_size": 1, "disable_shuffling": True}

    def spoil(model, batch, prediction):
        if not model.training and 2 in [origin.row for origin in batch.rows]:
            return prediction._replace(log_probs=faults.nan_loss(2)(model, batch, prediction.log_probs))
        return None

    with after_pass(spoil):
        metrics = seetune.train(settings, eval_dataset=settings["dataset"]).metrics
    assert all(math.isnan(metrics[name]) for name in ("eval_loss", "eval_rewards/margins"))


@pytest.mark.full
def test_the_estimate_holds_for_pairs(job, pairs):
    settings = job(rows=pairs, stage="dpo", num_train_epochs=1, **ALL_FULL)
    assert seetune.estimate(settings).bytes["total"] == pytest.approx(measured_peak(settings), rel=0.1)
    single, both = (
        seetune.estimate(settings, dataset=None, stage=s, pack_tokens=1, cutoff_len=900) for s in ("sft", "dpo")
    )
    assert single.bytes["activations"] < both.bytes["activations"]


def parts(role, *content):
    return {"role": role, "content": [{"type": "image"} if c is None else {"type": "text", "text": c} for c in content]}


LAYOUTS = {
    "sharegpt": {
        "conversations": [{"from": "human", "value": "<image>Q"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
        "images": ["a.png"],
    },
    "alpaca": {"instruction": "<image>Q", "input": "", "chosen": "Yes", "rejected": "No", "images": ["a.png"]},
    "trl": {
        "prompt": [parts("user", None, "Q")],
        "chosen": [parts("assistant", "Yes")],
        "rejected": [parts("assistant", "No")],
        "images": ["a.png"],
    },
    "trl without a prompt": {
        "chosen": [parts("user", None, "Q"), parts("assistant", "Yes")],
        "rejected": [parts("user", None, "Q"), parts("assistant", "No")],
        "images": ["a.png"],
    },
    "ms-swift": chat("<image>Q", "Yes", images=["a.png"], rejected_response="No"),
    "ms-swift messages": chat(
        "<image>Q", "Yes", images=["a.png"], rejected_messages=chat("<image>Q", "No")["messages"]
    ),
    "older ms-swift": {"query": "Q", "response": "Yes", "rejected_response": "No", "images": ["a.png"]},
    "rlhf-v": {"image": "a.png", "text": json.dumps({"question": "Q", "chosen": "Yes", "rejected": "No"})},
    "rlaif-v": {"image": "a.png", "Question": "Q", "CHOSEN": "Yes", "Rejected": "No"},
}


class TestPairsInFiles:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_every_layout_gives_the_same(self, shown, job, layout):
        (row,) = shown(LAYOUTS[layout], stage="dpo")
        plain = shown(*(chat("<image>Q", answer, images=["a.png"]) for answer in ("Yes", "No")))
        assert [(side.input_ids, side.labels) for side in (row, row.rejected)] == [
            (r.input_ids, r.labels) for r in plain
        ]
        assert problems_of(job(rows=[LAYOUTS[layout]]))[-1] == (1, "error", "preference_pair")

    def test_a_spreadsheet(self, job, tmp_path):
        with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
            rows = [["Prompt", "Chosen", "Rejected"], ["Q", "[1, 2]", json.dumps(said("No"))], []]
            csv.writer(file, delimiter=";").writerows(rows)
        (row,) = seetune.show(job(stage="dpo"), dataset=tmp_path / "pairs.csv")
        assert (learned(row), learned(row.rejected)) == (["[1, 2]<|im_end|>\n"], ["No<|im_end|>\n"])

    def test_spaces_after_the_separators(self, job, tmp_path):
        (tmp_path / "pairs.csv").write_text('"prompt", "chosen", "rejected"\nQ, "Yes, it is", No\n')
        (row,) = seetune.show(job(stage="dpo"), dataset=tmp_path / "pairs.csv")
        assert (learned(row), learned(row.rejected)) == (["Yes, it is<|im_end|>\n"], ["No<|im_end|>\n"])

    def test_a_registered_set_with_its_own_names(self, job, tmp_path):
        toys.write_rows(tmp_path / "own.jsonl", [{"instruction": "Q", "good": "Yes", "bad": "No"}])
        entry = {"file_name": "own.jsonl", "ranking": True, "columns": {"chosen": "good", "rejected": "bad"}}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"own": entry}))
        settings = job(dataset="own", dataset_dir=tmp_path)
        assert learned(next(seetune.show(settings, stage="dpo")).rejected) == ["No<|im_end|>\n"]
        assert "Set stage: dpo" in seetune.check(settings).refusal

    def test_only_the_last_answer_is_compared(self, shown):
        (row,) = shown(pair("Q", "Earlier", "Again?", "Yes", "No"), stage="dpo")
        assert (learned(row), learned(row.rejected)) == (["Yes<|im_end|>\n"], ["No<|im_end|>\n"])

    def test_a_rejected_image(self, job, tmp_path):
        a, b = (str(toys.noise(tmp_path / name, 60, 60)) for name in ("a.png", "b.png"))
        settings = job(rows=[chat("<image>Q", "A", images=[a], rejected_images=[b])], stage="dpo", pref_loss="simpo")
        base = settings["model_name_or_path"]
        losses = [
            reference.step_loss(reference.load(base), reference.processor_of(base), [chat("<image>Q", "A", images=[i])])
            for i in (a, b)
        ]
        line = log_of(seetune.train(settings, max_steps=1).output_dir)[0]
        assert [line["rewards/chosen"], line["rewards/rejected"]] == pytest.approx(
            [-0.1 * x.item() for x in losses], 1e-5
        )

    def test_both_sides_lose_the_same_history(self, shown):
        (row,) = shown(pair("Old" * 10, "A", "Q", "Yes", "No" * 20), stage="dpo", cutoff_len=130)
        assert ["Old" in side.text for side in (row, row.rejected)] == [False, False]
        assert learned(row.rejected) == ["No" * 20 + "<|im_end|>\n"]

    def test_check_finds_pairs_that_teach_nothing(self, job):
        rows = [
            pair("Q", "Yes", "No"),
            pair("Q", "Same", "Same"),
            pair("Q", "x" * 90 + "1", "x" * 90 + "2"),
            chat("Q", "A"),
            pair("Q", "A", ""),
        ]
        assert problems_of(job(rows=rows, stage="dpo", cutoff_len=100)) == [
            (2, "warning", "identical_answers"),
            (3, "warning", "identical_after_cut"),
            (4, "error", "not_a_pair"),
            (5, "error", "empty_answer"),
        ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"stage": stage}, f"stage: {stage} is refused") for stage in ("rm", "ppo")),
        ({"pref_loss": "kto_pair"}, "pref_loss: 'kto_pair' is not allowed"),
        ({"packing": True}, "packing does not go with stage: dpo"),
        ({"pref_loss": "hinge", "dpo_label_smoothing": 0.1}, "dpo_label_smoothing is for pref_loss: sigmoid"),
    ],
)
def test_what_is_refused(job, settings, message):
    with pytest.raises(seetune.ConfigError, match=re.escape(message)):
        seetune.train(job(stage="dpo") | settings)
