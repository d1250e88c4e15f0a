"""The strategies that keep the whole model on each GPU: one GPU, DataParallel, DDP and ZeRO-1."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from helpers.memory.meta_cuda.shapes import map_tensors
from helpers.memory.step import TrainingStep
from helpers.memory.tracking import Args, Kwargs, Tracker

_BUCKET_BYTES = 25 * 2**20


class Strategy:
    """Training on one GPU, and the base class of the other strategies.

    A subclass overrides the methods that it needs. They are called in the order below.

    `model` is a copy on the meta device, which a strategy may change freely. Each meta tensor
    that it makes is counted until it is released, and `tracker.count(tensors, kind)` names it.
    """

    def __init__(self, step: TrainingStep, model: nn.Module, tracker: Tracker) -> None:
        self.step, self.model, self.tracker = step, model, tracker

    def optimizer_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that this device's optimizer updates."""
        return self.model.parameters()

    def attach(self) -> None:
        """Add hooks and long-lived buffers, as the wrapper's constructor would."""

    def after_backward(self) -> None:
        """Do what the wrapper does at the end of a backward pass."""

    def notes(self) -> tuple[str, ...]:
        """Return sentences for the report."""
        return ()

    def leaves_out(self) -> tuple[str, ...]:
        """Return what a real run also holds, for the report's "Not counted"."""
        return ("nccl's buffers",) if self.step.devices > 1 else ()


class DataParallel(Strategy):
    """Device 0 computes the first chunk only, and holds the whole batch's input and output."""

    def attach(self) -> None:
        self._whole = self._chunk = 1  # Samples in the batch, and in its first chunk.
        self._accumulated: dict[Tensor, Tensor] = {}
        if self.step.devices > 1:
            self.model.register_forward_pre_hook(self._scatter, with_kwargs=True)
            self.model.register_forward_hook(lambda _, __, out: map_tensors(self._gather, out))

    def after_backward(self) -> None:
        """Allocate the sums of the replicas' gradients, while device 0's own still exist."""
        if self.step.devices == 1:
            return
        trained = [p for p in self.model.parameters() if p.grad is not None]
        sums = [torch.empty_like(parameter) for parameter in trained]
        self.tracker.count(sums, "gradients")
        for parameter, total in zip(trained, sums, strict=True):
            parameter.grad = self._accumulated.pop(parameter, total)

    def _scatter(self, _: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        lengths = []

        def first_chunk(tensor: Tensor) -> Tensor:
            lengths.append(len(tensor))
            return tensor.chunk(self.step.devices)[0]

        chunks = map_tensors(first_chunk, (args, kwargs))
        if lengths:
            self._whole, self._chunk = lengths[0], math.ceil(lengths[0] / self.step.devices)
        return chunks

    def _gather(self, output: Tensor) -> Tensor:
        output = torch.atleast_1d(output)
        if len(output) % self._chunk == 0:
            rows = len(output) * self._whole // self._chunk
        else:  # Not one row for each sample: a loss, for example.
            rows = len(output) * self.step.devices
        # The other devices' rows, as a view of one value, so that only the result is counted.
        elsewhere = output.new_empty(()).expand(rows - len(output), *output.shape[1:])
        gathered = torch.cat([output, elsewhere])
        self.tracker.count(gathered, "gathered output")
        if gathered.requires_grad:
            gathered.register_hook(self._before_backward)
        self._backward_began = False
        return gathered

    def _before_backward(self, _: Tensor) -> None:
        """Set earlier batches' gradients aside, once in each backward pass."""
        # A replica's gradients are new tensors, even if earlier batches left some in `.grad`.
        if self._backward_began:
            return
        self._backward_began = True
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                self._accumulated[parameter], parameter.grad = parameter.grad, None


class DDP(Strategy):
    """DDP keeps a flat copy of the gradients, in buckets that close once they pass 25 MiB."""

    def attach(self) -> None:
        sizes = [0]
        for parameter in reversed(_trained(self.model.parameters())):
            if sizes[-1] >= _BUCKET_BYTES:
                sizes.append(0)
            sizes[-1] += parameter.nbytes
        self.buckets = [gpu_buffer(size) for size in sizes]
        self.tracker.count(self.buckets, "DDP buckets")

    def make_gradients_views(self) -> None:
        """Follow `gradient_as_bucket_view`: each gradient is copied into a bucket, and freed."""

        def replace(parameter: Tensor) -> None:
            first = self.buckets[0][: parameter.itemsize].view(parameter.dtype)
            parameter.grad = first[0].expand(parameter.shape)

        for parameter in _trained(self.model.parameters()):
            parameter.register_post_accumulate_grad_hook(replace)


class Zero1(DDP):
    """DDP with `ZeroRedundancyOptimizer`: each rank keeps state only for its own parameters."""

    def optimizer_parameters(self) -> list[nn.Parameter]:
        """Return the fullest rank's share. A tensor is never split, so shares can be very uneven.

        As in PyTorch's `_partition_parameters`, the largest tensor that is left goes to the rank
        that has the fewest elements so far.
        """
        parameters = sorted(self.model.parameters(), key=lambda p: -p.numel())
        loads = [0] * min(self.step.devices, len(parameters))
        shares: list[list[nn.Parameter]] = [[] for _ in loads]
        for parameter in parameters:
            rank = loads.index(min(loads))
            shares[rank].append(parameter)
            loads[rank] += parameter.numel()
        return max(shares, key=trained_bytes)

    def notes(self) -> tuple[str, ...]:
        share = trained_bytes(self.optimizer_parameters()) / trained_bytes(self.model.parameters())
        return (f"ZeRO-1: the fullest rank keeps {share:.0%} of the optimizer's state.",)


def gpu_buffer(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="meta")


def trained_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.nbytes for parameter in _trained(parameters))


def _trained(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]
