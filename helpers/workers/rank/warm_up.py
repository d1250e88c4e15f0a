"""Doing once the imports and symbol look-ups that every rank's first step would repeat."""

import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d

from helpers.emulation.stores import StoreForOneRank
from helpers.processes.loopback import listen_on_loopback
from helpers.usercode.patching import Patches
from helpers.workers.backends import join_group
from helpers.workers.collectives import operators
from helpers.workers.rank import shutdown


def _skip(*_: object) -> None:
    return None


def warm_up(backward: bool) -> None:
    """Run a small step. A process that forks must leave out `backward()`: it may start threads."""
    torch.set_num_threads(1)
    os.environ.update(RANK="0", WORLD_SIZE="1")
    listen_on_loopback()
    operators.intercept()
    with Patches() as patches:
        # PyTorch's flight recorder keeps a process's rank for good, and warns if it changes. This
        # group of one is no part of any launch, so the recorder is not told about it.
        patches.wrap(distributed_c10d, "_maybe_attach_flight_recorder", _skip, since="2.15")
        join_group("gloo", store := StoreForOneRank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    output = model(torch.randn(2, 2))
    dist.all_reduce(output.detach())
    if backward:
        output.sum().backward()
    torch.optim.SGD(model.parameters()).step()
    del model, output
    dist.destroy_process_group()
    del store
    gc.collect()  # The group's threads and sockets last until DDP's reference cycles are freed.
    sys.path_importer_cache.clear()  # Its listings would hide modules that are written later.
    shutdown.forget_library_exit_handlers()
    gc.enable()  # The process started with it off, which makes importing PyTorch quicker.
