"""`make bench-gpu` gives the other tools a tuned setup and the same work, in shapes that fit the card."""

import gc
import json
from dataclasses import replace

import pytest
import reference
import torch
from cards import CUDA, become, is_modern, need_modern, only_real
from contenders import contenders
from counting import counting
from packed_tower import pack_tower
from peft import LoraConfig, get_peft_model
from PIL import Image
from simulated_cuda import gpu
from sizing import Fit, fit, needed_bytes
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.utils import generic
from tuned_stack import pack_rows, use_liger
from workloads import GPU_SCALE, WORKLOADS, write_qwen, write_rows

from seetune.core.batch import Segments
from seetune.model import attention

pytestmark = pytest.mark.gpu
GB = 2**30


@pytest.mark.full
@pytest.mark.parametrize("card", ["RTX 4090", "T4"])
def test_the_tuned_peers_vision_encoder_gives_the_stock_result(checkpoint, mixed_rows, monkeypatch, card):
    become(card)
    for module in (generic, modeling_qwen2_5_vl):  # so that they are put back afterwards
        monkeypatch.setattr(module, "is_flash_attention_requested", module.is_flash_attention_requested)
    folder = checkpoint("qwen2_5_vl")
    model = reference.load(folder, dtype=torch.bfloat16 if is_modern() else torch.float16).to(CUDA)
    inputs = reference.encode(reference.processor_of(folder), mixed_rows[2])[0].to(CUDA)
    calls = []
    monkeypatch.setattr(modeling_qwen2_5_vl, "eager_attention_forward", counted(calls))

    def features():
        calls.clear()
        return model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output.float()

    wanted = features()
    assert len(calls) > 10
    pack_tower(model)
    assert (features() - wanted).norm() < 2e-2 * wanted.norm()
    assert calls == []


@pytest.mark.full
def test_the_tuned_peers_packed_rows_give_the_padded_loss(checkpoint, monkeypatch):
    """With Liger's kernels, which the simulated device interprets."""
    need_modern()
    pytest.importorskip("liger_kernel")
    gpu.runs_triton = True
    for name in ("apply_rotary_pos_emb", "Qwen2_5_VLRMSNorm", "Qwen2MLP"):  # so that they are put back afterwards
        monkeypatch.setattr(modeling_qwen2_5_vl, name, getattr(modeling_qwen2_5_vl, name))
    folder = checkpoint("qwen2_5_vl")
    model, processor = reference.load(folder, dtype=torch.bfloat16).to(CUDA), reference.processor_of(folder)

    def padded(texts):
        batch = processor(text=texts, images=[Image.new("RGB", (56, 56), "red")], padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumprod(1) == 0, -100)
        batch["labels"][:, 0] = -100
        return batch

    def loss_of(batch):
        inputs = {name: one.to(CUDA) if isinstance(one, torch.Tensor) else one for name, one in batch.items()}
        return model.train()(**inputs).loss.item()

    texts = ["A<|vision_start|><|image_pad|><|vision_end|>Red.", "Why?"]
    wanted = loss_of(padded(texts))
    use_liger(model)
    assert loss_of(pack_rows(model, padded)(texts)) == pytest.approx(wanted, rel=5e-3)


def counted(calls, eager=modeling_qwen2_5_vl.eager_attention_forward):
    return lambda *arguments, **options: calls.append(1) or eager(*arguments, **options)


@pytest.mark.parametrize("kernel", ["varlen", "sdpa", "the peers'"])
def test_attention_counts_the_same_on_every_kernel(kernel):
    need_modern()
    inputs = [torch.randn(48, heads, 16).to(CUDA, torch.bfloat16).requires_grad_() for heads in (4, 2, 2)]
    segments = Segments.of([24, 24]).to(CUDA)
    with counting(cuda=True) as found:
        if kernel in attention.KERNELS:
            output = attention.KERNELS[kernel](*inputs, segments, True, 1.0, 0.0)
        else:
            (batch,) = attention.by_length(segments, *inputs)
            output = torch.nn.functional.scaled_dot_product_attention(*batch, is_causal=True, enable_gqa=True)
        output.sum().backward()
    assert found["flops"] == (2 + 5) * 2 * (2 * 4 * 24 * 24) * 16  # two products forward, and five backward


@pytest.mark.parametrize("gigabytes", [15, 24, 40, 80])
@pytest.mark.parametrize("name", ["mixed", "gemma", "questions", "control"])
def test_every_card_gets_a_fair_batch(gigabytes, name):
    shapes = fit(WORKLOADS[name], "3B", gigabytes * GB)
    # At any depth, Gemma's stock logits for four rows take about all of the smallest card.
    fewest = 2 if gigabytes == 15 and name in ("control", "gemma") else 4
    assert shapes.rows_recomputed >= shapes.rows_at_once >= fewest
    assert gigabytes < 80 or shapes.depth == (1 / 2 if name == "control" else 1)


@pytest.mark.long
@pytest.mark.full
@pytest.mark.parametrize("name", ["questions", pytest.param("control", marks=only_real)])
def test_the_bound_is_above_what_a_stock_step_takes(tmp_path, name):
    workload, depth = replace(WORKLOADS[name], steps_per_epoch=1), 1 / 16
    write_qwen(tmp_path / "model", "3B", depth)
    write_rows(tmp_path, workload, GPU_SCALE)
    row = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[1])
    inputs, labels = reference.encode(reference.processor_of(tmp_path / "model"), row)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = reference.load(
        tmp_path / "model", attn_implementation="sdpa", **{"dtype": torch.float16} if workload.lora else {}
    )
    lora = LoraConfig(target_modules=r".*language_model.*_proj")
    model = (get_peft_model(model, lora) if workload.lora else model).to(CUDA).train()
    moments = [torch.zeros_like(p) for p in model.parameters() if p.requires_grad for _ in range(2)]
    with torch.autocast("cuda", torch.float16):
        model(**inputs.to(CUDA), labels=labels.to(CUDA), use_cache=False).loss.backward()
    peak = torch.cuda.max_memory_allocated() - before
    del moments
    assert peak < needed_bytes(workload, "3B", depth, rows=1, recompute=False) < 1.5 * peak


def test_the_bound_counts_the_real_models_weights():
    assert needed_bytes(WORKLOADS["mixed"], "3B", 1, rows=0, recompute=False) == pytest.approx(2 * 3.755e9, rel=0.02)


def test_every_tool_trains_float32_weights_in_the_cards_precision(tmp_path):
    settings = {
        one.tool: one.settings for one in contenders(WORKLOADS["control"], tmp_path, "m", 16, 0, "float16", Fit())
    }
    assert {(one["fp16"], one["bf16"]) for one in settings.values()} == {(True, False)}
    assert {settings["plain"]["loaded_as"], settings["trl"]["loaded_as"], settings["swift"]["torch_dtype"]} == {
        "float32"
    }
