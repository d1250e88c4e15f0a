"""Bars, lines, and one dot for each seed."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from helpers.views.canvas import (
    FAINT,
    INK,
    MARKERS,
    SERIES,
    WIDTH,
    Picture,
    label_margin,
    plain,
    rank_colour,
    write,
)
from helpers.views.wording import listing, number

Label = TypeVar("Label")
Reference = tuple[str, float]


def rows_chart(
    title: str, labels: Sequence[object], xlabel: str, top: float = 0.3
) -> tuple[Picture, Axes]:
    """Start a chart with one labelled row for each entry, the first on top."""
    height, left = 0.33 * len(labels) + 0.1, label_margin(labels)
    picture = Picture(title, top + height + 0.55)
    axes = picture.area(left, top, WIDTH - left - 0.3, height)
    axes.set_yticks(range(len(labels)), [str(label) for label in labels], parse_math=False)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel(xlabel, size=9.5)
    return picture, axes


def mark(axes: Axes, reference: Reference | None) -> None:
    """Draw a labelled vertical line."""
    if reference:
        label, value = reference
        axes.axvline(value, color=INK, ls="--", lw=1, zorder=0.8)
        low, high = axes.get_xlim()
        side = "right" if value > (low + high) / 2 else "left"
        write(
            axes,
            value,
            1,
            label,
            va="bottom",
            ha=side,
            size=9,
            transform=axes.get_xaxis_transform(),
        )


def _describe(reference: Reference | None) -> str:
    return f" A dashed line at {number(reference[1])} marks: {reference[0]}." if reference else ""


def _without_noise(values: Sequence[float]) -> list[float]:
    """Turn rounding error, which differs between machines, into the zero that the figure shows."""
    return [0 if abs(value) < 1e-12 else value for value in plain(values)]


def bars(
    values: Mapping[Label, float],
    title: str,
    xlabel: str,
    *,
    reference: Reference | None = None,
    ranks: Sequence[int] | None = None,
) -> Picture:
    """Draw one labelled bar for each entry. `ranks` gives each bar the colour of a rank."""
    numbers = [float(value) for value in values.values()]
    picture, axes = rows_chart(title, list(values), xlabel, 0.3 if reference else 0.05)
    colours = SERIES[0] if ranks is None else [rank_colour(rank) for rank in ranks]
    drawn = axes.barh(range(len(numbers)), numbers, 0.68, color=colours)
    behind = {"fc": "white", "ec": "none", "pad": 1}
    axes.bar_label(drawn, [number(value) for value in numbers], padding=4, size=9, bbox=behind)
    axes.margins(x=0.13)
    if not any(numbers) and not reference:
        axes.set_xlim(0, 1)  # matplotlib would centre the axis on zero.
    mark(axes, reference)
    rows = "; ".join(f"{name}: {number(float(value))}" for name, value in values.items())
    picture.description = f"Bar chart of {xlabel}. {rows}.{_describe(reference)}"
    return picture


def seeds(
    runs: Mapping[Label, Sequence[float]], title: str, xlabel: str = "test accuracy"
) -> Picture:
    """Draw each setting's accuracies, one dot for each seed, with their mean."""
    picture, axes = rows_chart(title, list(runs), f"{xlabel} (one dot for each seed)", 0.05)
    for row, values in enumerate(map(plain, runs.values())):
        spread = [row + 0.16 * (seed - (len(values) - 1) / 2) for seed in range(len(values))]
        axes.plot(values, spread, "o", color=SERIES[0], mec="white", mew=0.5, ms=6.5)
        axes.annotate(
            f"mean {mean(values):.1%}",
            (max(values), row),
            (9, 0),
            textcoords="offset points",
            va="center",
            size=9,
        )
    low, high = axes.get_xlim()
    axes.set_xlim(low, high + 0.17 * (high - low))
    axes.set_xticks(
        [tick for tick in axes.get_xticks() if low <= tick <= min(1, axes.get_xlim()[1])]
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    axes.grid(axis="y", color="#e6e6e6")
    # Accuracies differ between machines, and nbval compares alt text. So it names only the rows.
    rows = "; ".join(map(str, runs))
    picture.description = f"Dot plot of {xlabel}, with one dot for each seed. Its rows are: {rows}."
    return picture


def lines(
    x: Sequence[float],
    series: Mapping[str, Sequence[float]],
    title: str,
    xlabel: str,
    ylabel: str,
    *,
    log: str = "",
    reference: Reference | None = None,
    limits: Sequence[Reference] = (),
) -> Picture:
    """Draw each series against `x`. `log` is "x", "y" or "xy"; `reference` marks a value of x.

    `limits` has a value of x for each of the first series, which is marked in that series' colour.
    """
    x, legend = plain(x), 0.45 + label_margin(list(series))
    picture = Picture(title, 3.15 + 0.1 * len(limits))
    axes = picture.area(0.95, 0.2 + 0.1 * len(limits), WIDTH - 1.1 - legend, 2.4)
    for index, (name, y) in enumerate(series.items()):
        style: dict[str, Any] = {"color": SERIES[index % 6], "marker": MARKERS[index % 6], "ms": 5}
        style["ms"] += 3 * (index == 0)  # Larger, so that an equal line does not hide it.
        axes.plot(x, plain(y), label=name, markevery=max(1, len(x) // 10), **style)
    if "x" in log:
        axes.set_xscale("log", base=2)
    if "y" in log:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        if high < 10 * low:  # There may be no power of ten to label.
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        elif high < 200 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    elif min(min(plain(y)) for y in series.values()) >= 0:
        # Start a little below zero, so that the axis does not hide a line at zero.
        highest = max(max(plain(y)) for y in series.values())
        top = max(axes.get_ylim()[1], 1.05 * highest)  # The longer axis needs a larger margin.
        axes.set_ylim(-0.05 * top, top)
    if len(x) <= 10:
        axes.set_xticks(x)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axis.set_minor_locator(NullLocator())
    axes.set_xlabel(xlabel, size=9.5)
    axes.set_ylabel(ylabel, size=9.5)
    axes.grid(color=FAINT, alpha=0.2)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    mark(axes, reference)
    for row, (label, value) in enumerate(limits):
        # A label runs to the right, so the leftmost is the highest, where no line crosses it.
        top = 1.1 - 0.08 * sorted(limits, key=lambda limit: limit[1]).index((label, value))
        value = min(max(value, min(x)), max(x))  # A limit beyond the data is drawn at its end.
        axes.axvline(value, 0, top, color=SERIES[row], ls="--", lw=1, zorder=0.8, clip_on=False)
        style = {"size": 8.5, "color": SERIES[row], "transform": axes.get_xaxis_transform()}
        write(axes, value, top, f" {label}", va="bottom", **style)
    rows = "; ".join(f"{name}: {listing(_without_noise(y))}" for name, y in series.items())
    picture.description = (
        f"Line chart of {ylabel} against {xlabel} ({listing(x)}). {rows}.{_describe(reference)}"
    )
    return picture
