"""What differs on Windows, imitated. scripts/under_wine.sh runs the real thing."""

import sys
from types import SimpleNamespace

import psutil

from helpers.processes.loopback import loopback_interface
from helpers.workers.failures import describe_exit


def test_a_crash_on_windows_is_named(tmp_path):
    said = describe_exit(0xC0000005, str(tmp_path / "none"), None, when=0).message
    assert said.startswith("crashed with an access violation (0xC0000005)") and "return" not in said


def test_loopback_is_found_by_its_address(monkeypatch):
    addresses = {"Ethernet": "192.0.2.7", "Pseudointerfaz de bucle invertido 1": "127.0.0.1"}
    table = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "net_if_addrs", lambda: table)
        patch.setattr(sys, "platform", "win32")
        found = loopback_interface()
    assert found == "Pseudointerfaz de bucle invertido 1"
