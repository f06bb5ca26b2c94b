"""Learning from rewards gives the plain reference's update, and keeps the promises of supervised tuning."""

import json
import os
import signal
from dataclasses import fields
from functools import partial
from pathlib import Path

import faults
import pytest
import reference
import rewarding
import torch
from factors import in_turn, tiers
from harness import ALL_FULL, PLAIN_SGD, assert_identical, json_of, log_of, modes, saved
from ranks import ENGINES, train_on
from rewarding import GROUP, LONGEST, assert_matches_plain_grpo
from sampling_runs import completions_of, drawn_tokens, samples
from toys import chat
from watching import after_pass, loop_runs, watching

import seetune
from seetune.config.stages.grpo import GrpoSettings
from seetune.core.batch import Batch, Prediction
from seetune.training.rewards.advantages import advantages
from seetune.training.stages.grpo import Grpo

LORA = modes("frozen", "frozen", "lora")
TWICE = {"num_iterations": 2}
QUARTER_RATES = {key: rate / 4 for key, rate in PLAIN_SGD.items() if key.endswith("learning_rate")}
"""RLOO sums over a completion's four or so tokens. At the full rates, the reference's own rounding grows to 8e-6."""
LOSSES = {
    "dapo": {"epsilon_high": 0.28, **TWICE},
    "grpo": {"loss_type": "grpo", "temperature": 0.7, "beta": 0.3},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    "gspo": {"loss_type": "gspo", **TWICE},
    "cispo": {"loss_type": "cispo", "scale_rewards": "batch", **TWICE},
    "rloo": {"loss_type": "rloo", "beta": 0.1, **TWICE, **QUARTER_RATES},
}
ON_TWO = {"per_device_train_batch_size": 2}


@pytest.fixture
def prompts(mixed_rows):
    return rewarding.prompts(mixed_rows)


@pytest.fixture
def grpo(job, checkpoint, prompts, tmp_path):
    def settings(family="qwen2_5_vl", rows=prompts, **keys):
        model = rewarding.talkative(checkpoint(family), tmp_path / family)
        return job(family, rows, **rewarding.SETTINGS | LORA | {"model_name_or_path": model} | keys)

    return settings


def reward_file(folder, body):
    """A reward in TRL's style, whose body sees one completion's `ids`."""
    path = Path(folder, "own.py")
    path.write_text(
        "def own(completions, completion_ids, trainer_state, **columns):\n"
        f"    return [{body} for ids in completion_ids]\n"
    )
    return {"reward_funcs": f"{path}:own", "reward_weights": None}


@pytest.fixture(scope="module")
def of_trl(reference_folder):
    """The cases with TRL's own values, by function, each with its inputs as tensors."""
    stored = json.loads((reference_folder.parent / "sketches/expected.json").read_text().replace("null", "NaN"))

    def cases(*functions):
        own = [case for case in stored["cases"] if case["function"] in functions]
        return [(c, {name: torch.tensor(stored["inputs"][key]) for name, key in c["inputs"].items()}) for c in own]

    return cases


def assert_as_stored(found, case, name):
    torch.testing.assert_close(found, torch.tensor(case[name]), atol=2e-6, rtol=1e-5, msg=f"{case['name']}: {name}")


def test_the_advantages_are_trls(of_trl):
    cases = of_trl("advantages", "rloo_advantages")
    assert len(cases) == 5
    for case, inputs in cases:
        keys = case["options"] | ({"loss_type": "rloo"} if case["function"] == "rloo_advantages" else {})
        rewards = inputs["rewards"].unflatten(0, (-1, keys.pop("group_size")))
        assert_as_stored(advantages(rewards, keys["reward_weights"], GrpoSettings(**keys)).flatten(), case, "value")


def packed(inputs, rows):
    """The batch of those completions. As in a real pack, its targets are not in the order of its sequences."""
    sequences, places = inputs["mask"][rows].nonzero().flip(0).T
    tables = {"sampled": inputs.get("old", inputs["log_probs"].detach())} | inputs
    flat = {name: table[rows][sequences, places] for name, table in tables.items() if table.ndim == 2}
    extras = flat | {"advantage": inputs["advantages"][rows]}
    own = {"targets": places, "target_sequences": sequences, "sequence_rows": torch.arange(len(rows)), "rows": rows}
    batch = Batch(**dict.fromkeys(field.name for field in fields(Batch)) | own | {"extras": extras})
    return Prediction(flat["log_probs"]), batch


def test_each_loss_and_its_gradient_are_trls_however_the_step_is_packed(of_trl):
    names = {
        "vllm_importance_sampling_mode": "sampler_correction",
        "vllm_importance_sampling_clip_max": "sampler_correction_cap",
    }
    cases = of_trl("policy_loss", "rloo_loss")
    assert len(cases) == 22
    for case, inputs in cases:
        keys = {names.get(key, key): value for key, value in case["options"].items()}
        presets = {"rloo": "rloo", "gspo": "gspo"}
        preset = presets.get(case["name"].partition("_")[0])
        for own in [keys] * (preset != "rloo") + [{"loss_type": preset}] * bool(preset):
            stage, log_probs = Grpo(GrpoSettings(**own), "token"), inputs["log_probs"].requires_grad_()
            packs = [packed(inputs, rows) for rows in ([0, 5, 2], [7], [1, 3, 4, 6])]
            loss = sum(stage.loss(*pack)[0] for pack in packs) / sum(stage.weight(batch) for _, batch in packs)
            assert_as_stored(loss.detach(), case, "value")
            assert_as_stored(torch.autograd.grad(loss, log_probs)[0], case, "gradient")


@pytest.mark.parametrize(
    ("loss", "engine"),
    tiers(
        quick=[("dapo", "alone"), ("rloo", "alone"), ("dr_grpo", "alone"), ("grpo", "fsdp3")],
        full=[*((loss, "alone") for loss in LOSSES), *in_turn(LOSSES, ENGINES), ("dr_grpo", "fsdp3")],
    ),
)
def test_each_loss_gives_the_plain_update(grpo, prompts, loss, engine):
    settings = grpo(**ALL_FULL, **LOSSES[loss]) | ({} if engine == "alone" else ENGINES[engine] | ON_TWO)
    assert_matches_plain_grpo(settings, prompts, seetune.train if engine == "alone" else train_on(2))


@pytest.mark.parametrize("engine", tiers(quick=["fsdp3"], full=["ddp", "fsdp2", "deepspeed2", "deepspeed3"]))
@pytest.mark.parametrize("beta", [0, pytest.param(0.5, marks=pytest.mark.full)])
def test_an_adapter_trains_alike_on_ranks_without_pictures_signal_or_rows(grpo, prompts, engine, beta):
    assert_matches_plain_grpo(grpo(**ENGINES[engine], **ON_TWO, beta=beta), prompts, train_on(2))


@pytest.mark.parametrize(
    ("family", "parts"),
    tiers(
        quick=[("smolvlm", ("frozen", "full", "lora")), ("qwen3_5", ("frozen", "frozen", "lora"))],
        full=in_turn(
            ["qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "llava", "qwen2_5_vl", "gemma3"],
            [("lora", "lora", "lora"), ("frozen", "lora", "lora"), ("frozen", "frozen", "full")],
        ),
    ),
)
def test_each_family_and_part_gives_the_plain_update_with_a_reference(grpo, prompts, family, parts):
    rows = prompts[2:5] + prompts[-1:] + prompts[:4]
    assert_matches_plain_grpo(grpo(family, rows, **modes(*parts), beta=0.5, temperature=1.3), rows)


@pytest.mark.full
def test_video_gives_the_plain_update(grpo, rows_with_video):
    rows = [row | {"flat": False} for row in rows_with_video] * 2
    assert_matches_plain_grpo(grpo(rows=rows, beta=0.5, **TWICE), rows)


WAYS = {
    "DoRA": {"use_dora": True},
    "QLoRA": {"quantization_bit": 4},
    "float16": {"fp16": True},
    "augment": {"augment": "color"},
    "experts": {"family": "qwen3_vl_moe", "lora_target": "experts"},
    "compiled": {"torch_compile": True},
}


@pytest.mark.full
@pytest.mark.parametrize("way", WAYS)
def test_the_sampler_follows_the_adapter_and_the_reference_does_not(grpo, prompts, way):
    settings = grpo(rows=prompts[2:5], **WAYS[way], beta=0.1, max_steps=2)
    with torch.compiler.set_stance(force_backend="eager"):
        lines = log_of(seetune.train(settings).output_dir)
    assert lines[-1]["kl"] > max(100 * lines[0]["kl"], 1e-9)
    assert max(line["sampling/sampling_logp_difference/max"] for line in lines) < (0.02 if way == "float16" else 1e-4)


def test_small_packs_give_the_same_update(grpo, prompts):
    assert_matches_plain_grpo(grpo(pack_tokens=90, recompute_layers=2, **TWICE), prompts)


@pytest.mark.full
def test_another_model_can_be_the_reference(grpo, prompts, job, tmp_path):
    other = seetune.train(job(**ALL_FULL, output_dir=tmp_path / "other", learning_rate=1e-2, max_steps=2)).output_dir
    assert_matches_plain_grpo(grpo(beta=0.5, ref_model=str(other)), prompts, frozen=reference.load(other))


def test_an_adapter_that_trains_further_is_held_to_its_own_start(grpo, job, tmp_path):
    first = seetune.train(job(output_dir=tmp_path / "first", learning_rate=0.05, max_steps=2)).output_dir
    lines = log_of(seetune.train(grpo(adapter_name_or_path=str(first), beta=0.1, max_steps=2)).output_dir)
    assert lines[0]["kl"] < 1e-8 < 1e-6 < lines[1]["kl"]


def test_the_log_tells_what_was_drawn(grpo):
    output = seetune.train(grpo()).output_dir
    drawn, lines = completions_of(output), log_of(output)
    assert [line["frac_reward_zero_std"] for line in lines] == [0.5, 0.75, 1, 0]
    assert [line["frac_reward_all_highest"] for line in lines] == [0.5, 0.75, 1, 0]
    assert [line["frac_reward_all_lowest"] for line in lines] == [0] * 4
    for line in lines:
        own = [one for one in drawn if one["step"] == line["current_steps"]]
        lengths, rewards = [len(one["token_ids"]) for one in own], torch.tensor([one["reward"] for one in own])
        assert line["completions/mean_length"] == pytest.approx(sum(lengths) / len(own))
        assert line["completions/max_length"] == max(lengths) <= LONGEST
        assert line["completions/clipped_ratio"] == sum(one["finish_reason"] == "length" for one in own) / len(own)
        assert line["reward_std"] == pytest.approx(float(rewards.std()), abs=1e-4)
        assert 1 < line["entropy"] < torch.tensor(300.0).log()
        assert {"seconds/sampling", "seconds/rewards", "seconds/training"} <= line.keys()
    assert "rewards/short/mean" not in lines[2]
    # The checkpoint ships top_k: 1, under which all of a group would be equal.
    groups = [drawn[start : start + GROUP] for start in range(0, len(drawn), GROUP)]
    assert min(len({tuple(one["token_ids"]) for one in group}) for group in groups) > 2
    assert json_of(output, "train_results.json")["skipped_steps"] == 0


def test_a_step_without_signal_leaves_weights_and_optimizer_as_they_are(grpo):
    adam = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.1, "save_strategy": "steps"}
    output = seetune.train(grpo(**adam, save_steps=1)).output_dir
    assert (log_of(output)[2]["loss"], log_of(output)[2]["grad_norm"]) == (0, 0)
    assert_identical(output / "checkpoint-2", output / "checkpoint-3")
    assert_identical(output / "checkpoint-2/state", output / "checkpoint-3/state")
    assert any(not torch.equal(one, saved(output)[name]) for name, one in saved(output / "checkpoint-3").items())


def test_no_token_of_the_media_is_ever_drawn(grpo, checkpoint):
    output = seetune.train(grpo(temperature=50, num_generations=64, max_steps=2)).output_dir
    drawn = {token for line in completions_of(output) for token in line["token_ids"]}
    vocabulary = reference.processor_of(checkpoint("qwen2_5_vl")).tokenizer.get_vocab()
    assert len(drawn) > 0.97 * len(vocabulary)
    assert drawn.isdisjoint(vocabulary[token] for token in rewarding.MEDIA_TOKENS if token in vocabulary)


@pytest.mark.parametrize("engine", tiers(quick=["alone"], full=["fsdp3", "deepspeed2"]))
def test_a_resume_is_exact(grpo, tmp_path, engine):
    keys = {"optim": "adamw_torch", "learning_rate": 1e-2, "lora_dropout": 0.1, "disable_shuffling": False}
    settings = grpo(**keys, **TWICE, beta=0.1, num_train_epochs=2, save_strategy="steps", save_steps=3)
    run = seetune.train if engine == "alone" else train_on(2)
    settings |= {} if engine == "alone" else ENGINES[engine] | ON_TWO
    unbroken, resumed = tmp_path / "run", tmp_path / "resumed"
    run(settings)
    run(settings | {"output_dir": str(resumed), "resume_from_checkpoint": str(unbroken / "checkpoint-3")})
    assert_identical(resumed, unbroken)

    def timeless(folder):
        return [{n: v for n, v in line.items() if "reward" in n and "seconds" not in n} for line in log_of(folder)]

    assert timeless(resumed) == timeless(unbroken)


def test_a_signal_between_two_updates_waits_for_the_step(grpo, tmp_path):
    settings = grpo(**TWICE)
    with faults.in_step_of(5, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted, match="after step 2"):
        seetune.train(settings)
    assert_identical(seetune.train(settings).output_dir, seetune.train(settings, output_dir=tmp_path / "b").output_dir)


def test_two_ranks_draw_what_one_draws(grpo, tmp_path):
    settings = grpo(max_steps=2)
    train_on(2)(settings | ON_TWO)
    alone = seetune.train(settings, output_dir=tmp_path / "alone").output_dir
    assert drawn_tokens(alone) == drawn_tokens(tmp_path / "run")


def test_a_row_that_comes_twice_draws_anew(grpo):
    rows = [chat("Q", "A", flat=False)] * 2
    drawn = completions_of(seetune.train(grpo(rows=rows, num_train_epochs=2, learning_rate=0)).output_dir)
    assert len({str([one["token_ids"] for one in drawn[n : n + GROUP]]) for n in range(0, len(drawn), GROUP)}) == 4


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_run_without_any_signal_is_an_error_with_some_answers(grpo, tmp_path, beta):
    settings = grpo(**reward_file(tmp_path, "0.7"), beta=beta, max_steps=100, max_steps_without_signal=3)
    with pytest.raises(seetune.ConfigError, match=r"(?s)No step had a signal.*step 3:.*row \d+: .*\(own 0.7"):
        seetune.train(settings)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_a_run_whose_signal_has_ended_stops_and_is_saved(grpo, tmp_path, capsys):
    reward = reward_file(tmp_path, "sum(ids) % 3 if trainer_state.global_step < 1 else 2")
    output = seetune.train(grpo(**reward, max_steps=100, max_steps_without_signal=2)).output_dir
    assert [line["frac_reward_all_highest"] for line in log_of(output)][1:] == [1, 1]
    assert "the last 2 steps had no signal" in " ".join(capsys.readouterr().err.split())
    assert saved(output)


def test_a_reward_that_never_varies_is_named_with_some_answers(grpo, tmp_path, capsys):
    constant = reward_file(tmp_path, "0")["reward_funcs"]
    seetune.train(grpo(reward_funcs=[rewarding.SETTINGS["reward_funcs"][0], constant], max_steps=6))
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("teaches nothing. Some answers") == 1
    assert "(own 0" in said.partition("The reward own has not varied")[2]


def test_a_resume_remembers_that_a_reward_has_varied(grpo, tmp_path, capsys):
    reward = reward_file(tmp_path, "sum(ids) % 3 if trainer_state.global_step < 1 else 2")
    settings = grpo(**reward, max_steps=2, save_strategy="steps", save_steps=1)
    first = seetune.train(settings).output_dir / "checkpoint-1"
    seetune.train(settings, resume_from_checkpoint=first, output_dir=tmp_path / "resumed")
    assert "has not varied" not in " ".join(capsys.readouterr().err.split())


def test_completions_that_are_all_cut_and_masked_are_explained(grpo, checkpoint):
    keys = {"model_name_or_path": str(checkpoint("qwen2_5_vl")), "max_completion_length": 1, "max_steps": 1}
    with pytest.raises(seetune.ConfigError, match="Raise max_completion_length"):
        seetune.train(grpo(**keys, mask_truncated_completions=True))


def test_a_step_that_is_not_finite_is_skipped_whole(grpo, tmp_path):
    with faults.on_row(5, faults.nan_gradient):
        output = seetune.train(grpo(**TWICE)).output_dir
    assert [bool(line.get("skipped")) for line in log_of(output)] == [False, True, False, False]
    assert all(tensor.isfinite().all() for tensor in saved(output).values())
    assert json_of(output, "train_results.json")["skipped_steps"] == 1


def without_scores(row, spared_kernel, _rank=None):
    """The sampler's logits are NaN for that row, in the rehearsal too."""

    def spoil(model, batch, prediction):
        if samples(batch) and model.kernel != spared_kernel:
            for logits, origin in zip(prediction.logits, batch.rows, strict=False):
                if origin.row == row:
                    logits.fill_(torch.nan)

    return after_pass(spoil)


@pytest.mark.parametrize("engine", tiers(quick=["alone"], full=["fsdp3", "deepspeed3"]))
def test_a_step_that_cannot_be_sampled_is_skipped_and_names_the_row(grpo, engine):
    settings, fault = grpo(), partial(without_scores, 7, None)
    if engine == "alone":
        with fault():
            seetune.train(settings)
    else:
        train_on(2, during=fault)(settings | ENGINES[engine] | ON_TWO)
    lines, rank = log_of(settings["output_dir"]), int(engine != "alone")
    assert [[(one["rank"], one["row"]) for one in line.get("rows", [])] for line in lines] == [[], [(rank, 7)], [], []]
    assert {line["step"] for line in completions_of(settings["output_dir"])} == {1, 3, 4}
    assert json_of(settings["output_dir"], "train_results.json")["skipped_steps"] == 1


def test_sampling_that_fails_on_the_fast_kernel_goes_on_with_the_safe_one(grpo, prompts, capsys):
    rows = prompts[2:5]
    with without_scores(3, "plain"):
        assert_matches_plain_grpo(grpo(rows=rows, per_device_train_batch_size=1), rows)
    assert "Step 3 was not finite on the sdpa attention kernel" in " ".join(capsys.readouterr().err.split())


def test_a_reference_that_is_not_finite_does_not_pass_for_a_reward_that_does_not_apply(grpo):
    def spoil(model, batch, prediction):
        if loop_runs() and not (model.training or samples(batch)) and 5 in [origin.row for origin in batch.rows]:
            prediction.log_probs[0] = torch.nan

    with after_pass(spoil):
        output = seetune.train(grpo(loss_type="rloo", beta=0.1, max_steps=3)).output_dir
    assert [bool(line.get("skipped")) for line in log_of(output)] == [False, True, False]


def test_a_wrecked_model_that_cannot_sample_is_not_saved(grpo, tmp_path):
    with pytest.raises(seetune.NonFiniteError):
        seetune.train(grpo(**ALL_FULL, learning_rate=1e30))
    assert not list((tmp_path / "run").glob("checkpoint-*"))


@pytest.mark.parametrize("keys", [{"beta": 0.1, **TWICE}, {"num_train_epochs": 2}], ids=["passes", "epochs"])
def test_a_picture_is_encoded_once(grpo, prompts, keys):
    rows = [prompts[4], prompts[-1]]
    with watching(evaluations=True) as batches:
        seetune.train(grpo(rows=rows, **keys))
    assert sum(batch.fresh for batch in batches) == sum(len(row["images"]) for row in rows)


def test_a_picture_that_breaks_during_the_run_costs_only_its_row(grpo, prompts, tmp_path):
    picture = Path(tmp_path, "own.png")
    picture.write_bytes(Path(prompts[0]["images"][0]).read_bytes())
    rows = [prompts[2], prompts[3], prompts[4], prompts[-1], prompts[2], prompts[0] | {"images": [str(picture)]}]
    settings = grpo(rows=rows, per_device_train_batch_size=1, on_bad_row="skip", num_train_epochs=2)
    with faults.in_step_of(1, lambda *_: os.truncate(picture, 0)):
        drawn = completions_of(seetune.train(settings).output_dir)
    assert [line["step"] for line in drawn[::GROUP]] == [1, 2, 3, 4, 5, 7, 8, 9, 10, 11]
