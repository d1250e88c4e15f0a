"""An audit's report as a figure."""

import textwrap

from helpers.auditing.report import Report
from helpers.memory.events import describe_bytes
from helpers.views.canvas import INK, SERIES, Picture, write
from helpers.views.charts import mark

_SEVERITIES = {"error": "#B2182B", "warning": "#8C5A00", "note": "#555555"}


def report(audit: Report) -> Picture:
    """Draw the three batch sizes, the predicted memory, and one line for each finding."""
    gap = "" if audit.gradient_gap is None else f", and a gradient gap of {audit.gradient_gap:.0%}"
    serious = sum(found.severity != "note" for found in audit.findings)
    count = f"{serious} finding{'s' * (serious != 1)} to mend"
    title = f"{audit.strategy.upper()} on {audit.devices} devices: {count}{gap}"
    lines = [
        (found.severity, found.code + (f" in layer {found.layer}" if found.layer else ""))
        for found in audit.findings
    ] + [("unchecked", what.partition(":")[0]) for what in audit.unchecked]
    picture = Picture(title, 1.95 + 0.22 * len(lines))
    sheet = picture.sheet()
    for row, (severity, text) in enumerate(lines):
        y, colour = 1.95 + 0.22 * row, _SEVERITIES.get(severity, INK)
        write(sheet, 0.12, y, severity, color=colour, weight="bold")
        write(sheet, 1.15, y, textwrap.shorten(text, 90))

    sizes = {"per-device": audit.per_device_batch, "global": audit.global_batch}
    if audit.normalization_batch:
        sizes["normalization"] = audit.normalization_batch
    axes = picture.area(1.15, 0.25, 2.6, 1.0)
    axes.bar_label(axes.barh(list(sizes), list(sizes.values()), color=SERIES[0]), padding=3, size=9)
    axes.set_xlabel("batch (samples)", size=9.5)
    if audit.memory:
        peaks = [prediction.peak_allocated for prediction in audit.memory.values()]
        axes = picture.area(4.8, 0.25, 2.9, 1.0)
        drawn = axes.barh(list(audit.memory), [peak / 2**20 for peak in peaks], color=SERIES[2])
        axes.bar_label(drawn, list(map(describe_bytes, peaks)), padding=3, size=9)
        axes.set_xlabel("peak on one device (MiB, predicted)", size=9.5)
        card = audit.gpu_memory or 0
        near = 0 < card < 10 * max(peaks)  # Beside a much larger card, the bars would vanish.
        axes.set_xlim(0, max(1.4 * max(peaks), 1.05 * card * near) / 2**20)
        axes.locator_params(axis="x", nbins=4)
        mark(axes, ("the card", card / 2**20) if near else None)
    for axes in picture.axes[1:]:
        axes.invert_yaxis()
        axes.margins(x=0.2)
    return picture
