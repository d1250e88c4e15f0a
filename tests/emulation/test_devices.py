import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from helpers import virtual_devices
from helpers.emulation.devices import replacements


class Sizes(nn.Module):
    def forward(self, x):
        return torch.tensor([len(x)], device=x.device)


@given(st.integers(1, 70), st.integers(1, 9))
def test_chunks_are_ceil_long_until_the_samples_run_out(batch, devices):
    with virtual_devices(devices):
        sizes = nn.DataParallel(Sizes())(torch.zeros(batch)).tolist()
    length = -(-batch // devices)
    assert sizes == [min(length, batch - start) for start in range(0, batch, length)]


@pytest.mark.parametrize(("batch", "devices"), [(8, 4), (10, 4), (9, 4), (2, 8), (0, 2), (5, 1)])
def test_equals_one_device_forward_and_backward(batch, devices):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    x = torch.randn(batch, 3, dtype=torch.float64, requires_grad=True)
    with virtual_devices(devices):
        split = nn.DataParallel(model)(x)
    outputs = split, model(x)
    gradients = [torch.autograd.grad(y.square().sum(), [x, *model.parameters()]) for y in outputs]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-14)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-13)


def test_a_wrapper_built_outside_says_so():
    wrapper = nn.DataParallel(Sizes())
    with virtual_devices(2), pytest.raises(RuntimeError, match="built outside"):
        wrapper(torch.zeros(4))


def test_a_wrapper_called_outside_says_so_and_splits_in_a_later_block():
    with virtual_devices(4):
        wrapper = nn.DataParallel(Sizes())
    for call in (wrapper, wrapper.forward, copy.deepcopy(wrapper)):
        with pytest.raises(RuntimeError, match="called outside the block"):
            call(torch.zeros(4))
    with virtual_devices(4):
        with virtual_devices(2), pytest.raises(RuntimeError, match="this block has 2"):
            wrapper(torch.zeros(4))
        assert wrapper(torch.zeros(4)).tolist() == [1] * 4


def test_device_ids_are_honoured():
    with virtual_devices(4):
        assert nn.DataParallel(Sizes(), device_ids=[1, 3])(torch.zeros(4)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="needs 5 pretend devices"):
            nn.DataParallel(Sizes(), device_ids=[0, 4])


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", True])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match="at least 1"), virtual_devices(count):
        pass


def test_every_patched_name_exists_and_is_restored_after_an_error():
    for owner, name, _ in replacements():
        assert hasattr(owner, name), f"PyTorch {torch.__version__} has moved {owner}.{name}"
    before = [getattr(owner, name) for owner, name, _ in replacements()]
    with pytest.raises(ValueError, match="in replica 3"), virtual_devices(4):
        nn.DataParallel(nn.BatchNorm1d(3))(torch.randn(10, 3))
    assert [getattr(owner, name) for owner, name, _ in replacements()] == before


@pytest.mark.parametrize(
    "device_ids",  # One card can be named four times, which runs CUDA's own copies and threads.
    [pytest.param([0] * 4, marks=pytest.mark.gpu), pytest.param([0, 1], marks=pytest.mark.gpu(2))],
)
def test_real_gpus_split_the_same_way(device_ids):
    def run(x):
        norm = nn.BatchNorm1d(3).to(x)
        options = {"device_ids": device_ids} if x.is_cuda else {}
        y = nn.DataParallel(norm, **options)(x)
        (y * x).sum().backward()
        sizes = nn.DataParallel(Sizes(), **options)(x)
        return y, norm.weight.grad, sizes

    x = torch.randn(9, 3, dtype=torch.float64)
    real = run(x.cuda())
    with virtual_devices(len(device_ids)):
        torch.testing.assert_close(run(x), real, check_device=False)


@pytest.mark.gpu(2)
def test_real_gpus_keep_the_same_running_statistics():
    x, real, pretend = torch.randn(9, 3), nn.BatchNorm1d(3).cuda(), nn.BatchNorm1d(3)
    nn.DataParallel(real, device_ids=[0, 1])(x.cuda())
    with virtual_devices(2):
        nn.DataParallel(pretend)(x)
    torch.testing.assert_close(pretend.running_mean, real.running_mean.cpu())
