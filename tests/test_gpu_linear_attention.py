"""`make gpu-check`: linear attention on a whole pack, with and without flash-linear-attention."""

import sys
from importlib.util import find_spec

import pytest
import torch
from cards import CUDA, assert_matches_reference, need_modern, only_real, only_simulated
from harness import ALL_FULL
from linear_layers import EIGHT_ROWS, EVERYTHING, MOST_LAUNCHES, each_row_alone, layer_of, sharing
from torch.profiler import ProfilerActivity, profile

from seetune.core.batch import Segments
from seetune.model import linear_attention

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]  # a machine's first run tunes the kernels
HALF_TOLERANCE = 5e-2


@pytest.fixture(scope="module")
def library():
    """Imports the library past conftest.py, which hides it from all other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "fla")
        if not find_spec("fla"):
            pytest.skip("needs flash-linear-attention")
        linear_attention.library("utils")
        return sys.modules["fla"]


@pytest.fixture
def extra(library, monkeypatch):
    need_modern()
    layer_of()  # the reference's code must be imported without it
    monkeypatch.setitem(sys.modules, "fla", library)


@pytest.fixture
def settings(job, checkpoint):
    """Stored in bfloat16, the toy would magnify rounding."""
    return job("qwen3_5", **ALL_FULL, bf16=True) | {"model_name_or_path": str(checkpoint("qwen3_5", torch.float32))}


@pytest.fixture
def layer():
    """It has the toy's heads, so that the kernels are tuned only once. The launches do not depend on them."""
    return layer_of(key_heads=2, width=8)


def test_a_run_without_the_extra_says_what_it_loses(settings, mixed_rows, capsys):
    need_modern()
    assert_matches_reference(settings | {"gradient_checkpointing": True}, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    assert "flash-linear-attention is not installed, so linear attention loops" in printed
    assert "seetune[linear-attention]" in printed


@only_simulated
def test_kernels_that_cannot_compile_are_dropped(settings, extra, mixed_rows, capsys):
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    for name in linear_attention.OPERATIONS:
        assert f"The {name} of flash-linear-attention does not run here" in printed


@only_real
def test_a_run_on_the_kernels_matches_the_reference(settings, extra, mixed_rows, capsys):
    """At the toy's size the two small kernels may lose in time, but none may fail."""
    assert_matches_reference(settings | {"gradient_checkpointing": True}, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    assert "fla.ops.gated_delta_rule" in sys.modules
    assert "The delta rule of" not in printed
    assert "so the plain one is used" not in printed


@only_real
def test_rows_that_share_a_prefix(layer, extra):
    segments = sharing()
    hidden = torch.randn(1, sum(segments.lengths), layer.hidden_size, generator=torch.Generator().manual_seed(0))
    wanted = each_row_alone(layer, hidden, segments)
    linear_attention.apply(layer.to(CUDA), EVERYTHING)
    with torch.autocast("cuda", torch.bfloat16):
        got = layer(hidden.to(CUDA), segments=segments.to(CUDA)).cpu()
    assert (got - wanted).norm() < HALF_TOLERANCE * wanted.norm()


@only_real
def test_a_layer_takes_few_launches_and_never_waits(layer, extra):
    linear_attention.apply(layer.to(CUDA), EVERYTHING)
    hidden = torch.randn(1, sum(EIGHT_ROWS), layer.hidden_size, device=CUDA, dtype=torch.bfloat16, requires_grad=True)

    def both_ways():
        with torch.autocast("cuda", torch.bfloat16):
            output = layer(hidden, segments=Segments.of(EIGHT_ROWS).to(CUDA))
        output.backward(output.detach())

    both_ways()  # it may tune the kernels
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
        torch.cuda.set_sync_debug_mode("error")
        try:
            both_ways()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    launches = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiled.events())
    print(f"{launches} launches")
    assert 2 * len(linear_attention.OPERATIONS) < launches <= MOST_LAUNCHES
