"""Layers that are computed together, and the products under them, against PEFT's and torch's own."""

import copy

import pytest
import torch
import toys
from closeness import assert_close, with_gradients
from factors import tiers
from harness import assert_matches_reference, modes
from peft import LoraConfig, inject_adapter_in_model
from ranks import ENGINES, train_on
from torch import nn
from transformers import Gemma3TextConfig, LlamaConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3MLP
from transformers.models.llama.modeling_llama import LlamaMLP

import seetune
from seetune.model import fused, products
from seetune.model.elementwise import Operations, gated_with_adapters

ALL = ["gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "none": None,
    "all": {"target_modules": ALL},
    "one": {"target_modules": ["up_proj"]},
    "two ranks": {"target_modules": ALL, "rank_pattern": {"up_proj": 3}, "alpha_pattern": {"up_proj": 6}},
    "two scales": {"target_modules": ALL, "alpha_pattern": {"gate_proj": 5}},
    "a high rank": {"target_modules": ALL, "r": 80},
    "dropout": {"target_modules": ALL, "lora_dropout": 0.3},
    "DoRA": {"target_modules": ALL, "use_dora": True},
}
FORMS = {"apart": Operations(), "in the gate": Operations(gated_with_adapters=lambda *x: gated_with_adapters(*x))}


def mlp_with(adapter, kind=LlamaMLP):
    """It is large enough for oneDNN, on a processor that prefers that."""
    torch.manual_seed(0)
    config = (LlamaConfig if kind is LlamaMLP else Gemma3TextConfig)(hidden_size=128, intermediate_size=172)
    config.mlp_bias = True
    model = nn.Sequential(kind(config))
    if adapter:
        inject_adapter_in_model(LoraConfig(**{"lora_alpha": 16, "init_lora_weights": False} | adapter), model)
    return model


def both(model, forms):
    ours = copy.deepcopy(model)
    fused.fuse(ours, [ours], [], set(), forms)
    assert type(ours[0]) is not type(model[0])
    return ours, model


def results(model, dtype=torch.float32, input_trains=True):
    torch.manual_seed(1)
    hidden = torch.randn(2, 45, 128, requires_grad=input_trains)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = model(hidden)
    return with_gradients(output, *(one for one in (hidden, *model.parameters()) if one.requires_grad))


@pytest.mark.parametrize("forms", FORMS)
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_mlp_equals_the_stock_one(adapter, forms, dtype):
    got, wanted = (results(model, dtype) for model in both(mlp_with(ADAPTERS[adapter]), FORMS[forms]))
    assert_close(got, wanted, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("forms", FORMS)
@pytest.mark.parametrize("trains", ["lora_A", "lora_B", "bias", "up_proj", "down_proj", "weight"])
@pytest.mark.parametrize("input_trains", [False, True])
def test_any_part_of_an_mlp_may_train(trains, input_trains, forms):
    model = mlp_with(ADAPTERS["all"], Gemma3MLP if trains == "weight" else LlamaMLP)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = trains in name
    assert_close(*(results(one, input_trains=input_trains) for one in both(model, FORMS[forms])), 1e-5)


@pytest.mark.parametrize("change", [lambda layer: layer.merge(), lambda layer: layer.enable_adapters(False)])
def test_an_adapter_that_is_merged_or_off_is_not_added(change):
    models = both(mlp_with(ADAPTERS["all"]), Operations())
    for model in models:
        change(model[0].up_proj)
        model.requires_grad_(False)
    assert_close(*map(results, models), 1e-5)


def test_a_layer_with_a_hook_is_called():
    models = both(mlp_with(None), Operations())
    for model in models:
        model[0].gate_proj.register_forward_hook(lambda _, __, output: output + 1)
    assert_close(*map(results, models), 1e-5)


def laid_out(matrix, layout):
    if layout == "a slice":
        return torch.cat([torch.ones_like(matrix), matrix], dim=1)[:, matrix.shape[1] :]
    if layout == "later rows":
        return torch.cat([torch.ones_like(matrix), matrix])[len(matrix) :]
    return matrix.T.contiguous().T


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("layout", ["transposed", "a slice", "later rows"])
@pytest.mark.parametrize("added", [None, "bias", "matrix"])
@pytest.mark.parametrize("sizes", [(33, 70, 19), (1, 70, 19), (33, 1, 19), (33, 70, 1)], ids=str)
def test_onednn_takes_every_layout(layout, added, sizes):
    torch.manual_seed(0)
    rows, inner, columns = sizes
    left, right, matrix = (laid_out(torch.randn(shape), layout) for shape in (sizes[:2], sizes[1:], (rows, columns)))
    added = {None: None, "bias": matrix[0], "matrix": matrix}[added]
    wanted = left @ right + (0 if added is None else added)
    torch.testing.assert_close(products.onednn_product(left, right, added), wanted, rtol=1e-5, atol=1e-6 * inner)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    config, processor = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=128)
    return toys.save_checkpoint(tmp_path_factory.mktemp("wide"), config, processor)


@pytest.mark.parametrize(
    ("engine", "mode"),
    tiers(
        quick=[(None, "lora"), ("fsdp3", "full")],
        full=[(None, "full"), ("fsdp3", "lora"), ("deepspeed3", "lora"), ("deepspeed3", "full")],
    ),
)
def test_a_model_that_is_wide_enough_for_onednn_matches_the_reference(job, wide_model, mixed_rows, engine, mode):
    settings = job(model_name_or_path=str(wide_model), **modes(mode, "full", mode), **ENGINES.get(engine, {}))
    if engine:
        pytest.importorskip(settings["engine"])
        settings["per_device_train_batch_size"] = 2
    assert_matches_reference(settings, mixed_rows, train_on(2) if engine else seetune.train)
