"""Who holds what: one row for each rank, with its samples, weights and gradients as blocks.

A block has the colour of the rank that computed its value. It keeps that colour when it is copied
to another rank, and a sum has a stripe for each rank that went into it. The colours, the arrows
and the words under each column all follow from what the ranks recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch, Rectangle
from matplotlib.patheffects import withStroke

from helpers.views.canvas import FAINT, INK, WIDTH, Picture, arrow, ink_on, rank_colour, write
from helpers.workers.holdings import Blocks, Moment

# A column and a block -> for each rank, the ranks that computed its value there.
Origins = dict[tuple[str, int], list[frozenset[int]]]

_SUMS = "all_reduce", "reduce_scatter"
# In inches.
_TOP, _PITCH, _BAND, _BLOCK = 0.95, 0.66, 0.5, 0.34
_LEFT, _GAP, _GAP_FOR_ARROWS, _WIDEST_BLOCK = 0.95, 0.22, 0.72, 0.9


@dataclass(frozen=True)
class _Column:
    left: float
    block_width: float
    blocks: int

    def x(self, block: float) -> float:
        return self.left + block * self.block_width


def who_holds_what(
    ranks: Sequence[Sequence[Moment]], moment: int, *, numbers: bool = True, layers: str = ""
) -> Picture:
    """Draw one moment of a step, counted from 1. `ranks` has each rank's recorded moments.

    `layers` has a letter for each layer, if the blocks belong to several layers of equal size.
    """
    if not 1 <= moment <= len(ranks[0]):
        raise ValueError(f"moment must be from 1 to {len(ranks[0])}, not {moment}")
    if len({tuple(noted.stage for noted in moments) for moments in ranks}) > 1:
        raise ValueError("every rank must note the same stages")
    now = [moments[moment - 1] for moments in ranks]
    # Only a collective makes blocks new in the first moment.
    first = [Moment("", "", {})] * len(ranks) if now[0].collective else now
    before = [moments[moment - 2] for moments in ranks] if moment > 1 else first
    origins, columns = _origins(ranks, moment), _lay_out(ranks)
    bottom = _TOP + _PITCH * len(ranks)
    picture = Picture(now[0].caption, bottom + 0.64, _describe(now, numbers))
    sheet = picture.sheet()

    _draw_stages(sheet, [noted.stage for noted in ranks[0]], moment - 1)
    for rank in range(len(ranks)):
        colour, top = rank_colour(rank), _middle(rank) - _BAND / 2
        _box(sheet, 0.12, top, WIDTH - 0.24, _BAND, fc=to_rgba(colour, 0.1), ec="none")
        write(sheet, 0.22, _middle(rank), f"rank {rank}", weight="bold")
        sheet.add_artist(Rectangle((0.12, top), 0.05, _BAND, fc=colour, ec="none"))
    for name, column in columns.items():
        rows = [noted.columns.get(name, []) for noted in now]
        centre = column.x(column.blocks / 2)
        write(sheet, centre, _TOP - 0.3, name, ha="center", weight="bold")
        for index, letter in enumerate(layers if name != "samples" else ""):
            left, right = (column.x(i * column.blocks / len(layers)) for i in (index, index + 1))
            sheet.plot([left + 0.04, right - 0.04], [_TOP + 0.02] * 2, color=FAINT, lw=1)
            write(sheet, (left + right) / 2, _TOP - 0.07, f"layer {letter}", ha="center", size=8)
        write(sheet, centre, bottom + 0.17, _summary(rows), ha="center", size=8.5, style="italic")
        for rank, row in enumerate(rows):
            for block, value in enumerate(row):
                is_new = value != _value(before[rank], name, block)
                label = _label(value) if numbers else ""
                origin = origins[name, block][rank]
                _draw_block(sheet, column, block, _middle(rank), label, origin, is_new)
    if now[0].collective == "recv":
        _draw_sends(sheet, columns[now[0].into], now, before)
    elif now[0].collective:
        _draw_collective(sheet, columns[now[0].into], now)
    key = "Colour: the rank that computed a block.   Stripes: a sum over ranks.   "
    key += "Thick edge: new in this moment.   Dotted: not held."
    write(sheet, 0.12, bottom + 0.48, key, size=8, color="#555555")
    return picture


def _middle(rank: int) -> float:
    return _TOP + _PITCH * (rank + 0.5)


def _value(noted: Moment, column: str, block: int) -> float | None:
    blocks = noted.columns.get(column, [])
    return blocks[block] if block < len(blocks) else None


def _label(value: float | None) -> str:
    return "" if value is None else f"{round(value, 2) + 0:g}"  # Adding 0 turns -0.0 into 0.0.


def _origins(ranks: Sequence[Sequence[Moment]], moment: int) -> Origins:
    """Follow each block from the first moment to this one."""
    origins: Origins = {}
    before: Sequence[Moment] = [Moment("", "", {})] * len(ranks)
    for now in list(zip(*ranks, strict=True))[:moment]:
        origins = {
            (name, block): _origins_of_block(name, block, now, before, origins)
            for name, blocks in now[0].columns.items()
            for block in range(len(blocks))
        }
        before = now
    return origins


def _origins_of_block(
    column: str, block: int, now: Sequence[Moment], before: Sequence[Moment], origins: Origins
) -> list[frozenset[int]]:
    """For each rank, return the ranks that computed its value of one block."""
    old, new = ([_value(noted, column, block) for noted in row] for row in (before, now))
    earlier = origins.get((column, block), [frozenset()] * len(now))
    # Look at all ranks: the mean can happen to equal one rank's own value.
    is_summed = now[0].collective in _SUMS and now[0].into == column and new != old
    found: list[frozenset[int]] = []
    for rank, value in enumerate(new):
        sources = now[rank].sources if now[rank].into == column else ()
        copied_from = [r for r in (rank, *sources) if old[r] == value]
        if value is None:
            found.append(frozenset())
        elif copied_from and not is_summed:
            found.append(earlier[copied_from[0]])
        elif sources:
            found.append(frozenset().union(*(earlier[r] or {r} for r in (rank, *sources))))
        else:
            found.append(frozenset([rank]))
    return found


def _lay_out(ranks: Sequence[Sequence[Moment]]) -> dict[str, _Column]:
    """Place the columns from all moments, so that nothing moves when the slider does."""
    every = [noted for moments in ranks for noted in moments]
    lengths: dict[str, int] = {}
    for noted in every:
        for name, blocks in noted.columns.items():
            lengths[name] = max(lengths.get(name, 1), len(blocks))
    with_arrows = {noted.into for noted in every if noted.collective != "recv"}
    gaps = {name: _GAP_FOR_ARROWS if name in with_arrows else _GAP for name in lengths}
    room = WIDTH - _LEFT - 0.1 - sum(gaps.values())
    width = min(_WIDEST_BLOCK, room / sum(lengths.values()))
    spare = (room - width * sum(lengths.values())) / len(lengths)
    columns, left = {}, _LEFT + spare / 2
    for name, length in lengths.items():
        columns[name] = _Column(left, width, length)
        left += width * length + gaps[name] + spare
    return columns


def _summary(rows: list[Blocks]) -> str:
    """Say how the ranks' copies of one column relate."""
    held = {sum(value is not None for value in row) for row in rows}
    if held == {0}:
        return "none yet"
    if len(held) == 1 and any(None in row for row in rows):
        return f"{held.pop()} of {len(rows[0])} on each rank"
    return "all equal" if all(row == rows[0] for row in rows) else "different"


def _box(sheet: Axes, x: float, y: float, width: float, height: float, **style: object) -> None:
    shape = "round,pad=0,rounding_size=0.04"
    sheet.add_artist(FancyBboxPatch((x, y), width, height, boxstyle=shape, **style))  # type: ignore[arg-type]


def _draw_stages(sheet: Axes, stages: list[str], current: int) -> None:
    width = (WIDTH - 0.2) / len(stages)
    for index, stage in enumerate(stages):
        face = INK if index == current else "#dddddd" if index < current else "#f4f4f4"
        _box(sheet, 0.12 + index * width, 0.06, width - 0.04, 0.28, fc=face, ec="none")
        text = f"{index + 1}  {stage}"
        size = min(9, 120 * width / max(len(name) + 3 for name in stages))
        write(
            sheet,
            0.1 + (index + 0.5) * width,
            0.205,
            text,
            ha="center",
            size=size,
            color=ink_on(face),
        )


def _draw_block(
    sheet: Axes,
    column: _Column,
    block: int,
    y: float,
    label: str,
    origin: frozenset[int],
    is_new: bool,
) -> None:
    margin = min(0.03, 0.1 * column.block_width)
    x, top, width = column.x(block) + margin, y - _BLOCK / 2, column.block_width - 2 * margin
    if not origin:
        sheet.add_artist(Rectangle((x, top), width, _BLOCK, fc="none", ec=FAINT, ls=":", lw=0.8))
        return
    stripe = _BLOCK / len(origin)
    for index, rank in enumerate(sorted(origin)):
        sheet.add_artist(
            Rectangle((x, top + index * stripe), width, stripe, fc=rank_colour(rank), lw=0)
        )
    if is_new:
        sheet.add_artist(Rectangle((x, top), width, _BLOCK, fc="none", ec="black", lw=1.6))
    if label:
        size = min(10, 105 * width / max(2, len(label)))
        style: dict[str, object] = {"color": ink_on(rank_colour(min(origin)))}
        if len(origin) > 1:  # A white outline keeps the number readable on any stripes.
            outline = withStroke(linewidth=3, foreground="white")
            style = {"color": "black", "weight": "bold", "path_effects": [outline]}
        write(sheet, x + width / 2, y + 0.005, label, ha="center", size=size, **style)


def _draw_collective(sheet: Axes, column: _Column, now: list[Moment]) -> None:
    """Draw a bar across all ranks, with an arrow from each sender and one to each receiver."""
    edge, top = column.x(column.blocks) + 0.01, _middle(0) - _BAND / 2
    bar, height = edge + 0.34, _PITCH * (len(now) - 1) + _BAND
    _box(sheet, bar, top, 0.26, height, fc=INK, ec="none")
    style = {"ha": "center", "rotation": 90, "color": "white", "family": "monospace"}
    write(sheet, bar + 0.135, top + height / 2, now[0].collective, weight="bold", **style)
    for rank, noted in enumerate(now):
        y = _middle(rank)
        if rank in noted.sources:
            arrow(sheet, (edge, y - 0.09), (bar, y - 0.09), rank_colour(rank), 2)
        if set(noted.sources) - {rank}:
            arrow(sheet, (bar, y + 0.09), (edge, y + 0.09), INK, 2)


def _draw_sends(sheet: Axes, column: _Column, now: list[Moment], before: list[Moment]) -> None:
    """Draw an arrow from the sender's row to each block that a receive has changed."""
    for rank, noted in enumerate(now):
        for block, value in enumerate(noted.columns[noted.into]):
            if value == _value(before[rank], noted.into, block):
                continue
            x, top = column.x(block + 0.5), _middle(rank) - _BLOCK / 2
            for source in noted.sources:
                colour, bottom = rank_colour(source), _middle(source) + _BLOCK / 2
                if source < rank:
                    arrow(sheet, (x, bottom), (x, top), colour, 2)
                else:  # It closes the ring: out at the bottom, and in again at the top.
                    arrow(sheet, (x, bottom), (x, bottom + 0.22), colour, 2)
                    arrow(sheet, (x, top - 0.22), (x, top), colour, 2)


def _describe(now: list[Moment], numbers: bool) -> str:
    text = "One row of blocks for each rank."
    if now[0].collective:
        text += f" Arrows show {now[0].collective} of the {now[0].into}."
    for name in now[0].columns:
        rows = [noted.columns[name] for noted in now]
        text += f" {name.capitalize()}: {_summary(rows)}"
        if numbers and any(value is not None for row in rows for value in row):
            text += f" ({'; '.join(' '.join(_label(v) or '-' for v in row) for row in rows)})"
        text += "."
    return text
