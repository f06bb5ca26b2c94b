"""The real command, starting real ranks: on one node, under torchrun, and on two nodes in network namespaces."""

import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from harness import ROOT, command, flags, json_of, log_of
from ranks import eventually, free_port, train_on

import seetune
from seetune.core.manifest import damage

SEETUNE = [sys.executable, "-m", "seetune", "train"]
STALL = 15
ENDLESS = {"max_steps": 100_000, "per_device_train_batch_size": 1, "stall_timeout": STALL}


@contextmanager
def running(arguments, log, **environment):
    with log.open("w") as file:
        process = subprocess.Popen(arguments, stdout=file, stderr=file, cwd=ROOT, env=os.environ | environment)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def training_pids(output):
    eventually(lambda: Path(output, "trainer_log.jsonl").exists() and len(log_of(output)) > 1, patience=200)
    return [rank["pid"] for rank in json_of(output, "run.json")["ranks"]]


def gone(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_the_function_starts_ranks_and_passes_on_their_error(job, monkeypatch, forked_ranks):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    with pytest.raises(seetune.NonFiniteError, match="3 non-finite steps in a row"):
        seetune.train(settings := job(learning_rate=1e30, max_steps=9))
    pids = [rank["pid"] for rank in json_of(settings["output_dir"], "run.json")["ranks"]]
    eventually(lambda: gone(pids), patience=5)  # a fork ends just after the process that asked for it


def train_in_a_loop(settings):
    counts = []
    for _ in range(3):
        seetune.train(settings, overwrite_output_dir=True)
        gc.collect()
        counts.append(sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")))
    assert counts[-1] == counts[0] > 0


@pytest.mark.full
def test_a_rank_that_trains_in_a_loop_gains_no_threads(job):
    train_on(2, work=train_in_a_loop)(job(max_steps=1))


def lose_rank_0(settings, log, lose):
    """The launcher's last line, once it has ended all ranks. `lose` takes the launcher and rank 0's process id."""
    with running([*SEETUNE, *flags(settings)], log, NPROC_PER_NODE="2") as launcher:
        pids = training_pids(settings["output_dir"])
        lose(psutil.Process(launcher.pid), pids[0])
        assert launcher.wait(STALL + 10) == 4
    return log.read_text().splitlines()[-1], pids


def test_the_launcher_names_a_killed_rank_last_and_leaves_none_behind(job, tmp_path, forked_ranks):
    def kill(launcher, _):
        (child,) = (child for child in launcher.children() if child.environ().get("RANK") == "0")
        child.kill()

    last, pids = lose_rank_0(job(**ENDLESS), tmp_path / "log", kill)
    assert re.match(r"rank 0 on \S+ was killed by SIGKILL.* Phase: ", last)
    eventually(lambda: gone(pids), patience=5)  # a fork ends just after the process that asked for it


@pytest.mark.full
def test_the_launcher_names_a_stopped_rank_last_and_leaves_none_behind(job, tmp_path):
    last, pids = lose_rank_0(job(**ENDLESS), tmp_path / "log", lambda _, pid: os.kill(pid, signal.SIGSTOP))
    assert re.match(r"rank 0 on \S+ has been silent.* Phase: ", last)
    assert gone(pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.full
def test_a_signal_to_the_launcher_reaches_its_ranks(job, tmp_path, number):
    settings = job(**ENDLESS)
    with running([*SEETUNE, *flags(settings)], tmp_path / "log", NPROC_PER_NODE="2") as launcher:
        pids = training_pids(settings["output_dir"])
        launcher.send_signal(number)
        assert launcher.wait(30) == (130 if number == signal.SIGINT else -number)
    eventually(lambda: gone(pids), patience=5)
    assert len(list(Path(settings["output_dir"]).glob("checkpoint-*"))) == (number == signal.SIGINT)


@pytest.mark.full
@pytest.mark.parametrize("elastic", [False, True])
def test_the_launcher_passes_on_a_schedulers_signal_but_not_one_that_it_ignores(job, tmp_path, elastic):
    settings = job(**ENDLESS)
    variables = {"RDZV_ID": "test", "MASTER_PORT": str(free_port())} if elastic else {"FORCE_TORCHRUN": "1"}
    with running(["nohup", *SEETUNE, *flags(settings)], tmp_path / "log", **variables) as launcher:
        training_pids(output := settings["output_dir"])
        launcher.send_signal(signal.SIGHUP)
        steps = len(log_of(output))
        eventually(lambda: launcher.poll() is not None or len(log_of(output)) > steps + 5)
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(60) == 128 + signal.SIGUSR1, (tmp_path / "log").read_text()
    assert len(list(Path(output).glob("checkpoint-*"))) == 1


@pytest.mark.full
def test_under_torchrun(job, forked_ranks):
    settings = job(max_steps=2, zero_stage=3)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", *SEETUNE[1:]]
    as_flags = [text for key, value in settings.items() for text in (f"--{key}", str(value))]
    result = subprocess.run([sys.executable, *torchrun, *as_flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == json_of(settings["output_dir"], "all_results.json")
    assert result.stderr.count("Saved to") == 1


@pytest.mark.full
def test_elastic_launch(job, forked_ranks):
    variables = {"RDZV_ID": "test", "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    result = command("train", *flags(settings := job(max_steps=2)), env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    assert len(json_of(settings["output_dir"], "run.json")["ranks"]) == 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NPROC_PER_NODE": "many"}, "NPROC_PER_NODE is 'many'"),
        ({"NNODES": "2"}, "MASTER_ADDR and MASTER_PORT must say"),
        ({"NNODES": "2", "NODE_RANK": "2"}, "NODE_RANK is '2'"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "one task per node"),
    ],
)
def test_a_wrong_launch_variable_is_named(job, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(seetune.ConfigError, match=message):
        seetune.train(job())


@pytest.fixture
def two_nodes():
    """Two network namespaces joined by one link. Yields the command prefix that enters each."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and unprivileged namespaces")
    with ExitStack() as stack:

        def hold(*prefix):
            holder = stack.enter_context(
                subprocess.Popen([*prefix, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            holder.stdout.readline()
            return holder.pid, ["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"]

        _, first = hold("unshare", "-rn")
        pid, second = hold(*first, "unshare", "-n")
        link = f"ip link add name wire type veth peer name wire netns {pid}"
        subprocess.run([*first, "sh", "-ec", link], check=True)
        for number, node in enumerate((first, second), start=1):
            up = f"ip addr add 10.0.0.{number}/24 dev wire; ip link set wire up; ip link set lo up"
            subprocess.run([*node, "sh", "-ec", up], check=True)
        yield first, second


def with_hosts(file):
    return ["unshare", "-m", "sh", "-ec", f'mount --bind {file} /etc/hosts; exec "$@"', "sh"]


@pytest.mark.full
def test_two_nodes_find_their_interface_for_gloo(two_nodes, tmp_path):
    """Node 0 knows its name as loopback, as a Debian host does."""
    (hosts := tmp_path / "hosts").write_text("127.0.1.1 node0\n")
    two_nodes = [*two_nodes[0], *with_hosts(hosts)], two_nodes[1]
    with ExitStack() as stack:
        doctors = []
        for number, (node, master) in enumerate(zip(two_nodes, ("node0", "10.0.0.1"), strict=True)):
            variables = {"NNODES": "2", "NODE_RANK": str(number), "MASTER_ADDR": master, "MASTER_PORT": "29500"}
            variables |= {"CUDA_VISIBLE_DEVICES": ""}
            arguments = [*node, *SEETUNE[:-1], "doctor", "--timeout=60"]
            doctors.append(stack.enter_context(running(arguments, tmp_path / f"log{number}", **variables)))
        assert [doctor.wait(200) for doctor in doctors] == [0, 0], (tmp_path / "log1").read_text()
    assert "2 ranks on 2 nodes add up" in (tmp_path / "log1").read_text()


@pytest.mark.full
def test_two_nodes_without_a_shared_disk_end_when_the_link_is_cut(two_nodes, checkpoint, tmp_path):
    with ExitStack() as stack:
        launchers = []
        for number, node in enumerate(two_nodes):
            own = tmp_path / f"node{number}"
            settings = ENDLESS | {"model_name_or_path": checkpoint("qwen2_vl"), "output_dir": own / "run"}
            settings |= {"gradient_accumulation_steps": 2, "logging_steps": 1, "save_steps": 1, "use_cpu": True}
            variables = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "1", "NNODES": "2", "NODE_RANK": str(number)}
            variables |= {"RANK": str(number), "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
            variables |= {"SEETUNE_CACHE": str(own / "cache")}
            arguments = [*node, *SEETUNE, "examples/lora_with_vision.yaml", *flags(settings)]
            launchers.append(stack.enter_context(running(arguments, tmp_path / f"log{number}", **variables)))
        pids = training_pids(tmp_path / "node0/run")

        subprocess.run([*two_nodes[1], "ip", "link", "set", "wire", "down"], check=True)
        cut = time.monotonic()

        assert [launcher.wait(60) for launcher in launchers] == [4, 4]
        assert time.monotonic() - cut < STALL + 25
    assert (tmp_path / "log0").read_text().splitlines()[-1].startswith("rank 1 on")
    assert (tmp_path / "log1").read_text().splitlines()[-1].startswith("rank 0 on")
    assert gone(pids)
    assert (tmp_path / "node0/run/checkpoint-1/state/0.safetensors").exists()
    assert damage(tmp_path / "node0/run/checkpoint-1") is None
    assert not (tmp_path / "node1/run").exists()
