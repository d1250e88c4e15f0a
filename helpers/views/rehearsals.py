"""A rehearsal as a figure: the gap from one device, the samples, and what the ranks agreed on."""

import math

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from helpers.findings.codes import headline
from helpers.rehearsal.report import Comparison, Rehearsal
from helpers.views.canvas import FAINT, WIDTH, Picture, rank_colour, tile, write
from helpers.views.wording import listing, plural

_ROW, _LEFT = 0.3, 1.75
_MOST_RANKS, _MOST_SAMPLES, _MOST_STEPS = 8, 16, 8
_GAPS_HEIGHT, _MOST_LAYER_NAMES = 2.05, 5
_RIGHT, _WRONG, _GREY = "#DDDDDD", "#B2182B", "#555555"


def rehearsal(report: Rehearsal) -> Picture:
    """Draw each layer's gap from one device, each rank's samples, and what the ranks agreed on."""
    verdict = headline(report.findings, report.unchecked)
    title = f"{report.target} on {plural(report.devices, 'device')}: {verdict}"
    rows = [row[:_MOST_SAMPLES] for row in report.samples[:_MOST_RANKS] if row]
    samples_height = 0.75 + _ROW * len(rows) if rows else 0
    table_height = 0.45 + _ROW * len(report.comparisons) if report.comparisons else 0
    gaps_height = _GAPS_HEIGHT if report.layer_gaps else 0
    height = max(0.4, gaps_height + samples_height + table_height)
    picture = Picture(title, height, _describe(report))
    sheet = picture.sheet()
    if report.layer_gaps:
        _draw_gaps(picture, sheet, report)
    sheet.set_ylim(height - gaps_height, -gaps_height)  # The rest starts below the gaps.
    if rows:
        _draw_samples(sheet, rows, report)
    if report.comparisons:
        _draw_comparisons(sheet, samples_height, report.comparisons)
    if not rows and not report.comparisons:
        write(sheet, 0.12, 0.15, "No batch was seen, so there is nothing to draw.", color=FAINT)
    return picture


def _draw_gaps(picture: Picture, sheet: Axes, report: Rehearsal) -> None:
    heading = f"The gradient's distance from one device's: {report.gradient_gap:.1%} in all"
    write(sheet, 0.12, 0.15 - _GAPS_HEIGHT, heading, style="italic")
    names, gaps = list(report.layer_gaps), list(report.layer_gaps.values())
    axes = picture.area(0.9, 0.4, WIDTH - 1.2, 1.0)
    colours = [_WRONG if gap > report.rounding else _GREY for gap in gaps]
    axes.vlines(range(len(gaps)), 0, gaps, colours, lw=min(14, 300 / len(gaps)))
    axes.scatter(range(len(gaps)), [0] * len(gaps), 9, colours, clip_on=False)  # For a gap of 0.
    axes.axhline(report.rounding, color=FAINT, lw=1, ls=":")
    top = max(1.15 * max(gaps), 2 * report.rounding)
    axes.set(xlim=(-0.6, len(gaps) - 0.4), ylim=(0, top))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda gap, _: f"{100 * gap:g}%"))
    axes.locator_params("y", nbins=4)
    shown = range(0, len(names), math.ceil(len(names) / _MOST_LAYER_NAMES))
    labels = [name if len(name) <= 18 else f"…{name[-17:]}" for name in names]
    axes.set_xticks(shown, [labels[index] for index in shown], size=8.5, parse_math=False)
    note = (
        "Each bar is a layer, or a weight of the model itself. Under the dotted line is rounding."
    )
    write(sheet, 0.9, -0.2, note, size=8.5, color=_GREY)


def _draw_samples(sheet: Axes, rows: list[list[int]], report: Rehearsal) -> None:
    unit = "device" if report.strategy == "dp" else "rank"
    which = f"of the first {len(rows)} {unit}s" if len(report.samples) > len(rows) else ""
    write(sheet, 0.12, 0.15, f"The first samples {which or f'of each {unit}'}", style="italic")
    batch, longest = report.per_device_batch or 1, max(map(len, rows))
    places = [column + 0.5 * (column // batch) for column in range(longest)]
    size, seen = min(0.42, (WIDTH - 1.0) / (places[-1] + 1)), set()
    for rank, row in enumerate(rows):
        y = 0.48 + _ROW * rank
        write(sheet, 0.12, y, f"{unit} {rank}")
        for place, sample in zip(places, row, strict=False):
            tile(
                sheet,
                0.9 + size * place,
                y,
                (size, 0.24),
                sample,
                rank_colour(rank),
                sample in seen,
            )
        seen.update(row)
    notes = []
    if longest > batch:
        notes.append("A space ends a batch.")
    if len(seen) < sum(len(set(row)) for row in rows):
        notes.append(f"A hollow box is a sample that another {unit} has too.")
    write(sheet, 0.9, 0.46 + _ROW * len(rows), " ".join(notes), size=8.5, color=_GREY)


def _draw_comparisons(sheet: Axes, top: float, comparisons: list[Comparison]) -> None:
    write(sheet, 0.12, top + 0.1, "Between the ranks", style="italic")
    steps = min(_MOST_STEPS, max(len(row.agreed) for row in comparisons))
    width = min(0.8, 4.7 / steps)
    for step in range(steps):
        x = _LEFT + width * (step + 0.45)
        write(sheet, x, top + 0.12, f"step {step + 1}", ha="center", size=8.5, color=_GREY)
    for index, row in enumerate(comparisons):
        y = top + 0.42 + _ROW * index
        write(sheet, 0.12, y, row.what)
        # `tile` leaves a tenth of its width as a gap, so one box for the whole run is widened.
        box = width if len(row.agreed) > 1 else width * (steps - 0.1) / 0.9
        for step, agreed in enumerate(row.agreed[:steps]):
            colour = _RIGHT if agreed == row.should_agree else _WRONG
            tile(
                sheet, _LEFT + width * step, y, (box, 0.24), "same" if agreed else "differ", colour
            )
        wrong = any(agreed != row.should_agree for agreed in row.agreed)
        rule = "must be the same" if row.should_agree else "should differ"
        style = {"color": _WRONG, "weight": "bold"} if wrong else {"color": _GREY}
        write(sheet, _LEFT + width * steps + 0.05, y, rule, size=9, **style)


def _describe(report: Rehearsal) -> str:
    """Write the figure's alt text."""
    # The samples' numbers are left out: with no seed, they differ from run to run.
    same = [row.what for row in report.comparisons if all(row.agreed)]
    differ = [row.what for row in report.comparisons if not all(row.agreed)]
    description = "A row of numbered boxes shows the first samples of each device."
    if gaps := report.layer_gaps.values():
        wrong = sum(gap > report.rounding for gap in gaps)
        layers = f"{wrong} of {plural(len(gaps), 'layer')}"
        description = f"The gradient of {layers} differs from one device's. {description}"
    if report.comparisons:
        description += f" The same on all ranks: {listing(same)}. Different: {listing(differ)}."
    return description if report.samples else "No batch was seen."
