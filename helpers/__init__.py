"""Batch Lab's plumbing: processes, pretend devices, memory figures, drawings and checks.

Names are loaded on first use, so that a rank imports only what it needs.
"""

# ruff: noqa: F401  (the imports are for editors and mypy, which cannot follow `__getattr__`)

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helpers import memory, timing, views
    from helpers.auditing.auditor import audit
    from helpers.course.claims import claim
    from helpers.course.errors import expect_error
    from helpers.emulation.devices import virtual_devices
    from helpers.labbook.checking import check, hint
    from helpers.labbook.summarizing import summary
    from helpers.rehearsal.rehearsing import rehearse
    from helpers.workers.backends import device
    from helpers.workers.bars import progress
    from helpers.workers.collectives import record_collectives
    from helpers.workers.errors import CollectiveError, WorkerError
    from helpers.workers.launcher import launch, prepare

_HOMES = {
    "CollectiveError": "workers.errors",
    "WorkerError": "workers.errors",
    "audit": "auditing.auditor",
    "check": "labbook.checking",
    "claim": "course.claims",
    "device": "workers.backends",
    "expect_error": "course.errors",
    "hint": "labbook.checking",
    "launch": "workers.launcher",
    "prepare": "workers.launcher",
    "progress": "workers.bars",
    "record_collectives": "workers.collectives",
    "rehearse": "rehearsal.rehearsing",
    "summary": "labbook.summarizing",
    "virtual_devices": "emulation.devices",
}
__all__ = sorted([*_HOMES, "memory", "timing", "views"])


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
