"""An operator's call, reduced to plain numbers, so that its scratch memory can be added later."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.memory.tracking import Operation


class Layout(NamedTuple):
    """A tensor's shape, strides and dtype, without the tensor itself."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def make(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def is_dense_in(self, order: list[int]) -> bool:
        """Whether the elements lie side by side, with the dimensions nested in this order."""
        expected = 1
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.stride[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(list(range(len(self.shape))))

    @property
    def is_channels_last(self) -> bool:
        dims = len(self.shape)
        return dims in (4, 5) and self.is_dense_in([0, *range(2, dims), 1])

    @property
    def suggests_channels_last(self) -> bool:
        """Whether the channels are the innermost dimension, even if there are gaps."""
        if len(self.shape) not in (4, 5) or self.is_contiguous or not self.stride[1]:
            return False
        others = zip(self.shape[2:], self.stride[2:], strict=True)
        return all(stride >= self.stride[1] * self.shape[1] for size, stride in others if size > 1)


class Call(NamedTuple):
    """One call of an operator. `events[start:stop]` are the allocations of its results."""

    name: str
    args: tuple[Any, ...]  # In the schema's order, with the defaults filled in.
    result: Any
    start: int
    stop: int
    phase: str
    step: int


def describe_call(
    call: Operation, result: object, start: int, stop: int, phase: str, step: int
) -> Call:
    left_out = call.op._schema.arguments[len(call.args) :]
    args = *call.args, *(call.kwargs.get(arg.name, arg.default_value) for arg in left_out)
    return Call(call.name, tuple(map(_describe, args)), _describe(result), start, stop, phase, step)


def _describe(value: object) -> object:
    """Replace each tensor with its `Layout`, and each list with a tuple."""
    if isinstance(value, Tensor):
        return Layout.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return value
