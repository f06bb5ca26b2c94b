"""`make gpu-check`: what only a CUDA device can show. It uses toy models, so it needs no network."""

import faults
import pytest
import torch
import toys
from harness import ALL_FULL, assert_matches_reference, json_of, modes
from measuring import measured_peak
from test_reuse import alike_rows
from toys import FAMILIES, KNOWN

import seetune
from seetune.engines.native import NativeEngine
from seetune.model import attention

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def one_gpu_and_true_float32(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "1")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("width", [64, 72, 80, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", ["varlen", "sdpa"])
def test_kernels_agree_with_the_plain_one(kernel, dtype, width):
    assert attention.disagreement(attention.KERNELS[kernel], CUDA, dtype, width) < 1.5e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_float32(job, mixed_rows, family):
    assert_matches_reference(job(family, **modes("lora", "full", "lora")), mixed_rows, tolerance=1e-4)


@pytest.mark.parametrize(("family", "precision"), [*((family, "bf16") for family in KNOWN), ("qwen2_5_vl", "fp16")])
def test_half_precision_on_the_varlen_kernel(job, mixed_rows, capsys, family, precision):
    assert_matches_reference(job(family, **ALL_FULL, **{precision: True}), mixed_rows, tolerance=5e-2)
    assert "varlen attention," in capsys.readouterr().err


@pytest.mark.parametrize("sharding", [{"offload": "cpu", "zero_stage": 3}, {"engine": "deepspeed", "zero_stage": 3}])
def test_engines_on_nccl(job, mixed_rows, sharding):
    pytest.importorskip(sharding.get("engine", "torch"))
    assert_matches_reference(job(**ALL_FULL, **sharding, bf16=True), mixed_rows, tolerance=5e-2)


@pytest.mark.parametrize("stage", range(4))
def test_two_gpus(job, mixed_rows, monkeypatch, stage):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    settings = job(**ALL_FULL, zero_stage=stage, bf16=True, per_device_train_batch_size=2)
    assert_matches_reference(settings, mixed_rows, tolerance=5e-2)
    assert len(json_of(settings["output_dir"], "run.json")["ranks"]) == 2


def test_fused_adamw_and_the_retry_on_the_safe_kernel(job):
    with faults.on_row(6, faults.nan_gradient_on_fast_kernel):
        assert seetune.train(job(bf16=True, max_steps=4)).metrics["skipped_steps"] == 0


@pytest.mark.parametrize("changes", [{}, {"torch_compile": True}], ids=["eager", "compiled"])
def test_shared_prefixes_and_cached_features(job, tmp_path, changes):
    rows = alike_rows([str(toys.noise(tmp_path / f"{name}.png", 90, 60)) for name in "ab"])
    assert_matches_reference(
        job(rows=rows, bf16=True, **modes("frozen", "full", "lora"), **changes), rows, tolerance=5e-2
    )


def test_the_frugal_plan_with_a_copy_for_each_row(job, mixed_rows, frugal):
    assert_matches_reference(job(**ALL_FULL, pack_tokens=1), mixed_rows, tolerance=1e-4)


def test_the_host_never_waits_inside_a_pass(job, monkeypatch):
    accumulate = NativeEngine.accumulate

    def strictly(*arguments, **options):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return accumulate(*arguments, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(NativeEngine, "accumulate", strictly)
    assert seetune.train(job(bf16=True, **modes("lora", "full", "lora"))).metrics["skipped_steps"] == 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """So large that the allocator's rounding and cuBLAS's workspace are small beside it."""
    parts = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=512, layers=24)
    parts[0].text_config.vocab_size = 50_000
    return toys.save_checkpoint(tmp_path_factory.mktemp("large"), *parts)


@pytest.mark.parametrize("recomputed", [0, 12, 99])
@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_estimate_is_within_a_tenth_of_the_peak(job, mixed_rows, large, kind, bf16, recomputed):
    settings = job(rows=mixed_rows * 8, model_name_or_path=large, finetuning_type=kind, bf16=bf16, max_steps=2)
    settings |= {"recompute_layers": recomputed, "per_device_train_batch_size": 88, "train_on_prompt": True}
    assert seetune.estimate(settings, gpus=1).bytes["total"] == pytest.approx(measured_peak(settings), rel=0.1)


def test_answers_and_an_export(job, tmp_path):
    rows = [toys.chat("<image>Q", "Yes", images=[str(toys.noise(tmp_path / "a.png", 60, 60))]), toys.chat("Q", "No")]
    settings = job(rows=rows, bf16=True, learning_rate=1e-2, max_steps=60, additional_target="lm_head")
    run = seetune.train(settings, eval_dataset=settings["dataset"], max_new_tokens=6).output_dir
    assert seetune.eval(run).tuned["exact_match"] == 1
    assert seetune.chat(seetune.export(run, tmp_path / "merged", export_device="auto").folder, "Q") == "No"
