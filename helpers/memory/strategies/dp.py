"""What DataParallel adds to device 0."""

from typing import Any

import torch
from torch import Tensor, nn

from helpers.memory.meta_cuda.shapes import map_tensors
from helpers.memory.strategies.base import Strategy


class DataParallel(Strategy):
    """Device 0 computes the first chunk only, and holds the whole batch's input and output."""

    splits_batch = True

    def attach(self) -> None:
        self._whole = self._chunk = 1  # Samples in the batch, and in its first chunk.
        self._accumulated: dict[Tensor, Tensor] = {}
        if self.step.devices > 1:
            self.model.register_forward_pre_hook(self._scatter, with_kwargs=True)
            self.model.register_forward_hook(lambda _, __, out: map_tensors(self._gather, out))

    def after_backward(self, syncs: bool) -> None:
        """Allocate the sums of the replicas' gradients."""
        # The replicas' gradients are added into new tensors, while device 0's own still exist.
        if self.step.devices == 1:
            return
        trained = [p for p in self.model.parameters() if p.grad is not None]
        sums = [torch.empty_like(parameter) for parameter in trained]
        self.tracker.count(sums, "gradients")
        for parameter, total in zip(trained, sums, strict=True):
            parameter.grad = self._accumulated.pop(parameter, total)

    def _scatter(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        lengths = []

        def first_chunk(tensor: Tensor) -> Tensor:
            lengths.append(len(tensor))
            return tensor.chunk(self.step.devices)[0]

        chunks = map_tensors(first_chunk, (args, kwargs))
        if lengths:
            self._whole, self._chunk = lengths[0], -(-lengths[0] // self.step.devices)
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
