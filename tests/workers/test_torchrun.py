"""`launch` and labs/train_ddp.py under the real torchrun, on one node and on two (loopback)."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import launch
from helpers.workers.system import loopback_interface
from labs import train_ddp

JOINING = """
import os, sys, pytest, torch, torch.distributed as dist
from helpers import course, launch

def train():
    torch.manual_seed(0)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(course.mlp())
    share = course.batches(8, 5, rank=dist.get_rank(), world_size=dist.get_world_size())
    course.train(torch.nn.parallel.DistributedDataParallel(model), share)
    return model.state_dict()

if __name__ == "__main__":
    assert launch(os.getpid)[dist.get_rank()] == os.getpid()
    with pytest.raises(ValueError, match="torchrun started 2 ranks"):
        launch(train, world_size=3)
    with pytest.raises(RuntimeError, match="inside a rank"):
        launch(launch, train)
    torch.save(launch(train, backend="auto"), f"{sys.argv[1]}{dist.get_rank()}.pt")
"""


def torchrun(nodes, *command, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    start += [
        f"--nproc-per-node={ranks // nodes}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    if loopback_interface():
        environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    agents = [
        subprocess.Popen(
            [*start, f"--node-rank={node}", *map(str, command)], env=environ, stdout=subprocess.PIPE
        )
        for node in range(nodes)
    ]
    try:
        printed = [agent.communicate(timeout=300)[0].decode() for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0] * nodes
    return printed[0]


def test_launch_joins_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (script := tmp_path / "joining.py").write_text(JOINING)
    torchrun(1, script, tmp_path / "one")
    torchrun(2, script, tmp_path / "two")
    expected = torch.load(tmp_path / "one0.pt")
    assert len(expected) == 2
    for name in ("one1", "two0", "two1"):
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), expected, rtol=0, atol=0)


def test_two_nodes_resumed_equal_one_node_unbroken(tmp_path):
    command = train_ddp.__file__, "--cpu", "--accumulate=2", "--amp=bf16", "--checkpoint"
    unbroken = torchrun(1, *command, tmp_path / "one.pt", "--epochs=2")
    torchrun(2, *command, tmp_path / "two.pt", "--epochs=1")
    resumed = torchrun(2, *command, tmp_path / "two.pt", "--epochs=2")
    assert "global batch 64, 1 epochs done" in resumed and "epoch 1:" not in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]

    one, two = (torch.load(tmp_path / name)["model"] for name in ("one.pt", "two.pt"))
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    (model := train_ddp.make_model()).load_state_dict(one)
    images, labels = train_ddp.make_data()[1].tensors
    right = (model.eval()(images).argmax(1) == labels).sum()
    assert unbroken.splitlines()[-1] == f"epoch 2: {right} of 251 right" and right > 150


@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_accumulation_equals_the_larger_batch(amp):
    def weights(*arguments):
        options = train_ddp.parse_options(["--cpu", f"--amp={amp}", *arguments])
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        data = torch.utils.data.TensorDataset(torch.randn(16, 3), torch.arange(16) % 2)
        loader = torch.utils.data.DataLoader(data, options.per_device_batch)
        scaler = torch.amp.GradScaler("cpu", init_scale=8, enabled=amp == "fp16")
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        train_ddp.train_epoch(model, loader, optimizer, scaler, options)
        return model.module.weight

    accumulated = launch(weights, "--per-device-batch=4", "--accumulate=3")  # Steps of 12 and 4.
    whole = launch(weights, "--per-device-batch=12")
    torch.testing.assert_close(accumulated, whole, rtol=0, atol=1e-6 if amp == "off" else 2e-3)


def test_the_script_stands_alone_and_names_bad_options(monkeypatch, capsys):
    assert "helpers" not in Path(train_ddp.__file__).read_text()
    with pytest.raises(SystemExit):
        train_ddp.parse_options([])
    assert "start this script with torchrun" in capsys.readouterr().err
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(SystemExit):
        train_ddp.parse_options(["--cpu", "--sync-batchnorm"])
    assert "needs GPUs" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_the_script_on_gpus(ranks):
    printed = torchrun(1, train_ddp.__file__, "--sync-batchnorm", "--amp=fp16", ranks=ranks)
    assert int(printed.splitlines()[-1].split()[2]) > 150
