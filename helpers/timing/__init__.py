"""Where the time of a training step goes.

`slow_hardware` simulates a rank on a laptop, and `read_trace` reads what `torch.profiler` recorded.
Both give `RankTimes`, which a `Report` explains and `views.steps` draws.
"""

from typing import TYPE_CHECKING

from helpers.timing.report import Report
from helpers.timing.times import RankTimes
from helpers.timing.traces import read_trace

if TYPE_CHECKING:
    from helpers.timing.hardware import slow_hardware

__all__ = ["RankTimes", "Report", "read_trace", "slow_hardware"]


def __getattr__(name: str) -> object:
    if name == "slow_hardware":  # It imports PyTorch, which reading a trace does not need.
        from helpers.timing.hardware import slow_hardware

        return slow_hardware
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
