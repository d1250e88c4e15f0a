"""`launch` in a process that `torchrun` started: it joins that job and starts nothing."""

import atexit
import gc
import importlib
import os
import pickle
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from helpers.workers import pickling
from helpers.workers.backends import choose_backend, join_group

T = TypeVar("T")


def is_active() -> bool:
    """Return whether `torchrun` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def run_in_job(call: Callable[[], T], world_size: int | None, backend: str) -> list[T]:
    """Run the call in this process, which is one of the job's ranks, and gather all results."""
    size = int(os.environ["WORLD_SIZE"])
    if world_size not in (None, size):
        raise ValueError(
            f"world_size={world_size}, but torchrun started {size} ranks. Leave world_size out."
        )
    chosen = choose_backend(backend, int(os.environ["LOCAL_WORLD_SIZE"]))
    if not dist.is_initialized():
        # DDP would import this later, and its default arguments would then hold the group for good.
        importlib.import_module("torch.distributed.nn.functional")
        join_group(chosen)
        atexit.register(_leave_group)
    elif backend != "auto" and chosen not in dist.get_backend():
        raise ValueError(
            f"backend={backend!r}, but this job already uses {dist.get_backend()}. "
            "Under torchrun, every launch must name the same backend."
        )
    results = [b""] * size
    dist.all_gather_object(results, pickling.pack_result(call()))
    return [pickle.loads(result) for result in results]


def _leave_group() -> None:
    """End gloo's threads while Python still runs. One that frees a tensor later aborts the rank."""
    gc.collect()  # A DDP model is in a reference cycle, and holds the group.
    if dist.is_initialized():
        dist.destroy_process_group()
