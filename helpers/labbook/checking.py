"""`check`, `hint` and `summary`: what a learner calls in a lab."""

import difflib
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from helpers.emulation.randomness import random_state_kept
from helpers.labbook.exercises import Exercise, catalogue, ids_in
from helpers.labbook.judging import Wrong

PASSED, FAILED, NOT_ATTEMPTED = "passed", "failed", "not attempted"


@dataclass(frozen=True)
class Result:
    """The outcome of one check. It shows itself, with a figure if one helps."""

    id: str
    status: str
    feedback: str = ""
    figure: Any = None
    shown_in: int | None = field(default=None, compare=False)  # The cell that `check` showed it in.

    @property
    def passed(self) -> bool:
        return self.status == PASSED

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        help_ = f'\nFor a nudge, run hint("{self.id}").' * (self.status == FAILED)
        return f"{self.id}: {self.status}.\n{self.feedback}".strip() + help_

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self.shown_in is None or self.shown_in != _running_cell():
            print(self)
            if self.figure is not None:
                display(self.figure)


def _running_cell() -> int | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell and shell.execution_count


_results: dict[str, Result] = {}  # Of this kernel, the latest last.
deferred: dict[str, Any] | None = None  # The grader sets this: `check` then only notes answers.


def check(id: str, answer: Any) -> Result:
    """Try `answer` on several cases. A wrong answer gives feedback, and never an exception."""
    entry = _find(id)
    if deferred is not None:
        deferred[id] = answer
        return Result(id, PASSED, "It is checked at the end.")
    _results.pop(id, None)
    result = _results[id] = judge(entry, answer)
    if (cell := _running_cell()) is not None:  # Now, since this may not be the cell's last line.
        result._ipython_display_()
    return replace(result, shown_in=cell)


def judge(entry: Exercise, answer: Any) -> Result:
    if not callable(answer):
        advice = f'Pass the function itself, without calling it: check("{entry.id}", {entry.id}).'
        return Result(entry.id, FAILED, advice)
    try:
        with random_state_kept(), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            entry.trial(answer)
    except NotImplementedError:
        return Result(entry.id, NOT_ATTEMPTED)
    except Wrong as wrong:
        return Result(entry.id, FAILED, str(wrong), wrong.figure)
    except Exception as error:
        feedback = f"Its result could not be used ({type(error).__name__}: {error})."
        return Result(entry.id, FAILED, f"{feedback}\nCompare it with what the docstring asks for.")
    return Result(entry.id, PASSED)


def hint(id: str, level: int = 1) -> None:
    """Print a hint. Each level gives more away."""
    hints = _find(id).hints
    if level not in range(1, len(hints) + 1):
        raise ValueError(f"{id} has hints of level 1 to {len(hints)}, not {level!r}")
    print(f"Hint {level} of {len(hints)}: {hints[int(level) - 1]}")
    if level < len(hints):
        print(f'For more, run hint("{id}", level={level + 1}).')


def summary() -> None:
    """Print how each exercise stands, in the lab that was checked last."""
    if not _results:
        print("No check has run in this kernel yet. Run the cells above first.")
        return
    lab = catalogue()[next(reversed(_results))].lab
    statuses = {id: _results.get(id, Result(id, NOT_ATTEMPTED)).status for id in ids_in(lab)}
    left = [id for id, status in statuses.items() if status != PASSED]
    print(f"Lab {lab}: {len(statuses) - len(left)} of {len(statuses)} passed")
    for id, status in statuses.items():
        print(f"  {id:22}{status}")
    print(f"Left to do: {', '.join(left)}." if left else "Nothing is left to do.")


def _find(id: str) -> Exercise:
    if not isinstance(id, str):
        raise TypeError('the exercise\'s id comes first, in quotes: check("chunk_sizes", ...)')
    if id not in catalogue():
        near = difflib.get_close_matches(id, catalogue(), n=3, cutoff=0.4) or list(catalogue())
        raise ValueError(f"there is no exercise {id!r}. Did you mean: {', '.join(near)}?")
    return catalogue()[id]
