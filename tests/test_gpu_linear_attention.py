"""`make gpu-check`: linear attention on a whole pack, with and without flash-linear-attention."""

import sys
import time
from importlib.util import find_spec

import pytest
import torch
import toys
from cards import CUDA, assert_matches_reference, need_modern, only_real, only_simulated
from harness import ALL_FULL, json_of
from linear_layers import EIGHT_ROWS, EVERYTHING, MOST_LAUNCHES, each_row_alone, layer_of, sharing
from measuring import measured_peak
from peft import LoraConfig, inject_adapter_in_model
from simulated_cuda import gpu
from torch.profiler import ProfilerActivity, profile

import seetune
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
    if not gpu.installed and library.utils.IS_NVIDIA_HOPPER and not library.utils.TRITON_ABOVE_3_7_1:
        pytest.skip("on this card, flash-linear-attention needs Triton 3.7.1")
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
    assert_matches_reference(settings | {"recompute_layers": 99}, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    assert "flash-linear-attention is not installed, so linear attention loops" in printed
    assert "seetune[linear-attention]" in printed


@only_simulated
def test_kernels_that_cannot_compile_are_dropped(settings, extra, mixed_rows, capsys):
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    for name in linear_attention.OPERATIONS:
        assert f"The {name} of flash-linear-attention does not run here" in printed


@only_simulated
@pytest.mark.parametrize(("fault", "note"), [("slow", "ms here against"), ("wrong", "differs from the plain")])
def test_a_kernel_that_loses_or_is_wrong_is_dropped(settings, extra, mixed_rows, monkeypatch, capsys, fault, note):
    """The clock moves only in the kernel."""
    now, calls = [0.0], []

    def norm(heads, weight, _, gate, epsilon):
        now[0] += 1
        calls.append(heads.shape[1])
        normal = torch.nn.functional.rms_norm(heads.float(), weight.shape, weight, epsilon)
        return (normal * gate.float().sigmoid() * (gate if fault == "slow" else 1)).to(heads.dtype)

    monkeypatch.setattr(linear_attention.library("modules.norm.layernorm_gated"), "rmsnorm_fn", norm)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    assert note in " ".join(capsys.readouterr().err.split()).partition("The gated norm of")[2]
    assert len(set(calls)) == 1  # only the check's pack


@pytest.mark.long
@pytest.mark.full
def test_two_sharded_gpus(settings, mixed_rows, monkeypatch, forked_ranks):
    need_modern()
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    settings |= {"zero_stage": 3, "per_device_train_batch_size": 2}
    assert_matches_reference(settings, mixed_rows, tolerance=HALF_TOLERANCE)
    assert json_of(settings["output_dir"], "run.json")["facts"]["Runs on"].startswith("2 ranks")


@pytest.fixture
def launched(extra, monkeypatch):
    """The names of Triton's kernels, which are noted and not run. All of the library's own Python code runs."""
    from triton.runtime import Autotuner, JITFunction

    names = []
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *_, **__: names.append(kernel.__name__))
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda _, __, ___, tune: tune())
    return names


def with_lora(layer, chosen):
    """As in a run in bfloat16, with PEFT's own layers on all five projections."""
    linear = [name for name, module in layer.named_children() if isinstance(module, torch.nn.Linear)]
    inject_adapter_in_model(LoraConfig(r=8, target_modules=linear), layer.to(torch.bfloat16))
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(CUDA, torch.float32 if parameter.requires_grad else torch.bfloat16)
    linear_attention.apply(layer, chosen)
    return layer


def forward(layer, rows=EIGHT_ROWS):
    hidden = torch.zeros(1, sum(rows), layer.hidden_size, device=CUDA, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return layer(hidden, segments=Segments.of(rows).to(CUDA))


@only_simulated
@pytest.mark.parametrize("chosen", [EVERYTHING, EVERYTHING - {"delta rule"}], ids=["kernels", "plain delta rule"])
def test_the_launches_of_a_layer_are_counted(layer, launched, chosen):
    """Both directions count, with what only the first layer of a pass works out."""
    with_lora(layer, chosen)
    gpu.launches.clear()
    output = forward(layer)
    output.backward(output.detach())
    print(f"{gpu.launches.total()} of torch's operations and {len(launched)} of Triton's kernels")
    assert len(launched) >= 2 * len(chosen - {linear_attention.PACKING})
    assert (gpu.launches.total() + len(launched) <= MOST_LAUNCHES) == (chosen == EVERYTHING)


@only_simulated
def test_a_layer_on_the_kernels_never_waits(layer, launched):
    with_lora(layer, EVERYTHING)
    gpu.waits.clear()
    forward(layer).sum().backward()
    assert launched
    assert not gpu.waits


@only_simulated
@pytest.mark.parametrize("name", linear_attention.OPERATIONS)
def test_the_planner_counts_what_a_kernel_allocates(launched, name):
    """With Qwen3.5's width of a head. The peaks are those of the forward and the backward pass."""
    layer, lengths = layer_of(key_heads=2, width=128).to(CUDA, torch.bfloat16), [872, 300, 1]
    rows = linear_attention.Rows.of(Segments.of(lengths).to(CUDA), 3)

    def new(*shape):
        return torch.zeros(1, sum(lengths), *shape, device=CUDA, dtype=torch.bfloat16, requires_grad=True).clone()

    def inputs():
        if name == "delta rule":
            return *new(8, 128).split([2, 2, 4], dim=2), new(4).float(), new(4)
        return (
            (new(1024), layer.conv1d.weight) if name == "convolution" else (new(4, 128), new(4, 128), layer.norm.weight)
        )

    def kept_and_peaks(form):
        before, given = gpu.live, inputs()
        gpu.peak = gpu.live
        output = form(layer, rows, *given)
        del given
        sizes = [gpu.live, gpu.peak]
        gpu.peak = gpu.live
        output.backward(output.detach())
        return [size - before for size in (*sizes, gpu.peak)]

    forms = linear_attention.OPERATIONS[name]
    assert kept_and_peaks(forms.traced) == pytest.approx(kept_and_peaks(forms.fast), rel=0.05)


@pytest.fixture
def long_rows(job):
    rows = [toys.chat(f"{number}?", "A" * 400) for number in range(4)]
    return job("qwen3_5", rows, bf16=True, max_steps=1, per_device_train_batch_size=4, recompute_layers=0)


@only_simulated
def test_the_estimate_follows_the_extra(long_rows, library, monkeypatch):
    without = seetune.estimate(long_rows, gpus=1).bytes
    assert without["total"] == pytest.approx(measured_peak(long_rows), rel=0.1)
    monkeypatch.setitem(sys.modules, "fla", library)
    assert seetune.estimate(long_rows, gpus=1).bytes["activations"] < 0.8 * without["activations"]


@only_real
def test_a_run_on_the_kernels_matches_the_reference(settings, extra, mixed_rows, capsys):
    """At the toy's size the two small kernels may lose in time, but none may fail."""
    assert_matches_reference(settings | {"recompute_layers": 99}, mixed_rows, tolerance=HALF_TOLERANCE)
    printed = " ".join(capsys.readouterr().err.split())
    assert "fla.ops.gated_delta_rule" in sys.modules
    assert "The delta rule of" not in printed
    assert "does not run here" not in printed
    assert "differs from" not in printed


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
