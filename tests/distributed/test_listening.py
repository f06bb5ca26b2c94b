"""Node 0 listens on MASTER_ADDR, and nowhere else."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
from harness import command, flags
from ranks import eventually, forked, free_port, start

import seetune
from seetune.distributed import network
from seetune.distributed.process_group import connect, host_store


def addresses_of(pid, port):
    own = psutil.Process(pid).net_connections()
    return {one.laddr.ip for one in own if one.status == psutil.CONN_LISTEN and one.laddr.port == port}


def node_0(settings, variables):
    os.environ.update(variables)
    seetune.train(settings)


def test_the_launcher(job):
    port = free_port()
    variables = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launcher = forked(node_0, job(), variables)
    try:
        assert eventually(lambda: addresses_of(launcher.pid, port)) == {"127.0.0.1"}
        eventually(psutil.Process(launcher.pid).children)
        launcher.terminate()
        launcher.join(60)
    finally:
        launcher.kill()


def test_a_rank_0_that_holds_the_store_itself(job):
    port = free_port()
    running = start(job(), 2, absent=[1], port=port)
    try:
        assert eventually(lambda: addresses_of(running.processes[0].pid, port)) == {"127.0.0.1"}
    finally:
        running.kill()


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    server = host_store("::1", 0)
    assert addresses_of(os.getpid(), server.port) == {"::1"}
    assert connect("::1", server.port, patience=5).add("count", 3) == 3


def test_an_address_of_another_machine_is_refused_with_the_fix(job):
    """It is only bound, so nothing is sent there."""
    variables = {"NNODES": "2", "MASTER_ADDR": "192.0.2.77", "MASTER_PORT": "29500"}
    result = command("train", *flags(job()), env=os.environ | variables)
    assert result.returncode == 2
    assert "set MASTER_ADDR on node 0 alone to its own address" in result.stderr


def test_a_name_that_means_loopback_here_stands_for_the_interface(monkeypatch):
    def listed(*addresses):
        return [
            SimpleNamespace(family=socket.AF_INET6 if ":" in one else socket.AF_INET, address=one) for one in addresses
        ]

    interfaces = {"lo": listed("127.0.0.1", "::1"), "eth0": listed("10.0.0.1", "fd00::1")}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(socket.AF_INET, 1, 6, "", ("127.0.1.1", 1))])
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    assert network.master_address("node0", several_nodes=True) == "10.0.0.1"
    assert network.master_address("node0", several_nodes=False) == "node0"
    for meant in ("localhost", "127.0.1.1"):
        assert network.master_address(meant, several_nodes=True) == meant

    interfaces["ib0"] = listed("10.1.0.1")
    with pytest.raises(seetune.ConfigError, match="the address that they reach: 10.0.0.1 or 10.1.0.1"):
        network.master_address("node0", several_nodes=True)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib")
    assert network.master_address("node0", several_nodes=True) == "10.1.0.1"
