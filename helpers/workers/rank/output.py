"""Sending what a rank prints, displays and shows in progress bars to the caller."""

import base64
import builtins
import io
import sys

from helpers.workers import bars
from helpers.workers.messages import Displayed, Printed, Progress, Stream
from helpers.workers.pipes import Sender

_caller: Sender | None = None  # None in a forked DataLoader worker, which prints as raw output.


class _Printer(io.TextIOBase):
    """Sends each write at once, so that a rank that is killed loses nothing."""

    encoding = "utf-8"

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.buffer = open(2, "wb", buffering=0, closefd=False)  # noqa: SIM115

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if _caller:
            _caller.send(Printed(self._stream, str.__str__(text)))
        else:
            self.buffer.write(text.encode(errors="replace"))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2


def send_to(caller: Sender) -> None:
    global _caller
    _caller = caller
    sys.stdout, sys.stderr = _Printer("stdout"), _Printer("stderr")
    bars.forward_to(lambda text: caller.send(Progress(text)))
    builtins.display = display  # type: ignore[attr-defined]  # A kernel has it without an import.


def stop_sending() -> None:
    global _caller
    _caller = None
    bars.forward_to(lambda text: None)


def display(*objects: object, **_: object) -> None:
    """Show objects in the cell, as IPython's function of this name does."""
    for shown in objects:
        if _caller:
            _caller.send(Displayed(_mime_data(shown)))


def _mime_data(shown: object) -> dict[str, object]:
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(shown, figures.Figure):
        shown.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        return {"text/plain": repr(shown), "image/png": base64.b64encode(png.getvalue()).decode()}
    from IPython.core.formatters import DisplayFormatter  # Slow to import, and seldom needed.

    return DisplayFormatter().format(shown)[0]
