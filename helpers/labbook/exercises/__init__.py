"""The exercises, one module for each lab.

An exercise is a function that tries a learner's answer on several cases, smallest first. Its name
is the exercise's id, which never changes once released. Ranks import these modules, so figures
are drawn through `helpers.views`, which loads only when it is used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

LABS = (
    "01_dataparallel_chunking",
    "02_ddp_per_process_batch",
    "03_gradient_averaging",
    "04_scaling_up",
    "05_batchnorm_per_device",
    "06_sync_batchnorm",
    "07_memory_dp_vs_ddp",
    "08_amp_memory",
    "09_amp_under_cudnn_benchmark",
    "10_audit_your_model",
)
Answer = Callable[..., Any]
Trial = Callable[[Answer], None]


@dataclass(frozen=True)
class Exercise:
    id: str
    lab: str
    hints: tuple[str, ...]
    trial: Trial


_registered: list[Exercise] = []


def exercise(*hints: str) -> Callable[[Trial], Trial]:
    def register(trial: Trial) -> Trial:
        _registered.append(
            Exercise(trial.__name__, LABS[int(trial.__module__[-2:]) - 1], hints, trial)
        )
        return trial

    return register


@cache
def catalogue() -> dict[str, Exercise]:
    """Every exercise by id, in the order of the course."""
    for lab in LABS:
        import_module(f"{__name__}.lab{lab[:2]}")
    return {entry.id: entry for entry in sorted(_registered, key=lambda entry: entry.lab)}


def ids_in(lab: str) -> list[str]:
    return [entry.id for entry in catalogue().values() if entry.lab == lab]
