import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers.memory import CachingAllocator

MiB = 2**20


@pytest.mark.parametrize(
    ("request_", "allocated", "reserved"),
    [
        (0, 0, 0),
        (1, 512, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB - 512, 10 * MiB - 512, 20 * MiB),
        (10 * MiB, 10 * MiB, 10 * MiB),
        (11 * MiB - 512, 11 * MiB - 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # A remainder of exactly 1 MiB is not split off.
    ],
)
def test_rounding(request_, allocated, reserved):
    pool = CachingAllocator()
    block = pool.allocate(request_)
    assert (pool.allocated, pool.reserved) == (allocated, reserved)
    pool.free(block)
    assert (pool.allocated, pool.reserved) == (0, reserved)


def test_the_best_fit_on_the_same_stream_is_taken():
    pool = CachingAllocator()
    large, small = pool.allocate(40 * MiB), pool.allocate(30 * MiB)
    pool.free(large)
    pool.free(small)
    assert pool.allocate(25 * MiB).address == small.address
    pool.allocate(40 * MiB, stream=1)
    assert pool.reserved == 110 * MiB


def test_a_full_device_releases_only_wholly_free_segments():
    pool = CachingAllocator(50 * MiB)
    pool.allocate(2 * MiB)
    pool.free(pool.allocate(24 * MiB))
    pool.allocate(30 * MiB)
    assert (pool.allocated, pool.reserved) == (32 * MiB, 50 * MiB)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 2.0 MiB"):
        pool.allocate(1)


def test_misuse_is_named():
    pool = CachingAllocator()
    pool.free(stale := pool.allocate(512))
    pool.allocate(512)
    for block in (stale, CachingAllocator().allocate(512)):
        with pytest.raises(ValueError, match="not in use here"):
            pool.free(block)
    for size in (-1, 1.5, "1"):
        with pytest.raises(ValueError, match="whole number of bytes"):
            pool.allocate(size)


sizes = st.one_of(st.integers(1, 2 * MiB), st.integers(MiB, 40 * MiB))
actions = st.tuples(st.sampled_from("aaaffe"), sizes, st.integers(0, 1))


@given(st.lists(actions, max_size=80), st.sampled_from([None, 90 * MiB]))
def test_invariants(steps, capacity):
    pool, live = CachingAllocator(capacity), []
    for action, size, stream in steps:
        if action == "a":
            try:
                live.append(pool.allocate(size, stream))
                assert size <= live[-1].size < size + 512 + MiB
            except torch.OutOfMemoryError:
                assert all(any(block.in_use for block in segment) for segment in pool.segments)
        elif action == "f" and live:
            pool.free(live.pop(size % len(live)))
        elif action == "e":
            pool.empty_cache()
        blocks = [block for segment in pool.segments for block in segment]
        assert pool.reserved == sum(block.size for block in blocks) <= (capacity or pool.reserved)
        assert pool.allocated == sum(block.size for block in live)
        assert sorted(b.address for b in blocks if b.in_use) == sorted(b.address for b in live)
        for segment in pool.segments:
            for left, right in zip(segment, segment[1:], strict=False):
                assert left.address + left.size == right.address and (left.in_use or right.in_use)
    for block in live:
        pool.free(block)
    pool.empty_cache()
    assert pool.reserved == 0


@pytest.mark.gpu
def test_against_the_real_allocator():
    torch.cuda.empty_cache()
    before, pool, kept = torch.cuda.memory_reserved(), CachingAllocator(), []
    with torch.cuda.stream(torch.cuda.Stream()):  # Its pools start empty.
        for size in (1, MiB, MiB + 1, 10 * MiB, 11 * MiB, 50 * MiB, 3 * MiB):
            kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            pool.allocate(size)
            assert torch.cuda.memory_reserved() - before == pool.reserved
