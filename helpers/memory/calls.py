"""An operator's call, reduced to plain numbers, so that its scratch memory can be added later."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """A tensor's shape, strides and dtype, without the tensor itself."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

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
    results: tuple[Any, ...]
    start: int
    stop: int
    phase: str
    step: int


def describe(value: Any) -> Any:
    """Replace each tensor with its `Layout`, and each list with a tuple."""
    if isinstance(value, Tensor):
        return Layout(tuple(value.shape), value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    return value
