"""Random numbers that give a sample the same noise, however its batch is split among devices.

Two runs of a step can only be compared if they draw the same noise. `model.eval()` turns dropout
off, but it also changes what the model computes: a detection model then returns no loss. A fixed
seed is not enough either, because a batch of 8 and two batches of 4 use up the generator
differently. So this module answers PyTorch's random operators itself, below autograd:

- Dropout and stochastic depth keep everything.
- Other noise is a hash of the line that asks for it, and of each value's coordinates. Along the
  batch dimension it repeats after `period` samples. Sample `i` of each device's share therefore
  gets the noise that it would get in the whole batch, whatever the padding.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.usercode.ownership import module_of

Site = tuple[str, int, str, int]  # The function and line that draw, the operator, the dimensions.
Shapes = dict[Site, tuple[int, ...]]
Seen = dict[int, tuple[int, ...]]  # The shapes of one draw, by the samples that its run had.

_UNIFORM = {"rand", "rand_like", "uniform"}
_NORMAL = {"randn", "randn_like", "normal"}
_INTEGER = {"randint", "randint_like", "random"}
_ANSWERED = _UNIFORM | _NORMAL | _INTEGER | {"bernoulli", "exponential", "multinomial", "randperm"}
_MOST_REPEATS = 10_000  # A loop that draws until it likes the result must be able to end.


class RepeatableNoise(TorchDispatchMode):
    """Inside this block, PyTorch's common random operators follow the rules above.

    Args:
        period: The number of samples on one device.
        known: The `shapes` of two earlier runs, on different numbers of samples, by that number.
            They show which dimension of each draw is the batch.
        quantile: What a single number for the whole batch comes out as, from 0 to 1. LayerDrop
            draws one to decide whether to skip a layer.
    """

    def __init__(self, period: int, known: Mapping[int, Shapes], quantile: float = 0.5) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shapes: Shapes = {}
        self._period, self._known, self._quantile = period, known, quantile
        self._repeats: Counter[Site] = Counter()

    def __torch_dispatch__(
        self, op: OpOverload, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run an operator. If it is a random one, overwrite its result with our own numbers."""
        result = op(*args, **(kwargs or {}))  # PyTorch checks the arguments, and picks the dtype.
        name = op.overloadpacket.__name__.rstrip("_")
        if name not in _ANSWERED or not result.numel() or result.is_complex():
            return result
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
        given |= kwargs or {}
        shape = given["self"].shape if name == "multinomial" else result.shape
        frame = calling_frame()
        site = frame.f_code.co_name, frame.f_lineno, name, len(shape)
        self.shapes.setdefault(site, tuple(shape))
        self._repeats[site] += 1
        if self._repeats[site] > _MOST_REPEATS:
            return result

        if op is torch.ops.aten.bernoulli_.float and result.is_floating_point():
            # Dropout fills a mask with `bernoulli_(keep)`, and divides it by `keep`.
            return result.fill_(given.get("p", 0.5))
        if name == "randperm":  # A shuffled batch would pair other samples on each device.
            return result.copy_(torch.arange(len(result)))
        values = _from_uniform(name, given, self._uniform(site, shape))
        return result if values is None else result.copy_(values)

    def _uniform(self, site: Site, shape: Sequence[int]) -> Tensor:
        """Return numbers between 0 and 1, which broadcast to `shape`."""
        seen = {count: shapes[site] for count, shapes in self._known.items() if site in shapes}
        if all(size == 1 for sizes in (seen.values() or [shape]) for size in sizes):
            return torch.full(tuple(shape), self._quantile, dtype=torch.float64)
        hashed = torch.tensor(zlib.crc32(repr(site).encode()))
        for index in self._coordinates(shape, seen):
            hashed = _scramble(hashed.unsqueeze(-1) + index * 0x9E3779B1)
        return ((hashed >> 9).double() + 0.5) / 2**23  # 23 bits, so that fp32 never rounds to 1.

    def _coordinates(self, shape: Sequence[int], seen: Seen) -> Iterator[Tensor]:
        """Yield, for each dimension, the numbers from which its values' noise is hashed."""
        for dim, size in enumerate(shape):
            index = torch.arange(size)
            sizes = {count: sizes[dim] for count, sizes in seen.items()}
            if sizes and all(length == count for count, length in sizes.items()):
                index %= self._period
            elif len(set(sizes.values())) > 1:
                index *= 0  # Such as all of a batch's tokens: we cannot tell whose each row is.
            yield index


class NoiseOfShares(RepeatableNoise):
    """Gives a batch of `samples`, joined from several shares, the noise that each share had.

    The shares ran first, under `RepeatableNoise` with nothing known. `shapes` are one share's. So
    the batch is the first dimension that has become a multiple of what it was.
    """

    def __init__(self, samples: int, shapes: Shapes) -> None:
        super().__init__(period=1, known={0: shapes})
        self._samples = samples
        self.is_exact = True  # False once a draw's shape has left the batch dimension in doubt.

    def _coordinates(self, shape: Sequence[int], seen: Seen) -> Iterator[Tensor]:
        has_batch = False
        for size, before in zip(shape, seen.get(0, shape), strict=True):
            is_batch = not has_batch and size > before and size % before == 0
            has_batch |= is_batch
            self.is_exact &= size == before or (is_batch and size == self._samples)
            yield torch.arange(size) % (before if is_batch else size)


def _from_uniform(name: str, given: dict[str, Any], uniform: Tensor) -> Tensor | None:
    """Turn uniform numbers into the operator's distribution. None leaves it to PyTorch."""
    if name in _UNIFORM:
        low, high = given.get("from", 0), given.get("to", 1)
        return low + (high - low) * uniform
    if name in _NORMAL:
        return given.get("mean", 0) + given.get("std", 1) * torch.special.ndtri(uniform)
    if name in _INTEGER:
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
        return None if high is None else (low + (high - low) * uniform).floor()
    if name == "bernoulli":
        return uniform < given.get("p", given["self"])
    if name == "exponential":
        return -uniform.log() / given.get("lambd", 1)
    if given.get("replacement") and given["num_samples"] > 1:
        return None
    # `multinomial`, as PyTorch does it: the largest weights, once divided by exponential noise.
    return (given["self"] / -uniform.log()).topk(given["num_samples"]).indices


def _scramble(numbers: Tensor) -> Tensor:
    """Hash 32-bit integers, with shifts and multiplications that fit in int64."""
    numbers = numbers & 0xFFFFFFFF
    for _ in range(2):
        numbers = ((numbers ^ (numbers >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return numbers ^ (numbers >> 16)


_OURS_AND_PYTORCHS = (
    "torch.",
    *(f"helpers.{part}." for part in ("comparing", "emulation", "rehearsal", "usercode")),
)


def calling_frame() -> FrameType:
    """Return the innermost frame that is neither PyTorch's nor that of our own watchers."""
    frame = sys._getframe(1)
    while frame.f_back and f"{module_of(frame)}.".startswith(_OURS_AND_PYTORCHS):
        frame = frame.f_back
    return frame
