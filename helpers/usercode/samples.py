"""Measuring and comparing samples, whatever they are made of."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor

Sample = TypeVar("Sample")
_MOST_FIELDS = 16


def _fields(value: object) -> list[object] | None:
    """List the parts of a tuple, list, dict, dataclass or other object. None if it has none."""
    if isinstance(value, Tensor | np.ndarray | Image | str | bytes) or callable(value):
        return None
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, Sequence):
        return list(value)
    if slots := getattr(type(value), "__slots__", None):
        return [getattr(value, name, None) for name in slots]
    return list(vars(value).values()) if hasattr(value, "__dict__") else None


def leaves(value: object, depth: int = 6) -> Iterator[object]:
    """Yield the tensors, images, numbers and texts in a sample."""
    fields = _fields(value) if depth else None  # An object may refer to itself.
    if fields is None:
        yield value
    else:
        for part in fields:
            yield from leaves(part, depth - 1)


def sample_bytes(sample: object) -> int:
    """Estimate a sample's size. A number counts 8 bytes, as it would in a tensor."""
    return max(1, sum(map(_leaf_bytes, leaves(sample))))


def _leaf_bytes(leaf: object) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    if isinstance(leaf, Image):
        return 4 * leaf.width * leaf.height * len(leaf.getbands())
    if isinstance(leaf, str | bytes):
        return len(leaf)
    return leaf.nbytes if isinstance(leaf, np.ndarray) else 8


def labels_of(sample: object) -> list[tuple[int, int]]:
    """List the single whole numbers in a sample, each with its position. A long list has none."""
    found = []
    for position, leaf in enumerate(islice(leaves(sample), _MOST_FIELDS + 1)):
        if position == _MOST_FIELDS:
            return []
        if isinstance(leaf, Tensor | np.ndarray) and math.prod(leaf.shape) == 1:
            leaf = leaf.item()
        if isinstance(leaf, Real | np.bool_) and float(leaf).is_integer():
            found.append((position, int(float(leaf))))
    return found


def sizes_vary(samples: Sequence[object]) -> bool:
    """Return whether the samples differ in size, by more than a file name could explain."""
    sizes = [sample_bytes(sample) for sample in samples]
    return max(sizes) > 1.25 * min(sizes)


def largest_first(samples: list[Sample]) -> list[Sample]:
    """Move to the front the largest sample, and the one that is largest in each field.

    A batch is padded field by field, and the longest source may not have the longest target.
    """
    sizes = [[sample_bytes(part) for part in _fields(sample) or [sample]] for sample in samples]
    columns = [[sum(row) for row in sizes]]
    if len({len(row) for row in sizes}) == 1:  # Otherwise a sample is itself a list of tokens.
        columns += [list(column) for column in zip(*sizes, strict=True)]
    order = [column.index(max(column)) for column in columns] + list(range(len(samples)))
    return [samples[index] for index in dict.fromkeys(order)]


def fingerprint(sample: object) -> int:
    """Hash a sample's contents."""
    digest = hashlib.sha256()
    for leaf in leaves(sample):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().cpu().to_dense()
            leaf = (dense.double() if dense.is_floating_point() else dense).numpy()
        data = leaf.tobytes() if isinstance(leaf, np.ndarray | Image) else repr(leaf).encode()
        digest.update(data)
    return int.from_bytes(digest.digest()[:8])
