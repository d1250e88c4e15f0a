"""Errors of docs/symptoms.md, made for real on the CPU. PyTorch's message must be in their row."""

import os
import re
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from helpers import launch, virtual_devices
from helpers.processes.loopback import loopback_interface
from tests.material import ROOT

pytestmark = pytest.mark.slow
ROWS = [
    line for line in (ROOT / "docs/symptoms.md").read_text("utf-8").split("\n") if " | " in line
]


def assert_has_row(error, words):
    """The row that has `words` must quote a part of `error` in its first column."""
    [row] = [row for row in ROWS if words in row]
    messages = re.findall(r"`([^`]*)`", row.split(" | ")[0])
    text = " ".join(error.lower().replace("_", "-").split())
    assert any(
        all(part.strip() in text for part in message.lower().replace("_", "-").split("…"))
        for message in messages
    ), error


def message_of(mistake, *args):
    with pytest.raises(Exception) as raised:
        mistake(*args)
    return str(raised.value)


def use_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], 1, True)


def wait_for_a_missing_rank():
    server = socket.create_server(("127.0.0.1", 0))
    port, soon = server.getsockname()[1], timedelta(seconds=1)
    dist.TCPStore("127.0.0.1", port, 2, True, soon, master_listen_fd=server.detach())


def backward_through_dp():
    class WithLoss(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean(dim=0)

    with virtual_devices(2):
        nn.DataParallel(WithLoss(1, 1))(torch.ones(4, 1)).backward()


def unscale_twice():
    scaler, optimizer = (
        torch.amp.GradScaler("cpu"),
        torch.optim.SGD([w := nn.Parameter(torch.ones(()))]),
    )
    for _ in range(2):
        scaler.scale(w * 2).backward()
        scaler.unscale_(optimizer)


def checkpoint_frozen_input():
    with pytest.warns(UserWarning, match="None of the inputs"):
        loss = checkpoint(nn.Linear(1, 1), torch.ones(1), use_reentrant=True)
    loss.backward()


ALONE = {
    "which is 29500": use_a_taken_port,
    "Not all ranks have reached": wait_for_a_missing_rank,
    "was used before": lambda: DistributedSampler(range(4)),
    "nothing has told it": lambda: dist.init_process_group("gloo"),
    "both a sampler and": lambda: DataLoader(range(4), shuffle=True, sampler=range(4)),
    "returns one for each device": backward_through_dp,
    "runs for every micro-batch": unscale_twice,
    "A reentrant checkpoint passes": checkpoint_frozen_input,
    "another number of classes": lambda: nn.Linear(1, 2).load_state_dict(
        nn.Linear(1, 3).state_dict()
    ),
}


@pytest.mark.parametrize("words", ALONE)
def test_in_one_process(words):
    assert_has_row(message_of(ALONE[words]), words)


def test_a_checkpoint_that_is_half_written(tmp_path):
    torch.save(nn.Linear(9, 9).state_dict(), path := tmp_path / "half.pt")
    path.write_bytes(path.read_bytes()[:900])
    assert_has_row(message_of(torch.load, path), "The file is not complete")


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.scale = nn.Buffer(torch.ones(1))

    def forward(self, x):
        return super().forward(x) * self.scale


def forward_twice():
    model = DDP(Scaled())
    (model(torch.ones(1)) + model(torch.ones(1))).backward()
    return model.module.weight.grad.item()


def use_a_shard():
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(nn.Linear(2, 2), mesh=mesh).forward(torch.ones(1, 2))


ON_RANKS = {
    "has already connected": lambda: dist.init_process_group("gloo"),
    "A frozen model": lambda: DDP(nn.Linear(1, 1).requires_grad_(False)),
    "where it is not gathered": use_a_shard,
}


@pytest.mark.parametrize("words", ON_RANKS)
def test_on_two_ranks(words):
    assert_has_row(launch(message_of, ON_RANKS[words])[0], words)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older versions raise")
def test_two_forward_passes_may_share_a_buffer():
    assert launch(forward_twice) == [2, 2]


def run_script(folder, source, launcher="torch.distributed.run", **variables):
    """Use PyTorch's own launcher, since `launch` would stop these mistakes with its own error."""
    (folder / "train.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--master-addr 127.0.0.1 --master-port {port} --nproc-per-node 2 train.py"
    environ = os.environ | {"GLOO_SOCKET_IFNAME": loopback_interface()} | variables
    command = [sys.executable, "-m", launcher, *options.split()]
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_old_launcher_and_its_summary(tmp_path):
    source = "import argparse; argparse.ArgumentParser().parse_args()"
    output = run_script(tmp_path, source, "torch.distributed.launch")
    assert_has_row(output, "passes the rank as an argument")
    assert_has_row(output, "The real error is further up")


def test_a_rank_that_is_killed(tmp_path):
    assert_has_row(run_script(tmp_path, "import os; os.kill(os.getpid(), 9)"), "killed a rank")


def test_ranks_that_differ(tmp_path):
    source = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(1, 1) for _ in range(1 + dist.get_rank())]
for mistake in (
    lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers)),
    lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
):
    try:
        mistake()
    except RuntimeError as error:
        print(error, flush=True)
"""
    output = run_script(tmp_path, source, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert_has_row(output, "have built different models")
    assert_has_row(output, "are in different collectives")
