import os
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from helpers import WorkerError, launch
from helpers.workers.caller import forked
from helpers.workers.startup import START_METHOD, start_method

from .faults import FAULTS
from .support import eventually, has_ended

pytestmark = pytest.mark.slow


def check_fault(name):
    fault = FAULTS[name]
    with pytest.raises(fault.error) as caught:
        # A fault that goes unseen would end as a TimeoutError instead.
        launch(fault.program, world_size=fault.world_size, timeout=60)
    for word in fault.words:
        assert word in str(caught.value)
    assert getattr(caught.value, "rank", None) == fault.rank
    if fault.cause:
        assert caught.value.cause == fault.cause
        assert ("join()" in caught.value.advice) == (fault.cause == "uneven-batches")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    check_fault(name)
    assert launch(dist.get_rank) == [0, 1]


# The caller diagnoses a fault from messages, however the ranks were started. What differs in a warm
# rank is that a reset has removed our watchers, and the next launch has put them back. So there is
# one fault for each watcher: of crashes, of new groups, of requests and waits, and of backward().
FOR_EACH_WATCHER = (
    "crashes",
    "each_half_creates_only_its_own_group",
    "drops_an_isend_and_goes_on",
    "takes_a_branch_of_the_model_in_the_last_step",
)


@pytest.mark.parametrize("name", FOR_EACH_WATCHER)
def test_a_fault_is_named_in_a_warm_rank(name, monkeypatch):
    monkeypatch.setenv(START_METHOD, "spawn")
    used = [psutil.Process(pid) for pid in launch(os.getpid)]
    check_fault(name)
    assert all(map(has_ended, used))  # No rank of a failed launch is used again.


def test_ranks_that_print_without_end_still_give_their_lines(capsys):
    def work():
        while True:
            print("step")

    with pytest.raises(TimeoutError, match=r"0.*: in work") as caught:
        launch(work, timeout=1)
    assert "does not answer" not in str(caught.value)
    assert len(capsys.readouterr().out.splitlines()) <= 2 * 522


def test_a_function_written_for_mp_spawn():
    def train(rank, world_size):
        pass

    with pytest.raises(WorkerError, match=r"(?s)missing 2 required.*use dist.get_rank\(\)"):
        launch(train)
    with pytest.raises(WorkerError, match="Fix the error"):
        launch(lambda: train())


def test_a_wait_that_only_a_running_thread_could_end_is_pointed_out(monkeypatch, capsys):
    def work():
        def heartbeat():
            while True:
                time.sleep(0.2)

        threading.Thread(target=heartbeat, name="heartbeat", daemon=True).start()
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    def interrupt(text):
        notices.append(text)
        raise KeyboardInterrupt

    notices = []
    monkeypatch.setattr("helpers.workers.collectives.checker.ROUNDS_BEFORE_NOTICE", 2)
    monkeypatch.setattr("helpers.workers.caller.supervisor._show_notice", interrupt)
    with pytest.raises(KeyboardInterrupt):
        launch(work, timeout=120)
    assert "heartbeat on rank 0" in notices[0] and "rank 1: recv(" in notices[0]


def test_what_was_printed_survives_a_death(method, capsys):
    def work():
        print("before", end="")
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(7)
        dist.barrier()

    with pytest.raises(WorkerError, match="rank 1 exited with code 7"):
        launch(work)
    assert capsys.readouterr().out == "[rank 0] before\n[rank 1] before\n"
    assert launch(dist.get_rank, world_size=1) == [0]


def test_a_timeout_gives_each_ranks_line(method):
    def work():
        if dist.get_rank() == 0:
            time.sleep(600)
        dist.barrier()

    with pytest.raises(TimeoutError, match=r"rank 0: in work.*sleep\(600\)\n.*rank 1:.*barrier"):
        launch(work, timeout=3)


def test_a_fault_ends_the_loader_workers_too(method, tmp_path):
    def work():
        batches = iter(torch.utils.data.DataLoader(torch.arange(99), num_workers=1))
        next(batches)
        pids = [child.pid for child in psutil.Process().children()]
        (tmp_path / "pids").write_text(" ".join(map(str, pids)))
        os._exit(1)

    with pytest.raises(WorkerError, match="exited with code 1"):
        launch(work, world_size=1)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert pids
    eventually(lambda: all(not psutil.pid_exists(p) or has_ended(psutil.Process(p)) for p in pids))


@pytest.mark.skipif(start_method("gloo") != "fork", reason="only Linux has the fork server")
def test_a_killed_server():
    def work():
        dist.barrier()
        if dist.get_rank() == 0:
            psutil.Process().parent().kill()
        time.sleep(600)

    with pytest.raises(WorkerError, match="fork server.* has died"):
        launch(work, timeout=60)
    assert launch(dist.get_rank) == [0, 1]


@pytest.mark.skipif(start_method("gloo") != "fork", reason="only Linux has the fork server")
def test_a_server_that_cannot_start_is_quoted(monkeypatch):
    monkeypatch.setattr(forked, "_servers", {})
    monkeypatch.setattr(forked, "_SERVER", "raise ImportError('no torch here')")
    with pytest.raises(WorkerError, match="no torch here"):
        launch(print)


def test_an_unpicklable_part_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"argument 2 \(a lock\)"):
        launch(print, 1, lock)
    with pytest.raises(TypeError, match="`lock`, which <lambda> uses"):
        launch(lambda: lock)


def test_a_result_that_cannot_be_unpickled():
    class Odd:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(WorkerError, match="rank 0 returned something that cannot be unpickled"):
        launch(Odd)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"world_size": size}, "from 1 to 64") for size in (0, -1, 65, 2.0, "2", True)),
        ({"backend": "mpi"}, "'gloo', 'nccl' or 'auto'"),
        ({"backend": "nccl", "world_size": 64}, "a GPU for each rank"),
        *(({"timeout": timeout}, "positive number") for timeout in (0, "1", float("nan"))),
    ],
)
def test_bad_options_start_nothing(options, words, monkeypatch):
    monkeypatch.delattr("helpers.workers.launcher.RankGroup")
    with pytest.raises(ValueError, match=words):
        launch(print, **options)


def test_a_call_in_place_of_a_function():
    with pytest.raises(TypeError, match=r"not launch\(train\(x\)\)"):
        launch(None)
