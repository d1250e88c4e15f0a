"""Figures and widgets. Each function draws plain data, and its title states the point.

Names are loaded on first use, so that `batchlab trace --figure` need not wait for PyTorch.
"""

# ruff: noqa: F401  (the imports are for editors and mypy, which cannot follow `__getattr__`)

from importlib import import_module
from typing import TYPE_CHECKING

from helpers.views.folded import require_cell_above  # At once: it must see the next cell run.

if TYPE_CHECKING:
    from helpers.views.allocator import blocks, meters, out_of_memory
    from helpers.views.audits import report
    from helpers.views.batchnorm import normalization
    from helpers.views.charts import bars, lines, seeds
    from helpers.views.collectives import exchange
    from helpers.views.cudnn import workspaces
    from helpers.views.holdings import who_holds_what
    from helpers.views.memory import breakdown, timeline
    from helpers.views.rehearsals import rehearsal
    from helpers.views.samples import images, scatter_gather, shares
    from helpers.views.step_timelines import steps
    from helpers.views.widgets import explore
    from helpers.views.wording import plural

_HOMES = {
    "bars": "charts",
    "blocks": "allocator",
    "breakdown": "memory",
    "exchange": "collectives",
    "explore": "widgets",
    "images": "samples",
    "lines": "charts",
    "meters": "allocator",
    "normalization": "batchnorm",
    "out_of_memory": "allocator",
    "plural": "wording",
    "rehearsal": "rehearsals",
    "report": "audits",
    "scatter_gather": "samples",
    "seeds": "charts",
    "shares": "samples",
    "steps": "step_timelines",
    "timeline": "memory",
    "who_holds_what": "holdings",
    "workspaces": "cudnn",
}
__all__ = sorted([*_HOMES, "require_cell_above"])


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
