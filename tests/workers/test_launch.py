"""Right programs run, and get no false alarm."""

import atexit
import gc
import os
import random
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

from helpers import device, launch, record_collectives
from helpers.workers.caller import forked
from helpers.workers.startup import start_method

linux_only = pytest.mark.skipif(start_method("gloo") != "fork", reason="needs the fork server")


def test_ranks_look_as_torchrun_leaves_them(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LESSON", "two")

    def look():
        import my_module

        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LESSON"
        me = psutil.Process()
        sockets = me.net_connections() if psutil.version_info >= (6,) else me.connections()
        return {
            "environ": [os.environ[name] for name in names],
            "place": (os.getcwd(), my_module.VALUE, device(), torch.get_num_threads()),
            "draws": [torch.rand(1).item(), np.random.rand(), random.random()],
            "addresses": {socket.laddr.ip for socket in sockets},
            "drawing": {"matplotlib", "ipywidgets"} & set(sys.modules),
        }

    threads = max(1, torch.get_num_threads() // 2)
    for value in (1, 22):
        (tmp_path / "my_module.py").write_text(f"VALUE = {value}")
        first, second = launch(look)
        assert second["place"] == (os.getcwd(), value, torch.device("cpu"), threads)
    assert [first["environ"], second["environ"]] == [["0", "0", "2", "two"], ["1", "1", "2", "two"]]
    assert len({*first["draws"], *second["draws"]}) == 6
    assert first["drawing"] == set()
    if sys.platform != "win32":
        assert first["addresses"] and first["addresses"] <= {"127.0.0.1", "::1"}


def test_valid_but_unusual_communication(method):
    def work():
        rank, total = dist.get_rank(), torch.ones(1)
        model = DDP(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        with model.join():
            for _ in range(2 + rank):
                model(torch.randn(4, 3)).sum().backward()
        with model.no_sync():
            model(torch.randn(4, 3)).sum().backward()

        pair = dist.new_group([1, 2])
        if rank > 0:
            dist.all_reduce(total, group=pair, async_op=True).wait()
            dist.broadcast(total, src=2, group=pair)
            (dist.send if rank == 1 else dist.recv)(total, 3 - rank, group=pair)

        received = torch.zeros(1)
        request = dist.isend(torch.tensor([float(rank)]), (rank + 1) % 3, tag=4)
        dist.recv(received, tag=4)
        request.wait()

        gathered = [None] * 3
        dist.all_gather_object(gathered, "x" * rank)
        dist.monitored_barrier()
        dist.destroy_process_group()
        return total.item(), received.item(), gathered

    words = ["", "x", "xx"]
    assert launch(work, world_size=3) == [(1, 2, words), (2, 0, words), (2, 1, words)]


@pytest.mark.slow
@pytest.mark.parametrize("busy", [False, True])
def test_a_slow_rank_with_a_request_pending_is_no_deadlock(busy):
    def work():
        value, other = torch.ones(1), dist.new_group()
        if dist.get_rank() == 0:
            request = dist.all_reduce(value, async_op=True)
            deadline = time.monotonic() + 3
            while time.monotonic() < deadline:
                time.sleep(0 if busy else 3)
            dist.barrier(other)
            request.wait()
        else:
            dist.barrier(other)
            dist.all_reduce(value)
        return value.item()

    assert launch(work) == [2, 2]


def test_loader_workers_with_classes_from_a_cell(method, capsys):
    class Square:
        def __init__(self, index):
            self.value = index**2

    class Squares(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            print("read", index, flush=True)
            return Square(index)

    def load():
        loader = DataLoader(Squares(), num_workers=1, collate_fn=lambda squares: squares[0])
        return [square.value for square in loader]

    assert launch(load, world_size=1) == [[0, 1, 4]]
    assert "[rank 0] read 2\n" in capsys.readouterr().out


def test_a_function_that_uses_torchs_module_like_objects():
    def work():
        torch.backends.cudnn.benchmark = True
        return torch.backends.cudnn.benchmark, torch.ops.aten.neg(torch.ones(())).item()

    assert launch(work) == [(True, -1)] * 2


def test_a_slice_travels_without_the_tensor_that_it_was_cut_from():
    def work(rows):
        return rows[7], sum(row.untyped_storage().nbytes() for row in rows)

    row, held = launch(work, list(torch.arange(1000.0).view(100, 10)))[0]
    assert row.tolist() == list(range(70, 80)) and held == 4000


def test_a_hook_that_a_rank_adds_replaces_none_that_the_module_came_with(method):
    layer = nn.Identity()
    layer.register_forward_hook(lambda _layer, _inputs, output: output + 1)
    number = next(iter(layer._forward_hooks))

    def add_hooks():
        while layer.register_forward_hook(lambda *_: None).id < number:
            pass
        return layer(0)

    assert launch(add_hooks, world_size=1) == [1]


def test_a_module_with_a_parametrization():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    output, returned = launch(lambda: (layer(torch.ones(3)), layer), world_size=1)[0]
    assert torch.equal(output, layer(torch.ones(3))) and torch.equal(returned.weight, layer.weight)


@pytest.mark.slow
def test_a_500_mb_result():
    [result] = launch(lambda: torch.arange(125_000_000, dtype=torch.int32), world_size=1)
    assert result.nbytes == 500_000_000 and result[-1] == 124_999_999


def test_output_comes_in_rank_order(method, capsys):
    def work():
        time.sleep(0.1 * (3 - dist.get_rank()))
        print("10%\r100%\nnaïve", dist.get_rank())
        print("careful", file=sys.stderr)

    launch(work, world_size=3)
    out, err = capsys.readouterr()
    assert out == "".join(f"[rank {r}] 100%\n[rank {r}] naïve {r}\n" for r in range(3))
    assert err == "".join(f"[rank {r}] careful\n" for r in range(3))


@pytest.mark.slow
def test_a_flood_of_output_is_cut(capsys):
    launch(lambda: [print(line) for line in range(100_000)] and None)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 * 521
    assert lines[499:502] == [
        "[rank 0] 499",
        "[rank 0] ... 99,480 of 100,000 lines not shown ...",
        "[rank 0] 99980",
    ]
    assert lines[-1] == "[rank 1] 99999"


def test_exit_handlers_run_and_open_files_are_flushed(method, tmp_path):
    def work():
        sys.log = open(tmp_path / "log", "w")  # noqa: SIM115
        sys.log.write("step 1")
        atexit.register((tmp_path / "done").touch)

    launch(work, world_size=1)
    assert (tmp_path / "log").read_text() == "step 1" and (tmp_path / "done").exists()


def test_recording_sees_the_collectives_of_ddp():
    def work():
        model = DDP(nn.Linear(3, 2))
        with record_collectives() as outer:
            with record_collectives() as inner:
                model(torch.ones(1, 3)).sum().backward()
            dist.barrier()
        dist.barrier()
        return [[(entry.name, entry.nbytes) for entry in log] for log in (inner, outer)]

    assert launch(work)[1] == [[("all_reduce", 32)], [("all_reduce", 32), ("barrier", 0)]]
    with pytest.raises(RuntimeError, match="works in a rank"), record_collectives():
        pass


@linux_only
@pytest.mark.slow
def test_200_launches_leak_nothing():
    def usage(launches):
        for _ in range(launches):
            assert launch(dist.get_rank) == [0, 1]
        gc.collect()
        both = psutil.Process(), forked.ensure_server().forks.process
        return np.array([(p.num_fds(), p.num_threads(), p.memory_info().rss) for p in both])

    before = usage(20)
    growth = usage(200) - before
    assert (growth[:, :2] <= 0).all() and (growth[:, 2] < 2 * 2**20).all()


@pytest.mark.slow
def test_the_spawned_path_needs_nothing_from_posix():
    program = """if True:
        import os, signal, socket, sys
        import torch, psutil
        for module in ("fcntl", "resource", "termios", "pwd"):
            sys.modules[module] = None
        for owner, names in {os: "fork killpg setpgid waitid", socket: "send_fds"}.items():
            for name in names.split():
                vars(owner).pop(name, None)
        from helpers import launch, prepare
        prepare(1)
        ranks = launch(torch.distributed.get_rank, world_size=1)
        print(ranks, "helpers.workers.rank.fork_server" in sys.modules)
    """
    environ = os.environ | {"BATCHLAB_START_METHOD": "spawn"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environ, text=True)
    assert printed == "[0] False\n"


@linux_only
@pytest.mark.slow
def test_a_fork_server_outlives_the_folders_that_it_was_started_in(tmp_path):
    program = """if True:
        import os, tempfile, torch
        from helpers import launch
        from helpers.workers.startup import preloaded
        home = os.getcwd()
        with tempfile.TemporaryDirectory() as folder, preloaded(["helpers.guards.guarding"]):
            os.environ["TMPDIR"] = folder
            os.chdir(folder)
            first = launch(os.getppid)
            del os.environ["TMPDIR"]
            os.chdir(home)
        with preloaded(["wave"]):
            print(launch(os.getppid) == first)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == "True\n"


@linux_only
@pytest.mark.slow
def test_a_fork_server_that_is_forked_from_the_caller():
    program = """if True:
        import psutil, torch
        from helpers import launch
        from helpers.workers.caller.forked import fork_server_from_here
        fork_server_from_here()
        [server] = psutil.Process().children()
        print(launch(lambda: psutil.Process().ppid()) == [server.pid] * 2)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
