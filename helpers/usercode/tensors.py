"""Looking at the tensors in a user's batch, output or model, without changing them."""

import dataclasses
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors in any nesting of lists, tuples, mappings and dataclasses."""
    # Not `tree_leaves`, which takes a subclass such as transformers' `BatchEncoding` for a leaf.
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = value if isinstance(value, list | tuple) else []
    return [tensor for part in parts for tensor in tensors_in(part)]


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a `DTensor`, or all of another tensor, with no collective."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, has values, and is not a `DTensor`."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and not hasattr(tensor, "placements")


def digest(tensor: Tensor) -> int:
    """Return a checksum of this rank's part. Unlike a sum, it changes when values swap places."""
    flat = local_part(tensor).to_dense().reshape(-1).contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0


def describe_rows(batch: object, dim: int = 0) -> tuple[int | None, list[int]]:
    """Return the number of samples in a batch of tensors, and a digest of each."""
    tensors = [t for t in tensors_in(batch) if t.dim() > dim and is_plain(t)]
    if not tensors:
        return None, []
    size = tensors[0].size(dim)
    columns = [map(digest, t.detach().unbind(dim)) for t in tensors if t.size(dim) == size]
    return size, [hash(row) for row in zip(*columns, strict=True)]


def chunk_sizes(batch: int, devices: int) -> list[int]:
    """Return the sizes that `torch.chunk`, and so DataParallel, cuts a batch into."""
    return [len(part) for part in torch.empty(batch, device="meta").chunk(devices)]
