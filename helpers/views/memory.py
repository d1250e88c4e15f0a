"""Where the bytes are: over time, at the peak, and in the allocator's segments."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from helpers.memory.allocator import Block, MiB
from helpers.memory.events import KINDS, describe_bytes
from helpers.views.canvas import FAINT, INK, SERIES, WIDTH, Picture, ink_on, write
from helpers.views.charts import mark, rows_chart

_LOOKS = {
    "parameters": ("#332288", ""),
    "buffers": ("#000000", ""),
    "optimizer": ("#117733", "\\\\\\"),
    "DDP buckets": ("#AA4499", "xxx"),
    "inputs": ("#999933", "..."),
    "gradients": ("#CC6677", "///"),
    "weight casts": ("#DDCC77", "|||"),
    "activations": ("#88CCEE", ""),
    "gathered output": ("#882255", "---"),
    "temporaries": ("#CCCCCC", ""),
}


def _look(kind: str) -> dict[str, Any]:
    colour, hatch = _LOOKS[kind]
    return {"facecolor": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}


def _legend(picture: Picture, kinds: Sequence[str], axes: Axes) -> None:
    handles = [Patch(label=kind, **_look(kind)) for kind in kinds]
    place = 0.5, axes.get_position().y1 + 0.2 / picture.get_figheight()
    options: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "columnspacing": 1}
    options["ncols"] = 6 if len(kinds) <= 6 else -(-len(kinds) // 2)
    picture.legend(handles=handles, loc="lower center", bbox_to_anchor=place, **options)


def _visible(splits: Sequence[Mapping[str, float]]) -> list[str]:
    """Leave out of the legend the kinds that are too thin to see."""
    largest = max(sum(split.values()) for split in splits)
    return [k for k in KINDS if max(split.get(k, 0) for split in splits) > largest / 500]


def _source(results: Sequence[Any]) -> str:
    return "predicted" if any(hasattr(r, "peak_reserved") for r in results) else "measured"


def timeline(result: Any, title: str) -> Picture:
    """Draw the live bytes of a `memory.track` or `memory.predict` result, by kind."""
    shown = [i for i, event in enumerate(result.events) if event.phase != "start"]
    if not shown:
        raise ValueError("nothing was allocated or released in this block, so there is no timeline")
    sizes = {kind: np.array(values)[shown] / MiB for kind, values in result.timeline.items()}
    kinds = _visible([{kind: values.max() for kind, values in sizes.items()}])
    top = 0.5 + 0.2 * (len(kinds) > 6)
    picture = Picture(title, top + 2.85)
    axes = picture.area(0.9, top, WIDTH - 1.1, 2.4)
    below, x = np.zeros(len(shown) + 1), np.arange(len(shown) + 1)
    for kind, values in sizes.items():
        above = below + np.append(values, values[-1])
        axes.fill_between(x, below, above, step="post", **_look(kind))
        below = above
    start = 0
    for phase, run in groupby(result.events[i].phase for i in shown):
        length = len(list(run))
        if length > len(shown) / 40:
            axes.axvline(start, color=FAINT, lw=0.6)
            name = phase if length > len(shown) / 11 else {"optimizer": "opt."}.get(phase, "")
            place = {"transform": axes.get_xaxis_transform(), "ha": "center", "size": 8.5}
            write(axes, start + length / 2, 1.04, name, **place)
        start += length
    axes.set(xlim=(0, len(shown)), ylim=(0, None), xticks=[])
    axes.set_xlabel("allocations and releases, in order", size=9.5)
    axes.set_ylabel(f"live tensors (MiB, {_source([result])})", size=9.5)
    _legend(picture, kinds, axes)
    return picture


def breakdown(results: Mapping[str, Any], title: str, *, capacity: float | None = None) -> Picture:
    """Draw the peak of each result as a bar, split by kind. `capacity` marks a card's bytes."""
    splits = [result.by_kind for result in results.values()]
    kinds, totals = _visible(splits), [sum(split.values()) for split in splits]
    xlabel = f"peak allocated (MiB, {_source(list(results.values()))})"
    picture, axes = rows_chart(title, list(results), xlabel, 0.5 + 0.2 * (len(kinds) > 6))
    for row, split in enumerate(splits):
        left = 0.0
        for kind, nbytes in split.items():
            if nbytes:
                axes.add_artist(Rectangle((left, row - 0.34), nbytes / MiB, 0.68, **_look(kind)))
                left += nbytes / MiB
        write(axes, left, row, f"  {describe_bytes(totals[row])}", size=9)
    axes.set_xlim(0, max(1.2 * max(totals), 1.03 * (capacity or 0)) / MiB)
    mark(axes, ("the card's memory", capacity / MiB) if capacity else None)
    _legend(picture, kinds, axes)
    return picture


def meters(
    runs: Mapping[str, Sequence[Sequence[tuple[int, int]]]], title: str, *, capacity: float
) -> Picture:
    """Draw a modelled allocator's readings: for each run and step, (allocated, reserved) pairs."""
    columns = min(2, len(runs))
    rows, width = -(-len(runs) // columns), (WIDTH - 0.75) / columns
    height = 1.5 if rows > 1 else 2.0
    picture = Picture(title, 0.5 + rows * (height + 0.55))
    for index, (name, steps) in enumerate(runs.items()):
        row, column = divmod(index, columns)
        axes = picture.area(
            0.75 + column * width, 0.55 + row * (height + 0.55), width - 0.2, height
        )
        readings = [reading for step in steps for reading in step] or [(0, 0)]
        allocated, reserved = np.array(readings).T / (1024 * MiB)
        x, ends = np.arange(len(readings)), np.cumsum([len(step) for step in steps])
        axes.fill_between(x, reserved, step="post", fc="#dddddd", ec=INK, lw=0.4, label="reserved")
        axes.fill_between(x, allocated, step="post", fc=SERIES[0], lw=0, label="allocated")
        limit = capacity / (1024 * MiB)
        axes.axhline(limit, color=INK, ls="--", lw=1, label="the most that can be reserved")
        axes.set(xlim=(0, len(x)), ylim=(0, 1.05 * limit))
        middles = [end - len(step) / 2 for end, step in zip(ends, steps, strict=True)]
        axes.set_xticks(middles, [f"step {number + 1}" for number in range(len(steps))])
        axes.tick_params(axis="x", length=0)
        axes.vlines(ends[:-1], 0, limit, color=FAINT, lw=0.8)
        write(axes, 0, 1.07, name, style="italic", transform=axes.transAxes)
        if column:
            axes.set_yticks([])
        else:
            axes.locator_params(axis="y", nbins=4, integer=True)
            axes.set_ylabel("GiB (predicted)", size=9.5)
    handles, labels = picture.axes[0].get_legend_handles_labels()
    place = 0.5, picture.axes[0].get_position().y1 + 0.22 / picture.get_figheight()
    options: dict[str, Any] = {"frameon": False, "fontsize": 9, "ncols": 3}
    picture.legend(handles, labels, loc="lower center", bbox_to_anchor=place, **options)
    return picture


def blocks(moments: Mapping[str, Sequence[Sequence[Block]]], title: str) -> Picture:
    """Draw an allocator's `segments` at each named moment. A frame is one segment."""
    picture, axes = rows_chart(title, list(moments), "reserved (MiB, predicted)", 0.35)
    widest = max(sum(b.size for segment in row for b in segment) for row in moments.values()) / MiB
    looks: dict[bool, dict[str, Any]] = {
        True: {"facecolor": SERIES[0], "edgecolor": "white"},
        False: {"facecolor": "#eeeeee", "edgecolor": "white"},
    }
    for row, segments in enumerate(moments.values()):
        left = 0.0
        for segment in segments:
            start = left
            for block in segment:
                size, look = block.size / MiB, looks[block.in_use]
                axes.add_artist(Rectangle((left, row - 0.36), size, 0.72, **look))
                if size > widest / 30:
                    label = f"{size:.3g}" + ("" if block.in_use or size < widest / 12 else " free")
                    ink = ink_on(look["facecolor"])
                    write(axes, left + size / 2, row, label, ha="center", size=8.5, color=ink)
                left += size
            frame = Rectangle((start, row - 0.36), left - start, 0.72, fill=False, ec=INK, zorder=3)
            axes.add_artist(frame)
    axes.set_xlim(0, 1.02 * widest or 1)
    handles = [
        Patch(label="block in use", **looks[True]),
        Patch(label="cached block", **looks[False]),
    ]
    handles.append(Patch(label="segment", fill=False, ec=INK))
    axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    return picture
