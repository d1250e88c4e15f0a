"""Where ranks are spawned, they are used again, and the next launch cannot tell."""

import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from helpers import course, launch, prepare, versions
from helpers.workers.caller import warm_pool
from helpers.workers.startup import START_METHOD, preloaded

from . import leaks
from .support import eventually, has_ended, settled_pool

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def spawn(monkeypatch):
    monkeypatch.setenv(START_METHOD, "spawn")


def on_one_rank(fn, *args):
    """Return the rank's pid, and the function's result."""
    return launch(lambda: (os.getpid(), fn(*args)), world_size=1, timeout=120)[0]


def total_and_pid():
    dist.all_reduce(total := torch.ones(1))
    return total.item(), os.getpid()


def is_running(pid):
    return psutil.pid_exists(pid) and not has_ended(psutil.Process(pid))


def test_nothing_carries_over():
    def look():
        return {name: look() for name, (_, look) in leaks.UNDONE.items()}

    def leave_all_behind():
        seen = {}
        for name, (leave, look) in leaks.UNDONE.items():
            leave()
            seen[name] = look()
        return seen

    pid, fresh = on_one_rank(look)
    assert settled_pool().problems == []
    _, changed = on_one_rank(leave_all_behind)
    assert [name for name in fresh if changed[name] == fresh[name]] == []  # Each can be seen.
    assert settled_pool().problems == []
    assert on_one_rank(look) == (pid, fresh)


def test_what_cannot_be_undone_is_noticed():
    """One new Python tries each in a fork of itself, since a rank for each would take minutes."""
    program = """if True:
        import os, sys
        from tests.workers import leaks
        from helpers.workers.rank.reuse.warm import Baseline
        from helpers.workers.rank.warm_up import warm_up
        def main():
            warm_up(backward=False)
            baseline = Baseline(leave_out=[])
            for name, leave in {"nothing": int, **leaks.NOTICED}.items():
                if os.fork() == 0:
                    leave()
                    os.write(1, f"{name}: {baseline.restore()}\\n".encode())
                    os._exit(0)
                os.wait()
        try:
            main()
        finally:
            os._exit(0)
    """
    if sys.platform != "linux":
        pytest.skip("this test forks")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    problems = dict(line.split(": ", 1) for line in printed.splitlines())
    assert problems.pop("nothing") == ""
    assert {name for name, problem in problems.items() if problem} == set(leaks.NOTICED)
    assert not [problem for problem in problems.values() if "resetting it failed" in problem]


def test_a_rank_that_is_not_clean_is_replaced():
    pid, _ = on_one_rank(torch.set_default_device, "meta")
    assert settled_pool().problems and not is_running(pid)
    assert on_one_rank(lambda: torch.ones(1).is_cpu)[1]


def test_ordinary_training_keeps_its_ranks():
    def train():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        from helpers import memory, record_collectives

        torch.manual_seed(0)
        model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(course.mlp()))
        with record_collectives(), memory.track():
            course.train(model, course.batches(8, 2, rank=dist.get_rank(), world_size=2))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        small = DDP(nn.Linear(2, 2))
        with small.join():
            for x in torch.utils.data.DataLoader(torch.ones(1 + dist.get_rank(), 2)):
                with torch.autocast("cpu"):
                    small(x).sum().backward()
        optimizer.step()
        return os.getpid(), [weight.sum().item() for weight in model.parameters()]

    first = launch(train)
    assert settled_pool().problems == []
    assert launch(train) == first


def test_a_loader_with_workers_keeps_its_rank():
    def load():
        return [int(x) for x in DataLoader(range(2), num_workers=1)]

    pid, loaded = on_one_rank(load)
    assert loaded == [0, 1] and settled_pool().problems == []
    assert on_one_rank(load) == (pid, loaded)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no resource tracker")
def test_a_queue_whose_thread_ends_late_keeps_its_rank(capsys):
    """On a busy machine, the threads of a DataLoader's queues outlive its loop."""

    class SlowToSend:
        def __reduce__(self):
            time.sleep(0.3)
            return int, ()

    def close_without_waiting():
        queue = multiprocessing.get_context("spawn").Queue()
        queue.put(SlowToSend())
        queue.cancel_join_thread()
        queue.close()

    pid, _ = on_one_rank(close_without_waiting)
    assert settled_pool().problems == []
    assert on_one_rank(int)[0] == pid and capsys.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no resource tracker")
def test_a_result_arrives_when_the_resource_tracker_cannot_be_collected():
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        multiprocessing.get_context("spawn").Lock()
        return "done"

    pid, result = on_one_rank(ignore_children)
    assert result == "done" and not is_running(pid)


def test_random_numbers_differ_between_ranks_and_launches():
    def draw():
        return torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()

    launch(leaks.seed_everything)
    assert len({x for _ in range(2) for draws in launch(draw) for x in draws}) == 12


def test_the_users_own_package_is_imported_afresh(tmp_path, monkeypatch):
    def look():
        from my_project import settings

        settings.calls.append(1)
        return settings.VALUE, settings.calls

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_project").mkdir()
    seen = []
    for value in (1, 22):
        (tmp_path / "my_project" / "settings.py").write_text(f"VALUE = {value}\ncalls = []")
        seen.append(on_one_rank(look))
    assert seen == [(seen[0][0], (1, [1])), (seen[0][0], (22, [1]))]


def test_a_class_from_a_cell_starts_afresh():
    class Counter:
        count = 0

    def count():
        Counter.count += 1
        return [Counter.count]

    assert on_one_rank(count) == on_one_rank(count)


def test_output_stays_with_its_launch(capsys):
    for word in ("one", "two"):
        launch(lambda word=word: os.write(1, word.encode()))
        assert capsys.readouterr().out == f"[rank 0] {word}\n[rank 1] {word}\n"


def test_a_thread_or_a_process_that_is_left_running_ends_with_the_launch():
    def leave():
        if dist.get_rank() == 0:
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
            return [os.getpid()]
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        return [os.getpid(), child.pid]

    first, second = launch(leave)
    assert not is_running(first[0]) and not is_running(second[0])
    eventually(lambda: not is_running(second[1]))


def test_a_variable_that_pytorch_reads_at_import_gets_a_new_rank(monkeypatch):
    on_one_rank(int)
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "INFO")
    assert on_one_rank(lambda: dist.get_debug_level().name)[1] == "INFO"


def test_prepared_ranks_are_used_and_idle_ones_end(monkeypatch):
    warm_pool.pool.close()
    prepare(1)
    eventually(lambda: warm_pool.pool.idle)
    [prepared] = warm_pool.pool.idle
    assert on_one_rank(int)[0] == prepared.pid
    monkeypatch.setattr(warm_pool, "IDLE_SECONDS", 0.1)
    settled_pool()
    eventually(lambda: not psutil.pid_exists(prepared.pid))
    eventually(lambda: warm_pool.pool.idle == [])


def test_a_killed_idle_rank_is_replaced_and_the_other_keeps_its_number(capsys):
    """PyTorch would warn if a process took another number."""
    first, second = launch(total_and_pid)
    settled_pool()
    psutil.Process(first[1]).kill()
    eventually(lambda: not is_running(first[1]))
    again = launch(total_and_pid)
    assert again[0] != first and again[1] == second and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "damage",
    [
        "import torch; del torch._C._is_view_replay_enabled",
        "import gc, os; gc.unfreeze = lambda: os._exit(9)",  # A crash while the state is recorded.
    ],
)
def test_a_launch_works_when_reuse_does_not(damage, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(damage)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]]))
    monkeypatch.setattr(warm_pool.WarmPool, "broken", False)
    [(total, pid)] = launch(total_and_pid, world_size=1)
    settled_pool().close()
    assert total == 1 and not is_running(pid) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("why", ["asked", "untested"])
def test_reuse_is_off(why, monkeypatch):
    if why == "asked":
        monkeypatch.setenv("BATCHLAB_REUSE", "0")
    else:
        monkeypatch.setattr(versions, "PYTORCH", ((2, 0), (2, 1)))
    pid, collecting = on_one_rank(gc.isenabled)
    assert collecting and not is_running(pid)


@pytest.mark.parametrize("path", ["", "spawn"])
def test_preloaded_libraries_do_not_reach_a_plain_launch(path, monkeypatch):
    def imported():
        return "wave" in sys.modules

    monkeypatch.setenv(START_METHOD, path)
    with preloaded(["wave", "no_such_library"]):
        assert on_one_rank(imported)[1]
        warm_pool.current_pool().close()
    assert not on_one_rank(imported)[1]


def test_an_audit_imports_nothing_that_would_cost_it_its_ranks(caplog):
    from helpers import audit  # Not at the top: the ranks of other tests import this file.

    data = TensorDataset(torch.rand(64, 1, 28, 28), torch.randint(10, (64,)))
    with caplog.at_level("DEBUG", warm_pool.__name__):
        report = audit(course.convnet(), DataLoader(data, batch_size=8), gpu="T4")
    with preloaded(["helpers.auditing.auditor"]):
        warm_pool.current_pool().close()
    assert report.gradient_gap is not None and "it imported" not in caplog.text


def test_a_rank_does_not_grow():
    def size():
        DDP(nn.Linear(8, 8))(torch.ones(8)).sum().backward()
        process = psutil.Process()
        return process.num_threads(), process.memory_info().rss

    seen = [on_one_rank(size) for _ in range(25)]
    (pid, (threads, memory)), (last_pid, (last_threads, last_memory)) = seen[4], seen[-1]
    assert pid == last_pid and last_threads <= threads and last_memory - memory < 8 * 2**20
