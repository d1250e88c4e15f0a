"""What a rule works with: an operator's call as plain numbers, and the events around it."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.memory.events import Event
from helpers.memory.gpus import GPU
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


class Timeline:
    """Copies a trace's events in order, and lets rules add theirs in between.

    A rule calls `result`, `hold`, `scratch` and `keep` in the order in which its kernel allocates.
    """

    call: Call

    def __init__(self, events: Sequence[Event], gpu: GPU) -> None:
        self.gpu = gpu
        self._source, self._copied = events, 0
        self._events: list[Event] = []
        self._numbers = count(max(event.tensor for event in events) + 1)
        self._held: list[Event] = []
        self._kept: set[object] = set()
        self._enlarged: dict[int, int] = {}  # Results that CUDA gives more bytes, by number.

    def replay(self, call: Call, rule: Callable[..., None]) -> None:
        self._copy_until(call.start)
        self.call = call
        rule(self, *call.args)
        self.results()
        while self._held:
            self._release(self._held.pop())

    def finish(self) -> list[Event]:
        self._copy_until(len(self._source))
        return self._events

    def result(self, nbytes: int = 0) -> None:
        """Allocate the operator's next result, with a storage of `nbytes` if that is given."""
        if self._copied < self.call.stop:
            if nbytes:
                self._enlarged[self._source[self._copied].tensor] = nbytes
            self._copy_until(self._copied + 1)

    def results(self) -> None:
        """Allocate the results that are left."""
        self._copy_until(self.call.stop)

    def hold(self, nbytes: int, what: str = "") -> None:
        """Allocate a buffer that lives until the operator returns."""
        if nbytes:
            self._held.append(self._allocate(nbytes, what))

    def scratch(self, nbytes: int, what: str = "") -> None:
        """Allocate a buffer, and release it before the operator's next allocation."""
        if nbytes:
            self._release(self._allocate(nbytes, what))

    def keep(self, key: object, nbytes: int, what: str) -> None:
        """Allocate a buffer that is never released, the first time that `key` is seen."""
        if key not in self._kept:
            self._kept.add(key)
            self._allocate(nbytes, what)

    def _allocate(self, nbytes: int, what: str) -> Event:
        name, phase, step = what or f"inside {self.call.name}", self.call.phase, self.call.step
        self._events.append(Event(next(self._numbers), nbytes, "workspaces", phase, name, step))
        return self._events[-1]

    def _release(self, event: Event) -> None:
        self._events.append(event._replace(nbytes=-event.nbytes, op=""))

    def _copy_until(self, stop: int) -> None:
        for event in self._source[self._copied : stop]:
            if event.tensor in self._enlarged:
                nbytes = self._enlarged[event.tensor]
                event = event._replace(nbytes=nbytes if event.nbytes > 0 else -nbytes)
            self._events.append(event)
        self._copied = stop
