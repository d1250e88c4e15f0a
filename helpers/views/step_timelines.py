"""The timeline of a training step: what each rank's GPU, link and loader did, and when."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from helpers.timing.report import Report
from helpers.timing.times import Span, Step
from helpers.views.canvas import FAINT, INK, SERIES, WIDTH, Picture, write
from helpers.views.wording import listing

MOST_RANKS = 8
_ROW, _HEADING = 0.2, 0.36  # Inches.
_LEFT, _RIGHT = 1.15, 0.75
_COLOURS = {
    "forward": SERIES[5],
    "backward": SERIES[0],
    "compute": SERIES[0],  # A trace's kernels do not say which pass they belong to.
    "communication": SERIES[1],
    "loader": SERIES[3],
}
_ROWS = {"loader": "loader", "GPU": "compute", "link": "communication"}  # Label -> field of a Step.
_BOTTLENECKS = {
    "compute": "The GPU computes for most of the step",
    "communication": "Communication with no compute beside it is the step's largest loss",
    "loader": "Waiting for the loader is the step's largest loss",
    "cpu": "Waiting for the CPU is the step's largest loss",
    "slow rank": "Waiting for one slow rank is the step's largest loss",
    "uneven ranks": "Waiting for each other is the ranks' largest loss",
}


def steps(
    reports: Report | Mapping[str, Report],
    title: str | None = None,
    *,
    ranks: Sequence[int] | None = None,
    count: int = 1,
) -> Picture:
    """Draw a step of typical length, from one report or from several named ones.

    `ranks` chooses the ranks to draw; the default is the first eight. With `count`, that many
    steps are drawn, from the first on.
    """
    panels = {"": reports} if isinstance(reports, Report) else dict(reports)
    if title is None:
        title = _BOTTLENECKS[panels[""].bottleneck] if "" in panels else "Where the time goes"
    chosen = {name: _choose(report, ranks, count) for name, report in panels.items()}
    rows = {name: _rows_in_use(drawn) for name, drawn in chosen.items()}
    heights = {name: (len(rows[name]) + 0.4) * len(chosen[name]) * _ROW for name in panels}
    gap = _HEADING if any(panels) else 0.05
    picture = Picture(title, 0.25 + sum(heights.values()) + gap * len(panels) + 0.6)
    longest = max(sum(s.seconds for s in r) for drawn in chosen.values() for r in drawn.values())

    top, kinds = 0.25, set()
    for name, drawn in chosen.items():
        axes = picture.area(_LEFT, top + gap, WIDTH - _LEFT - _RIGHT, heights[name])
        axes.set_xlim(0, 1010 * longest)
        axes.set_title(name, loc="left", size=9.5, weight="bold", pad=3, c=INK, parse_math=False)
        kinds |= _draw_panel(axes, drawn, rows[name])
        axes.tick_params(labelbottom=name == list(panels)[-1])
        top += gap + heights[name]
    profiled = all(report.profiled for report in panels.values())
    source = "measured by torch.profiler" if profiled else "simulated"
    axes.set_xlabel(f"milliseconds ({source})", size=9.5)
    key = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items() if kind in kinds]
    corner = 1 - 0.1 / WIDTH, (top + 0.62) / picture.get_figheight()
    picture.legend(
        handles=key, loc="upper right", bbox_to_anchor=corner, ncols=4, frameon=False, fontsize=9
    )
    picture.description = "Timeline. " + " ".join(
        f"{name + ': r' if name else 'R'}ows for the {listing(rows[name])} of rank "
        f"{listing(list(drawn))}."
        for name, drawn in chosen.items()
    )
    if not profiled:  # Measured times differ from run to run, and nbval compares alt text.
        times = [_milliseconds(1000 * report.step) for report in panels.values()]
        picture.description += f" A step takes {listing(times)}."
    return picture


def _milliseconds(value: float) -> str:
    return f"{value:.1f} ms" if value < 100 else f"{value:.0f} ms"


def _choose(report: Report, ranks: Sequence[int] | None, count: int) -> dict[int, list[Step]]:
    """Take the same steps from each rank."""
    drawn = [rank for rank in report.ranks if ranks is None or rank.rank in ranks]
    if not drawn:
        raise ValueError(f"The report has ranks {listing([rank.rank for rank in report.ranks])}.")
    drawn.sort(key=lambda rank: rank.rank != report.slow_rank)  # It must not be left out.
    drawn = sorted(drawn[:MOST_RANKS], key=lambda rank: rank.rank)
    timeline = drawn[0].timeline[: min(rank.steps for rank in drawn)]
    by_length = sorted(range(len(timeline)), key=lambda index: timeline[index].seconds)
    first = by_length[(len(by_length) - 1) // 2] if count == 1 else 0
    return {rank.rank: rank.timeline[first : first + count] for rank in drawn}


def _rows_in_use(drawn: dict[int, list[Step]]) -> list[str]:
    every = [step for timeline in drawn.values() for step in timeline]
    return [row for row, field in _ROWS.items() if any(getattr(step, field) for step in every)]


def _draw_panel(axes: Axes, drawn: dict[int, list[Step]], rows: list[str]) -> set[str]:
    """Return the kinds of span that were drawn."""
    ticks, kinds, pitch = {}, set(), len(rows) + 0.4
    for index, (rank, timeline) in enumerate(drawn.items()):
        top, start = index * pitch + 0.2, 0.0
        for step in timeline:
            for y, row in enumerate(rows):
                ticks[top + y + 0.5] = row
                kinds |= _draw_row(axes, getattr(step, _ROWS[row]), _ROWS[row], start, top + y)
            start += 1000 * step.seconds
            axes.vlines(start, top, top + len(rows), color=INK, lw=1)
        middle = top + len(rows) / 2
        write(axes, start, middle, f" {_milliseconds(start)}", size=9)
        write(axes, -0.175, middle, f"rank {rank}", size=9, transform=axes.get_yaxis_transform())
        if index:
            axes.axhline(top - 0.2, color=FAINT, lw=0.4)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(len(drawn) * pitch, 0)
    axes.tick_params(axis="y", length=0, labelsize=8.5)
    return kinds


def _draw_row(axes: Axes, spans: list[Span], field: str, offset: float, y: float) -> set[str]:
    kinds = [name if name in _COLOURS else field for _, _, name in spans]
    axes.broken_barh(
        [(offset + 1000 * start, 1000 * (end - start)) for start, end, _ in spans],
        (y + 0.1, 0.8),
        facecolors=[_COLOURS[kind] for kind in kinds],
        # White edges set layers and buckets apart, but would hide a trace's thousands of kernels.
        edgecolor="white",
        linewidth=0.6 if any(name for _, _, name in spans) else 0,
        snap=False,
    )
    return set(kinds)
