"""Copying a model or a batch with other tensors in it, such as meta tensors without data."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


class _CopyWith(TorchFunctionMode):
    """Answers `deepcopy` for each tensor. `deepcopy` finds them in any object, unlike pytree."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(
        self,
        func: Callable[..., object],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0])
        return func(*args, **(kwargs or {}))


def map_tensors(convert: Callable[[Tensor], Tensor], value: T) -> T:
    """Copy any object, a batch or a model, with each tensor in it replaced by `convert(tensor)`."""
    memo: dict[int, object] = {}
    if isinstance(value, nn.Module):  # Parameters copy themselves without asking the mode.
        for p in value.parameters():
            memo[id(p)] = nn.Parameter(convert(p.detach()), p.requires_grad)
    with _CopyWith(convert):
        return copy.deepcopy(value, memo)


def list_tensors(value: object) -> list[Tensor]:
    """List the tensors that `map_tensors` finds in an object of any class, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def without_data(tensor: Tensor) -> Tensor:
    """Return a meta tensor with this one's shape, layout and type."""
    wants_gradient = tensor.requires_grad and tensor.is_leaf
    if tensor.layout == torch.strided and tensor.is_contiguous() and tensor.dim() < 4:
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")  # Several times faster.
    else:
        meta = torch.empty_like(tensor, device="meta")
    return meta.requires_grad_() if wants_gradient else meta
