"""Choosing gloo or nccl, and the device that goes with the choice."""

import os

import torch
import torch.distributed as dist

from helpers.emulation.batchnorm import enable_sync_batchnorm_on_cpu

BACKENDS = ("gloo", "nccl", "auto")


def choose_backend(backend: str, local_ranks: int) -> str:
    """Return "gloo" or "nccl" for this many ranks, or raise if `backend` cannot be used."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'gloo', 'nccl' or 'auto', not {backend!r}")
    if backend == "gloo":
        return backend
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if gpus >= local_ranks:
        return "nccl"
    if backend == "auto":
        return "gloo"
    why = "" if dist.is_nccl_available() else " (this build of PyTorch has no nccl)"
    raise ValueError(
        f"backend='nccl' needs a GPU for each rank: {local_ranks} wanted, {gpus} usable{why}. "
        "Use fewer ranks, or backend='auto' to fall back to gloo on the CPU."
    )


def join_group(backend: str, store: dist.Store | None = None) -> None:
    """Join the process group, as the rank that the environment variables name."""
    gpu = None
    if backend == "nccl":
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
    else:
        enable_sync_batchnorm_on_cpu()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu)


def device() -> torch.device:
    """Return this rank's GPU under nccl, and otherwise the CPU."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
