"""`make gpu-check`: Triton's kernels for the norm, the rotary embedding and the MLP's gate."""

import pytest
import reference
import torch
from cards import CUDA, assert_matches_reference, need_modern, only_simulated
from compile_kernels import with_adapters
from factors import tiers
from harness import ALL_FULL, modes
from peft import LoraConfig, inject_adapter_in_model
from simulated_cuda import gpu
from toys import chat, noise
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from seetune.model import gpu_kernel_check
from seetune.model.fused import fuse
from seetune.model.gpu_kernel_check import TITLES, TOKENS, Case

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
LORA = modes("lora", "full", "lora")


@pytest.fixture(autouse=True)
def triton(fresh_gpu, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("SIMULATED_TRITON", "1")  # for ranks
    gpu.runs_triton = True


CASES = {
    "Llama's norm": Case("normalize", ((TOKENS, 1280), (1280,)), (1e-6, 0.0, False)),
    "Gemma 3's norm": Case("normalize", ((TOKENS, 3, 24), (24,)), (1e-1, 1.0, True)),
    "shared keys": Case("rotate", ((TOKENS, 28, 128), (TOKENS, 4, 128)), rotary_width=128),
    "a vision encoder's heads": Case("rotate", ((TOKENS, 16, 80),) * 2, rotary_width=80),
    "a part of each head": Case("rotate", ((TOKENS, 8, 256), (TOKENS, 2, 256)), rotary_width=64),
    "SiLU in pieces": Case("gated", ((TOKENS, 4864),) * 2, ("silu",)),
    "GELU": Case("gated", ((TOKENS, 428),) * 2, ("gelu",)),
    "rank 8": with_adapters(428, 8, "silu"),
    "rank 1": with_adapters(128, 1, "gelu"),
    "rank 40": with_adapters(130, 40, "gelu"),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_the_plain_form(name, dtype):
    if dtype == torch.bfloat16:
        need_modern()
    assert gpu_kernel_check.error_of(CASES[name], CUDA, dtype) < TOLERANCES[dtype]


@pytest.mark.full
@pytest.mark.long
def test_so_does_the_norm_over_many_heads():
    case = Case("normalize", ((TOKENS, 1024, 64), (64,)), (1e-6, 0.0, False))
    assert gpu_kernel_check.error_of(case, CUDA, torch.float32) < TOLERANCES[torch.float32]
    assert not gpu.installed or gpu.launches["_block_rms_norm_backward_kernel"]


@pytest.mark.parametrize("bias", [False, True])
def test_a_frozen_mlp_of_an_odd_width_is_padded_to_the_same_result(bias):
    torch.manual_seed(0)
    mlp = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=21, mlp_bias=bias)).requires_grad_(False)
    hidden = torch.randn(5, 32)
    wanted = mlp(hidden)
    fuse(mlp.to(CUDA), [mlp], [], (), gpu_kernel_check.KERNELS)
    torch.testing.assert_close(mlp(hidden.to(CUDA)).cpu(), wanted)
    assert not gpu.installed or gpu.launches["constant_pad_nd"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "trains", "dtype"),
    tiers(
        quick=[("qwen2_5_vl", "lora", "bfloat16")],
        full=[
            *(("qwen2_5_vl", "lora", dtype) for dtype in ("float32", "float16")),
            *((family, "full", "float32") for family in ("qwen2_5_vl", "smolvlm")),
            *((family, "lora", "float32") for family in ("qwen3_vl", "qwen3_5_moe")),
        ],
    ),
)
def test_a_run_on_the_kernels_matches_the_reference(job, tmp_path, capsys, family, trains, dtype):
    """The interpreter takes each token by itself, so there is one small step."""
    rows = [chat("<image>Q", "Yes", images=[str(noise(tmp_path / "a.png", 56, 56))])]
    if dtype == "bfloat16":
        need_modern()
    precision = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    settings = job(family, rows=rows, **LORA if trains == "lora" else ALL_FULL, **precision)
    assert_matches_reference(settings, rows, tolerance=1e-4 if dtype == "float32" else 5e-2)
    said = " ".join(capsys.readouterr().err.split())
    assert "does not run here" not in said
    assert "differs from" not in said
    assert not gpu.installed or "Triton's kernel" not in said  # on a real card, one may lose at a toy's width


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("trains", [LORA, ALL_FULL], ids=["lora", "full"])
def test_so_does_one_on_two_sharded_gpus(job, tmp_path, monkeypatch, forked_ranks, capfd, trains):
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    rows = [chat("<image>Q", "Yes", images=[str(noise(tmp_path / "a.png", 56, 56))]), chat("Q", "No")]
    settings = job(rows=rows, **trains, bf16=False, zero_stage=3, per_device_train_batch_size=1)
    assert_matches_reference(settings, rows, tolerance=1e-4)
    said = capfd.readouterr().err
    assert "2 ranks" in said
    assert not gpu.installed or "Triton's kernel" not in said


def chosen_for(checkpoint):
    model = inject_adapter_in_model(LoraConfig(target_modules=r".*language.*_proj"), reference.load(checkpoint))
    names, notes = ("Qwen2_5_VLRMSNorm", "Qwen2_5_VLAttention", "Qwen2_5_VLVisionAttention"), []
    chosen = gpu_kernel_check.choose(model, names, CUDA, torch.float16, notes.append)
    return chosen, [note.text for note in notes if hasattr(note, "warning")]


def spoil(monkeypatch, change):
    """As a release of Liger might."""
    from liger_kernel.ops import rms_norm

    stock = rms_norm.rms_norm_backward
    monkeypatch.setattr(rms_norm, "rms_norm_backward", lambda *given, **options: change(*stock(*given, **options)))


def test_a_kernel_with_a_wrong_gradient_is_dropped(checkpoint, monkeypatch):
    spoil(monkeypatch, lambda by_input, by_weight: (by_input, 1.1 * by_weight))
    chosen, notes = chosen_for(checkpoint("qwen2_5_vl"))
    assert "normalize" not in chosen
    assert notes[0].startswith("Triton's kernel for the norm differs from the plain one")
    assert not gpu.installed or chosen == TITLES.keys() - {"normalize"}


def test_a_kernel_that_loses_is_dropped(checkpoint, monkeypatch):
    spoil(monkeypatch, lambda by_input, by_weight: (by_input.repeat(200, 1)[: len(by_input)], by_weight))
    chosen, notes = chosen_for(checkpoint("qwen2_5_vl"))
    assert "normalize" not in chosen
    assert notes[0].startswith("Triton's kernel for the norm takes")


@only_simulated
def test_without_a_compiler_one_note_names_all_kernels(checkpoint):
    gpu.has_compiler = False
    chosen, (note,) = chosen_for(checkpoint("qwen2_5_vl"))
    assert not chosen
    assert all(words in note for words in (*TITLES.values(), "Failed to find C compiler"))


@only_simulated
def test_a_kernel_is_charged_for_all_that_it_reads_and_writes():
    """Liger's gate takes three tensors forward. Backward it reads three, and overwrites two of them."""
    case = CASES["GELU"]
    inputs = case.inputs(5, CUDA, torch.float32)
    (output,) = case.outputs(gpu_kernel_check.KERNELS, inputs)
    output.backward(torch.ones_like(output))
    charged = {name: size / output.nbytes for name, size in gpu.bytes.items() if "geglu" in name}
    assert charged == {"_geglu_tanh_forward_kernel": 3, "_geglu_tanh_backward_kernel": 5}
