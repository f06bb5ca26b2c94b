"""`seetune doctor`."""

import json
import os
import shutil

import pytest
import torch
from harness import command
from ranks import free_port

import seetune
from seetune.training import machine


def test_a_sound_machine(forked_ranks):
    result = command("doctor", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["versions"]["torch"] in torch.__version__
    status = {finding["name"]: finding["status"] for finding in report["findings"]}
    assert (status["Communication"], status["sdpa attention in float32"]) == ("ok", "ok")


@pytest.mark.full
def test_a_node_that_never_joins_is_named_under_the_deadline(forked_ranks):
    meeting = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = command("doctor", "--timeout", "1", env=os.environ | meeting)
    assert result.returncode == 4
    assert "rank 0 never joined" in result.stdout


def test_known_faults_are_named_with_their_source(monkeypatch, tmp_path):
    monkeypatch.setattr("platform.release", lambda: "4.18.0-553.el8")
    (tmp_path / "deepspeed-0.16.7.dist-info").mkdir()
    (tmp_path / "deepspeed-0.16.7.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.16.7\n")
    monkeypatch.syspath_prepend(tmp_path)
    as_in_docker = shutil.disk_usage(tmp_path)._replace(total=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: as_in_docker)
    faults = {
        finding.name
        for finding in machine.known_faults(torch.device("cpu"))
        if finding.status == "warning" and finding.source
    }
    assert faults == {"Linux", "DeepSpeed", "/dev/shm"}
    with pytest.raises(seetune.ConfigError, match="0.16.7 may report a NaN"):
        machine.check_machine("deepspeed", 1, torch.device("cpu"), print)
