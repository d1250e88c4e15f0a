"""Making a batch of any size from one example of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from helpers.memory.meta_cuda.shapes import list_tensors, map_tensors

_MOST_COPIED_BYTES = 2**24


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
