"""A release of torch, transformers or PEFT that computes something else under the same name is noticed at the start."""

import math
import subprocess

import pytest
import torch
from factors import tiers
from harness import assert_matches_reference, modes
from peft.tuners.lora import Linear as PeftLinear
from toys import chat
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as stock

import seetune
from seetune.core.batch import Segments
from seetune.core.device import CPU
from seetune.model import attention, kernel_check
from seetune.model.safe_attention import attend_in_blocks


def leaky(query, key, value, segments, *rest):
    return attention.sdpa(query, key, value, Segments.of([len(query)], [len(key)]), *rest)


def nan_in_backward(query, *rest):
    query = query.clone()
    query.register_hook(lambda gradient: gradient * math.nan)
    return attention.sdpa(query, *rest)


def without_headers(*_):
    raise subprocess.CalledProcessError(1, "gcc")


@pytest.mark.parametrize(
    ("kernel", "fault"), [(leaky, "differs"), (nan_in_backward, "differs"), (without_headers, "does not run")]
)
def test_a_kernel_that_disagrees_with_the_plain_one_is_not_used(kernel, fault):
    notes = []
    candidates = {"suspect": kernel, "sdpa": attention.sdpa}
    assert kernel_check.first_sound_kernel(candidates, {8}, CPU, torch.float32, notes.append) == "sdpa"
    assert [note.text.startswith(f"The suspect attention kernel {fault}") for note in notes] == [True]


@pytest.mark.parametrize("scores", tiers(quick=[700, 2**14, 2**30], full=[1]))
def test_the_safe_kernel_gives_the_same_in_blocks_of_any_size(scores):
    def in_blocks(query, key, value, segments, *options):
        runs = attention.by_length(segments, query, key, value)
        return attention.joined([attend_in_blocks(*run, None, *options, scores) for run in runs])

    assert kernel_check.kernel_error(in_blocks, [8], CPU, torch.float32) < 1e-5
    assert kernel_check.kernel_error(attention.plain, [8], CPU, torch.float32) < 1e-5


@pytest.mark.parametrize("scores", [1, 300, 2**20])
@pytest.mark.parametrize("shape", [(3, 1, 9, 9), (3, 1, 1, 9), (1, 4, 9, 9)], ids=str)
@pytest.mark.parametrize("added", [False, True])
def test_the_safe_kernel_takes_the_masks_that_sdpa_takes(shape, added, scores):
    torch.manual_seed(0)
    query, key, value = (torch.randn(3, heads, 9, 8) for heads in (4, 2, 2))
    mask = torch.randn(shape) if added else (torch.rand(shape) < 0.6) | (torch.arange(9) == 0)
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(attend_in_blocks(query, key, value, mask, False, 0.3, 0.0, scores), wanted)


def larger_epsilon(forward):
    def changed(self, hidden):
        return self.weight * hidden * (hidden.square().mean(-1, keepdim=True) + 10 * self.variance_epsilon).rsqrt()

    return changed


def a_little_larger(forward):
    def changed(*arguments, **options):
        output = forward(*arguments, **options)
        return (1.002 * output[0], *output[1:]) if isinstance(output, tuple) else 1.002 * output

    return changed


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (stock.Qwen2_5_VLRMSNorm, larger_epsilon),
        (stock.Qwen2_5_VLAttention, a_little_larger),
        (stock.Qwen2_5_VLVisionAttention, a_little_larger),
        (torch.nn.Conv3d, a_little_larger),
        (PeftLinear, a_little_larger),
    ],
    ids=lambda value: value.__name__,
)
def test_a_changed_module_is_left_as_the_release_has_it(job, mixed_rows, monkeypatch, capsys, kind, change):
    monkeypatch.setattr(kind, "forward", change(kind.forward))
    rows = mixed_rows[:3]
    assert_matches_reference(job(rows=rows, **modes("lora", "full", "lora")), rows, step_rows=2)
    warnings = {line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")}
    assert [f"'s {kind.__name__} differs from the stock one" in line for line in warnings] == [True]


def renamed(monkeypatch, attribute, default):
    """Assigning to it no longer reaches the code that reads it."""
    ignoring = property(lambda _: default, lambda *_: None)
    monkeypatch.setattr(GradientCheckpointingLayer, attribute, ignoring, raising=False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_activation_checkpointing_without_effect_stops_the_run(job, monkeypatch, family):
    renamed(monkeypatch, "gradient_checkpointing", False)
    with pytest.raises(seetune.ConfigError, match=r"checkpointing has no effect on \w+DecoderLayer in transformers 5"):
        seetune.train(job(family, recompute_layers=1))


def test_so_does_a_frugal_plan_whose_inputs_stay_on_the_device(job, monkeypatch, frugal):
    def checkpoint(layer, *inputs):
        return torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)

    renamed(monkeypatch, "_gradient_checkpointing_func", checkpoint)
    with pytest.raises(seetune.ConfigError, match="checkpointing has no effect"):
        seetune.train(job(rows=[chat("Q", "A" * 200)], cutoff_len=999, finetuning_type="full"))
