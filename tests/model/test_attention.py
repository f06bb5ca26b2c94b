"""Our attention refuses what it does not compute, so that no model trains without its window, cap or sinks."""

import pytest
import torch
import transformers
import zoo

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
