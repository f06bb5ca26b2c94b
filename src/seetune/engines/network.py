"""The network interface for gloo. By itself gloo takes the address of the host's name, which is often loopback."""

import ipaddress
import os
import socket
from typing import Any

import psutil


def choose_gloo_interface(store: Any, master: str, rank: int, count: int) -> None:
    """Sets GLOO_SOCKET_IFNAME unless the user has. All ranks call it."""
    own = _address_towards(master)
    store.set(f"address/{rank}", own)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if _is_loopback(own):  # this is the master's node, so the way to another node tells, if there is one
        addresses = [address.decode() for address in store.multi_get([f"address/{other}" for other in range(count)])]
        own = next((_address_towards(address) for address in addresses if not _is_loopback(address)), own)
    interfaces = _addresses_by_interface()
    preferred = [] if _is_loopback(own) else named_for_nccl(os.environ.get("NCCL_SOCKET_IFNAME", ""), list(interfaces))
    routed = [name for name, addresses in interfaces.items() if own in addresses]
    if found := preferred or routed:
        os.environ["GLOO_SOCKET_IFNAME"] = found[0]


def named_for_nccl(setting: str, interfaces: list[str]) -> list[str]:
    """NCCL takes prefixes, whole names after `=`, or the ones to avoid after `^`, which prefer none."""
    if not setting or setting.startswith("^"):
        return []
    names, exact = setting.removeprefix("=").split(","), setting.startswith("=")
    return [one for name in names for one in interfaces if one == name or (not exact and one.startswith(name))]


def _addresses_by_interface() -> dict[str, list[str]]:
    """Without those that have only an IPv6 address for their own link, which gloo cannot use."""
    found = {
        name: [a.address for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6) and "%" not in a.address]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _address_towards(host: str) -> str:
    """This node's own address on the way to that host. Connecting a datagram socket sends nothing."""
    places = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, place = min(places, key=lambda one: one[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
