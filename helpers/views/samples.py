"""Which sample goes where. A sample is a numbered box in its device's colour."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from helpers.views.canvas import FAINT, WIDTH, Picture, arrow, plain, rank_colour, tile, write
from helpers.views.wording import listing

_ROW = 0.3


def _describe_rows(rows: Sequence[Sequence[object]], unit: str) -> str:
    return "; ".join(f"{unit} {rank} has {listing(row)}" for rank, row in enumerate(rows))


def shares(
    panels: Mapping[str, Sequence[object]],
    title: str,
    *,
    unit: str = "rank",
    step: int | None = None,
    item: str = "sample",
) -> Picture:
    """Draw the samples that each rank got. A repeated sample is hollow.

    `panels` maps a heading to one list of sample numbers for each rank. `step` is the per-device
    batch, if gaps should show where the steps end. `item` is what a box stands for.
    """
    tables = {heading: plain(rows) for heading, rows in panels.items()}
    height = 0.45 + _ROW * max(map(len, tables.values()))
    stacked = max(len(row) for rows in tables.values() for row in rows) > 12
    columns, body = (1, height * len(tables)) if stacked else (len(tables), height)
    repeats = any(sum(map(len, rows)) > len(set().union(*rows)) for rows in tables.values())
    picture = Picture(title, body + (0.27 if repeats else 0))
    boxes = "numbered samples" if item == "sample" else f"{item}s"
    picture.description = f"One row of {boxes} for each {unit}. " + " ".join(
        f"{heading}: {_describe_rows(rows, unit)}." for heading, rows in tables.items()
    )
    sheet, width = picture.sheet(), (WIDTH - 0.1) / columns
    longest = max(1, *(len(row) for rows in tables.values() for row in rows))
    places = [column + (0.5 * (column // step) if step else 0) for column in range(longest)]
    size = min(0.36, (width - 0.9) / (places[-1] + 1))
    for index, (heading, rows) in enumerate(tables.items()):
        left, top = 0.12 + index % columns * width, index // columns * height
        write(sheet, left, top + 0.15, heading, style="italic")
        heights = [top + 0.5 + rank * _ROW for rank in range(len(rows))]
        for rank, (row, y) in enumerate(zip(rows, heights, strict=True)):
            write(sheet, left, y, f"{unit} {rank}")
            if not row:
                write(sheet, left + 0.75, y, "idle", color=FAINT)
        seen = set()
        for column, place in enumerate(places):
            for rank, row in enumerate(rows):
                if column < len(row):
                    x, sample, colour = left + 0.75 + size * place, row[column], rank_colour(rank)
                    tile(sheet, x, heights[rank], (size, 0.24), sample, colour, sample in seen)
                    seen.add(sample)
    if repeats:
        verb = "read" if item == "sample" else "seen"
        note = f"A hollow box is a {item} that has already been {verb}."
        write(sheet, 0.12, body + 0.07, note, size=8.5, color="#555555")
    return picture


def scatter_gather(chunks: Sequence[object], devices: int, title: str) -> Picture:
    """Draw a batch being split into `chunks`, run on `devices` devices, and joined again."""
    chunks = plain(chunks)
    picture, left, room = Picture(title, 2.75), 1.25, WIDTH - 1.35
    picture.description = (
        "Arrows lead from the batch to the devices, and from the devices to the output. "
        f"The chunks: {_describe_rows(chunks + [[]] * (devices - len(chunks)), 'device')}."
    )
    sheet, slot = picture.sheet(), room / devices
    total = sum(map(len, chunks))
    size = min(0.34, room / max(1, total))
    inner = min(0.34, 0.86 * slot / max(1, *map(len, chunks)))
    stages = ("the batch", "scatter", "replicate, apply", "gather", "the output")
    for y, stage in zip((0.3, 0.78, 1.38, 1.98, 2.45), stages, strict=True):
        write(sheet, 0.1, y, stage, style="normal" if stage.startswith("the") else "italic")
    x = left + (room - total * size) / 2
    for device in range(devices):
        chunk = chunks[device] if device < len(chunks) else []
        middle, colour = left + (device + 0.5) * slot, rank_colour(device)
        frame = colour if chunk else "#cccccc"
        tile(sheet, middle - 0.468 * slot, 1.38, (1.04 * slot, 0.66), "", frame, hollow=True)
        name = f"device {device}" if slot > 0.7 else str(device)
        write(sheet, middle, 1.2, name, ha="center", size=min(8.5, 45 * slot))
        if not chunk:
            write(sheet, middle, 1.5, "idle", ha="center", color=FAINT, size=min(9.5, 30 * slot))
            continue
        source = x + size * (len(chunk) - 0.1) / 2
        arrow(sheet, (source, 0.44), (middle, 1.03), colour)
        arrow(sheet, (middle, 1.73), (source, 2.31), colour)
        for position, sample in enumerate(chunk):
            inside = middle + inner * (position + 0.05 - len(chunk) / 2)
            tile(sheet, inside, 1.5, (inner, 0.24), sample, colour)
            for y in (0.3, 2.45):
                tile(sheet, x, y, (size, 0.24), sample, colour)
            x += size
    return picture


def images(pixels: Sequence[Sequence[ArrayLike]], labels: Sequence[str], title: str) -> Picture:
    """Draw a row of 1×H×W images with their labels."""
    size = min(1.0, (WIDTH - 0.2) / len(labels))
    picture = Picture(title, size + 0.3, f"Small grey images, labelled {listing(labels, 12)}.")
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        axes = picture.area(0.12 + index * size, 0.03, 0.92 * size, 0.92 * size)
        axes.imshow(image[0], cmap="gray_r")
        axes.set_axis_off()
        write(axes, 0.5, -0.18, label, ha="center", size=8.5, transform=axes.transAxes)
    return picture
