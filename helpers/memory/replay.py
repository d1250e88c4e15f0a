"""Putting a step's requests through the allocator, which rounds them and keeps what is freed."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from helpers.memory.allocator import Block, CachingAllocator
from helpers.memory.events import Event, split_at_peak

STEADY_STEP = 2  # Optimizer state exists from the end of the first step.
CONVOLUTION_WORKSPACE = "cuDNN's workspace"  # The `op` of those events.


@dataclass(frozen=True)
class Replay:
    by_kind: dict[str, int]  # At the allocated peak of the steady steps.
    peak_reserved: int
    refused_workspaces: int


def replay(events: Sequence[Event], capacity: int | None = None) -> Replay:
    """Play the events through the allocator model, and return its peaks.

    Raises `torch.OutOfMemoryError` if the requests do not fit in `capacity`.
    """
    pool = CachingAllocator(capacity)
    blocks: dict[int, Block] = {}
    granted: list[int] = []
    refused: set[tuple[int, str]] = set()
    for event in events:
        if event.nbytes > 0:
            if event.op == CONVOLUTION_WORKSPACE:
                block = _workspace(pool, event, refused)
            else:
                block = pool.allocate(event.nbytes)
            blocks[event.tensor] = block
            granted.append(block.size)
        else:
            block = blocks.pop(event.tensor)
            pool.free(block)
            granted.append(-block.size)
    steady = next(index for index, event in enumerate(events) if event.step >= STEADY_STEP)
    return Replay(split_at_peak(events, steady, granted), pool.peak_reserved, len(refused))


def _workspace(pool: CachingAllocator, event: Event, refused: set[tuple[int, str]]) -> Block:
    """Allocate a convolution's workspace, or an empty block if it does not fit.

    A workspace that does not fit is no error (`try_configs` in PyTorch's Conv_v8.cpp). PyTorch
    goes on to cuDNN's next algorithm, and keeps that choice for the convolution's shape. There is
    always one that needs next to no workspace.
    """
    if (event.nbytes, event.phase) not in refused:
        try:
            return pool.allocate(event.nbytes)
        except torch.OutOfMemoryError:
            refused.add((event.nbytes, event.phase))
    return pool.allocate(0)


def repeat_last_step(events: Sequence[Event], times: int) -> list[Event]:
    """Add copies of the last step: the cache is cut up differently in each, and can still grow.

    A tensor that outlives its step, such as a loop's `outputs`, is released by the next step.
    It is matched with the release that the last step made of a tensor of the same size.
    """
    last = [event for event in events if event.step == events[-1].step]
    made = {event.tensor for event in last if event.nbytes > 0}
    released = {event.tensor for event in last if event.nbytes < 0}
    survivors: dict[int, deque[int]] = defaultdict(deque)
    for event in last:
        if event.tensor in made and event.tensor not in released:
            survivors[event.nbytes].append(event.tensor)

    shift = max(event.tensor for event in events) + 1  # Each copy gets numbers of its own.
    pattern = []
    for event in last:
        if event.tensor in made:
            pattern.append(event)
        elif survivors[-event.nbytes]:
            pattern.append(event._replace(tensor=survivors[-event.nbytes].popleft() - shift))
    copies = [
        Event(tensor + copy * shift, nbytes, kind, phase, op, step + copy)
        for copy in range(1, times + 1)
        for tensor, nbytes, kind, phase, op, step in pattern
    ]
    return [*events, *copies]
