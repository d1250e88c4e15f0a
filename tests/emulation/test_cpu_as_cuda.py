"""Code that was written for GPUs gives, under pretend CUDA, what its CPU version gives."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from helpers import launch
from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from helpers.emulation.cuda_answers import NeedsRealGPU

WAYS_TO_A_GPU = [
    "x.cuda()",
    "x.cuda(1, non_blocking=True)",
    "x.pin_memory().to('cuda:1', torch.float32, True)",
    "x.to(1)",
    "x.to(device=torch.device(0))",
    "x.to(torch.accelerator.current_accelerator())",
    "x.type(torch.cuda.FloatTensor)",
    "x.type('torch.cuda.FloatTensor')",
    "torch.cuda.FloatTensor([0, 1, 2])",
    "torch.arange(3.0, device='cuda')",
    "torch.tensor([0.0, 1, 2], pin_memory=True)",
    "x + 0 * torch.rand(3, device=0, generator=torch.Generator('cuda').manual_seed(0))",
    "x * x.is_cuda",
    "torch.nn.parallel.data_parallel(torch.nn.Identity(), x.cuda(), range(2))",
    "next(iter(DataLoader(x, 3, pin_memory=True)))",
]


@pytest.mark.parametrize("code", WAYS_TO_A_GPU)
@pytest.mark.filterwarnings("error")
def test_every_way_to_a_gpu_leads_to_the_cpu(code):
    x = torch.arange(3.0)
    with cpu_as_cuda(2):
        assert torch.equal(eval(code, {"x": x, "torch": torch, "DataLoader": DataLoader}), x)


def test_the_block_leaves_nothing_behind():
    owners = torch.cuda, torch.accelerator, dist, torch.autocast, DataLoader, threading.Thread
    with cpu_as_cuda():
        pass  # PyTorch loads some of its modules on first use.
    before = [dict(vars(owner)) for owner in owners], torch.Generator, torch.load
    real = torch.cuda.device_count()
    with cpu_as_cuda(11):
        from torch.cuda import device_count

        with cpu_as_cuda(12):
            assert torch.cuda.device_count() == 12
        assert device_count() == 11 and torch.cuda.is_available()
    assert ([dict(vars(owner)) for owner in owners], torch.Generator, torch.load) == before
    assert device_count() == real


def test_the_current_gpu_follows_the_script():
    with cpu_as_cuda(3):
        torch.cuda.set_device("cuda:1")
        torch.cuda.set_device(torch.ones(1).cuda().device)
        with torch.cuda.device(2):
            assert torch.cuda.current_device() == 2
        assert torch.cuda.current_device() == 1


def test_what_needs_a_real_gpu_is_refused():
    with cpu_as_cuda(2):
        with pytest.raises(NeedsRealGPU):
            torch.cuda.current_blas_handle()
        with pytest.raises(RuntimeError, match="GPU 2, of 2"):
            torch.cuda.set_device(2)


def test_threads_and_the_backward_pass_see_the_pretend_gpus():
    x, made = torch.ones(2, requires_grad=True), []
    with cpu_as_cuda():
        thread = threading.Thread(target=lambda: made.append(torch.ones(1).cuda()))
        thread.start()
        thread.join()
        checkpoint(lambda x: x.cuda().square(), x, use_reentrant=True).sum().backward()
    assert len(made) == 1 and x.grad.tolist() == [2, 2]


def test_an_fp16_step_under_dataparallel_equals_the_fp32_step():
    plain, x = nn.Linear(3, 2), torch.randn(8, 3).half()
    with cpu_as_cuda(4):
        model = torch.compile(nn.DataParallel(copy.deepcopy(plain).to("cuda")), backend="eager")
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cuda")
        with torch.cuda.stream(stream=torch.cuda.Stream()), torch.autocast("cuda", torch.float16):
            loss = model(x.cuda()).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        with pytest.raises(RuntimeError, match="dtype"):  # As on a GPU, outside autocast.
            model(x)
    plain(x.float()).square().mean().backward()
    assert model.device_ids == [0, 1, 2, 3] and scaler.get_scale() == 2**16
    torch.testing.assert_close(model.module.weight, plain.weight - plain.weight.grad)


def test_attention_that_is_limited_to_a_gpu_kernel_runs():
    q = torch.randn(1, 2, 3, 4)
    with cpu_as_cuda(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        result = nn.functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(result, (q @ q.mT / 2).softmax(-1) @ q)


def nccl_job():
    from torch.distributed.fsdp import fully_shard

    with cpu_as_cuda(2):
        rank = dist.get_rank()
        dist.init_process_group("nccl", device_id=torch.device(rank))
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(1).cuda(), [rank], rank)
        model(torch.tensor([[1.0], [3.0]], device=rank) + 4 * rank).sum().backward()
        mean = torch.tensor(float(rank)).cuda()
        dist.all_reduce(mean, dist.ReduceOp.AVG, dist.new_group([0, 1], backend="nccl"))
        sharded = fully_shard(nn.Linear(2, 4), mesh=dist.init_device_mesh("cuda", (2,)))
        sharded(torch.ones(1, 2).cuda()).sum().backward()
        dist.all_gather_into_tensor(stacked := torch.empty(2, 1, 3), torch.ones(1, 3) * rank)
        assert stacked.sum((1, 2)).tolist() == [0, 3]
        dist.barrier(device_ids=[rank])
        dist.destroy_process_group()
    return model.module.running_mean.item(), mean.item(), len(sharded.weight.grad.to_local())


@pytest.mark.slow
def test_nccl_means_gloo():
    assert launch(nccl_job) == [(pytest.approx(0.4), 0.5, 2)] * 2


def test_an_apple_gpu_is_hidden(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with cpu_as_cuda(2):
        assert not torch.backends.mps.is_available()
    assert torch.backends.mps.is_available()
