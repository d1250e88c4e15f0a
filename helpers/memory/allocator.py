"""A model of PyTorch's CUDA caching allocator, with its default settings."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from numbers import Integral

import torch

MiB = 2**20
_ALIGNMENT = 512
_SMALL_REQUEST, _SMALL_SEGMENT = MiB, 2 * MiB
_MEDIUM_REQUEST, _MEDIUM_SEGMENT = 10 * MiB, 20 * MiB


@dataclass(eq=False, slots=True)
class Block:
    """A piece of a segment: in use by a tensor, or cached for the next one."""

    address: int
    size: int
    in_use: bool
    _pool: tuple[int, bool] = field(repr=False)  # (stream, whether it serves small requests)
    _before: "Block | None" = field(default=None, repr=False)
    _after: "Block | None" = field(default=None, repr=False)


class CachingAllocator:
    """Takes segments from the driver, cuts blocks out of them, and keeps what is freed.

    `allocated` and `reserved` correspond to `torch.cuda.memory_allocated` and `memory_reserved`.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = None if capacity is None else _byte_count("capacity", capacity)
        self.allocated = self.reserved = 0
        self.peak_allocated = self.peak_reserved = 0
        self._first_blocks: dict[int, Block] = {}
        self._cached: dict[tuple[int, bool], list[tuple[int, int, Block]]] = defaultdict(list)
        self._in_use: set[Block] = set()
        self._next_address = 0

    def __repr__(self) -> str:
        return f"allocated {self.allocated / MiB:,.1f} MiB, reserved {self.reserved / MiB:,.1f} MiB"

    @property
    def segments(self) -> list[list[Block]]:
        """A snapshot of the blocks of each reserved segment, in address order."""
        return [[copy(block) for block in _chain(first)] for first in self._first_blocks.values()]

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        """Return the best cached block, or a new one. Raises `torch.OutOfMemoryError`."""
        size = _round_up(_byte_count("nbytes", nbytes), _ALIGNMENT)
        small = size <= _SMALL_REQUEST
        if size == 0:
            block = Block(0, 0, False, (stream, small))
        else:
            cached = self._cached[stream, small]
            index = bisect_left(cached, (size,))
            found = index < len(cached)
            block = cached.pop(index)[2] if found else self._reserve(size, (stream, small))
            if block.size - size >= (_ALIGNMENT if small else _SMALL_REQUEST + 1):
                self._cache(self._split(block, size))
        self._use(block)
        return block

    def free(self, block: Block) -> None:
        """Put a block back in the cache. `reserved` does not change."""
        if block not in self._in_use:
            raise ValueError("this block is not in use here: it was freed, or is another pool's")
        self._in_use.remove(block)
        block.in_use = False
        self.allocated -= block.size
        if block.size == 0:
            return
        first = block._before if block._before and not block._before.in_use else block
        last = block._after if block._after and not block._after.in_use else block
        for neighbour in {first, last} - {block}:
            self._uncache(neighbour)
        # A new object, so that a stale handle can never free somebody else's block.
        size = last.address + last.size - first.address
        merged = Block(first.address, size, False, block._pool, first._before, last._after)
        if merged._before:
            merged._before._after = merged
        else:
            self._first_blocks[merged.address] = merged
        if merged._after:
            merged._after._before = merged
        self._cache(merged)

    def empty_cache(self) -> None:
        """Give every wholly free segment back to the driver."""
        for block in list(self._first_blocks.values()):
            if not block.in_use and block._after is None:
                self._uncache(block)
                del self._first_blocks[block.address]
                self.reserved -= block.size

    def reset_peaks(self) -> None:
        """Start the peaks afresh, as `torch.cuda.reset_peak_memory_stats` does."""
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _reserve(self, size: int, pool: tuple[int, bool]) -> Block:
        if size <= _SMALL_REQUEST:
            segment = _SMALL_SEGMENT
        else:
            segment = _MEDIUM_SEGMENT if size < _MEDIUM_REQUEST else _round_up(size, 2 * MiB)
        if self.capacity is not None and self.reserved + segment > self.capacity:
            self.empty_cache()
            if self.reserved + segment > self.capacity:
                raise torch.OutOfMemoryError(
                    f"Tried to allocate {segment / MiB:,.1f} MiB on a modelled device of "
                    f"{self.capacity / MiB:,.1f} MiB; {self}."
                )
        return self._add_segment(self._driver_address(segment), segment, pool)

    def _driver_address(self, size: int) -> int:
        """Return the address of a new segment: here, the one just after the last.

        The real driver chooses other addresses. They matter only to break ties between equal
        blocks.
        """
        self._next_address += size
        return self._next_address - size

    def _add_segment(self, address: int, size: int, pool: tuple[int, bool]) -> Block:
        self._first_blocks[address] = Block(address, size, False, pool)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._first_blocks[address]

    def _use(self, block: Block) -> None:
        block.in_use = True
        self._in_use.add(block)
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)

    def _split(self, block: Block, size: int) -> Block:
        """Shorten `block` to `size`, and return the rest."""
        rest = Block(block.address + size, block.size - size, False, block._pool)
        rest._before, rest._after = block, block._after
        if rest._after:
            rest._after._before = rest
        block.size, block._after = size, rest
        return rest

    def _cache(self, block: Block) -> None:
        insort(self._cached[block._pool], (block.size, block.address, block))

    def _uncache(self, block: Block) -> None:
        cached = self._cached[block._pool]
        del cached[bisect_left(cached, (block.size, block.address))]


def _chain(block: Block | None) -> Iterator[Block]:
    while block:
        yield block
        block = block._after


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _byte_count(name: str, value: int) -> int:
    if type(value) is not int and not isinstance(value, Integral) or value < 0:
        raise ValueError(f"{name} must be a whole number of bytes, 0 or more, not {value!r}")
    return int(value)
