"""Our attention refuses what it does not compute, so that no model trains without its window, cap or sinks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import zoo
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from seetune.core.batch import Segments
from seetune.core.errors import ConfigError
from seetune.families.decoder import Reach
from seetune.families.qwen_vl import QWEN_VL
from seetune.model import attention
from seetune.model.elementwise import Operations
from seetune.model.fused import fuse
from seetune.model.reach import attend_within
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
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "softcap"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2, "num_local_experts": 4}, "s_aux"),
    ],
)
def test_a_cap_and_sinks_are_refused(kernel, model_type, settings, argument):
    with pytest.raises(ConfigError, match=f"calls attention with {argument}, which"):
        on_our_kernel(model_of(model_type, **settings), kernel)


def test_the_fused_layer_does_not_lose_a_window():
    model = model_of("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=0)
    wanted = torch.cat([model(row).last_hidden_state for row in INPUT_IDS.split([5, 7], dim=1)], dim=1)
    fuse(model, [model], QWEN_VL.fused, (), Operations())
    torch.testing.assert_close(on_our_kernel(model).last_hidden_state, wanted)


def drawn_pack(random):
    """Rows of which some share the start of the first. Returns their segments, and each one's places and runs."""
    lengths, places, runs, own_runs, filled = [], [], [], [], 0
    for row in range(random.integers(1, 5)):
        shared = int(random.choice([0, 0, len(places[0]) - 1])) if row else 0
        own = int(random.integers(2, 700 if random.random() < 0.2 else 60))
        borders = np.sort(random.choice(own, 2 * min(random.integers(3), own // 2), replace=False)) + shared
        if random.random() < 0.4:  # one image fills most of the row
            borders = shared + np.array([0, own]) + random.integers(own // 5 + 1, size=2) * [1, -1]
        own_runs += [(row, start, end) for start, end in borders.reshape(-1, 2).tolist()]
        runs.append([run[1:] for run in own_runs if run[0] == row])
        places.append(torch.cat([places[0][:shared] if shared else torch.arange(0), filled + torch.arange(own)]))
        lengths.append(own)
        filled += own
    segments = Segments.of(lengths, map(len, places), torch.cat(places))
    return replace(segments, slot_runs=tuple(own_runs)), places, runs


@pytest.mark.parametrize("kernel", ["sdpa", attention.SAFE])
@pytest.mark.parametrize(
    ("reach", "window"),
    [
        (Reach(), 7),
        (Reach(chunk=16), None),
        (Reach(media_both_ways=True), None),
        (Reach(media_both_ways=True), 7),
        (Reach(media_both_ways=True, media_past_window=True), 7),
    ],
)
def test_pieces_give_what_a_whole_mask_gives(kernel, reach, window):
    module = torch.nn.Module()
    module.is_causal, module.reach = True, reach
    attend = transformers.AttentionInterface()[attention.implementation(kernel, compiled=False)]
    for seed in range(16):
        segments, places, runs = drawn_pack(np.random.default_rng(seed))
        torch.manual_seed(seed)
        inputs = [torch.randn(1, heads, sum(segments.lengths), 8, requires_grad=True) for heads in (4, 2, 2)]
        wanted = []
        for own, row, row_runs in zip(segments.lengths, places, runs, strict=True):
            at = torch.arange(len(row))
            back, same_image = at[:, None] - at, torch.zeros(len(row), len(row), dtype=torch.bool)
            for start, end in row_runs if reach.media_both_ways else ():
                same_image[start:end, start:end] = True
            sees = ((back >= 0) | same_image) & (back < (window or len(row))) | (same_image & reach.media_past_window)
            if reach.chunk:
                sees &= at[:, None] // reach.chunk == at // reach.chunk
            in_row = (tensor[:, :, row] for tensor in inputs)
            wanted.append(scaled_dot_product_attention(*in_row, sees, enable_gqa=True)[:, :, -own:])
        got, _ = attend(module, *inputs, None, segments=segments, sliding_window=window)
        results = [
            (one, *torch.autograd.grad(one.square().sum(), inputs))
            for one in (got.transpose(1, 2), torch.cat(wanted, 2))
        ]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("lengths", "causal_queries"),
    [([300], [6, 38]), ([300, 100], [6, 38, 100]), ([600], [600]), ([300, 1800], [300, 1800])],
)
def test_an_image_that_sees_both_ways_leaves_the_causal_call_where_that_spares_work(lengths, causal_queries):
    rows, calls = replace(Segments.of(lengths), slot_runs=((0, 6, 262),)), {}

    def attend(query, _key, _value, segments, causal):
        calls[causal] = list(segments.lengths)
        return query

    attend_within(Reach(media_both_ways=True), None, attend, *torch.ones(3, sum(lengths), 1, 2), rows)
    assert calls == {True: causal_queries, False: [256]}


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
