"""Other people's machines: a GPU that torch cannot use, Windows and macOS, and processors that differ from this one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys
from harness import flags, json_of
from ranks import forked

import seetune
from seetune.distributed.network import named_for_nccl


def in_new_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


class TestAGpuThatTorchCannotUse:
    @pytest.fixture(params=["an old driver", "a build for the CPU"])
    def machine(self, request, tmp_path, monkeypatch):
        """With an old driver torch still counts the cards. A build for the CPU sees none, but nvidia-smi does."""
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * (request.param == "an old driver"))
        monkeypatch.setattr(torch.version, "cuda", "13.0" if request.param == "an old driver" else None)
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 535.104.05'\necho 'Tesla T4, 535.104.05'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def test_it_stops_the_run_with_the_cure(self, job, machine):
        cure = r"cannot use the Tesla T4 \(driver 535.104.05\).* needs driver 580.*/whl/cu126.*use_cpu: true"
        settings = job(use_cpu=False)
        with pytest.raises(seetune.ConfigError, match=cure):
            seetune.train(settings)
        with pytest.raises(seetune.ConfigError, match=cure):
            seetune.chat(model_name_or_path=settings["model_name_or_path"], prompt="Q")

    @pytest.mark.full
    def test_unless_the_cpu_is_asked_for(self, job, machine, monkeypatch):
        assert seetune.train(job(use_cpu=True, max_steps=1)).metrics["skipped_steps"] == 0
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert seetune.train(job(use_cpu=False, max_steps=1, overwrite_output_dir=True)).metrics["skipped_steps"] == 0

    @pytest.mark.parametrize("machine", ["an old driver"], indirect=True)
    def test_a_mistyped_choice_of_cards_is_named(self, job, machine, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        with pytest.raises(seetune.ConfigError, match="CUDA_VISIBLE_DEVICES is '5', which names no GPU"):
            seetune.train(job(use_cpu=False))

    @pytest.mark.parametrize("machine", ["an old driver"], indirect=True)
    def test_doctor_names_it(self, machine, forked_ranks):
        (finding,) = [one for one in seetune.doctor().findings if one.status == "error"]
        assert (finding.name, "driver 535.104.05" in finding.detail) == ("GPU", True)


AS_ON_WINDOWS = """
import importlib, multiprocessing, os, pkgutil, signal, subprocess, sys, types

# The libraries have builds for Windows, so they are imported as they are here.
import av, matplotlib.figure, peft, psutil, sklearn.datasets, torch.distributed.fsdp, transformers.core_model_loading
import deepspeed, bitsandbytes, rich.console, torch.distributed.checkpoint, torch.distributed.optim, torchvision
import pypdfium2, threadpoolctl, typer.main
from transformers import AutoProcessor, Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor
threadpoolctl.sys = types.SimpleNamespace(**vars(sys))  # it asks for the platform at each call

class Popen(subprocess.Popen):
    def __init__(self, command, *, pass_fds=(), **options):
        assert not pass_fds, "pass_fds is not supported on Windows"
        super().__init__(command, **options)

def synced(file):
    os.write(file, b"")  # Windows refuses a file that is open for reading only

sys.platform, sys.modules["resource"], subprocess.Popen, os.fsync = "win32", None, Popen, synced
multiprocessing.context._concrete_contexts.pop("fork")
del signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL, signal.pthread_kill, torch.distributed.HashStore
del os.sysconf, os.killpg, os.fork, os.sched_getaffinity

for name in [name for name in sys.modules if name.startswith("seetune")]:
    del sys.modules[name]
import seetune
from seetune.cli.main import main
for module in pkgutil.walk_packages(seetune.__path__, "seetune."):
    if module.name != "seetune.__main__":
        importlib.import_module(module.name)
main()
"""


def _as_on_windows(environment, arguments):
    """The fork has the libraries already, and imports seetune anew."""
    os.environ.update(environment)
    sys.argv = ["seetune", *arguments]
    exec(AS_ON_WINDOWS, {})


@pytest.mark.full
def test_one_process_trains_without_what_windows_lacks(job, tmp_path):
    """Enough rows for several workers, a video and a checkpoint. macOS has all that is taken away here."""
    rows = [toys.chat("<video>Q", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 10))])]
    settings = job(rows=rows + [toys.chat(f"Q{n}", "A") for n in range(600)], max_steps=1, save_strategy="epoch")
    process = forked(_as_on_windows, dict(os.environ), ["train", *flags(settings), "disable_shuffling=true"])
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0
    assert json_of(tmp_path, "run/all_results.json")["train_loss"] > 0
    assert (tmp_path / "run/checkpoint-1/seetune_files.json").exists()


def test_several_ranks_are_refused_on_windows(job, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    settings = job()
    seetune.check(settings, quick=True)  # the libraries are imported as they are here
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(seetune.ConfigError, match="On Windows seetune runs as one process.*WSL"):
            seetune.train(settings)


def test_an_apple_gpu_is_said_to_be_unused(job, monkeypatch, capsys):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    seetune.train(job(max_steps=1))
    assert "Apple GPU: seetune does not use it" in capsys.readouterr().err


WITH_AVX512_BFLOAT16 = """
import sys, kernels

class Processor:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            import bitsandbytes.functional
            bitsandbytes.functional.has_avx512bf16 = lambda: print("asked for bfloat16") or True

sys.meta_path.insert(0, Processor())
kernels.get_kernel = lambda name, **_: print("fetched", name)
from seetune.cli.main import main
main()
"""


@pytest.mark.full
@pytest.mark.long
def test_bitsandbytes_fetches_no_kernel_on_a_cpu_with_avx512_bfloat16(job):
    result = in_new_python(WITH_AVX512_BFLOAT16, "train", *flags(job(max_steps=1, quantization_bit=4)))
    said = result.stdout + result.stderr
    assert ("asked for bfloat16" in said, "kernels-community" in said) == (True, False)


@pytest.mark.parametrize(
    "named", [{"attn_implementation": "kernels-community/flash-attn2"}, {"experts_implementation": "sonicmoe"}], ids=str
)
def test_a_kernel_that_config_json_names_is_not_fetched(job, checkpoint, tmp_path, monkeypatch, named):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda name, **_: pytest.fail(name))
    config = Path(shutil.copytree(checkpoint("qwen3_vl_moe"), tmp_path / "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    assert seetune.train(job(model_name_or_path=config.parent, max_steps=1)).metrics["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [("ib", ["ib0", "ib1"]), ("=ib,eth0", ["eth0"]), ("ib1,eth", ["ib1", "eth0"]), ("^docker", []), ("", [])],
)
def test_gloo_reads_nccls_choice_of_interface(setting, wanted):
    assert named_for_nccl(setting, ["lo", "eth0", "ib0", "ib1"]) == wanted
