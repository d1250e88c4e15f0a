"""What every figure shares: its size, its colours, and how a notebook shows it."""

import base64
import html
import io
import textwrap
from collections.abc import Sequence
from typing import Any

from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

WIDTH = 8.0  # Inches.
SHOWN_DPI, DRAWN_DPI = 92, 138
INK, FAINT = "#222222", "#8a8a8a"

# Okabe and Ito's colours are only for ranks and devices. Everything else uses Paul Tol's.
_RANKS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
SERIES = ("#332288", "#CC6677", "#44AA99", "#999933", "#882255", "#88CCEE")
MARKERS = "osD^vP"


def rank_colour(rank: int) -> str:
    return _RANKS[rank % len(_RANKS)]


def ink_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return "white" if 0.3 * red + 0.59 * green + 0.11 * blue < 0.5 else "black"


class Picture(Figure):
    """A matplotlib figure that shows itself, on white in any theme.

    Its text form is its title, so nbval compares titles. Margins are set in inches rather than
    by a layout engine, which would double the time that a slider takes.

    Its alt text is the title, followed by `description`: what is drawn, with the main values.
    nbval compares that too, so leave out any value that differs between machines.
    """

    def __init__(self, title: str, height: float, description: str = "") -> None:
        self.description = description
        wrapped = textwrap.fill(title, 84)
        self.title, self._body = title, height
        self._height = height + 0.2 + 0.21 * (wrapped.count("\n") + 1)
        super().__init__(figsize=(WIDTH, self._height), dpi=DRAWN_DPI, facecolor="white")
        FigureCanvasAgg(self)
        top = 1 - 0.1 / self._height
        self.text(0.015, top, wrapped, va="top", size=11, weight="bold", c=INK, parse_math=False)

    def area(self, left: float, top: float, width: float, height: float) -> Axes:
        """Add axes, placed in inches from the top left corner of the space under the title."""
        bottom = self._body - top - height
        box = left / WIDTH, bottom / self._height, width / WIDTH, height / self._height
        axes = self.add_axes(box)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9, color=FAINT)
        axes.set_axisbelow(True)
        return axes

    def sheet(self) -> Axes:
        """Add bare axes under the title, in which one unit is an inch and y runs downwards."""
        axes = self.area(0, 0, WIDTH, self._body)
        axes.set(xlim=(0, WIDTH), ylim=(self._body, 0))
        axes.set_axis_off()
        return axes

    def png(self) -> bytes:
        self.canvas.print_png(buffer := io.BytesIO(), pil_kwargs={"compress_level": 4})  # type: ignore[attr-defined]
        return buffer.getvalue()

    @property
    def alt(self) -> str:
        return f"{self.title.rstrip('.')}. {self.description}".strip()

    def img_tag(self, png: bytes | None = None) -> str:
        """Return the figure as HTML, with its alt text. `png` saves drawing it a second time."""
        pixels = base64.b64encode(png or self.png()).decode()
        size = f'width="{round(WIDTH * SHOWN_DPI)}" height="{round(self._height * SHOWN_DPI)}"'
        return (
            f'<img alt="{html.escape(self.alt)}" {size} style="max-width: 100%; height: auto" '
            f'src="data:image/png;base64,{pixels}">'
        )

    def show(self, warn: bool = True) -> None:
        """Display the figure at once, so that it stays if a later line of the cell fails."""
        display(self)

    def __repr__(self) -> str:
        return f"<Figure: {self.title}>"

    def _repr_html_(self) -> None:
        return None

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, object]]:
        # JupyterLab and the site ignore the alt text of an "image/png" output, so they are given
        # HTML, which both prefer. The PNG is for viewers that show no HTML, and for PDF export.
        png = self.png()
        data = {"text/plain": repr(self), "text/html": self.img_tag(png), "image/png": png}
        return data, {"image/png": {"width": round(WIDTH * SHOWN_DPI), "alt": self.alt}}


def write(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    defaults: dict[str, Any] = {"size": 9.5, "va": "center", "color": INK, "parse_math": False}
    axes.text(x, y, text, **defaults | style)


def tile(
    axes: Axes,
    x: float,
    y: float,
    size: tuple[float, float],
    text: object,
    colour: str,
    hollow: bool = False,
) -> None:
    """Draw a labelled box whose left edge is at `x` and whose middle is at height `y`."""
    width, height = size
    face = "white" if hollow else colour
    axes.add_artist(
        Rectangle((x, y - height / 2), 0.9 * width, height, fc=face, ec=colour, lw=1 + hollow)
    )
    label = f"{text:g}" if isinstance(text, float) else str(text)
    points = min(9.5, 0.9 * width * 105 / max(2, len(label)))
    if points >= 4.5:
        write(
            axes, x + 0.45 * width, y + 0.005, label, ha="center", size=points, color=ink_on(face)
        )


def arrow(
    axes: Axes, start: tuple[float, float], end: tuple[float, float], colour: str, lw: float = 1.1
) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "lw": lw, "shrinkA": 1, "shrinkB": 1}
    axes.annotate("", end, start, arrowprops=style)


def label_margin(labels: Sequence[object]) -> float:
    """Return the inches that these labels need to the left of an axis."""
    longest = max(len(line) for label in labels for line in str(label).split("\n"))
    return min(3.6, 0.3 + 0.073 * longest)


def plain(values: Any) -> Any:
    """Turn tensors and arrays, however they are nested in lists, into lists of numbers."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return [plain(v) for v in values] if isinstance(values, list | tuple | range) else values
