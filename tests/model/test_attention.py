"""Our attention refuses what it does not compute, so that no model trains without its window, cap or sinks."""

import pytest
import torch
import transformers
import zoo
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from seetune.core.batch import Segments
from seetune.core.errors import ConfigError
from seetune.families.qwen_vl import QWEN_VL
from seetune.model import attention
from seetune.model.fused import fuse
from seetune.model.safe_attention import masked_attention

INPUT_IDS = torch.arange(12)[None]


def model_of(model_type, **settings):
    sizes = zoo.SMALL | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **sizes, **settings))


def on_our_kernel(model, kernel="sdpa"):
    model.config._attn_implementation = attention.implementation(kernel, compiled=False)
    return model(INPUT_IDS, use_cache=False, segments=Segments.of([5, 7]))


@pytest.mark.parametrize("kernel", ["sdpa", attention.SAFE])
@pytest.mark.parametrize(
    ("model_type", "settings", "argument"),
    [
        ("mistral", {"sliding_window": 4}, "sliding_window"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "softcap"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2, "num_local_experts": 4}, "s_aux"),
    ],
)
def test_a_window_a_cap_and_sinks_are_refused(kernel, model_type, settings, argument):
    with pytest.raises(ConfigError, match=f"calls attention with {argument}, which"):
        on_our_kernel(model_of(model_type, **settings), kernel)


def test_a_window_that_is_not_set_is_no_obstacle():
    assert on_our_kernel(model_of("mistral", sliding_window=None)).last_hidden_state.isfinite().all()


def test_the_fused_layer_does_not_lose_a_window():
    model = model_of("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=0)
    fuse(model, [], QWEN_VL.fused, ())
    with pytest.raises(ConfigError, match="FusedQwen2Attention calls attention with sliding_window"):
        on_our_kernel(model)


def test_with_the_models_own_masks_a_window_is_computed_and_a_cap_is_refused():
    windowed = model_of("mistral", sliding_window=4)
    wanted = windowed(INPUT_IDS).last_hidden_state
    windowed.set_attn_implementation(attention.stock_implementation(windowed, attention.SAFE, for_training=True))
    torch.testing.assert_close(windowed(INPUT_IDS).last_hidden_state, wanted)
    with pytest.raises(ConfigError, match="calls attention with softcap"):
        masked_attention(windowed, *torch.ones(3, 1, 2, 4, 8), None, softcap=30.0)


@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 90, 90, dtype=torch.bool).tril().triu(-9)])
def test_the_safe_kernel_adds_a_position_bias_as_the_fast_one_does(mask):
    query, key, value = torch.randn(3, 1, 4, 90, 8)
    bias = torch.randn(1, 4, 90, 90, requires_grad=True)
    results = []
    for attend in (masked_attention, sdpa_attention_forward):
        output, _ = attend(torch.nn.Module(), query, key, value, mask, position_bias=bias)
        results.append((output, *torch.autograd.grad(output.square().sum(), bias)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["sdpa", attention.SAFE])
def test_a_language_model_with_a_cap_keeps_its_eager_attention_under_either_kernel(kernel):
    text = model_of("gemma2", attn_logit_softcapping=1e-3).config
    vision = transformers.CLIPVisionConfig(**zoo.SMALL, image_size=16, patch_size=8)
    model = transformers.LlavaModel(transformers.LlavaConfig(text_config=text, vision_config=vision)).eval()
    wanted = model(INPUT_IDS).last_hidden_state
    model.set_attn_implementation(attention.stock_implementation(model, kernel, for_training=True))
    assert torch.equal(model(INPUT_IDS).last_hidden_state, wanted)
    assert model.config.vision_config._attn_implementation != "eager"
