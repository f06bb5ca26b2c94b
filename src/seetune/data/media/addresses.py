"""Where a row may send a request."""

import socket
from collections.abc import Collection
from ipaddress import IPv6Address, ip_address, ip_network

from seetune.core.errors import BadRow

ANY_HOST = "*"
_NAT64 = ip_network("64:ff9b::/96")
_CLOUD_SERVICES = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")
"""Clouds offer their machines internal services there, and Python may take these addresses for global."""


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(ip_address(address.packed[-4:])))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    is_service = any(address in network for network in _CLOUD_SERVICES)
    return address.is_global and not (address.is_multicast or address.is_reserved or is_service)


def is_listed(host: str, port: int, allowed: Collection[str]) -> bool:
    names = {ANY_HOST, host, f"[{host}]", f"{host}:{port}", f"[{host}]:{port}"}
    entries = [entry.lower() for entry in allowed]
    return any(entry in names or (entry.startswith("*.") and host.endswith(entry[1:])) for entry in entries)


def public_addresses(host: str, port: int) -> list[str]:
    """All of the host's addresses. It is refused if any of them is not public."""
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(map(is_public, addresses)):
        raise BadRow(
            "private_address", f"leads to {host}, which is not public; if you trust it, add it to allow_media_hosts"
        )
    return addresses
