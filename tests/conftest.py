import os

# One thread each: toy models gain nothing from more, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import gc
import signal
from functools import cache
from pathlib import Path

import faults
import huggingface_hub
import pytest
import torch
import toys
import zoo
from hypothesis import settings as hypothesis_settings
from simulated_cuda import gpu

import seetune

# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
faults.cpu_without_bfloat16()
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(100_000)  # as the program does


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_gpu(request, monkeypatch):
    """For a test marked `gpu`: one card, no hub, true float32, and torch's switches as a new process has them."""
    if not request.node.get_closest_marker("gpu"):
        return
    monkeypatch.setenv("NPROC_PER_NODE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    if gpu.installed:
        gpu.become(os.environ["SIMULATED_CARD"])
        if hasattr(torch.backends, "python_native"):
            torch.backends.python_native.triton.enable()


@pytest.fixture(scope="session")
def real_smolvlm():
    """Its name, once it is in the hub's cache. A session's fixture runs before a test takes the hub offline."""
    try:
        huggingface_hub.snapshot_download(toys.SMOLVLM, ignore_patterns="onnx/*")
    except OSError:
        if not huggingface_hub.constants.HF_HUB_OFFLINE:
            raise
        pytest.skip(f"the hub is offline, and {toys.SMOLVLM} is not in its cache")
    return toys.SMOLVLM


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["SEETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda family, *dtype: zoo.make_checkpoint(family, tmp_path_factory.mktemp(family), *dtype))


@pytest.fixture(scope="session")
def mixed_rows(tmp_path_factory):
    return toys.drawn_rows(tmp_path_factory.mktemp("images"), toys.MIXED)


@pytest.fixture
def job(checkpoint, mixed_rows, tmp_path, request):
    """Settings for a toy run on the mixed rows, or on the given ones."""

    def settings(family="qwen2_5_vl", rows=None, **overrides):
        return {
            "model_name_or_path": str(checkpoint(family)),
            "dataset": str(toys.write_rows(tmp_path / "rows.jsonl", mixed_rows if rows is None else rows)),
            "output_dir": str(tmp_path / "run"),
            "use_cpu": not request.node.get_closest_marker("gpu"),
            "logging_steps": 1,
            "save_strategy": "no",
            "plot_loss": False,
        } | overrides

    return settings


@pytest.fixture
def frugal(monkeypatch):
    faults.always_frugal(change=monkeypatch.setattr)


@pytest.fixture
def shown(job, tmp_path):
    """What the model is fed for the given rows. Beside them lies a.png, which is 16 tokens to Qwen."""
    toys.noise(tmp_path / "a.png", 112, 112)
    return lambda *rows, **settings: list(seetune.show(job(rows=rows, **settings)))


@pytest.fixture(scope="session")
def reference_folder():
    if not os.environ.get("SEETUNE_REFERENCE"):
        pytest.skip("SEETUNE_REFERENCE does not name the folder of reference tokens and model configs")
    return Path(os.environ["SEETUNE_REFERENCE"]).resolve()


@pytest.fixture(scope="session")
def data_folder():
    if not (folder := os.environ.get("SEETUNE_DATA")):
        pytest.skip("SEETUNE_DATA does not name the folder of published data sets")
    return Path(folder).resolve()
