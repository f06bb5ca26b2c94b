"""What can go wrong on a user's GPU machine: no network, no compiler, little memory, an old card or an old driver."""

import os
import shutil

import faults
import pytest
import reference
import torch
import toys
import yaml
from cards import assert_matches_reference, become, need_modern, only_simulated
from harness import ALL_FULL, ROOT, assert_same_update, json_of, log_of, modes, saved
from simulated_cuda import gpu
from transformers import AutoProcessor

import seetune
from seetune.commands.digits import write_digits

pytestmark = pytest.mark.gpu
LORA = modes("lora", "full", "lora")


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl"])
def test_no_command_asks_the_hub_for_a_kernel(job, monkeypatch, family):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    settings = job(family, max_steps=1, val_size=1, save_strategy="epoch", max_new_tokens=2)
    run = seetune.train(settings).output_dir  # the hub is offline, so a look-up would raise
    assert (run / "checkpoint-1/adapter_model.safetensors").exists()
    assert len(seetune.eval(run).answers) == 1
    assert isinstance(seetune.chat(run, "Q"), str)


@pytest.mark.full
@only_simulated
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_cudnn_attention_is_never_used(job, tmp_path, family):
    become("H100")
    rows = [toys.chat("<image>Q", "A", images=[str(toys.noise(tmp_path / "a.png", 224, 224))])]
    run = seetune.train(job(family, rows=rows, max_steps=1, **LORA)).output_dir
    seetune.chat(run, "Q", max_new_tokens=2)
    assert gpu.kernels["cuDNN attention"] == 0
    assert family == "llava" or "varlen attention" in json_of(run, "run.json")["facts"]["Packs"]


@only_simulated
def test_keys_are_not_repeated_for_each_query_head(job):
    need_modern()
    seetune.train(job(rows=[toys.chat("Q", "A")], max_steps=1, flash_attn="auto"))
    at_start = gpu.kernels["flash attention, 4 heads on 4"]
    assert gpu.kernels["flash attention, 4 heads on 2"] > at_start > 0


@only_simulated
@pytest.mark.parametrize("kernel", ["auto", "eager"])
def test_a_run_needs_no_compiler(job, capsys, kernel):
    gpu.has_compiler = False
    rows = [toys.chat("The same question", "A")] * 2  # the second row keeps a single token to itself
    assert seetune.train(job(rows=rows, max_steps=1, flash_attn=kernel)).metrics["skipped_steps"] == 0
    assert "warning: The" not in capsys.readouterr().err
    assert gpu.kernels["compiled by Triton"] == 0


@pytest.mark.full
@only_simulated
@pytest.mark.parametrize(
    ("family", "plan"),
    [("qwen2_5_vl", "fastest"), ("kimi_vl", "recomputed"), ("llava", "fastest"), ("qwen2_5_vl", "leanest")],
)
def test_the_retry_after_a_nan_fits_where_the_steps_do(job, request, family, plan):
    if plan == "leanest":
        request.getfixturevalue("frugal")
    memory = gpu.memory

    def leave_little_to_spare(*_):
        if gpu.memory == memory:
            gpu.memory = 1.1 * gpu.peak

    rows = [toys.chat(letter * 1000, "A") for letter in "abc"]
    settings = job(family, rows=rows, per_device_train_batch_size=1, num_train_epochs=1, disable_shuffling=True)
    with (
        faults.in_step_of(1, lambda *_: torch.cuda.reset_peak_memory_stats()),
        faults.in_step_of(2, leave_little_to_spare),
        faults.on_row(2, faults.nan_gradient),
    ):
        result = seetune.train(settings, **{"recompute_layers": 99} if plan == "recomputed" else {})
    assert (result.metrics["skipped_steps"], gpu.memory < memory) == (1, True)
    assert json_of(result.output_dir, "run.json")["frugal"] == (plan == "leanest")


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "trains"), [("qwen2_5_vl", modes("frozen", "frozen", "lora")), ("qwen2_5_vl", LORA), ("smolvlm", LORA)]
)
def test_float16_trains_although_the_vision_encoder_overflows(job, checkpoint, mixed_rows, tmp_path, family, trains):
    become("T4")
    model = reference.load(checkpoint(family))
    layers = model.model.vision_model.encoder.layers if family == "smolvlm" else model.model.visual.blocks
    last = layers[-1].mlp.fc2 if family == "smolvlm" else layers[-1].mlp.down_proj
    last.weight.data *= 6e4 / last.weight.abs().max()
    largest = []
    with layers[-1].register_forward_hook(lambda _, __, output: largest.append(output.abs().max().item())):
        reference.step_loss(model, reference.processor_of(checkpoint(family)), mixed_rows[:1])
    assert largest[0] > 70_000
    model.save_pretrained(tmp_path / "loud")
    AutoProcessor.from_pretrained(checkpoint(family)).save_pretrained(tmp_path / "loud")
    settings = job(model_name_or_path=str(tmp_path / "loud"), **trains)
    assert_matches_reference(settings, mixed_rows, tolerance=5e-2)
    evaluated = seetune.eval(settings["output_dir"], eval_dataset=settings["dataset"], max_new_tokens=2, base=False)
    assert 0 < evaluated.tuned["loss"] < 10
    if trains != LORA:  # once, since it starts a process
        assert seetune.export(settings["output_dir"], tmp_path / "merged").dtype == "float32"


def test_the_advice_for_float16_suits_a_card_without_bfloat16(job):
    become("T4")
    with faults.on_row(1, faults.nan_loss(1)), pytest.raises(seetune.NonFiniteError, match="bf16: false, for float32"):
        seetune.train(job(disable_shuffling=True, max_steps=1))


@only_simulated
class TestPrecision:
    @pytest.mark.full
    @pytest.mark.parametrize(
        ("card", "keys", "wanted"),
        [
            ("H100", {"bf16": False}, "float32"),
            ("H100", {"fp16": False}, "bfloat16"),
            ("T4", {"bf16": False}, "float32"),
            ("T4", {"fp16": False}, "float32"),
            ("T4", {"bf16": False, "fp16": True}, "float16"),
        ],
    )
    def test_a_key_that_is_named_holds(self, job, card, keys, wanted):
        become(card)
        run = seetune.train(job(rows=[toys.chat("Q", "A")], max_steps=1, **keys)).output_dir
        assert f", in {wanted}" in json_of(run, "run.json")["facts"]["Runs on"]

    def test_bfloat16_is_refused_where_the_card_has_none(self, job):
        become("T4")
        with pytest.raises(seetune.ConfigError, match="the T4 has no bfloat16. Replace that key with fp16: true"):
            seetune.train(job(bf16=True))

    @pytest.mark.full
    @pytest.mark.parametrize(("before", "wanted"), [({"bf16": False}, "float32"), ({}, "float16")])
    def test_a_resume_keeps_the_precision_that_the_run_began_in(self, job, tmp_path, before, wanted):
        become("T4")
        settings = job(rows=[toys.chat("Q", "A")], max_steps=2, save_strategy="steps", save_steps=1)
        run = seetune.train(settings | before).output_dir
        shutil.rmtree(run / "checkpoint-2")
        (run / "adapter_model.safetensors").unlink()
        become("H100")
        seetune.train(settings)
        assert json_of(run, "run.json")["first_step"] == 1
        assert f", in {wanted}" in json_of(run, "run.json")["facts"]["Runs on"]
        assert yaml.safe_load((run / "seetune_config.yaml").read_text())["fp16"] == (wanted == "float16")

    @pytest.mark.full
    def test_a_bfloat16_run_says_how_it_goes_on_where_the_card_has_none(self, job):
        become("H100")
        settings = job(rows=[toys.chat("Q", "A")], max_steps=2, save_strategy="steps", save_steps=1)
        run = seetune.train(settings).output_dir
        shutil.rmtree(run / "checkpoint-2")
        (run / "adapter_model.safetensors").unlink()
        become("T4")
        with pytest.raises(seetune.ConfigError, match="which the T4 lacks.*fp16: true and force_resume: true"):
            seetune.train(settings)
        seetune.train(settings, fp16=True, force_resume=True)
        assert json_of(run, "run.json")["first_step"] == 1

    def test_a_run_from_before_the_default_changed_stays_in_float32(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1", tmp_path / "copy"))
        unset = dict.fromkeys(("bf16", "fp16", "use_cpu"))
        run = seetune.train("run/seetune_config.yaml", **unset).output_dir
        assert json_of(run, "run.json")["facts"]["Runs on"].endswith(f"{gpu.name}, in float32")
        assert_same_update(saved(run / "checkpoint-2"), saved(run), saved("result"), tolerance=1e-4)

    @pytest.mark.full
    @pytest.mark.parametrize("keys", [{}, {"fp16": True}])
    def test_a_bfloat16_run_answers_on_a_card_without(self, job, capsys, keys):
        become("H100")
        run = seetune.train(job(rows=[toys.chat("Q", "A")], max_steps=1, bf16=True)).output_dir
        become("T4")
        capsys.readouterr()
        seetune.chat(run, "Q", max_new_tokens=2, **keys)
        said = capsys.readouterr().err
        assert ("so the model runs in float16" in said, "attention kernel" in said) == (not keys, False)


def test_memory_segments_are_expandable_without_a_launcher(job, monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    seetune.train(job(rows=[toys.chat("Q", "A")], max_steps=1))
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


@only_simulated
def test_a_card_that_the_build_has_no_kernels_for_is_named(job, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(gpu, "wait", fail)
    with pytest.raises(seetune.ConfigError, match="no kernel image.*build for CUDA 12"):
        seetune.train(job())


def test_the_retry_on_the_safe_kernel_saves_the_step(job, mixed_rows):
    with faults.on_row(6, faults.nan_gradient_on_fast_kernel):
        assert_matches_reference(job(**ALL_FULL), mixed_rows, tolerance=5e-2)


@pytest.mark.full
@pytest.mark.long
def test_the_real_smolvlm_learns_digits_offline_with_no_precision_named(tmp_path, real_smolvlm):
    write_digits(tmp_path)
    settings = {"model_name_or_path": real_smolvlm, "dataset": str(tmp_path / "train.jsonl")}
    settings |= {"output_dir": tmp_path / "run", "image_size": 128, "learning_rate": 1e-3, "max_steps": 5}
    run = seetune.train(settings, per_device_train_batch_size=4, logging_steps=1, plot_loss=False).output_dir
    assert "float16 with float32 master weights" in json_of(run, "run.json")["facts"]["Runs on"]
    losses = [line["loss"] for line in log_of(run)]
    assert losses[-1] < 0.5 * losses[0]
    held_out = {"eval_dataset": str(tmp_path / "test.jsonl"), "rows": 2, "base": False, "loss": False}
    answers = [answer.predict for answer in seetune.eval(run, **held_out, max_new_tokens=3).answers]
    image = min((tmp_path / "images").iterdir())
    answers.append(seetune.chat(run, "What digit is this?", image=image, max_new_tokens=3))
    assert [answer.isdecimal() for answer in answers] == [True] * 3


@pytest.mark.full
def test_tf32_reaches_torchs_matrix_products(job, tmp_path):
    settings = job(bf16=False, max_steps=1)
    seetune.train(settings)
    assert torch.get_float32_matmul_precision() == "highest"
    try:
        seetune.train(settings, tf32=True, output_dir=tmp_path / "rounded")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
