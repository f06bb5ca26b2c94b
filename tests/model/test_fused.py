"""The fused modules against the stock ones. Whole models are compared in test_gradients.py."""

import copy

import pytest
import reference
import torch
from architectures import folder_of
from closeness import assert_close, with_gradients
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as stock

from seetune.config.dialects.llamafactory import resolve
from seetune.core.events import ignore
from seetune.families import load_family
from seetune.model import elementwise, fused
from seetune.model.elementwise import Operations

F32, BF16 = torch.float32, torch.bfloat16
FUSED_CLASSES = {"qwen_vl": 2, "qwen3_5": 4, "qwen3_5_moe": 4, "kimi_vl": 1, "smolvlm": 2}
FUSED_CLASSES |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), 4)


@pytest.mark.parametrize("kind", [stock.Qwen2_5_VLRMSNorm, Gemma3RMSNorm, Gemma4RMSNorm])
@pytest.mark.parametrize(("values", "weights"), [(F32, F32), (BF16, BF16), (BF16, F32), (F32, BF16)])
def test_the_norm(kind, values, weights):
    torch.manual_seed(0)
    norm, hidden = kind(64), (30 * torch.randn(2, 9, 64)).to(values).requires_grad_()
    norm.weight.data = torch.randn(64).to(weights)
    ours = copy.deepcopy(norm)
    fused.fuse(ours, [], [kind.__name__], set(), Operations())
    assert type(ours) is not type(norm)
    got, wanted = (with_gradients(module(hidden), hidden, module.weight) for module in (ours, norm))
    assert_close(got, wanted, 1e-6 if values == weights == F32 else 1e-2)


@pytest.mark.parametrize("kind", [stock.Qwen2_5_VLRMSNorm, Gemma3RMSNorm, Gemma4RMSNorm])
def test_the_norm_rounds_where_the_stock_one_does(kind):
    """Rounding in the other place changes about a quarter of the values."""
    torch.manual_seed(0)
    norm, hidden = kind(64).to(BF16), torch.randn(50, 64).to(BF16)
    norm.weight.data.normal_()
    wanted = norm(hidden)
    fused.fuse(norm, [], [kind.__name__], set(), Operations())
    assert (norm(hidden) != wanted).float().mean() < 0.01


def test_the_norm_of_large_float16_values_is_finite():
    hidden = torch.full((1, 64), 6e4, dtype=torch.float16)
    assert elementwise.normalize(hidden, torch.ones(64).half(), 1e-6, 0, False).tolist() == [[1] * 64]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_rotation(dtype):
    torch.manual_seed(0)
    heads, angles = torch.randn(9, 3, 16).to(dtype).requires_grad_(), torch.randn(9, 8).repeat(1, 2)
    got, _ = elementwise.rotate(heads, heads, angles.cos(), angles.sin())
    wanted, _ = stock.apply_rotary_pos_emb_vision(heads, heads, angles.cos(), angles.sin())
    assert_close(with_gradients(got, heads), with_gradients(wanted, heads), 1e-6 if dtype == F32 else 1e-2)


@pytest.mark.parametrize(("family", "count"), FUSED_CLASSES.items())
def test_transformers_still_has_the_classes_that_are_fused(checkpoint, family, count):
    settings = {"model_name_or_path": str(checkpoint(family)), "do_train": False}
    names = load_family(resolve(settings, needs_data=False)[0], ignore).spec.fused
    present = {type(module).__name__ for module in reference.load(checkpoint(family)).modules()}
    assert len(present.intersection(names)) == count


@pytest.mark.parametrize(
    ("name", "norms"),
    [
        ("gemma3", {"Gemma3RMSNorm"}),
        ("gemma4_e2b", {"Gemma4RMSNorm"}),
        ("llama3_text", {"LlamaRMSNorm"}),
        ("qwen4", set()),
    ],
)
def test_a_norm_of_a_model_without_a_family_is_fused_if_its_code_is_a_known_one(name, norms):
    """Qwen4's has the `forward` of Gemma 3's, but it normalizes in groups."""
    settings = {"model_name_or_path": str(folder_of(name)), "do_train": False}
    names = load_family(resolve(settings, needs_data=False)[0], ignore).spec.fused
    assert {name for name in names if name.endswith("Norm")} == norms
