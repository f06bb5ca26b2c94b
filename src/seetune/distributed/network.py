"""Where the ranks listen. By itself, the store takes every address, and gloo that of the host's name."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil

from seetune.core.errors import ConfigError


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
    """Returns the interfaces that NCCL's setting prefers: by prefix, by whole name after `=`, and none after `^`."""
    if not setting or setting.startswith("^"):
        return []
    names = setting.removeprefix("=").split(",")
    exact = setting.startswith("=")
    return [one for name in names for one in interfaces if one == name or (not exact and one.startswith(name))]


def _addresses_by_interface() -> dict[str, list[str]]:
    """Returns each interface's addresses, less the link-local ones of IPv6, which gloo cannot use."""
    found = {
        name: [a.address for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6) and "%" not in a.address]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _address_towards(host: str) -> str:
    """Returns this node's own address on the way to that host. Connecting a datagram socket sends nothing."""
    places = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, place = min(places, key=lambda one: one[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def master_address(host: str, several_nodes: bool) -> str:
    """Returns the address by which other nodes reach the host. Debian gives a host's own name a loopback address."""
    if not several_nodes or host == "localhost" or not _names_only_loopback(host):
        return host
    outward = {name: own for name, own in _addresses_by_interface().items() if not any(map(_is_loopback, own))}
    for_gloo = os.environ.get("GLOO_SOCKET_IFNAME")
    named = f"={for_gloo}" if for_gloo else os.environ.get("NCCL_SOCKET_IFNAME", "")
    interfaces = named_for_nccl(named, list(outward)) or list(outward)
    addresses = [address for name in interfaces for address in outward[name]]
    addresses = [address for address in addresses if ":" not in address] or addresses
    if len(addresses) > 1:
        raise ConfigError(
            f"MASTER_ADDR is {host}, which on this node means loopback, where no other node can reach it. Set it to "
            f"the address that they reach: {' or '.join(addresses)}."
        )
    return addresses[0] if addresses else host


def listen(host: str, port: int) -> socket.socket:
    """Listens on that address alone, because ranks trust whoever connects. Of a name's addresses, IPv4 comes first."""
    try:
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"MASTER_ADDR is {host}, which has no address: {error}. Correct it.") from None
    places.sort(key=lambda one: (_is_loopback(str(one[4][0])), one[0] != socket.AF_INET))
    for family, _, _, _, place in places:
        try:
            return socket.create_server(place, family=family, backlog=4096)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise ConfigError(f"MASTER_PORT {port} cannot be used: {error.strerror}. Choose another.") from None
    raise ConfigError(
        f"MASTER_ADDR is {host}, which is not an address of node 0, so it cannot listen there. Behind NAT or a "
        "Kubernetes service, set MASTER_ADDR on node 0 alone to its own address, the one that is forwarded to."
    )


def _names_only_loopback(host: str) -> bool:
    """Returns whether the host is a name, not an address in numbers, and resolves to loopback only."""
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    try:
        return all(_is_loopback(str(place[0])) for *_, place in socket.getaddrinfo(host, 1))
    except (OSError, UnicodeError):  # whoever listens or connects will say so
        return False
