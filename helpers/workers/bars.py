"""One live progress bar for the cell, fed by the kernel's loops and by a rank's.

In a notebook the bar is plain text in a display that starts and ends empty. It therefore leaves
nothing in the stored output, and needs neither widgets nor trust.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_INTERVAL = 0.2  # Seconds between two updates of a bar.

_bars: list["Bar"] = []  # Those on show, outermost first.
_draw: Callable[[str], None] | None = None
_forward: Callable[[str], None] | None = None


def progress(iterable: Iterable[T], label: str = "") -> Iterator[T]:
    """Yield from `iterable` under a live bar, in the kernel or in a rank."""
    total = len(iterable) if isinstance(iterable, Sized) else 0
    bar, start, shown = Bar(), time.monotonic(), -_INTERVAL
    try:
        bar.show(tqdm.format_meter(0, total, 0, ncols=72, prefix=label))
        for done, item in enumerate(iterable, 1):
            yield item
            if (elapsed := time.monotonic() - start) >= shown + _INTERVAL:
                shown = elapsed
                bar.show(tqdm.format_meter(done, total, elapsed, ncols=72, prefix=label))
    finally:
        bar.close()


def forward_to(send: Callable[[str], None]) -> None:
    """In a rank: send the bars' text to the caller instead of drawing it."""
    global _forward
    _forward = send


class Bar:
    """A line of the shared display. Nested loops each have one."""

    def __init__(self) -> None:
        self.text = ""
        self._source: int | None = None

    def show(self, text: str, source: int = 0) -> None:
        """Show `text`, unless a lower rank than `source` also has a bar."""
        if self._source is not None and source > self._source:
            return
        if self._source is None:
            _bars.append(self)
        self._source, self.text = source, text
        _redraw()

    def close(self) -> None:
        if self in _bars:
            _bars.remove(self)
            _redraw()


def _redraw() -> None:
    global _draw
    draw = _draw or _forward or _new_display()
    _draw = draw if _bars else None
    draw("\n".join(bar.text for bar in _bars if bar.text))


def kernel_display() -> Callable[..., Any] | None:
    """Return IPython's `display` function, if this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")  # Importing it here would slow every rank down.
    return ipython.display.display if ipython and hasattr(ipython.get_ipython(), "kernel") else None


def _new_display() -> Callable[[str], None]:
    """Return a function that draws the bars: in a notebook, in a terminal, or nowhere."""
    if display := kernel_display():
        handle = display({"text/plain": ""}, raw=True, display_id=True)
        return lambda text: handle.update({"text/plain": text}, raw=True)
    if sys.stderr.isatty():
        return lambda text: print(
            f"\r{text.rpartition(chr(10))[2]:72}\r", end="", file=sys.stderr, flush=True
        )
    return lambda text: None
