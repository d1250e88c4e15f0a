from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from helpers import device, launch, record_collectives
from helpers.workers import backends
from helpers.workers.startup import start_method


@pytest.mark.parametrize(
    ("asked", "gpus", "has_nccl", "chosen"),
    [
        ("auto", 0, True, "gloo"),
        ("auto", 3, True, "gloo"),
        ("auto", 4, True, "nccl"),
        ("auto", 4, False, "gloo"),
        ("gloo", 8, True, "gloo"),
        ("nccl", 8, True, "nccl"),
    ],
)
def test_choice_for_four_ranks(asked, gpus, has_nccl, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert backends.choose_backend(asked, 4) == chosen


def test_an_nccl_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with mock.patch("torch.cuda.set_device") as choose, mock.patch.object(backends, "dist") as fake:
        backends.join_group("nccl")
    gpu = torch.device("cuda", 1)
    choose.assert_called_once_with(gpu)
    fake.init_process_group.assert_called_once_with(
        "nccl", store=None, rank=5, world_size=8, device_id=gpu
    )
    assert start_method("nccl") == "spawn"


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_nccl(ranks):
    def work():
        total = torch.ones(1, device=device())
        with record_collectives() as log:
            dist.all_reduce(total)
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(1).to(device()))
        model(torch.full((2, 1), 2.0 * dist.get_rank(), device=device())).sum().backward()
        return dist.get_backend(), device().index, total, log[0].name, model.module

    torch.ones(1, device="cuda")  # The caller has used CUDA, which rules out forking it.
    results = launch(work, world_size=ranks, backend="auto", timeout=120)
    for rank, (backend, index, total, name, norm) in enumerate(results):
        assert (backend, index, total.item(), name) == ("nccl", rank, ranks, "all_reduce")
        assert total.is_cpu and norm.weight.is_cpu
        assert norm.running_mean.item() == pytest.approx(0.1 * (ranks - 1))
