"""No weight is rounded on its way from one stage to the next. The bases are in bfloat16, as published ones are."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import faults
import published
import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from harness import json_of, log_of, loss_on, modes, parameters, saved, stored_tensors
from loading import opened, tuned
from peft import LoraConfig, PeftModel, get_peft_model
from reference import NF4, stock_quantized
from safetensors.torch import save_file

import seetune
from seetune.model.weights import BaseWeights

BF16 = torch.bfloat16
PROJECTOR = modes("frozen", "full", "frozen")
FOUR_STEPS = {"max_steps": 4, "lr_scheduler_type": "constant", "per_device_train_batch_size": 2}


@pytest.fixture
def fast_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})


def with_types(source, folder, layout):
    """Every third tensor is float32 and every fifth float16, with values that bfloat16 does not have."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin", "*.index.json"))
    tensors = dict(sorted(stored_tensors(source).items()))
    for number, (name, tensor) in enumerate(tensors.items()):
        dtype = torch.float32 if number % 3 == 0 else torch.float16 if number % 5 == 0 else None
        tensors[name] = (tensor.float() * 1.0013).to(dtype) if dtype else tensor.clone()
    stem, suffix = ("pytorch_model", "bin") if layout == "bin" else ("model", "safetensors")
    file_of = {name: f"{stem}-0000{number % 2 + 1}-of-00002.{suffix}" for number, name in enumerate(tensors)}
    for file in set(file_of.values()):
        shard = {name: tensor for name, tensor in tensors.items() if file_of[name] == file}
        (torch.save if layout == "bin" else save_file)(shard, folder / file)
    seetune.core.files.write_json(folder / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": file_of})
    return tensors


def loaded_in_float32(source, tensors, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin", "*.index.json"))
    save_file({name: tensor.float() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config, family = opened(folder)
    return BaseWeights(config.model, family).load()


def mapped_from_files(folder):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return lambda tensor: any(low <= tensor.data_ptr() < high for low, high in spans)


LAYOUTS = [*in_turn(toys.FAMILIES, ("safetensors", "bin")), ("qwen3_vl_moe", "bin")]
QUICK_LAYOUTS = [("qwen2_5_vl", "bin"), ("qwen3_5_moe", "safetensors"), ("kimi_vl", "safetensors"), ("qwen_vl", "bin")]


@pytest.mark.parametrize(("family", "layout"), tiers(QUICK_LAYOUTS, LAYOUTS))
def test_mixed_types_are_loaded_exactly_and_written_back_bit_for_bit(checkpoint, job, tmp_path, family, layout):
    folder = tmp_path / "mixed"
    stored = with_types(checkpoint(family), folder, layout)
    config, own = opened(folder)
    base = BaseWeights(config.model, own)
    model = base.load()
    wanted = loaded_in_float32(folder, stored, tmp_path / "float32")
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=0, rtol=0, check_dtype=False)
    if not published.holds(folder):
        wanted = reference.load(folder)
        torch.testing.assert_close(parameters(model), parameters(wanted), atol=0, rtol=0, check_dtype=False)
        torch.testing.assert_close(dict(model.named_buffers()), dict(wanted.named_buffers()), atol=0, rtol=0)
    mapped = mapped_from_files(folder)
    unconverted = [p for name, p in model.named_parameters() if not re.search(r"experts|attn\.[qkv]_proj", name)]
    assert {p.dtype for p in unconverted} == {BF16, torch.float16, torch.float32}
    assert all(map(mapped, unconverted))

    after = stored_tensors(seetune.train(job(family, model_name_or_path=folder, max_steps=1, **PROJECTOR)).output_dir)
    frozen = [
        name for name in stored if not re.search("merger|connector|projector|attn_pool|ln_post|visual.proj", name)
    ]
    torch.testing.assert_close({n: after[n] for n in frozen}, {n: stored[n] for n in frozen}, atol=0, rtol=0)


def test_the_constants_that_a_model_computes_are_not_rounded(checkpoint):
    """Gemma scales its embeddings by the root of its width."""
    scale = tuned(checkpoint("gemma3")).stock.get_input_embeddings().embed_scale
    assert scale.item() == pytest.approx(32**0.5, rel=1e-6)


def test_a_trained_projector_reaches_eval_and_export(job, mixed_rows, tmp_path):
    settings = job(**PROJECTOR, **FOUR_STEPS, learning_rate=1e-6)
    base, run = settings["model_name_or_path"], seetune.train(settings).output_dir
    before, after = (loss_on(reference.load(folder), base, mixed_rows) for folder in (base, run))
    result = seetune.eval(run, eval_dataset=settings["dataset"], max_new_tokens=1)
    assert result.base["loss"] - result.tuned["loss"] == pytest.approx(before - after, rel=0.1)
    exported = saved(seetune.export(run, tmp_path / "out").folder)
    torch.testing.assert_close(exported, {name: tensor.float() for name, tensor in saved(run).items()}, atol=0, rtol=0)


def rounded(load):
    loaded = load()
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    for parameter in model.parameters():
        parameter.data = parameter.data.to(BF16).to(parameter.dtype)
    return loaded


def test_an_export_sees_a_load_that_rounds(checkpoint, tmp_path):
    with_types(checkpoint("qwen2_vl"), tmp_path / "mixed", "safetensors")
    rounding = faults.around_loading(rounded)
    with rounding, pytest.raises(seetune.ConfigError, match="no longer has its stored values"):
        seetune.export(tmp_path / "mixed", tmp_path / "out", infer_dtype="float32")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_new_stage_starts_with_all_of_the_last_ones_gain(job, mixed_rows, tmp_path):
    settings = job(**FOUR_STEPS, learning_rate=1e-5)
    base, first = settings["model_name_or_path"], seetune.train(settings).output_dir
    settings |= {"adapter_name_or_path": first, "create_new_adapter": True, "output_dir": tmp_path / "second"}
    second = seetune.train(settings, max_steps=1, per_device_train_batch_size=11)
    before, after = (loss_on(reference.load(base, adapter), base, mixed_rows) for adapter in (None, first))
    assert before - log_of(second.output_dir)[0]["loss"] == pytest.approx(before - after, rel=0.01)


def small_adapter(base, folder, seed, size=3e-4, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "target_modules": ["q_proj", "down_proj", "qkv"]} | options
    model = get_peft_model(reference.load(base), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def merged_by_peft(base, *adapters, load=reference.load):
    model = load(base)
    for adapter in adapters:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return parameters(model)


STACKS = {
    "patterns": (
        "qwen2_vl",
        [{"rank_pattern": {"layers.1.mlp.down_proj": 2}, "alpha_pattern": {"qkv": 3}}, {"use_rslora": True}, {}],
    ),
    "DoRA": ("qwen2_vl", [{}, {"use_dora": True}, {"use_dora": True}]),
    "replaced": ("qwen2_vl", [{}, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}, {}]),
    "PiSSA": ("qwen2_vl", [{"init_lora_weights": "pissa"}, {}]),
    "experts": (
        "qwen3_5_moe",
        [{"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}] * 2,
    ),
}


@pytest.mark.parametrize("stack", tiers(quick=["patterns", "DoRA", "experts"], full=STACKS))
def test_stacked_adapters_are_merged_in_float32_and_rounded_once(checkpoint, tmp_path, stack):
    family, kinds = STACKS[stack]
    base = checkpoint(family)
    adapters = [small_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    wanted = merged_by_peft(base, *adapters)
    for dtype in (torch.float32, BF16):
        model = tuned(base, *adapters, dtype=dtype)
        model.merge()
        torch.testing.assert_close(parameters(model.stock), {n: t.to(dtype) for n, t in wanted.items()}, atol=0, rtol=0)


@pytest.mark.usefixtures("fast_bf16")
def test_a_merged_layer_that_trains_in_full_is_not_rounded_by_a_run_in_bfloat16(job, tmp_path):
    settings = job("qwen2_vl", additional_target="down_proj", bf16=True, learning_rate=0, max_steps=1)
    base = settings["model_name_or_path"]
    adapter = small_adapter(base, tmp_path / "adapter", 0)
    output = seetune.train(settings, adapter_name_or_path=adapter, create_new_adapter=True).output_dir
    name = "model.language_model.layers.0.mlp.down_proj.weight"
    assert torch.equal(saved(output)[f"base_model.model.{name}"], merged_by_peft(base, adapter)[name])


@pytest.mark.usefixtures("fast_bf16")
def test_a_run_in_bfloat16_says_what_its_merge_loses(job, tmp_path, capsys):
    settings = job("qwen2_vl", bf16=True, max_steps=1, create_new_adapter=True)
    seetune.train(settings, adapter_name_or_path=small_adapter(settings["model_name_or_path"], tmp_path / "a", 0))
    assert re.search(r"keep\s+only\s+\d+%", capsys.readouterr().err)


def test_quantizing_starts_from_the_unrounded_merge(job, mixed_rows, tmp_path):
    settings = job("qwen2_vl", quantization_bit=4, max_steps=1, per_device_train_batch_size=11)
    base = settings["model_name_or_path"]
    adapter = small_adapter(base, tmp_path / "adapter", 0)
    reference.load(base, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    wanted = loss_on(stock_quantized(4, **NF4)(tmp_path / "merged"), base, mixed_rows)
    output = seetune.train(settings, adapter_name_or_path=adapter, create_new_adapter=True).output_dir
    assert log_of(output)[0]["loss"] == pytest.approx(wanted, rel=1e-6)
    unpacked = tuned(base, adapter, output, quantization_bit=4)
    unpacked.merge()
    assert loss_on(unpacked.stock, base, mixed_rows) == pytest.approx(
        loss_on(stock_quantized(4, **NF4)(tmp_path / "merged", output), base, mixed_rows), rel=1e-6
    )


def test_the_reference_of_a_preference_run_is_not_rounded(job, tmp_path):
    """It is the model that starts to train, by another way of loading, so the rewards of step 1 are zero."""
    rows = [{"prompt": f"Question {number}", "chosen": "Yes, it is" * 4, "rejected": "No" * 9} for number in range(2)]
    settings = job("qwen2_vl", rows=rows, stage="dpo", max_steps=1, pref_beta=1.0)
    base = settings["model_name_or_path"]
    first, second = (small_adapter(base, tmp_path / str(seed), seed) for seed in range(2))
    model = reference.load(base, first).merge_and_unload()
    PeftModel.from_pretrained(model, second).merge_and_unload().save_pretrained(tmp_path / "merged")
    reference.processor_of(base).save_pretrained(tmp_path / "merged")
    settings |= {
        "model_name_or_path": tmp_path / "merged",
        "ref_model": base,
        "ref_model_adapters": f"{first},{second}",
    }
    line = log_of(seetune.train(settings).output_dir)[0]
    assert (line["rewards/chosen"], line["rewards/rejected"]) == pytest.approx((0, 0), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    "keys", [{"add_tokens": "[A],[B]"}, {"use_dora": True}], ids=["new rows", "the magnitudes of DoRA"]
)
def test_new_weights_start_as_on_the_same_base_in_float32(job, tmp_path, keys):
    settings = job("qwen2_vl", learning_rate=0, max_steps=1, **keys)
    base = settings["model_name_or_path"]
    shutil.copytree(base, tmp_path / "wide")
    save_file({name: tensor.float() for name, tensor in saved(base).items()}, tmp_path / "wide/model.safetensors")
    got = saved(seetune.train(settings).output_dir)
    wanted = saved(seetune.train(settings, model_name_or_path=tmp_path / "wide", output_dir=tmp_path / "b").output_dir)
    assert [name for name in wanted if "lora_A" not in name and not torch.equal(got[name], wanted[name])] == []


@pytest.mark.usefixtures("fast_bf16")
@pytest.mark.parametrize(
    ("keys", "asked", "dtype"),
    tiers(
        quick=[("large LoRA", "auto", "bfloat16"), ("small projector", "auto", "float32")],
        full=[
            ("small LoRA", "auto", "float32"),
            ("small LoRA", "bfloat16", "bfloat16"),
            ("large LoRA", "auto", "bfloat16"),
            ("small projector", "auto", "float32"),
            ("large projector", "auto", "bfloat16"),
        ],
    ),
)
def test_an_export_is_in_half_precision_only_if_that_keeps_the_update(job, tmp_path, capsys, keys, asked, dtype):
    size, kind = keys.split()
    settings = job(**FOUR_STEPS, bf16=True, learning_rate={"small": 1e-5, "large": 1e-2}[size])
    base, run = (
        settings["model_name_or_path"],
        seetune.train(settings | (PROJECTOR if kind != "LoRA" else {})).output_dir,
    )
    result = seetune.export(run, tmp_path / "out", infer_dtype=asked)
    assert result.dtype == json_of(result.folder, "config.json")["dtype"] == dtype
    start = parameters(reference.load(base))
    exact = merged_by_peft(base, run) if kind == "LoRA" else parameters(reference.load(run))
    got = parameters(reference.load(result.folder, dtype="auto"))
    torch.testing.assert_close(got, {name: t.to(getattr(torch, dtype)) for name, t in exact.items()}, atol=0, rtol=0)

    updates = {name: exact[name] - start[name] for name in exact if not torch.equal(exact[name], start[name])}
    kept = [
        u.numel() * (((exact[n].to(BF16) - start[n]) * u).sum() / u.square().sum()).clamp(max=1)
        for n, u in updates.items()
    ]
    said = re.search(r"bfloat16\s+keeps\s+(\d+)%", capsys.readouterr().err)
    assert int(said[1]) == pytest.approx(100 * sum(kept) / sum(u.numel() for u in updates.values()), abs=1)


@pytest.mark.full
@pytest.mark.parametrize("family", [*toys.FAMILIES])
def test_every_family_is_exported_in_bfloat16(job, tmp_path, family):
    run = seetune.train(job(family, max_steps=2, learning_rate=1e-2, **modes("lora", "full", "lora"))).output_dir
    assert seetune.export(run, tmp_path / "out", infer_dtype="bfloat16").reload_error < 1e-2


SAVING = """
import sys, seetune
base, rows, adapter, folder = sys.argv[1:]
keys = dict(model_name_or_path=base, dataset=rows, max_steps=1, learning_rate=0, use_cpu=True, save_strategy="no")
seetune.train(keys, output_dir=f"{folder}/full", finetuning_type="full", add_special_tokens="<a>,<b>,<c>")
seetune.train(keys, output_dir=f"{folder}/lora", adapter_name_or_path=adapter, additional_target="norm,merger")
"""


@pytest.mark.full
def test_equal_weights_are_saved_as_equal_bytes(job, tmp_path):
    settings = job("qwen3_5_moe", max_steps=1, lora_target="all,experts")
    arguments = settings["model_name_or_path"], settings["dataset"], seetune.train(settings).output_dir
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", SAVING, *arguments, tmp_path / seed], env=environment, check=True)
    for kind in ("full", "lora"):
        one, other = (tmp_path / seed / kind for seed in "12")
        names = [p.name for p in one.iterdir() if re.match("(adapter|model|config|generation|tok|proc|chat)", p.name)]
        assert len(names) > 5
        assert [name for name in names if (one / name).read_bytes() != (other / name).read_bytes()] == []
