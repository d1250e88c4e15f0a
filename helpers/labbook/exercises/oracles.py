"""Small models and data that several labs use, and what one device does with them.

Answers are best given float32, as learners' own code is: with float64, a right answer that calls
`.float()` or `torch.zeros` raises. The expected values are computed in float64.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from helpers.emulation.devices import virtual_devices


def numbers(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.float64)


def pick(low: int, high: int) -> int:
    """Return a whole number for a hidden case, with both ends included."""
    return int(torch.randint(low, high + 1, ()))


def linear(inputs: int = 2, outputs: int = 1) -> nn.Linear:
    return nn.Linear(inputs, outputs).double()


def my_chunk(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()].clone()


def weights(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


def gradients(model: nn.Module) -> Tensor | None:
    found = [p.grad for p in model.parameters() if p.requires_grad and p.grad is not None]
    return parameters_to_vector(found) if found else None


def one_device_gradient(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    model = copy.deepcopy(model).double()
    loss = nn.functional.mse_loss(model(x.double()), y.double())
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def trained(
    model: nn.Module, batches: Iterable[Sequence[Tensor]], reduction: str = "mean", **sgd: Any
) -> Tensor:
    """Return the weights of a copy, after one SGD step on the squared error of each batch."""
    model = copy.deepcopy(model).double()
    sgd.setdefault("lr", 0.1)
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.double()), y.double(), reduction=reduction).backward()
        optimizer.step()
    return weights(model)


def real_chunks(batch: int, devices: int) -> list[int]:
    sizes, model = [], nn.Identity()
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with virtual_devices(devices):
        nn.DataParallel(model)(torch.zeros(batch))
    return sizes
