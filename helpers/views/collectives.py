"""What a collective does to each rank's tensor."""

from collections.abc import Mapping, Sequence

from helpers.views.canvas import WIDTH, Picture, arrow, plain, rank_colour, tile, write
from helpers.views.wording import listing


def exchange(
    before: Sequence[object], after: Mapping[str, Sequence[object]], title: str, *, source: int = 0
) -> Picture:
    """Draw each rank's value before and after each named collective.

    Arrows run from every rank, except in a broadcast, where they run from `source`.
    """
    before, ranks = plain(before), range(len(before))
    picture = Picture(title, 0.72 + 0.45 * len(before))
    results = "; ".join(f"after {name}, {listing(plain(rows))}" for name, rows in after.items())
    picture.description = f"The ranks hold these values: at first, {listing(before)}; {results}."
    sheet, width = picture.sheet(), (WIDTH - 0.8) / len(after)
    heights = [0.82 + 0.45 * rank for rank in ranks]
    for rank in ranks:
        write(sheet, 0.12, heights[rank], f"rank {rank}")
    for index, (name, values) in enumerate(after.items()):
        rows = [value if isinstance(value, list) else [value] for value in plain(values)]
        left, size = 0.8 + index * width, min(0.5, (width - 1.25) / max(map(len, rows)))
        write(sheet, left, 0.15, name, family="monospace", weight="bold")
        write(sheet, left, 0.47, "before", size=8.5)
        write(sheet, left + 1.1, 0.47, "after", size=8.5)
        for rank, y in zip(ranks, heights, strict=True):
            tile(sheet, left, y, (0.5, 0.3), before[rank], rank_colour(rank))
            for sender in [source] if "broadcast" in name else ranks:
                arrow(sheet, (left + 0.47, heights[sender]), (left + 1.08, y), rank_colour(sender))
            for column, value in enumerate(rows[rank]):
                tile(sheet, left + 1.1 + column * size, y, (size, 0.3), value, rank_colour(rank))
    return picture
