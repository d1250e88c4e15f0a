"""`launch` and labs/train_ddp.py under the real torchrun, on one node and on two (loopback)."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from helpers import launch
from helpers.processes.loopback import loopback_interface
from labs import train_ddp
from tests.material import LESSONS, code_cells

JOINING = """
import atexit, os, pathlib, sys, pytest, torch, torch.distributed as dist
from helpers import course, launch

def train():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(course.mlp())
    share = course.batches(8, 5, rank=dist.get_rank(), world_size=dist.get_world_size())
    course.train(torch.nn.parallel.DistributedDataParallel(model), share)
    return model.state_dict()

def fail_if_gloo_still_runs():
    if any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")):
        os._exit(3)  # On a busy machine, such a thread aborts the process as Python ends.

if __name__ == "__main__":
    atexit.register(fail_if_gloo_still_runs)
    assert launch(os.getpid)[dist.get_rank()] == os.getpid()
    with pytest.raises(ValueError, match="torchrun started 2 ranks"):
        launch(train, world_size=3)
    with pytest.raises(RuntimeError, match="inside a rank"):
        launch(launch, train)
    torch.save(launch(train, backend="auto"), f"{sys.argv[1]}{dist.get_rank()}.pt")
"""
FAILING = """
import torch.distributed as dist
from labs import train_ddp

def make_model(original=train_ddp.make_model):
    def fail(*_):
        if dist.get_rank() == 1:
            raise ValueError("a bad batch")
    model = original()
    model.register_forward_hook(fail)
    return model

train_ddp.make_model = make_model
# Under nccl, this call can block for as long as another rank waits in a collective.
dist.destroy_process_group = __import__("threading").Event().wait
train_ddp.main()
"""
HAS_TORCHRUN = os.name != "nt"  # Its rendezvous needs libuv, which PyTorch for Windows lacks.


def run_job(nodes, *command, ranks=2, with_torchrun=HAS_TORCHRUN):
    """Start one torchrun for each node, or else each rank with the variables that torchrun sets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    if loopback_interface():
        environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    on_node = ranks // nodes
    if with_torchrun:
        flags = ["-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={on_node}"]
        flags += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        starts = [([*flags, f"--node-rank={node}"], {}) for node in range(nodes)]
    else:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "USE_LIBUV": 0}
        job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": on_node}
        starts = [([], job | {"RANK": r, "LOCAL_RANK": r % on_node}) for r in range(ranks)]
    processes = [
        subprocess.Popen(
            [sys.executable, *flags, *map(str, command)],
            env=environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for flags, variables in starts
    ]
    try:
        return [(*process.communicate(timeout=300), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.terminate()


def printed_by(nodes, *command, **options):
    ended = run_job(nodes, *command, **options)
    assert all(code == 0 for _, _, code in ended), ended
    return ended[0][0]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TORCHRUN, reason="torchrun cannot start on Windows")
def test_launch_joins_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (script := tmp_path / "joining.py").write_text(JOINING)
    printed_by(2, script, tmp_path / "rank")
    exec(JOINING, without_torchrun := {"__name__": "joining"})
    expected = launch(without_torchrun["train"])
    assert len(expected) == 2
    for name in ("rank0", "rank1"):
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), expected, rtol=0, atol=0)


def script_of_lesson_02():
    [path] = (path for path in LESSONS if path.name.startswith("02_"))
    [cell] = (cell for cell in code_cells(path) if "course.torchrun(" in cell.source)
    return cell.source.split('"""')[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
@pytest.mark.parametrize("name", ["train_ddp.py", "lesson 02"])
def test_our_scripts_end_gloos_threads_before_python_exits(name):
    program = f"import runpy; runpy.run_path({train_ddp.__file__!r}, run_name='__main__')"
    if name == "lesson 02":
        program = script_of_lesson_02()
    program += """
import glob
assert not any("gloo" in open(name).read() for name in glob.glob("/proc/self/task/*/comm"))"""
    printed_by(1, "-c", program, "--cpu", "--epochs=1", with_torchrun=False)


@pytest.mark.slow
def test_two_nodes_resumed_equal_one_node_unbroken(tmp_path):
    command = train_ddp.__file__, "--cpu", "--accumulate=2", "--amp=bf16", "--warm-up=1.5"
    command += ("--checkpoint",)
    unbroken = printed_by(1, *command, tmp_path / "one.pt", "--epochs=2")
    printed_by(2, *command, tmp_path / "two.pt", "--epochs=1", with_torchrun=False)
    resumed = printed_by(2, *command, tmp_path / "two.pt", "--epochs=2")
    assert "global batch 64, 1 epochs done" in resumed and "epoch 1:" not in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]

    one, two = (torch.load(tmp_path / name)["model"] for name in ("one.pt", "two.pt"))
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    (model := train_ddp.make_model()).load_state_dict(one)
    images, labels = train_ddp.make_data()[1].tensors
    right = (model.eval()(images).argmax(1) == labels).sum()
    assert unbroken.splitlines()[-1] == f"epoch 2: {right} of 251 right" and right > 150


@pytest.mark.slow
def test_a_rank_that_fails_prints_its_traceback_and_the_job_ends(tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING)
    first, second = run_job(1, script, "--cpu", with_torchrun=False)
    assert "ValueError: a bad batch" in second[1]
    assert first[2] != 0 and second[2] != 0


def learning_rates_used(*arguments):
    """Train in this rank, and return the learning rate of each optimizer step."""
    used = []
    with register_optimizer_step_pre_hook(lambda sgd, *_: used.append(sgd.param_groups[0]["lr"])):
        train_ddp.train(train_ddp.parse_options(["--cpu", *arguments]))
    return used


@pytest.mark.slow
def test_the_schedule_is_lesson_04s_on_any_number_of_ranks():
    recipe = "--epochs=5 --lr=0.01 --base-batch=125 --warm-up=2 --cut-at=4 --per-device-batch=250"
    two = launch(learning_rates_used, *recipe.split(), world_size=2)
    assert two[0] == two[1]
    assert two[0] == pytest.approx([0.01, 0.0175, 0.025, 0.0325, *[0.04] * 4, 0.004, 0.004])
    [one] = launch(learning_rates_used, *recipe.split(), "--accumulate=2", world_size=1)
    assert one == two[0]


@pytest.mark.slow
def test_a_released_checkpoint_resumes_at_the_new_learning_rate(tmp_path, capsys):
    model = train_ddp.make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(states | {"scaler": {}, "epochs": 2}, path := tmp_path / "run.pt")
    arguments = f"--checkpoint={path}", "--lr=0.005", "--per-device-batch=250"
    assert launch(learning_rates_used, *arguments) == [[0.005] * 2] * 2
    assert "learning rate 0.005 at the start of epoch 3" in capsys.readouterr().out


def test_the_script_stands_alone_and_names_bad_options(monkeypatch, capsys):
    assert "helpers" not in Path(train_ddp.__file__).read_text()
    with pytest.raises(SystemExit):
        train_ddp.parse_options([])
    assert "start this script with torchrun" in capsys.readouterr().err
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(SystemExit):
        train_ddp.parse_options(["--cpu", "--sync-batchnorm"])
    assert "needs GPUs" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train_ddp.parse_options(["--cpu", "--lr=nan"])
    assert "--lr: must be 0 or more" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_the_script_on_gpus(ranks):
    printed = printed_by(1, train_ddp.__file__, "--sync-batchnorm", "--amp=fp16", ranks=ranks)
    assert int(printed.splitlines()[-1].split()[2]) > 150
