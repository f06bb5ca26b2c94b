"""Shared fixtures and the order of the tests. Only a fixture that needs torch imports it."""

import os

import shared

# One thread each: toy models gain nothing from more, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# Without the developer's token, no test can write to the real hub.
os.environ["HF_TOKEN_PATH"] = os.devnull
os.environ["HF_TOKEN"] = os.environ["HUGGING_FACE_HUB_TOKEN"] = ""

import gc
import shutil
import signal
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

import pytest
from children import fork_server
from hypothesis import settings as hypothesis_settings

import seetune

TESTS = Path(__file__).parent

# transformers would import it with a toy's code, and the reference would then run its kernels on a GPU.
sys.modules["fla"] = None
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", metavar="K/N", help="run only shard K of N, counting from 1")


def pytest_configure(config):
    paths = [str(TESTS / "children"), str(TESTS), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(paths)))
    if fork_server.FOLDER not in os.environ:  # xdist's workers share their controller's
        folder = tempfile.TemporaryDirectory(prefix="forks-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ[shared.FOLDER] = folder.name
        fork_server.prepare(folder.name)


def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--shard"):
        number, count = map(int, shard.split("/"))
        if not 1 <= number <= count:
            raise pytest.UsageError(f"--shard {shard}: the shards are 1 to {count}")
        others = {item for item in items if zlib.crc32(item.nodeid.encode()) % count != number - 1}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    gc.set_threshold(100_000)  # as the program does


@cache
def freeze_imports(_module_count):
    """seetune collects garbage before it loads a model. That is quick if the libraries' objects are left out."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if "torch" in sys.modules:
        import faults

        faults.cpu_without_bfloat16()
    freeze_imports(len(sys.modules))
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_gpu(request, monkeypatch):
    """For a test marked `gpu`: one card, no hub, true float32, and torch's switches as a new process has them."""
    if not request.node.get_closest_marker("gpu"):
        return
    import huggingface_hub
    import torch
    from simulated_cuda import gpu

    monkeypatch.setenv("NPROC_PER_NODE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    if gpu.installed:
        gpu.become(os.environ["SIMULATED_CARD"])
        if hasattr(torch.backends, "python_native"):
            torch.backends.python_native.triton.enable()
    else:
        request.getfixturevalue("fresh_processes")  # a real driver does not survive a fork


@pytest.fixture
def fresh_processes(monkeypatch):
    """Every process that seetune starts makes its own imports. Otherwise the one that checks an export is forked."""
    monkeypatch.delenv(fork_server.FOLDER, raising=False)


@pytest.fixture
def forked_ranks(monkeypatch):
    """The ranks that seetune's launcher or torchrun starts are forked too. Their launcher can only kill them."""
    monkeypatch.setenv(fork_server.FOR_RANKS, "1")


@pytest.fixture(scope="session")
def real_smolvlm():
    """Its name, once it is in the hub's cache. A session's fixture runs before a test takes the hub offline."""
    import huggingface_hub
    import toys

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
def checkpoint():
    """The folder of a family's toy. It is stored in bfloat16, unless a type is given."""
    import zoo

    def folder_of(family, *dtype):
        name = "-".join(map(str, (family, *dtype)))
        return shared.made_once(name, lambda folder: zoo.make_checkpoint(family, folder, *dtype))

    return folder_of


@pytest.fixture(scope="session")
def mixed_rows(tmp_path_factory):
    import toys

    return toys.drawn_rows(tmp_path_factory.mktemp("images"), toys.MIXED)


@pytest.fixture
def rows_with_video(tmp_path):
    from toys import chat, clip, noise

    first, second = str(clip(tmp_path / "a.mp4", 25)), str(clip(tmp_path / "b.mp4", 47, size=(112, 140)))
    image = str(noise(tmp_path / "a.png", 90, 70))
    return [
        chat("<video>Q<image>", "A", "And <video>?", "B", videos=[first, second], images=[image]),
        chat("<image>Q", "A", images=[image]),
        chat("Q", "A"),
        chat("<video>Q", "A", videos=[second]),
    ]


@pytest.fixture
def job(checkpoint, mixed_rows, tmp_path, request):
    """Settings for a toy run on the mixed rows, or on the given ones."""
    import toys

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
def frugal():
    import faults

    with faults.without_free_memory():
        yield


@pytest.fixture
def pairs(mixed_rows):
    import preferences

    return preferences.with_two_answers(mixed_rows)


@pytest.fixture
def shown(job, tmp_path):
    """What the model is fed for the given rows. Beside them lies a.png, which is 16 tokens to Qwen."""
    import toys

    toys.noise(tmp_path / "a.png", 112, 112)
    return lambda *rows, **settings: list(seetune.show(job(rows=rows, **settings)))


@pytest.fixture(scope="module")
def browser():
    """It is not kept for the session, since Playwright's event loop would be in the way of other tests."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


@pytest.fixture
def tab(browser):
    """Opens an address in a new tab."""
    import browsing

    with browsing.watched(browser) as opening:
        yield opening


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
