"""`seetune doctor`."""

import json
import os

import pytest
import torch
from harness import command
from ranks import free_port

import seetune
from seetune.training import machine


def test_a_sound_machine():
    result = command("doctor", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["versions"]["torch"] in torch.__version__
    status = {finding["name"]: finding["status"] for finding in report["findings"]}
    assert (status["Communication"], status["sdpa attention in float32"]) == ("ok", "ok")


@pytest.mark.full
def test_a_node_that_never_joins_is_named_under_the_deadline():
    meeting = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = command("doctor", "--timeout", "1", env=os.environ | meeting)
    assert result.returncode == 4
    assert "rank 0 never joined" in result.stdout


def test_known_faults_are_named_with_their_source(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "4.18.0-553.el8")
    monkeypatch.setattr(machine, "version", lambda _: "0.16.7")
    monkeypatch.setattr(machine, "SMALLEST_SHARED_MEMORY", 2**60)
    faults = {
        finding.name
        for finding in machine.known_faults(torch.device("cpu"))
        if finding.status == "warning" and finding.source
    }
    assert faults == {"Linux", "DeepSpeed", "/dev/shm"}
    with pytest.raises(seetune.ConfigError, match="0.16.7 may report a NaN"):
        machine.check_machine("deepspeed", 1, torch.device("cpu"), print)
