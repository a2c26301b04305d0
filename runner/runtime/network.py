"""Which network interface the processes use to reach each other."""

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
        from_last_rank: Is given a text by every process, and returns the last one's.
    """
    if not (first_node := os.environ.get("MASTER_ADDR")):
        return
    source, is_local = _route(first_node)
    last_node = from_last_rank(source)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if is_local:  # the first node's route to itself does not say how the others reach it
        source, _ = _route(last_node)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == source for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def _route(host: str) -> tuple[str, bool]:
    """This machine's address on the route to `host`, or "" if there is none, and whether `host` is this machine."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # over UDP this only looks up the route, and sends nothing
                source = probe.getsockname()[0]
                return source, source == target[0] or ipaddress.ip_address(source).is_loopback
    return "", False
