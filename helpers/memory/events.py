"""A step as a list of allocations and releases, and the sums that follow from it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

STEADY_STEP = 2  # Optimizer state exists from the end of the first step.
CONVOLUTION_WORKSPACE = "cuDNN's workspace"  # The `op` of those events.
# In the order in which figures stack them: what lasts longest comes first.
KINDS = (
    "parameters",
    "buffers",
    "optimizer",
    "DDP buckets",
    "inputs",
    "gradients",
    "gathered parameters",
    "weight casts",
    "activations",
    "gathered output",
    "temporaries",
    "workspaces",
)


class Event(NamedTuple):
    """One tensor's storage being made (`nbytes` > 0) or released (`nbytes` < 0)."""

    tensor: int  # The same number in both events of one storage.
    nbytes: int
    kind: str  # One of KINDS.
    phase: str  # "start", "forward", "backward" or "optimizer".
    op: str  # The operator that made it, such as "convolution". Empty for a release.
    step: int  # The optimizer steps that came before it, plus one.


def timeline(events: Sequence[Event]) -> dict[str, list[int]]:
    """Give the live bytes of each kind after each event."""
    present = {event.kind for event in events}
    return {
        kind: list(accumulate(event.nbytes if event.kind == kind else 0 for event in events))
        for kind in KINDS
        if kind in present
    }


def split_at_peak(
    events: Sequence[Event], start: int = 0, sizes: Sequence[int] | None = None
) -> dict[str, int]:
    """Give the live bytes of each kind at the fullest moment from event `start` on.

    `sizes` replaces each event's `nbytes`, for example with what the allocator granted.
    """
    sizes = sizes or [event.nbytes for event in events]
    totals = list(accumulate(sizes))
    fullest = max(range(start, len(totals)), key=totals.__getitem__, default=-1)
    split = dict.fromkeys(KINDS, 0)
    for event, nbytes in zip(events[: fullest + 1], sizes, strict=False):
        split[event.kind] += nbytes
    return split


def describe_bytes(nbytes: float) -> str:
    for unit, size in (("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:,.{int(abs(nbytes) < 100 * size)}f} {unit}"
    return f"{nbytes:,.0f} B"


def describe_split(split: dict[str, int]) -> str:
    lines = (f"\n  {kind} {describe_bytes(n):>{27 - len(kind)}}" for kind, n in split.items() if n)
    return "".join(lines)
