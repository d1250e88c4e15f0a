"""`launch` and `prepare`: running a function from a cell on several ranks."""

import os
import pickle
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

import torch

from helpers.usercode import source
from helpers.workers import logs, pickling, rank, torchrun
from helpers.workers.backends import choose_backend
from helpers.workers.caller import forked, warm_pool
from helpers.workers.caller.group import RankGroup
from helpers.workers.caller.supervisor import Supervisor
from helpers.workers.errors import CollectiveError, WorkerError
from helpers.workers.messages import Job
from helpers.workers.startup import start_method

T = TypeVar("T")
MOST_RANKS = 64

_one_at_a_time = threading.RLock()
_running_in_job = threading.Lock()


def launch(
    fn: Callable[..., T],
    *args: object,
    world_size: int | None = None,
    backend: str = "gloo",
    timeout: float | None = None,
) -> list[T]:
    """Run `fn(*args)` on `world_size` ranks, and return their results in rank order.

    The process group is ready when `fn` starts. Rank 0's prints appear live, and the others'
    follow. Under `torchrun` nothing is started: this process joins the job.

    Args:
        fn: A function, usually from a cell. It may use whatever other cells define.
        args: Its arguments. Each rank gets its own copy.
        world_size: From 1 to 64. The default is 2, or under `torchrun` the job's size.
        backend: "gloo" (the CPU), "nccl" (a GPU for each rank) or "auto" (nccl if it can be).
        timeout: Seconds that `fn` may take, not counting the start of the processes.

    Raises:
        WorkerError: A rank raised or died.
        CollectiveError: The ranks' collectives do not fit together.
        TimeoutError: `timeout` has passed.
    """
    _check_arguments(fn, world_size, timeout)
    if rank.number is not None or _running_in_job.locked():
        raise RuntimeError(
            "launch was called inside a rank. Call it from a cell; a rank that needs a smaller "
            "group can make one with dist.new_group."
        )
    if torchrun.is_active():
        with _running_in_job:
            return torchrun.run_in_job(partial(fn, *args), world_size, backend)

    job = _job(fn, args, 2 if world_size is None else int(world_size), backend)
    try:
        results = _run(job, timeout)
    except (WorkerError, CollectiveError, TimeoutError) as error:
        raise error.with_traceback(None) from None  # The supervisor's frames explain nothing.
    return [_unpack(number, result) for number, result in enumerate(results)]


def prepare(world_size: int = 2) -> None:
    """Ready the first launch in the background, and return at once.

    Where ranks are spawned (macOS and Windows), this starts `world_size` of them, or at most 8.
    """
    _check_arguments(print, world_size, None)
    if rank.number is not None or torchrun.is_active():
        return
    with _one_at_a_time:
        if start_method("gloo") == "fork":
            forked.ensure_server()
        elif warm_pool.reuse_is_on():
            warm_pool.current_pool().prepare(world_size)


def _check_arguments(fn: object, world_size: int | None, timeout: float | None) -> None:
    if not callable(fn):
        raise TypeError(
            f"launch needs a function, not a {type(fn).__name__}. "
            "Write launch(train, x), not launch(train(x))."
        )
    most = sys.maxsize if torchrun.is_active() else MOST_RANKS
    whole = isinstance(world_size, Integral) and not isinstance(world_size, bool)
    if world_size is not None and not (whole and 1 <= world_size <= most):
        raise ValueError(
            f"world_size must be a whole number from 1 to {MOST_RANKS}, not {world_size!r}"
        )
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")


def _job(fn: Callable[..., object], args: tuple[object, ...], world_size: int, backend: str) -> Job:
    """Collect the call, and all that a rank inherits from this process."""
    backend = choose_backend(backend, world_size)
    return Job(
        call=pickling.pack_call(fn, args),
        world_size=world_size,
        backend=backend,
        start_method=start_method(backend),
        threads=max(1, torch.get_num_threads() // world_size),
        watch=backend == "gloo" and os.environ.get("BATCHLAB_WATCH") != "0",
        cwd=os.getcwd(),
        path=list(sys.path),
        environ=dict(os.environ),
        loggers=logs.read_settings(),
        cell_sources=source.cell_sources(),
        scratch=os.path.join(tempfile.gettempdir(), f"batchlab-{secrets.token_hex(6)}"),
    )


def _run(job: Job, timeout: float | None) -> list[bytes]:
    """Start the ranks, wait for their pickled results, and stop them whatever happens."""
    with _one_at_a_time:
        group = RankGroup(job)
        supervisor = Supervisor(group, timeout)
        reusable: set[int] = set()
        try:
            group.start()
            results = supervisor.follow()
            reusable = supervisor.reusable_ranks()
            return results
        except WorkerError:
            if supervisor.has_begun or not group.pool:
                raise
            # The user's function has not started, and reuse is only a speed-up. Try without it.
            warm_pool.turn_reuse_off()
        finally:
            group.stop(reusable)
            supervisor.close()
        return _run(job, timeout)


def _unpack(number: int, result: bytes) -> Any:
    try:
        return pickle.loads(result)
    except Exception as error:
        raise WorkerError(
            f"rank {number} returned something that cannot be unpickled here: {error!r}.\n"
            "Return numbers, tensors or a state_dict.",
            number,
        ) from error
