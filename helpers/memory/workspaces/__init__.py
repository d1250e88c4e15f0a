"""The memory that CUDA's kernels take from the allocator, beside their results.

A trace shows only the tensors that operators return. Each rule here replays one operator's call
as its CUDA kernel makes it, with the copies and scratch buffers in between.
"""

from collections.abc import Sequence

from helpers.memory.events import Event
from helpers.memory.gpus import GPU
from helpers.memory.workspaces import cudnn, native
from helpers.memory.workspaces.timeline import Call, Timeline

RULES = cudnn.RULES | native.RULES


def add_workspaces(events: Sequence[Event], calls: Sequence[Call], gpu: GPU) -> list[Event]:
    """Return `events` with each kernel's own allocations and releases put in."""
    timeline = Timeline(events, gpu)
    for call in calls:
        timeline.replay(call, RULES[call.name])
    return timeline.finish()
