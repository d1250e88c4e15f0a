"""What BatchNorm does to each rank's samples."""

from collections.abc import Mapping, Sequence

import torch

from helpers.views.canvas import INK, MARKERS, WIDTH, Picture, rank_colour, write
from helpers.views.wording import listing


def normalization(
    panels: Mapping[str, Sequence[torch.Tensor | Sequence[float]]],
    title: str,
    *,
    unit: str = "rank",
    pooled: str = "",
) -> Picture:
    """Draw one value for each sample, in panels side by side. A dash marks each rank's mean.

    `panels` maps a heading, such as "input", to one list of values for each rank. The panel whose
    heading is `pooled` has one mean for all the ranks.
    """
    picture, width = Picture(title, 2.95), (WIDTH - 0.25) / len(panels)
    picture.description = f"Dot plots of the samples' values, with one colour for each {unit}. " + (
        " ".join(
            f"{heading}: the {unit}s' means are {_means(rows)}." for heading, rows in panels.items()
        )
    )
    for index, (heading, rows) in enumerate(panels.items()):
        axes, start = picture.area(0.72 + index * width, 0.3, width - 0.62, 1.8), 0
        for rank, row in enumerate(rows):
            values = torch.as_tensor(row).detach().flatten().double()
            places, colour = range(start, start + len(values)), rank_colour(rank)
            axes.plot(places, values, MARKERS[rank % 6], c=colour, ms=5.5, label=f"{unit} {rank}")
            ends = start - 0.4, start + len(values) - 0.6
            if heading != pooled:
                axes.plot(ends, [values.mean()] * 2, color=colour, lw=1.5)
            start += len(values)
        if heading == pooled:
            mean = torch.cat([torch.as_tensor(row).detach().flatten() for row in rows]).mean()
            axes.plot([-0.4, start - 0.6], [mean] * 2, color=INK, lw=1.5, zorder=1)
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, -2), max(high, 2))
        axes.axhline(0, color="#cccccc", lw=0.8, zorder=0)
        axes.set_xticks(range(0, start, max(1, start // 4)))
        axes.set_xlabel("sample", size=9.5)
        write(axes, 0, 1.09, heading, style="italic", transform=axes.transAxes)
    first = picture.axes[0]
    first.set_ylabel("value", size=9.5)
    first.plot([], [], color=INK, lw=1.5, label="mean")
    handles, labels = first.get_legend_handles_labels()
    if len(handles) > 5:
        handles, labels = (
            handles[-1:],
            [f"mean (each colour is one {unit})"],
        )
    picture.legend(handles, labels, loc="lower center", ncols=5, frameon=False, fontsize=9)
    return picture


def _means(rows: Sequence[torch.Tensor | Sequence[float]]) -> str:
    means = [torch.as_tensor(row).detach().double().mean().item() for row in rows]
    return listing([f"{mean:z.2f}" for mean in means])  # "z": rounding error is never "-0.00".
