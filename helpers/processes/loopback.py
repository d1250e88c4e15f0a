"""The network interface that only this machine can reach."""

import os
import sys

import psutil


def loopback_interface() -> str:
    """Return the name of the loopback interface."""
    if name := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        return name
    # On Windows it is "Loopback Pseudo-Interface 1", or that in the user's language.
    return next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(entry.address == "127.0.0.1" for entry in addresses)
    )


def listen_on_loopback() -> None:
    """Make gloo and nccl accept connections from this machine only."""
    # With no interface named, gloo listens on the address of the machine's host name.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback_interface()
