"""The estimate against measured peaks, the planner, and what happens when memory or disk run out."""

import os
import platform
import re
import shutil
from functools import partial

import faults
import pytest
import shared
import torch
import toys
import yaml
from factors import tiers
from harness import ALL_FULL, PLAIN_SGD, assert_same_update, command, flags, json_of, modes, saved
from measuring import AMPLE_BUDGET, measured_peak, write_heap, write_peak, write_peak_while_gloo_frees
from ranks import ENGINES, train_on
from toys import chat
from watching import before_pass

import seetune

GB = 2**30
LORA = modes("frozen", "frozen", "lora")
SETTINGS = {
    "LoRA": ("deep", LORA),
    "LoRA, all recomputed": ("deep", LORA | {"recompute_layers": 99}),
    "full, half recomputed": ("deep", ALL_FULL | {"recompute_layers": 5}),
    "full with SGD, a row per pass": ("deep", ALL_FULL | {"optim": "sgd", "pack_tokens": 1}),
    "projector only": ("deep", modes("frozen", "full", "frozen")),
    "two layers": ("deep", {"finetuning_type": "freeze"}),
    "safe kernel": ("deep", LORA | {"flash_attn": "eager"}),
    "fp16": ("deep", modes("lora", "full", "lora") | {"fp16": True, "pack_tokens": 400}),
    "QLoRA": ("deep", LORA | {"quantization_bit": 4, "lora_rank": 64}),
    "8-bit AdamW": ("deep", ALL_FULL | {"optim": "adamw_8bit", "pack_tokens": 1, "recompute_layers": 99}),
    "a large vocabulary": ("wordy", LORA | {"train_on_prompt": True}),
    "its logits in small chunks": ("wordy", ALL_FULL | {"train_on_prompt": True, "memory_budget": 0.06}),
    **{family: (family, ALL_FULL) for family in ("qwen_vl", "qwen3_vl_moe", "qwen3_5", "kimi_vl", "smolvlm", "llava")},
}
QUICK = ("full, half recomputed",)


@pytest.fixture(scope="module")
def model(checkpoint):
    def write(name, folder):
        config, processor = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=128, layers=6)
        if name == "wordy":
            config.text_config.vocab_size = 12_000
        toys.save_checkpoint(folder, config, processor)

    return lambda name: checkpoint(name) if name in toys.FAMILIES else shared.made_once(name, partial(write, name))


@pytest.mark.parametrize("name", tiers(QUICK, SETTINGS))
def test_the_estimate_is_within_a_tenth_of_the_measured_peak(job, model, mixed_rows, name):
    which, changes = SETTINGS[name]
    settings = job(rows=mixed_rows[:4], model_name_or_path=model(which), max_steps=2, **changes)
    estimated, peak = seetune.estimate(settings), measured_peak(settings)
    print(f"{name}: {estimated.bytes['total'] / peak:.3f}")
    assert estimated.bytes["total"] == pytest.approx(peak, rel=0.1)
    assert estimated.pack_tokens == json_of(settings["output_dir"], "run.json")["pack_tokens"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "meter"),
    [
        *((name, write_peak) for name in ("zero1", "fsdp2", "fsdp3", "deepspeed3")),
        ("deepspeed2", write_peak_while_gloo_frees),
    ],
)
def test_the_estimate_on_two_ranks(job, model, tmp_path, engine, meter):
    settings = job(
        model_name_or_path=model("deep"),
        per_device_train_batch_size=2,
        num_train_epochs=1,
        **ALL_FULL,
        **ENGINES[engine],
    )
    train_on(2, meter)(settings | AMPLE_BUDGET)
    peak = max(int((tmp_path / f"peak{rank}").read_text()) for rank in range(2))
    estimated = seetune.estimate(settings, gpus=2).bytes["total"]
    print(f"{engine}: {estimated / peak:.3f}")
    assert estimated == pytest.approx(peak, rel=0.1)


@pytest.mark.full
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's malloc")
@pytest.mark.parametrize("engine", ["deepspeed2", "deepspeed3"])
def test_no_bucket_of_gradients_leaks(job, model, mixed_rows, tmp_path, monkeypatch, engine):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")  # torch's record of collectives grows until it has 2,000
    settings = job(rows=mixed_rows[:2], model_name_or_path=model("deep"), per_device_train_batch_size=1, max_steps=24)
    train_on(2, write_heap)(settings | ALL_FULL | ENGINES[engine])
    bucket = sum(4 * tensor.numel() for tensor in saved(settings["output_dir"]).values()) / 2
    for rank in range(2):
        sizes = json_of(tmp_path, f"heap{rank}")
        assert min(sizes[-4:]) - min(sizes[8:12]) < bucket / 2


@pytest.fixture
def largest_last(job, model, tmp_path):
    """Each row and each size of window in a pack adds to the time that planning takes, so there are few."""
    sizes = [(56, 56)] * 3 + [(560, 560)]
    rows = [
        chat("<image>Q", "A", images=[str(toys.noise(tmp_path / f"{n}.png", *size))]) for n, size in enumerate(sizes)
    ]
    settings = job(rows=rows, model_name_or_path=model("deep"), num_train_epochs=1, per_device_train_batch_size=2)
    return settings | ALL_FULL | PLAIN_SGD


@pytest.mark.full
def test_a_tight_budget_holds_and_gives_the_same_weights(largest_last, tmp_path):
    estimated = seetune.estimate(largest_last)
    budget = 1.15 * estimated.least_bytes
    loose_peak = measured_peak(largest_last | {"output_dir": tmp_path / "loose"})
    assert measured_peak(largest_last | {"memory_budget": budget / GB}) <= budget < 0.7 * loose_peak
    assert json_of(largest_last["output_dir"], "run.json")["recomputed_layers"] > 0
    assert_same_update(
        *map(saved, (largest_last["model_name_or_path"], largest_last["output_dir"], tmp_path / "loose"))
    )


@pytest.mark.full
def test_the_least_budget_is_met_by_the_frugal_plan(job, model, capsys):
    settings = job(rows=[chat("Q" * 1500, "A" * 100)] * 2, model_name_or_path=model("deep"), max_steps=2, **LORA)
    least = seetune.estimate(settings).least_bytes
    assert measured_peak(settings | {"memory_budget": least / GB}) == pytest.approx(least, rel=0.1)
    assert "their inputs on disk, MLPs in pieces" in capsys.readouterr().err


@pytest.mark.full
def test_a_budget_that_nothing_fits_names_the_rows_before_any_weight_loads(largest_last):
    with (
        faults.no_loading(),
        pytest.raises(
            seetune.ResourceError, match=r"leanest plan needs .* for \S+rows.jsonl rows? (\d+, )*4\. Raise it"
        ),
    ):
        seetune.train(largest_last, memory_budget=0.001, pack_tokens=1)


def test_a_rehearsal_that_runs_out_starts_again_leaner(largest_last, capsys):
    with faults.out_of_memory_without_recomputing():
        assert seetune.train(largest_last).metrics["skipped_steps"] == 0
    assert "ran out of memory, so it starts again on a leaner plan" in capsys.readouterr().err


@pytest.mark.full
def test_a_rehearsal_above_the_budget_starts_again_leaner(largest_last, capsys):
    total, held = seetune.estimate(largest_last).bytes["total"], []

    def take_more(*_):
        held[:] = [None]
        held[:] = [torch.empty(total // 5, dtype=torch.uint8)]

    with before_pass(take_more):
        seetune.train(largest_last, memory_budget=1.05 * total / GB)
    assert re.search(r"The rehearsal took \S+ GB of \S+, so it starts again", capsys.readouterr().err)


@pytest.mark.full
def test_all_ranks_start_again_when_one_runs_out(largest_last, tmp_path, forked_ranks):
    """The fault comes with the user's metric, which each rank loads."""
    (tmp_path / "own.py").write_text("import faults\nfaults.out_of_memory_without_recomputing()\nf = lambda a, b: 1\n")
    settings = largest_last | {"zero_stage": 3, "custom_metric": f"{tmp_path}/own.py:f"}
    result = command("train", *flags(settings), env=os.environ | {"NPROC_PER_NODE": "2"})
    assert result.returncode == 0, result.stderr
    assert re.search("rank 1 ran out of memory while rehearsing.* All ranks start again", result.stderr)


def test_running_out_later_names_the_rows_and_keeps_the_checkpoint(job):
    settings = job(save_strategy="steps", save_steps=1, disable_shuffling=True, max_steps=2)
    with (
        faults.in_step_of(9, faults.out_of_memory),
        pytest.raises(seetune.ResourceError, match="rows 9, 10, 11.*Lower memory_budget"),
    ):
        seetune.train(settings)
    seetune.train(settings)
    assert json_of(settings["output_dir"], "run.json")["first_step"] == 1


@pytest.mark.full
def test_the_disk_is_foreseen_and_too_little_is_reported_at_the_start(job, model, tmp_path, monkeypatch, capsys):
    settings = job(model_name_or_path=model("deep"), save_strategy="steps", save_steps=1, max_steps=3, **ALL_FULL)
    estimated = seetune.estimate(settings)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=estimated.checkpoint_bytes))
    with pytest.raises(seetune.ResourceError, match="for each of 3 checkpoints"):
        seetune.train(settings)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=estimated.disk_bytes - 1))
    output = seetune.train(settings).output_dir
    assert re.search("warning: output_dir: .* free", capsys.readouterr().err)
    assert sum(file.stat().st_size for file in output.rglob("*")) == pytest.approx(estimated.disk_bytes, rel=0.1)


class TestFromTheConfigAlone:
    @pytest.mark.full
    @pytest.mark.parametrize("family", toys.KNOWN)
    def test_every_family_counts_as_a_real_run_does(self, job, checkpoint, tmp_path, family, capsys):
        shutil.copy(checkpoint(family) / "config.json", tmp_path)
        changes = modes("lora", "full", "lora") | {"lora_target": "all,experts" if "moe" in family else "all"}
        estimated = seetune.estimate(
            changes, model_name_or_path=tmp_path, cutoff_len=300, per_device_train_batch_size=1
        )
        output = seetune.train(job(family, max_steps=1, **changes)).output_dir
        assert estimated.trainable_parameters == sum(
            t.numel() for n, t in saved(output).items() if "pos_embed" not in n or "lora" in n
        )
        assert estimated.fits
        assert estimated.bytes["activations"] > 0

    @pytest.mark.parametrize(
        ("name", "parameters"),
        [
            pytest.param("Qwen2.5-VL-3B-Instruct", 3_754_622_976, marks=pytest.mark.full),
            pytest.param("Qwen-VL-Chat", 9_656_935_168, marks=pytest.mark.full),
            pytest.param("Kimi-VL-A3B-Instruct", 16_407_656_048, marks=pytest.mark.full),
            pytest.param("Qwen3-VL-30B-A3B-Instruct", 31_070_754_032, marks=pytest.mark.full),
            pytest.param("Qwen3.5-0.8B", 852_985_920, marks=pytest.mark.full),
        ],
    )
    def test_the_published_configs(self, reference_folder, name, parameters):
        folder = reference_folder / "model-configs" / name
        estimated = seetune.estimate(
            model_name_or_path=folder, bf16=True, per_device_train_batch_size=1, cutoff_len=512
        )
        assert estimated.parameters == parameters
        assert estimated.bytes["weights"] == pytest.approx(2 * parameters, rel=0.03)

    def fastest_that_fits(self, folder, cutoff_len, gigabytes):
        """The first lines that are proposed for full tuning on eight GPUs, and the estimate with them."""
        settings = {"model_name_or_path": folder, "bf16": True, "finetuning_type": "full", "cutoff_len": cutoff_len}
        settings |= {"per_device_train_batch_size": 1}
        result = command("estimate", *flags(settings), "--gpus", "8", "--gpu-memory", gigabytes)
        assert "It does not fit" in result.stdout
        fastest = yaml.safe_load(result.stdout.split("fastest first:\n\n")[1].split("\n\n")[0])
        return fastest, seetune.estimate(settings | fastest, gpus=8, gpu_memory=gigabytes)

    @pytest.mark.full
    def test_what_does_not_fit_gets_lines_that_do(self, model):
        assert self.fastest_that_fits(model("wordy"), 100, 0.035)[1].fits

    @pytest.mark.full
    def test_a_7b_model_fits_eight_gpus_at_stage_3(self, reference_folder):
        fastest, pasted = self.fastest_that_fits(reference_folder / "model-configs/Qwen2.5-VL-7B-Instruct", 1024, 40)
        assert fastest == {"zero_stage": 3}
        assert pasted.fits
        assert pasted.bytes["optimizer"] == pasted.trainable_parameters * 8 // 8
