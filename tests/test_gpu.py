"""`make gpu-check`: every feature on CUDA, with toy models and no network. `make test` runs it on a simulated H100."""

import feedback
import pytest
import reference
import torch
import toys
from cards import CUDA, assert_matches_reference, become, is_modern, need_modern, only_real, only_simulated
from factors import tiers
from harness import ALL_FULL, assert_same_update, json_of, log_of, modes, saved
from measuring import measured_peak
from preferences import textbook
from quantized import in_four_bits, stock_four_bits
from reference import NF4, stock_quantized
from simulated_cuda import CARDS, gpu
from teaching import plain_loss, qwen_teacher
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import FAMILIES, KNOWN, alike_rows

import seetune
from seetune.model import attention
from seetune.model import kernel_check as self_check
from seetune.model.packed import PackedModel

pytestmark = pytest.mark.gpu
LORA = modes("lora", "full", "lora")
FLOAT32 = {"bf16": False}
HALF_TOLERANCE = 5e-2


@pytest.mark.parametrize("width", tiers(quick=[(72,)], full=[(64,), (72,), (80,), (128,)]))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", attention.KERNELS)
def test_kernels_agree_with_the_formula(kernel, dtype, width):
    if kernel == "varlen" or dtype == torch.bfloat16:
        need_modern()
    assert self_check.kernel_error(attention.KERNELS[kernel], [width], CUDA, dtype, windowed=True) < 1.5e-2


@pytest.mark.parametrize("card", tiers(quick=[("H100",)], full=[(card,) for card in CARDS]))
def test_three_keys_train_fast_and_the_result_answers(card, checkpoint, tmp_path, capsys):
    become(card)
    images = [str(tmp_path / f"{colour}.png") for colour in ("red", "blue")]
    for image in images:
        toys.Image.new("RGB", (60, 60), image.rpartition("/")[2][:-4]).save(image)
    rows = [toys.chat("<image>Q", "Ry", images=images[:1]), toys.chat("<image>Q", "Bl", images=images[1:])]
    dataset = str(toys.write_rows(tmp_path / "rows.jsonl", [*rows, toys.chat("Q", "No")]))
    three_keys = {"model_name_or_path": checkpoint("qwen2_5_vl"), "dataset": dataset, "output_dir": tmp_path / "run"}
    teaching = {"learning_rate": 2e-2, "max_steps": 40, "additional_target": "lm_head", "plot_loss": False}
    run = seetune.train(three_keys | teaching).output_dir
    facts = json_of(run, "run.json")["facts"]
    assert facts["Runs on"].endswith(f"in {'float16' if card == 'T4' else 'bfloat16'} with float32 master weights")
    assert f"{'sdpa' if card == 'T4' else 'varlen'} attention" in facts["Packs"]
    assert seetune.eval(run, eval_dataset=dataset, max_new_tokens=4).tuned["exact_match"] == 1
    assert seetune.chat(run, "Q") == "No"
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert warnings == [
        "warning: The model was trained on 3 of these rows, so its scores are too good.",
        "warning: Evaluation shares 2 pictures with training, so the scores of 2 rows are too good:",
    ]


@pytest.mark.parametrize("family", tiers(quick=["llava"], full=["qwen2_5_vl", "qwen3_5_moe", "kimi_vl"]))
def test_float32(job, mixed_rows, family):
    """Every family runs on the device in `test_float16`."""
    assert_matches_reference(job(family, **LORA, **FLOAT32), mixed_rows, tolerance=1e-4)


@pytest.mark.parametrize("family", tiers(quick=[("qwen3_5_moe",), ("smolvlm",)], full=[(f,) for f in KNOWN]))
def test_bfloat16_on_the_varlen_kernel(job, checkpoint, mixed_rows, capsys, family):
    need_modern()
    settings = job(family, **ALL_FULL)
    if family.startswith("qwen3_5"):
        # Their toys magnify rounding. Stored in bfloat16, even the stock model's vision part is off by 4 to 5%.
        settings["model_name_or_path"] = str(checkpoint(family, torch.float32))
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    assert "varlen attention," in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "card"),
    tiers(quick=[("qwen3_vl", "T4")], full=[*((family, "T4") for family in FAMILIES), ("qwen2_5_vl", "H100")]),
)
def test_float16(job, mixed_rows, family, card):
    become(card)
    settings = job(family, **ALL_FULL, fp16=True)
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    assert seetune.eval(settings["output_dir"], eval_dataset=settings["dataset"], rows=2, max_new_tokens=2).answers


@pytest.mark.parametrize(
    "sharding",
    [{"offload": "cpu", "zero_stage": 3}, pytest.param({"engine": "deepspeed", "zero_stage": 3}, marks=only_real)],
    ids=["fsdp", "deepspeed"],
)
def test_engines(job, mixed_rows, forked_ranks, sharding):
    pytest.importorskip(sharding.get("engine", "torch"))
    assert_matches_reference(job(**ALL_FULL, **sharding), mixed_rows, tolerance=HALF_TOLERANCE)


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("stage", range(4))
def test_two_gpus(job, mixed_rows, monkeypatch, forked_ranks, stage):
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    settings = job(**ALL_FULL, zero_stage=stage, per_device_train_batch_size=2)
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    run = json_of(settings["output_dir"], "run.json")
    assert run["facts"]["Runs on"].startswith(f"2 ranks, {torch.cuda.get_device_name()}")


@pytest.mark.parametrize("changes", [{}, pytest.param({"torch_compile": True}, marks=only_real)], ids=str)
def test_shared_prefixes_and_cached_features(job, tmp_path, changes):
    rows = alike_rows([str(toys.noise(tmp_path / f"{name}.png", 90, 60)) for name in "ab"])
    settings = job(rows=rows, **modes("frozen", "full", "lora"), **changes)
    assert_matches_reference(settings, rows, tolerance=HALF_TOLERANCE)


@pytest.mark.full
def test_the_leanest_plan_with_a_copy_for_each_row(job, mixed_rows, frugal):
    rows = mixed_rows[:2] * 2
    settings = job(rows=rows, **ALL_FULL, **FLOAT32, pack_tokens=1, cutoff_len=9999)
    assert_matches_reference(settings, rows, step_rows=2, tolerance=1e-4)
    assert json_of(settings["output_dir"], "run.json")["frugal"]


@pytest.mark.full
def test_video(job, rows_with_video):
    assert_matches_reference(job(rows=rows_with_video, **ALL_FULL), rows_with_video, tolerance=HALF_TOLERANCE)


def test_preference_pairs(job, pairs):
    settings = job(rows=pairs, stage="dpo", **modes("frozen", "full", "lora"))
    assert_matches_reference(settings, pairs, loss_of=textbook(settings), tolerance=HALF_TOLERANCE)


def test_distillation(job, mixed_rows):
    rows = mixed_rows[:4]
    settings = job(rows=rows, stage="distill", teacher_model=qwen_teacher(), **modes("frozen", "full", "lora"))
    off_policy = settings | {"distill_on_policy": False}
    assert_matches_reference(off_policy, rows, loss_of=plain_loss(off_policy, rows), tolerance=HALF_TOLERANCE)
    result = seetune.train(settings, max_completion_length=4, max_steps=1, val_size=1, overwrite_output_dir=True)
    assert log_of(result.output_dir)[0]["sampling/sampling_logp_difference/max"] < 0.2
    assert 0 < result.metrics["eval_loss"] < 10


@pytest.mark.full
def test_good_and_bad_answers(job, mixed_rows):
    rows = feedback.with_marks(mixed_rows)
    settings = job(rows=rows, stage="kto", bf16=False, **modes("frozen", "full", "lora"))
    settings["eval_dataset"] = settings["dataset"]
    assert_matches_reference(settings, rows, loss_of=feedback.textbook(settings, rows), tolerance=HALF_TOLERANCE)


@pytest.mark.full
def test_qlora(job, mixed_rows):
    settings = job("qwen2_vl", quantization_bit=4, **LORA)
    assert_matches_reference(settings, mixed_rows, load=stock_quantized(4, **NF4), tolerance=HALF_TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("card", ["H100", "T4"])
def test_a_checkpoint_that_is_stored_in_four_bits(job, checkpoint, mixed_rows, card):
    become(card)
    settings = job(model_name_or_path=str(in_four_bits(checkpoint("qwen2_5_vl"))), **LORA)
    assert_matches_reference(settings, mixed_rows, load=stock_four_bits, tolerance=HALF_TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("optim", ["adamw_8bit", "adamw_torch"])
def test_a_resume_continues_the_run(job, tmp_path, optim):
    """Not bit for bit: flash attention adds up its gradients in any order, and 8-bit state is stored rounded."""
    settings = job("qwen_vl", finetuning_type="full", learning_rate=1e-3, max_steps=4, optim=optim)
    settings |= {"per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2}
    whole = seetune.train(settings).output_dir
    resumed = seetune.train(settings, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path / "resumed")
    assert json_of(resumed.output_dir, "run.json")["first_step"] == 2
    assert_same_update(saved(whole / "checkpoint-2"), saved(resumed.output_dir), saved(whole), HALF_TOLERANCE)


@pytest.mark.full
def test_8_bit_adamw_follows_adamw_and_never_waits(job, tmp_path, monkeypatch):
    settings = job("qwen_vl", finetuning_type="full", learning_rate=1e-3, max_steps=3, per_device_train_batch_size=1)
    exact = seetune.train(settings, output_dir=tmp_path / "exact").output_dir
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_, wait=torch.cuda.synchronize: waits.append(wait()))
    few_bits = seetune.train(settings, optim="adamw_8bit").output_dir
    assert len(waits) == 1  # in the check before saving
    losses = ([line["loss"] for line in log_of(run)] for run in (few_bits, exact))
    assert next(losses) == pytest.approx(next(losses), rel=1e-2)


def test_the_host_never_waits_inside_a_pass(job, monkeypatch):
    """From the start of each forward pass to the end of its backward pass, the rehearsal's too."""
    backward, passes = torch.autograd.backward, []

    def forbid_waits(module, _):
        if isinstance(module, PackedModel) and module.training and torch.is_grad_enabled():
            torch.cuda.set_sync_debug_mode("error")
            passes.append(module)

    def backward_then_allow_waits(*arguments, **options):
        backward(*arguments, **options)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(torch.autograd, "backward", backward_then_allow_waits)
    try:
        with register_module_forward_pre_hook(forbid_waits):
            assert seetune.train(job(**LORA, num_train_epochs=1)).metrics["skipped_steps"] == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(passes) > 2


@pytest.mark.full
@only_simulated
def test_nor_between_the_passes_of_a_step(job):
    def waits(rows):
        gpu.waits.clear()
        settings = job(**LORA, pack_tokens=1, per_device_train_batch_size=rows, max_steps=1, overwrite_output_dir=True)
        seetune.train(settings)
        return gpu.waits.total()

    assert waits(1) >= waits(4) > 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """On a real card, so large that the allocator's rounding and cuBLAS's workspace are small beside it."""
    width, layers, vocabulary = (128, 6, 2000) if gpu.installed else (512, 24, 50_000)
    parts = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=width, layers=layers)
    parts[0].text_config.vocab_size = vocabulary
    parts[0].text_config.num_key_value_heads = 1
    return toys.save_checkpoint(tmp_path_factory.mktemp("large"), *parts)


def assert_estimate_holds(settings, rel):
    assert seetune.estimate(settings, gpus=1).bytes["total"] == pytest.approx(measured_peak(settings), rel=rel)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "half", "recomputed"), [("lora", True, 0), ("lora", False, 99), ("full", False, 0), ("full", True, 4)]
)
def test_the_estimate_is_within_a_tenth_of_the_peak(job, mixed_rows, large, kind, half, recomputed):
    rows = mixed_rows * (1 if gpu.installed else 8)
    settings = job(rows=rows, model_name_or_path=large, finetuning_type=kind, max_steps=2, **{} if half else FLOAT32)
    settings |= {"recompute_layers": recomputed, "per_device_train_batch_size": len(rows), "train_on_prompt": True}
    assert_estimate_holds(settings, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("card", ["H100", "T4"])
def test_the_estimate_holds_when_prefixes_are_shared(job, large, tmp_path, card):
    become(card)
    side = 336 if gpu.installed else 756
    images = [str(toys.noise(tmp_path / f"{number}.png", side, side)) for number in range(2 if gpu.installed else 8)]
    rows = [toys.chat(f"<image>{number}?", "An answer.", images=[image]) for image in images for number in range(8)]
    settings = job(rows=rows, model_name_or_path=large, per_device_train_batch_size=len(rows), max_steps=1)
    assert_estimate_holds(settings, rel=0.05 if gpu.installed else 0.1)


@pytest.mark.full
def test_an_export_merges_on_the_device(job, mixed_rows, tmp_path):
    run = seetune.train(job(max_steps=2, learning_rate=1e-2)).output_dir
    result = seetune.export(run, tmp_path / "merged", export_device="auto")
    assert result.dtype == ("bfloat16" if is_modern() else "float32")
    base = job()["model_name_or_path"]
    models = reference.load(result.folder), reference.load(base, run), reference.load(base)
    merged, apart, untrained = (reference.step_loss(m, reference.processor_of(base), mixed_rows[:1]) for m in models)
    assert abs(merged - apart) < 0.1 * abs(untrained - apart)
