"""What a check can say about an answer."""

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

PASSED = "passed"
FAILED = "failed"
NOT_ATTEMPTED = "not attempted"  # The starter code, or no code at all.
ERROR = "error"  # Batch Lab's fault, or the machine's. It says nothing about the answer.


@dataclass(frozen=True)
class Result:
    """The outcome of one check. It shows itself, with a figure if one helps."""

    id: str
    status: str
    feedback: str = ""
    figure: object = None  # Anything that IPython can display.
    shown_in: int | None = field(default=None, compare=False)  # The cell that `check` showed it in.
    code: dict[str, str] = field(default_factory=dict, compare=False)  # See `definitions.py`.
    time: float = field(default=0, compare=False)  # Of the check. 0 if a saved result has none.

    @property
    def passed(self) -> bool:
        return self.status == PASSED

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        text = f"{self.id}: {self.status}.\n{self.feedback}".strip()
        if self.status == FAILED:
            text += f'\nFor a hint, run hint("{self.id}").'
        return text

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self.shown_in is None or self.shown_in != running_cell():
            show_with_record(repr(self), [self])
            if self.figure is not None:
                display(self.figure)


def notebook_shell() -> "InteractiveShell | None":
    """Return the IPython shell that this code runs in, or None in plain Python."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def running_cell() -> int | None:
    """Return the execution count of the cell that runs now, or None in plain Python."""
    shell = notebook_shell()
    return shell.execution_count if shell else None


def show_with_record(text: str, results: list[Result]) -> None:
    """Show `text`. A notebook also saves, out of sight, each result's code and time."""
    if not hasattr(notebook_shell(), "kernel"):
        print(text)
        return
    from IPython.display import display

    record = {r.id: {"status": r.status, "code": r.code, "time": r.time} for r in results}
    display({"text/plain": text}, raw=True, metadata={"batchlab": record})
