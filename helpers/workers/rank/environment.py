"""Making a process look as `torchrun` would leave it, if started from the caller's place."""

import linecache
import multiprocessing
import os
import random
import sys
import tempfile

import numpy.random
import torch

from helpers.processes.loopback import listen_on_loopback
from helpers.workers import logs, pickling
from helpers.workers.messages import Job


def adopt(job: Job, rank: int) -> None:
    """Give this process the caller's directory, path, variables and logging, and new seeds."""
    os.chdir(job.cwd)
    sys.path[:] = job.path
    linecache.cache.update(job.cell_sources)
    for name in os.environ.keys() - job.environ.keys():
        del os.environ[name]
    os.environ.update(job.environ, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(job.world_size)
    os.environ.setdefault("OMP_NUM_THREADS", str(job.threads))
    if job.backend == "gloo":
        # Without this, accelerate joins no group, and each rank trains alone.
        os.environ["ACCELERATE_USE_CPU"] = "true"
    tempfile.tempdir = None  # It was worked out from the environment of an earlier time.
    listen_on_loopback()
    if "inline" in os.environ.get("MPLBACKEND", ""):  # The kernel's backend needs a kernel.
        os.environ["MPLBACKEND"] = "module://helpers.workers.rank.figures"
    logs.apply_settings(job.loggers)

    torch.default_generator.seed()  # Forks would otherwise all draw the same numbers.
    numpy.random.seed()
    random.seed()
    torch.set_num_threads(job.threads)

    multiprocessing.set_start_method(job.start_method, force=True)
    pickling.send_cell_classes_by_value()
    # DataLoader workers keep sockets there, and a killed one does not clear them away.
    multiprocessing.current_process()._config["tempdir"] = job.scratch  # type: ignore[attr-defined]
