"""Copying a model or a batch with other tensors in it: without data, or with more samples."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
_MOST_COPIED_BYTES = 2**24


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


def resizer(batch: Any) -> Callable[[int], Any]:
    """Make batches of any size by repeating this one's samples."""
    if _is_list_of_samples(batch):
        return lambda samples: type(batch)(_cycled(part, samples) for part in batch)
    parts = batch if isinstance(batch, tuple | list) else ()
    if any(isinstance(part, PackedSequence) for part in (batch, *parts)):
        raise ValueError("a PackedSequence cannot be resized: pass a function that makes a batch")
    lengths = [len(tensor) for tensor in list_tensors(batch) if tensor.dim()]
    if not lengths or not lengths[0]:
        raise ValueError("the batch holds no tensor with a dimension for its samples")

    def resize(samples: int, tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != lengths[0]:
            return tensor
        shape = samples, *tensor.shape[1:]
        if tensor.is_meta:
            resized = torch.empty_like(tensor[:1].expand(shape))  # It keeps channels-last.
        elif tensor[0].nbytes * samples > _MOST_COPIED_BYTES:
            resized = tensor.detach()[:1].expand(shape)  # Values that take no memory.
        else:
            resized = tensor.detach()[torch.arange(samples, device="cpu") % len(tensor)]
        return resized.requires_grad_(tensor.requires_grad)

    return lambda samples: map_tensors(partial(resize, samples), batch)


def _is_list_of_samples(batch: Any) -> bool:
    """Return whether the batch holds lists of samples, in place of stacked tensors."""
    # A detection batch is `(images, targets)`: two lists, with an item for each image.
    return (
        type(batch) in (tuple, list)
        and len(batch) > 1
        and all(type(part) in (tuple, list) and len(part) == len(batch[0]) for part in batch)
        and all(isinstance(target, dict) for target in batch[-1])
    )


def _cycled(items: Sequence[object], samples: int) -> list[object]:
    # Each item becomes a tensor of its own, or the batch's copy would hold a repeated one once.
    return [map_tensors(Tensor.detach, items[i % len(items)]) for i in range(samples)]
