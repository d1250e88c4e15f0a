"""Where the bytes are: over time, and at the peak."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter

from helpers.memory.allocator import MiB
from helpers.memory.events import KINDS, describe_bytes
from helpers.views.canvas import FAINT, WIDTH, Picture, write
from helpers.views.charts import mark, rows_chart
from helpers.views.wording import number

_OVERHEAD = "cache and context"  # What nvidia-smi shows beyond the allocated peak.
_LOOKS = {
    "parameters": ("#332288", ""),
    "buffers": ("#000000", ""),
    "optimizer": ("#117733", "\\\\\\"),
    "DDP buckets": ("#AA4499", "xxx"),
    "inputs": ("#999933", "..."),
    "gradients": ("#CC6677", "///"),
    "gathered parameters": ("#44AA99", "+++"),
    "weight casts": ("#DDCC77", "|||"),
    "activations": ("#88CCEE", ""),
    "gathered output": ("#882255", "---"),
    "temporaries": ("#CCCCCC", ""),
    "workspaces": ("#661100", "ooo"),
    _OVERHEAD: ("#777777", "xx"),
}


def _look(kind: str) -> dict[str, Any]:
    colour, hatch = _LOOKS[kind]
    return {"facecolor": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}


def legend_above(picture: Picture, axes: Axes, handles: Sequence[Artist], columns: int) -> None:
    """Put a legend across the figure, leaving one line of text free above `axes`."""
    place = 0.5, axes.get_position().y1 + 0.2 / picture.get_figheight()
    options: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "columnspacing": 1}
    picture.legend(
        handles=handles, loc="lower center", bbox_to_anchor=place, ncols=columns, **options
    )


def _legend_rows(kinds: Sequence[str]) -> int:
    """Count the rows that a legend needs. A patch is as wide as about eight letters."""
    return 1 if sum(len(kind) + 8 for kind in kinds) <= 115 else -(-len(kinds) // 5)


def _legend(picture: Picture, kinds: Sequence[str], axes: Axes) -> None:
    handles = [Patch(label=kind, **_look(kind)) for kind in kinds]
    legend_above(picture, axes, handles, -(-len(kinds) // _legend_rows(kinds)))


def _visible(splits: Sequence[Mapping[str, float]]) -> list[str]:
    """Leave out of the legend the kinds that are too thin to see."""
    largest = max(sum(split.values()) for split in splits)
    kinds = (*KINDS, _OVERHEAD)
    return [k for k in kinds if max(split.get(k, 0) for split in splits) > largest / 500]


def _source(results: Sequence[object]) -> str:
    return "predicted" if any(hasattr(r, "peak_reserved") for r in results) else "measured"


def timeline(result: Any, title: str) -> Picture:
    """Draw the live bytes of a `memory.track` or `memory.predict` result, by kind."""
    shown = [i for i, event in enumerate(result.events) if event.phase != "start"]
    if not shown:
        raise ValueError("nothing was allocated or released in this block, so there is no timeline")
    sizes = {kind: np.array(values)[shown] / MiB for kind, values in result.timeline.items()}
    kinds = _visible([{kind: values.max() for kind, values in sizes.items()}])
    top = 0.3 + 0.2 * _legend_rows(kinds)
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
    largest = ", ".join(f"{kind} {describe_bytes(sizes[kind].max() * MiB)}" for kind in kinds)
    picture.description = f"Live tensors over time, stacked by kind. At their largest: {largest}."
    return picture


def breakdown(results: Mapping[str, Any], title: str, *, capacity: float | None = None) -> Picture:
    """Draw the peak of each result as a bar, split by kind. `capacity` marks a GPU's bytes.

    The bar of a prediction for a named GPU goes on to what nvidia-smi would show, so that it
    crosses the GPU's memory only if it does not fit.
    """
    splits = [_split(result) for result in results.values()]
    kinds, totals = _visible(splits), [sum(split.values()) for split in splits]
    meter = "nvidia-smi" if any(_OVERHEAD in split for split in splits) else "peak allocated"
    source = _source(list(results.values()))
    xlabel = f"{meter} (MiB, {source})"
    picture, axes = rows_chart(title, list(results), xlabel, 0.3 + 0.2 * _legend_rows(kinds))
    picture.description = f"Stacked bars of {xlabel}."
    for row, (name, split) in enumerate(zip(results, splits, strict=True)):
        left = 0.0
        for kind, nbytes in split.items():
            if nbytes:
                axes.add_artist(Rectangle((left, row - 0.34), nbytes / MiB, 0.68, **_look(kind)))
                left += nbytes / MiB
        behind = {"fc": "white", "ec": "none", "pad": 1}  # The capacity's line may cross the text.
        total = describe_bytes(totals[row])
        axes.annotate(
            total, (left, row), (5, 0), textcoords="offset points", va="center", size=9, bbox=behind
        )
        picture.description += f" {name}: {_describe_bar(split, kinds, source)}."
    axes.set_xlim(0, max(1.2 * max(totals), 1.03 * (capacity or 0)) / MiB)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.locator_params(axis="x", nbins=7)
    if capacity:
        mark(axes, ("the GPU's memory", capacity / MiB))
        axes.lines[-1].set_zorder(2)  # In front of a bar that crosses it.
        picture.description += f" The GPU has {describe_bytes(capacity)}."
    _legend(picture, kinds, axes)
    return picture


def _split(result: Any) -> dict[str, int]:
    if getattr(result, "nvidia_smi", None) is None:
        return result.by_kind
    return result.by_kind | {_OVERHEAD: result.nvidia_smi - result.peak_allocated}


def _describe_bar(split: Mapping[str, int], kinds: Sequence[str], source: str) -> str:
    total = f"{describe_bytes(sum(split.values()))}, with "
    if source == "measured":
        # nbval compares alt text, and a rank's peak varies with the moment at which gloo frees a
        # buffer. So only the kinds that are the same all through a step get a number.
        total, kinds = "", ("parameters", "optimizer")
    return total + ", ".join(f"{k} {describe_bytes(split[k])}" for k in kinds if split.get(k))
