"""`require_cell_above`: a folded cell draws only the results of its own experiment.

A folded cell builds its title from the notebook's variables. If its experiment stopped halfway, or
a later cell has set `world_size` again, the title would have new numbers over old data. So we note
which cell last set each variable, and whether that cell ran to its end.
"""

import builtins
import dis
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

RUN_ABOVE = "Run the cell above first"


class CellNotRun(Exception):
    """Ends a folded cell with one sentence."""

    def _render_traceback_(self) -> list[str]:  # IPython shows this in place of a traceback.
        return [str(self)]


@dataclass
class CellRun:
    number: int
    source: str
    sets: set[str]
    reads: set[str]
    finished: bool = False


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def variables_of(source: str) -> tuple[set[str], set[str]]:
    """Return the notebook's variables that this code sets, and those that it or its functions read.

    Bytecode tells a notebook's variable from a function's or a comprehension's, in every Python.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # IPython itself shows a SyntaxWarning.
            code = compile(source, "<cell>", "exec")
    except (SyntaxError, ValueError):
        return set(), set()  # Such a cell does not start, so it changes nothing.
    stores = "STORE_NAME", "STORE_GLOBAL", "DELETE_NAME"
    top = list(dis.get_instructions(code))
    reads = {i.argval for i in top if i.opname == "LOAD_NAME"}
    reads |= {i.argval for i in _instructions(code) if i.opname == "LOAD_GLOBAL"}
    return {i.argval for i in top if i.opname in stores}, reads


class CellHistory:
    """Follows the cells that a kernel runs."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell, self._current = shell, CellRun(0, "", set(), set())
        self._last_to_set: dict[str, CellRun] = {}
        shell.events.register("pre_run_cell", self._start)
        shell.events.register("post_run_cell", self._end)

    def _start(self, info: ExecutionInfo) -> None:
        source = self._shell.transform_cell(info.raw_cell or "")
        self._current = CellRun(self._current.number + 1, source, *variables_of(source))

    def _end(self, result: ExecutionResult | None) -> None:
        if result and isinstance(result.error_in_exec, CellNotRun):
            return  # It stopped at its first line.
        self._current.finished = bool(result and result.success)
        self._last_to_set |= dict.fromkeys(self._current.sets, self._current)

    def why_not_ready(self, name: str, positive: Sequence[str]) -> str | None:
        """Say why the running cell must not draw the results of the cell that sets `name`."""
        folded, experiment = self._current, self._last_to_set.get(name)
        if experiment is None:
            return f"{RUN_ABOVE}: this cell draws its results."
        if not experiment.finished:
            return f"{RUN_ABOVE}: it stopped before its end, so its results are not complete."
        for variable in sorted(experiment.sets | (folded.reads - folded.sets)):
            run = self._last_to_set.get(variable)
            if run and run.number > experiment.number and run.source != folded.source:
                return f"{RUN_ABOVE}: since it ran, another cell has set `{variable}`."
            missing = variable not in self._shell.user_ns and not hasattr(builtins, variable)
            if variable not in experiment.sets and (missing or (run and not run.finished)):
                return f"Run the cells above first, from the one that sets `{variable}`."
        for variable in positive:
            if not self._shell.user_ns[variable] > 0:
                return f"{RUN_ABOVE}, with `{variable}` above 0."
        return None


# It must see the experiment run, so it starts when a lesson's first cell imports `views`.
_history = CellHistory(shell) if (shell := get_ipython()) else None


def require_cell_above(name: str, positive: Sequence[str] = ()) -> None:
    """End this cell with "Run the cell above first", unless that cell's results are current.

    This is the first statement of every folded cell. `name` is a variable or function that the
    cell above sets, and that no other cell of the lesson sets. `positive` names the numbers for
    which 0 or less would run, but mean nothing. Outside a notebook it does nothing.
    """
    if _history and (reason := _history.why_not_ready(name, positive)):
        raise CellNotRun(reason)
