"""Figures for batches of tokens: padding, attention masks, experts, and resuming."""

from collections import Counter
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.patches import Rectangle
from torch import Tensor

from helpers.views.canvas import INK, SERIES, WIDTH, Picture, rank_colour, tile, write
from helpers.views.wording import listing, plural

# epoch[rank][step][row] is the number of real tokens in that row.
Epoch = Sequence[Sequence[Sequence[int]]]
_WAITING, _PALE = "#b9b9b9", 0.25


def time_shares(epoch: Epoch) -> dict[str, float]:
    """Split the ranks' time, if a row costs its padded length and a step waits for every rank."""
    real = padded = total = 0
    for step in zip(*epoch, strict=True):
        real += sum(map(sum, step))
        padded += sum(len(rows) * max(rows) for rows in step)
        total += len(step) * max(len(rows) * max(rows) for rows in step)
    spent = {"real tokens": real, "padding": padded - real, "waiting": total - padded}
    return {name: positions / total for name, positions in spent.items()}


def token_grids(epochs: Mapping[str, Epoch], title: str) -> Picture:
    """Draw each epoch with one band for each rank, and one block for each step. Width is time."""
    gap, left = 6, 0.7  # Token positions between two steps, and inches for the ranks' names.
    steps = {name: list(zip(*epoch, strict=True)) for name, epoch in epochs.items()}
    widest = max(sum(max(map(max, step)) + gap for step in each) for each in steps.values())
    scale = (WIDTH - left - 0.1) / widest
    ranks = max(map(len, epochs.values()))
    band = 0.17 if len(epochs) > 1 else min(0.4, 2 / ranks)
    height = 0.52 + band * ranks
    picture = Picture(title, height * len(epochs) + 0.3)
    sheet, boxes, words = picture.sheet(), [], []
    for index, (name, epoch) in enumerate(epochs.items()):
        top, x = index * height + 0.28, left
        shares = ", ".join(f"{part} {share:.0%}" for part, share in time_shares(epoch).items())
        write(sheet, 0.12, top - 0.15, f"{name}: {shares}", style="italic")
        for rank in range(len(epoch)):
            write(sheet, 0.12, top + (rank + 0.5) * band, f"rank {rank}", size=9)
        counts = [sum(map(sum, step)) for step in steps[name]]
        write(sheet, 0.12, below := top + ranks * band + 0.09, "tokens", size=9)
        for step, count in zip(steps[name], counts, strict=True):
            width = scale * max(map(max, step))
            for rank, rows in enumerate(step):
                y, colour, thickness = top + rank * band, rank_colour(rank), 0.88 * band
                boxes.append(Rectangle((x, y), width, thickness, fc=_WAITING))
                boxes.append(Rectangle((x, y), scale * max(rows), thickness, fc="white"))
                for row, length in enumerate(rows):
                    corner = x, y + row * thickness / len(rows)
                    tall = (0.88 if row < len(rows) - 1 else 1) * thickness / len(rows)
                    for tokens, fill in (max(rows), to_rgba(colour, _PALE)), (length, colour):
                        boxes.append(Rectangle(corner, scale * tokens, tall, fc=fill))
            if width + scale * gap > 0.075 * len(str(count)):
                write(sheet, x + width / 2, below, str(count), ha="center", size=9)
            x += width + scale * gap
        words.append(f"{name}: {shares}. Its steps have {listing(counts)} real tokens.")
    for box in boxes:
        box.set_linewidth(0)
    sheet.add_collection(PatchCollection(boxes, match_original=True))
    key = {
        "real tokens": to_rgba(rank_colour(0)),
        "padding": to_rgba(rank_colour(0), _PALE),
        "waiting for the slowest rank": to_rgba(_WAITING),
    }
    y = height * len(epochs) + 0.12
    for x, (meaning, fill) in zip((0.7, 2.0, 3.1), key.items(), strict=True):
        sheet.add_artist(Rectangle((x, y - 0.06), 0.2, 0.12, fc=fill, lw=0))
        write(sheet, x + 0.26, y, meaning, size=9)
    write(sheet, WIDTH - 0.15, y, "Each block is one step.", ha="right", size=9)
    picture.description = f"One band of rows for each rank, step by step. {' '.join(words)}"
    return picture


def attention_masks(
    masks: Mapping[str, Tensor], changes: Sequence[float], document: Tensor, title: str
) -> Picture:
    """Draw which token reads which. `document` has each token's document, and `changes` has the
    relative change of the logits under each mask."""
    picture, words = Picture(title, 3.0), []
    same, slot = document[:, None] == document, WIDTH / len(masks)
    colours = ListedColormap(["#f1f1f1", SERIES[0], SERIES[1]])
    ends = document.bincount().cumsum(0).tolist()
    middles = [(start + end - 1) / 2 for start, end in zip([0, *ends], ends, strict=False)]
    names = [str(number) for number in range(len(ends))]
    for index, ((name, mask), change) in enumerate(zip(masks.items(), changes, strict=True)):
        axes = picture.area(index * slot + 0.55, 0.48, 1.75, 1.75)
        cells = mask.long() + (mask & ~same).long()
        axes.pcolormesh(cells, cmap=colours, vmin=0, vmax=2, ec="white", lw=6 / len(document))
        axes.invert_yaxis()
        axes.set_xticks([middle + 0.5 for middle in middles], names)
        axes.set_yticks([middle + 0.5 for middle in middles], names)
        _label_grid(axes, "document that is read", "document that reads")
        axes.set_title(f"{name}\nlogits change by {change:.0%}", size=9.5, color=INK)
        leaks = int((mask & ~same).sum())
        words.append(f"{name}: {leaks} squares cross documents; logits change by {change:.0%}.")
    sheet = picture.sheet()
    for x, meaning, colour in (0.55, "its own", SERIES[0]), (3.2, "another", SERIES[1]):
        tile(sheet, x, 2.84, (0.15, 0.13), "", colour)
        write(sheet, x + 0.2, 2.84, f"a token reads {meaning} document", size=9)
    picture.description = f"Attention masks, with a square for each two tokens. {' '.join(words)}"
    return picture


def _label_grid(axes: Axes, across: str, down: str) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_xlabel(across, size=9, labelpad=2)
    axes.set_ylabel(down, size=9, labelpad=2)


def routing(
    shares: Mapping[str, Tensor],
    losses: Mapping[str, Sequence[float]],
    domains: Sequence[str],
    title: str,
) -> Picture:
    """Draw the share of each rank's tokens that each expert gets, and each seed's final loss."""
    picture, slot = Picture(title, 2.45), WIDTH / len(shares)
    sheet = picture.sheet()
    for index, (name, table) in enumerate(shares.items()):
        left, width = index * slot + 1.25, (slot - 1.5) / table.shape[1]
        write(sheet, index * slot + 0.12, 0.14, name, style="italic")
        for expert in range(table.shape[1]):
            write(
                sheet, left + (expert + 0.5) * width, 0.43, f"expert {expert}", ha="center", size=9
            )
        for rank, (domain, row) in enumerate(zip(domains, table.tolist(), strict=True)):
            y, colour = 0.75 + 0.34 * rank, rank_colour(rank)
            write(sheet, index * slot + 0.12, y, f"rank {rank}: {domain}")
            for expert, share in enumerate(row):
                corner, size = (left + expert * width, y - 0.15), (0.95 * width, 0.3)
                sheet.add_artist(Rectangle(corner, *size, fc=to_rgba(colour, 0.75 * share), lw=0))
                sheet.add_artist(Rectangle(corner, *size, fill=False, ec=colour, lw=0.6))
                write(sheet, corner[0] + size[0] / 2, y, f"{share:.0%}", ha="center")
        each = ", ".join(f"{loss:.2f}" for loss in losses[name])
        write(sheet, index * slot + 0.12, 2.2, f"final loss for each seed: {each}", size=9)
    # Trained values differ between machines, and nbval compares alt text. So it has none.
    picture.description = (
        f"Tables of the share of each domain's tokens ({listing(domains)}) that each expert gets, "
        f"with each seed's final loss. They are: {'; '.join(shares)}."
    )
    return picture


def readings(
    count: int, runs: Mapping[str, Sequence[Sequence[Sequence[int]]]], title: str
) -> Picture:
    """Draw which rank read each of `count` documents. A run has two parts: the documents of each
    rank before the job stopped, and those after it resumed."""
    picture, words = Picture(title, 1.3 * len(runs)), []
    sheet, size = picture.sheet(), (WIDTH - 1.3) / count
    for index, (name, parts) in enumerate(runs.items()):
        top = 1.3 * index
        times = Counter(document for part in parts for mine in part for document in mine)
        twice = [document for document in range(count) if times[document] > 1]
        never = [document for document in range(count) if not times[document]]
        words.append(f"{name}: {len(twice)} read twice, {len(never)} never read.")
        write(sheet, 0.12, top + 0.14, words[-1], style="italic")
        for y, when, part in zip((top + 0.45, top + 0.73), ("before", "after"), parts, strict=True):
            write(sheet, 0.12, y, f"{when}: {plural(len(part), 'rank')}", size=9)
            for rank, mine in enumerate(part):
                for document in mine:
                    tile(sheet, 1.2 + document * size, y, (size, 0.22), document, rank_colour(rank))
        for documents, word, colour in (twice, "twice", SERIES[1]), (never, "never", SERIES[4]):
            for document in documents:
                corner = 1.2 + document * size, top + 0.9
                sheet.add_artist(Rectangle(corner, 0.9 * size, 0.07, fc=colour, lw=0))
            if documents:
                write(sheet, 1.2 + documents[0] * size, top + 1.08, word, size=9, color=colour)
    picture.description = f"Numbered documents in the colours of their ranks. {' '.join(words)}"
    return picture
