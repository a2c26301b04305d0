"""Choose the network interface over which the processes reach each other."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import psutil


def choose_gloo_interface(from_last_rank: Callable[[str], str]) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface on the route to the first node, unless it is set. Collective.

    Left alone, gloo listens on what the host name resolves to, which may be loopback or a management network.

    Args:
        from_last_rank: Every process calls it with a text, and it returns the last process's text.
    """
    first_node = os.environ.get("MASTER_ADDR")
    if not first_node:
        return
    local_address, is_first_node = _route_to(first_node)
    last_node = from_last_rank(local_address)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if is_first_node:  # its route to itself does not say how the others reach it
        local_address, _ = _route_to(last_node)

    for interface, entries in psutil.net_if_addrs().items():
        addresses = [entry.address.partition("%")[0] for entry in entries]  # IPv6 may add a %zone
        if local_address in addresses:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def _route_to(host: str) -> tuple[str, bool]:
    """Return this machine's address on the route to `host`, and whether `host` is this machine.

    The address is empty if there is no route.
    """
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return "", False
    for family, kind, _, _, target in candidates:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # over UDP this only looks up the route, and sends nothing
            local_address = probe.getsockname()[0]
            is_this_machine = local_address == target[0] or ipaddress.ip_address(local_address).is_loopback
            return local_address, is_this_machine
    return "", False
