"""Measure `launch` beside other launchers, in one run: `python benchmarks/launch.py` (Linux).

Needs `pip install -e ".[benchmarks]"`. Exits with 1 if a target is missed. To run only some parts,
name them: `fork` (against other launchers), `warm` (the path of macOS and Windows, against the fork
path) and `lessons` (two whole lessons on both paths).
"""

import contextlib
import importlib
import io
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import nbformat
import psutil
import torch
import torch.distributed as dist
from nbclient import NotebookClient
from report import Report, seconds
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from helpers import launch, prepare
from helpers.workers.caller.forked import ensure_server
from helpers.workers.caller.warm_pool import pool
from helpers.workers.startup import START_METHOD

REPEATS = 15


def work() -> None:
    """One all-reduce and one DDP step."""
    dist.all_reduce(torch.ones(1))
    model = DistributedDataParallel(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()


def work_in_own_group(rank: int, world_size: int, file: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=world_size)
    work()
    dist.destroy_process_group()


def with_spawn(world_size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work_in_own_group, (world_size, f"{folder}/store"), world_size)


def with_accelerate(world_size: int) -> None:
    from accelerate import debug_launcher

    def forked() -> None:
        torch.set_num_threads(1)
        work()

    debug_launcher(forked, num_processes=world_size)


def medians(*runs: Callable[[], float], repeats: int = REPEATS) -> list[float]:
    """Take turns, so that a busy moment costs every contender alike."""
    rounds = [[run() for run in runs] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def first_over_repeat() -> float:
    ensure_server().close()
    prepare()
    server = ensure_server().forks.process
    while server.cpu_percent(0.5) > 1:
        pass
    once = partial(seconds, partial(launch, work, world_size=4))
    return once() / medians(once, repeats=5)[0]


def slowest_fault() -> float:
    """Time each wrong program of the tests, from the call of `launch` to its error."""
    sys.path.append(str(Path(__file__).parents[1]))

    def provoke(fault: Any) -> None:
        with contextlib.suppress(fault.error), contextlib.redirect_stdout(io.StringIO()):
            launch(fault.program, world_size=fault.world_size)

    faults = importlib.import_module("tests.workers.faults").FAULTS
    return max(seconds(partial(provoke, fault)) for fault in faults.values())


def training_seconds(watch: bool) -> float:
    """Time 300 steps of lesson 06's network: small, so that collectives weigh heavily."""

    def train() -> float:
        layers = nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
        model = DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        images, labels = torch.randn(32, 784), torch.randint(10, (32,))
        start = time.perf_counter()
        for _ in range(300):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        return time.perf_counter() - start

    os.environ["BATCHLAB_WATCH"] = str(int(watch))
    try:
        return launch(train, world_size=4)[0]
    finally:
        del os.environ["BATCHLAB_WATCH"]


def added_gib(world_size: int) -> float:
    """The PSS of the caller, the server and the ranks, less that of the caller beforehand."""
    caller = os.getpid()

    def measure() -> int:
        work()
        dist.barrier()
        total = 0
        if dist.get_rank() == 0:
            family = [psutil.Process(caller), *psutil.Process(caller).children(recursive=True)]
            total = sum(process.memory_full_info().pss for process in family)
        dist.barrier()
        return total

    before = psutil.Process().memory_full_info().pss
    return (launch(measure, world_size=world_size)[0] - before) / 2**30


def fork_path(report: Report) -> None:
    report.target("32 ranks and the server, added PSS in GiB", added_gib(32), at_most=1)

    report.target("first launch / repeat", medians(first_over_repeat, repeats=7)[0], at_most=1.25)

    # accelerate forks this process. Give it the same head start as our server has.
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    for ranks in (2, 4, 8):
        ours, accelerate = medians(
            partial(seconds, partial(launch, work, world_size=ranks)),
            partial(seconds, partial(with_accelerate, ranks)),
        )
        spawn = seconds(partial(with_spawn, ranks))
        print(f"{ranks} ranks: launch {ours:.3f} s, accelerate {accelerate:.3f}, spawn {spawn:.2f}")
        report.target(f"launch / accelerate, {ranks} ranks", ours / accelerate, at_most=1)
        if ranks == 4:
            report.target("launch / mp.spawn, 4 ranks", ours / spawn, at_most=1 / 50)

    watched, unwatched = medians(partial(training_seconds, True), partial(training_seconds, False))
    report.target("training loop, watched / unwatched", watched / unwatched, at_most=1.1)
    report.target("slowest fault, in seconds", slowest_fault(), at_most=5)


def on_path(method: str) -> contextlib.AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {START_METHOD: "spawn" if method == "spawn" else ""})


def repeat_seconds(method: str, world_size: int) -> float:
    """Time launches back to back, so that each pays for the reset after the one before."""
    with on_path(method):
        once = partial(seconds, partial(launch, work, world_size=world_size))
        once()
        taken = statistics.mean(once() for _ in range(5))
        pool.settle()  # The last reset must not run during the other path's turn.
    return taken


def warm_path(report: Report) -> None:
    for ranks in (2, 4, 8):
        runs = (partial(repeat_seconds, method, ranks) for method in ("spawn", "fork"))
        warm, fork = medians(*runs, repeats=3)
        print(f"{ranks} ranks: warm {warm:.3f} s, fork {fork:.3f}")
        report.target(f"repeat launch, warm / fork, {ranks} ranks", warm / fork, at_most=2)
    memory = psutil.Process(pool.idle[0].pid).memory_full_info()
    own, resident = memory.uss / 2**20, memory.rss / 2**20
    print(f"an idle warm rank: {own:.0f} MiB of its own (USS), {resident:.0f} MiB resident (RSS)")
    pool.close()


def lesson_seconds(path: Path, method: str) -> float:
    client = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": path.parent}})
    with on_path(method):
        return seconds(client.execute)


def lessons(report: Report) -> None:
    for number in ("02", "06"):
        [path] = (Path(__file__).parents[1] / "notebooks").glob(f"{number}_*.ipynb")
        warm, fork = lesson_seconds(path, "spawn"), lesson_seconds(path, "fork")
        print(f"lesson {number}: warm {warm:.1f} s, fork {fork:.1f}")
        report.target(f"lesson {number}, warm / fork", warm / fork, at_most=1.5)


def main() -> int:
    parts = {"fork": fork_path, "warm": warm_path, "lessons": lessons}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No part is called {min(unknown)!r}. Choose from: {', '.join(parts)}.")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    report = Report()
    for name in sys.argv[1:] or parts:
        parts[name](report)
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
