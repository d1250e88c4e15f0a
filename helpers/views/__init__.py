"""Figures and widgets. Each function draws plain data, and its title states the point."""

from helpers.views.allocator import blocks, meters, out_of_memory
from helpers.views.audits import report
from helpers.views.batchnorm import normalization
from helpers.views.charts import bars, lines, seeds
from helpers.views.collectives import exchange
from helpers.views.cudnn import workspaces
from helpers.views.folded import require_cell_above
from helpers.views.holdings import who_holds_what
from helpers.views.memory import breakdown, timeline
from helpers.views.rehearsals import rehearsal
from helpers.views.samples import images, scatter_gather, shares
from helpers.views.steps import steps
from helpers.views.widgets import explore
from helpers.views.wording import plural

__all__ = [
    "bars",
    "blocks",
    "breakdown",
    "exchange",
    "explore",
    "images",
    "lines",
    "meters",
    "normalization",
    "out_of_memory",
    "plural",
    "rehearsal",
    "report",
    "require_cell_above",
    "scatter_gather",
    "seeds",
    "shares",
    "steps",
    "timeline",
    "who_holds_what",
    "workspaces",
]
