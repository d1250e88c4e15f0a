"""What DataParallel adds to device 0, and DistributedDataParallel to each rank."""

from typing import Any

import torch
from torch import Tensor, nn

from helpers.emulation.shapes import map_tensors
from helpers.memory.tensors import Tracker

_BUCKET_BYTES = 25 * 2**20


def act_as_device_0(model: nn.Module, devices: int, tracker: Tracker) -> None:
    """Make `model` compute the first chunk only, and return an output for the whole batch."""
    sizes = [1, 1]  # The whole batch's, and the first chunk's.

    def scatter(_: nn.Module, args: Any, kwargs: Any) -> Any:
        wholes = []

        def first_chunk(tensor: Tensor) -> Tensor:
            wholes.append(len(tensor))
            return tensor.chunk(devices)[0]

        chunks = map_tensors(first_chunk, (args, kwargs))
        if wholes:
            sizes[:] = wholes[0], -(-wholes[0] // devices)
        return chunks

    def gather_one(output: Tensor) -> Tensor:
        whole, chunk = sizes
        output = torch.atleast_1d(output)
        rows = len(output) * whole // chunk if len(output) % chunk == 0 else len(output) * devices
        elsewhere = output.new_empty(()).expand(rows - len(output), *output.shape[1:])
        gathered = torch.cat([output, elsewhere])
        tracker.count(gathered, "gathered output")
        return gathered

    model.register_forward_pre_hook(scatter, with_kwargs=True)
    model.register_forward_hook(lambda _, __, output: map_tensors(gather_one, output))


def sum_gradients_on_device_0(model: nn.Module, tracker: Tracker) -> None:
    """The replicas' gradients are added into new tensors, while device 0's own still exist."""
    trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
    sums = [torch.empty_like(parameter) for parameter in trained]
    tracker.count(sums, "gradients")
    for parameter, total in zip(trained, sums, strict=True):
        parameter.grad = total


def ddp_buckets(model: nn.Module) -> list[Tensor]:
    """DDP keeps a flat copy of the gradients, in pieces that close once they pass 25 MiB."""
    sizes = [0]
    for parameter in reversed(list(model.parameters())):
        if sizes[-1] >= _BUCKET_BYTES:
            sizes.append(0)
        sizes[-1] += parameter.nbytes * parameter.requires_grad
    return [torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes]
