"""Whether a convolution's workspace rises above a training step's ordinary peak."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from helpers.memory import Prediction
from helpers.memory.allocator import MiB
from helpers.views.canvas import FAINT, INK, SERIES, WIDTH, Picture, write
from helpers.views.memory import legend_above

_LOOKS: dict[str, dict[str, Any]] = {
    "live tensors": {"facecolor": SERIES[0]},
    "workspace, hidden": {"facecolor": "#cccccc"},
    "workspace, seen as a spike": {"facecolor": SERIES[1], "hatch": "///", "edgecolor": "white"},
}


def workspaces(steps: Mapping[str, Prediction], workspace: float, title: str) -> Picture:
    """Draw a panel for each prediction, in which every convolution takes `workspace` bytes."""
    if workspace < 0:
        raise ValueError(f"a workspace cannot have {workspace:,} bytes")
    for name, step in steps.items():
        if not step.convolutions:
            raise ValueError(f"{name} has no convolution, so cudnn.benchmark does nothing to it")
    picture = Picture(title, 3.0, "One bar for each convolution: live tensors, then the workspace.")
    width = WIDTH / len(steps)
    for index, (name, step) in enumerate(steps.items()):
        axes = picture.area(0.85 + index * width, 0.55, width - 1.0, 2.05)
        headroom = min(call.headroom for call in step.convolutions) / MiB
        spike = max(0, workspace / MiB - headroom)
        label = f"{name}: headroom {headroom:,.0f}, spike {spike:,.0f}"
        write(axes, 0, 1.06, label, style="italic", size=9, transform=axes.transAxes)
        picture.description += f" {label} MiB."
        _draw_step(axes, step, workspace / MiB)
    handles: list[Artist] = [Patch(label=name, lw=0, **look) for name, look in _LOOKS.items()]
    handles += picture.axes[0].get_legend_handles_labels()[0]
    legend_above(picture, picture.axes[0], handles, 4)
    return picture


def _draw_step(axes: Axes, step: Prediction, workspace: float) -> None:
    live = np.array([call.live for call in step.convolutions]) / MiB
    headroom = np.array([call.headroom for call in step.convolutions]) / MiB
    hidden, peak = np.minimum(headroom, workspace), live[0] + headroom[0]
    x, bottom = np.arange(len(live)), np.zeros(len(live))
    for height, look in zip((live, hidden, workspace - hidden), _LOOKS.values(), strict=True):
        axes.bar(x, height, 0.8, bottom, lw=0, **look)
        bottom = bottom + height
    axes.axhline(peak, color=INK, ls="--", lw=1, label="the ordinary peak")
    forward = sum(call.phase == "forward" for call in step.convolutions)
    axes.axvline(forward - 0.5, color=FAINT, lw=0.6)
    middles = [(forward - 1) / 2, (forward + len(live) - 1) / 2]
    axes.set_xticks(middles, ["convolutions, forward", "backward"])
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(-0.7, len(live) - 0.3), ylim=(0, 1.06 * max(peak, bottom.max())))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set_ylabel("MiB (predicted)", size=9.5)
