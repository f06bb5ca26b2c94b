"""The estimate, the plan and the rehearsal of a stage that samples, or that holds another model."""

import re
import shutil
from pathlib import Path

import faults
import pytest
import torch
import toys
from factors import tiers
from harness import ALL_FULL, assert_same_update, command, flags, json_of, modes, saved
from measuring import measured_peak
from sampling_runs import GRPO, drawn_tokens, rows_in_sampling, samples, sized_toy
from toys import chat
from watching import after_pass, before_pass, loop_runs, watching

import seetune

GB = 2**30
LORA = modes("frozen", "frozen", "lora")
DEEP, WORDY = (128, 6), (32, 2, 12_000)
STORE_DECIDES = LORA | {"num_generations": 16, "pack_tokens": 1, "recompute_layers": 99}
SETTINGS = {
    "LoRA": (DEEP, LORA),
    "the keys and values decide": (DEEP, STORE_DECIDES),
    "the logits of the slots decide": (WORDY, STORE_DECIDES),
    "the logits of a pack decide": (WORDY, LORA | {"max_completion_length": 24, "temperature": 0.7}),
    "many short completions": (DEEP, LORA | {"num_generations": 48, "max_completion_length": 1, "pack_tokens": 300}),
    "full, with a second model": (DEEP, ALL_FULL | {"beta": 0.1, "pack_tokens": 150, "recompute_layers": 99}),
    "LoRA, whose reference is itself": (DEEP, LORA | {"beta": 0.1, "pack_tokens": 150, "recompute_layers": 99}),
    **{family: (family, ALL_FULL) for family in ("qwen3_vl_moe", "qwen3_5", "smolvlm", "llava")},
}
SMALL = {"num_generations": 4, "max_completion_length": 6, "per_device_train_batch_size": 3, "max_steps": 1}


@pytest.fixture
def grpo(job, mixed_rows, checkpoint):
    def settings(model="qwen2_5_vl", rows=mixed_rows[:3], **changes):
        path = str(checkpoint(model)) if isinstance(model, str) else sized_toy(*model)
        return job(rows=rows, model_name_or_path=path, **GRPO | SMALL | changes)

    return settings


@pytest.mark.parametrize("name", tiers(("the keys and values decide",), SETTINGS))
def test_the_estimate_is_within_a_tenth_of_the_measured_peak(grpo, name):
    model, changes = SETTINGS[name]
    settings = grpo(model, **changes)
    estimated, peak = seetune.estimate(settings), measured_peak(settings)
    print(f"{name}: {estimated.bytes['total'] / peak:.3f}")
    assert estimated.bytes["total"] == pytest.approx(peak, rel=0.1)
    assert estimated.pack_tokens == json_of(settings["output_dir"], "run.json")["pack_tokens"]
    assert ("other_models" in estimated.bytes) == ("second model" in name)


@pytest.mark.full
@pytest.mark.parametrize("on_policy", [True, 0.5, False])
@pytest.mark.parametrize(("student", "teacher", "most"), [((32, 2), (256, 4), 1.1), (WORDY, (64, 2, 12_000), 1.5)])
def test_the_estimate_counts_a_teacher(job, mixed_rows, student, teacher, most, on_policy):
    """The logits are counted for the costliest divergence, so a large vocabulary gets more room than it takes."""
    settings = job(rows=mixed_rows[:3], model_name_or_path=sized_toy(*student), teacher_model=sized_toy(*teacher))
    settings |= {
        "stage": "distill",
        "distill_on_policy": on_policy,
        "distill_beta": 0.5,
        "max_completion_length": 16,
        "max_steps": 2,
    }
    estimated, peak = seetune.estimate(settings), measured_peak(settings)
    print(f"{student} {on_policy}: {estimated.bytes['total'] / peak:.3f}")
    assert estimated.bytes["other_models"] == sum(4 * one.numel() for one in saved(sized_toy(*teacher)).values())
    assert 0.9 * peak < estimated.bytes["total"] < most * peak


@pytest.mark.full
def test_a_tight_budget_is_kept_by_waves_of_whole_groups_with_the_same_update(grpo, tmp_path, capsys):
    settings = grpo(DEEP, num_generations=8, max_completion_length=10, pack_tokens=1, recompute_layers=99, **ALL_FULL)
    loose = seetune.estimate(settings)
    budget = loose.bytes["total"] - 0.4 * loose.key_value_bytes
    seetune.train(settings, output_dir=tmp_path / "loose")
    assert "up to 24 completions at once" in capsys.readouterr().err
    with rows_in_sampling() as counts:
        assert measured_peak(settings | {"memory_budget": budget / GB}) <= budget
    assert max(counts) == 8
    assert "up to 8 completions at once" in capsys.readouterr().err
    assert drawn_tokens(settings["output_dir"]) == drawn_tokens(tmp_path / "loose")
    assert_same_update(*map(saved, (settings["model_name_or_path"], settings["output_dir"], tmp_path / "loose")))


def test_one_completion_at_a_time_gives_the_same_update(grpo, tmp_path):
    settings = grpo(**ALL_FULL)
    seetune.train(settings, output_dir=tmp_path / "loose")
    with faults.without_free_memory(), rows_in_sampling() as counts:
        seetune.train(settings)
    assert max(counts) == 1
    assert drawn_tokens(settings["output_dir"]) == drawn_tokens(tmp_path / "loose")
    assert_same_update(*map(saved, (settings["model_name_or_path"], settings["output_dir"], tmp_path / "loose")))


def test_a_group_shares_a_pack_that_the_rows_own_answers_would_not_fill(grpo):
    with watching() as batches:
        seetune.train(grpo(rows=[chat("What is it?", "A")], num_generations=8, max_completion_length=40))
    assert len(batches) == 1


def test_short_completions_cannot_fill_a_pack_with_copies_of_their_prompts_keys(grpo):
    settings = grpo(rows=[chat("Q" * 100, "A")], num_generations=64, max_completion_length=1, pack_tokens=300)
    with watching() as batches:
        seetune.train(settings)
    assert max(len(batch.rows) for batch in batches) > 12
    assert max(sum(batch.segments.key_lengths) for batch in batches) <= 17 * 300


@pytest.mark.parametrize("pack_tokens", tiers((260,), (260, 700)))
def test_the_rehearsal_has_tried_a_pack_as_long_as_any_steps(grpo, mixed_rows, pack_tokens):
    settings = grpo(rows=mixed_rows[:8], per_device_train_batch_size=4, max_steps=2, max_completion_length=24)
    rehearsed = []

    def note(model, batch):
        if model.training and not loop_runs():
            rehearsed.append(len(batch.input_ids))

    with before_pass(note), watching() as batches:
        seetune.train(settings, pack_tokens=pack_tokens, memory_budget=100)
    assert max(rehearsed) >= 0.95 * max(len(batch.input_ids) for batch in batches)


def test_a_store_that_does_not_fit_is_found_before_step_1_and_made_smaller(grpo, capsys):
    def run_out(_, batch):
        if samples(batch) and batch.segments.cache.cache.slots > 4:
            assert not loop_runs()
            faults.out_of_memory()

    with before_pass(run_out):
        assert seetune.train(grpo(memory_budget=100, pack_tokens=1)).metrics["skipped_steps"] == 0
    assert "ran out of memory, so it starts again on a leaner plan" in capsys.readouterr().err


def sharpened_sampler(factor):
    """As if the sampler alone had another temperature."""
    return after_pass(lambda _, batch, own: own._replace(logits=own.logits * factor) if samples(batch) else None)


def test_a_sampler_that_disagrees_with_the_trainer_is_refused(grpo, tmp_path):
    with sharpened_sampler(1.25), pytest.raises(seetune.ConfigError, match="sampler's log-probabilities differ.*row"):
        seetune.train(grpo())
    assert not (tmp_path / "run" / "completions.jsonl").exists()


@pytest.mark.parametrize(
    ("factor", "changes", "warns"), [(1, {}, False), (1.004, {}, True), (1.004, {"bf16": True}, False)]
)
def test_a_small_gap_gets_a_warning_unless_rounding_explains_it(grpo, capsys, factor, changes, warns):
    with sharpened_sampler(factor), faults.cpu_with_bfloat16():
        seetune.train(grpo(**changes))
    assert ("warning: In the rehearsal, the sampler's" in capsys.readouterr().err) == warns


def test_the_rehearsal_is_short_on_a_small_cpu_run_and_needs_no_solution(grpo):
    passes = []
    rows = [{"prompt": f"Name {number} things."} for number in range(3)]
    with before_pass(lambda _, batch: None if loop_runs() else passes.append(len(batch.input_ids))):
        seetune.train(grpo(rows=rows, num_generations=8, max_completion_length=30))
    assert len(passes) <= 6
    assert sum(passes) < 400


def test_the_whole_rehearsal_leaves_no_trace(grpo, tmp_path):
    settings = grpo(max_steps=2, lora_dropout=0.3, pack_tokens=400, recompute_layers=0)
    seetune.train(settings, output_dir=tmp_path / "short")
    seetune.train(settings, memory_budget=100)
    whole, short = saved(settings["output_dir"]), saved(tmp_path / "short")
    assert all(torch.equal(whole[name], short[name]) for name in short)


def test_a_broken_picture_in_the_heaviest_row_does_not_end_the_rehearsal(grpo, tmp_path, capsys):
    images = [toys.noise(tmp_path / f"{size}.png", size, size) for size in (56, 84, 140)]
    images[2].write_bytes(images[2].read_bytes()[:5000])
    rows = [chat("<image>Q", "A", images=[str(image)]) for image in images]
    seetune.train(grpo(rows=rows, memory_budget=100, on_bad_row="skip", max_bad_share=0.5))
    assert len(drawn_tokens(tmp_path / "run")) == 2 * SMALL["num_generations"]


def test_a_second_model_that_does_not_fit_is_named_before_any_weight_loads(grpo):
    settings = grpo(ref_model=sized_toy(*DEEP), beta=0.1, pack_tokens=1)
    with faults.no_loading(), pytest.raises(seetune.ResourceError) as raised:
        seetune.train(settings, memory_budget=0.002)
    assert re.search(
        r"for the reference model, which is whole on every rank.* ref_model_quantization_bit: 4", str(raised.value)
    )


@pytest.mark.full
def test_a_prompt_whose_completions_would_not_fit_is_left_out(grpo, capsys):
    rows = [chat(f"Q{number}", "A") for number in range(20)] + [chat("Q" * 1500, "A")]
    least = seetune.estimate(grpo(rows=rows[:-1])).least_bytes
    seetune.train(grpo(rows=rows, memory_budget=1.5 * least / GB, max_steps=7, max_bad_share=0.1))
    assert re.search(r"Leaving out long rows.*row 21", capsys.readouterr().err, re.DOTALL)


@pytest.mark.full
def test_the_estimate_proposes_shorter_completions_and_prints_the_sampling(grpo):
    settings = grpo(rows=[chat("Q", "A")], max_completion_length=1200, pack_tokens=1, recompute_layers=99)
    budget = 0.8 * seetune.estimate(settings).least_bytes / GB
    result = command("estimate", *flags(settings), f"memory_budget={budget}")
    assert re.search(
        r"Sampling +[\d.]+ GB.*at once.*does not fit.*\nmax_completion_length: 600", result.stdout, re.DOTALL
    )


class TestFromTheConfigAlone:
    @pytest.mark.full
    @pytest.mark.parametrize(("size", "kilobytes"), [("3B", 36), ("7B", 56)])
    def test_the_keys_and_values_of_the_published_configs(self, reference_folder, size, kilobytes):
        folder = reference_folder / "model-configs" / f"Qwen2.5-VL-{size}-Instruct"
        sizes = {"cutoff_len": 512, "max_completion_length": 256, "per_device_train_batch_size": 2}
        estimated = seetune.estimate(GRPO | sizes, model_name_or_path=folder, gpu_memory=80)
        assert estimated.completions_at_once == 2 * 8
        assert estimated.key_value_bytes == 2 * 8 * 512 * kilobytes * 1024

    @pytest.mark.full
    def test_what_does_not_fit_gets_a_smaller_reference(self, tmp_path):
        shutil.copy(Path(sized_toy(256, 12), "config.json"), tmp_path)
        settings = GRPO | ALL_FULL | {"model_name_or_path": tmp_path, "beta": 0.1, "per_device_train_batch_size": 1}
        settings |= {"cutoff_len": 300, "max_completion_length": 256, "pack_tokens": 1, "recompute_layers": 99}
        least = seetune.estimate(settings, gpu_memory=80).least_bytes
        settings["memory_budget"] = 0.99 * least / GB
        found = [one.settings for one in seetune.estimate(settings, gpu_memory=80).alternatives]
        assert {"ref_model_quantization_bit": 4} in found
        assert seetune.estimate(settings | {"ref_model_quantization_bit": 4}, gpu_memory=80).fits
