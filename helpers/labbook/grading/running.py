"""Running one handed-in notebook, so that each mishap costs only what depends on it."""

import json
import re
import time
from dataclasses import dataclass

from helpers.labbook.checking import FAILED, NOT_ATTEMPTED
from helpers.labbook.exercises import catalogue, ids_in
from helpers.labbook.grading.handins import HandIn
from helpers.labbook.grading.kernel import CellError, Kernel, Lost, fresh_kernel

ERROR = "error"
LIMITS_PER_NOTEBOOK = 10
_INSIDE = "__import__('helpers.labbook.grading.inside', fromlist=['*'])"


@dataclass(frozen=True)
class Grade:
    learner: str
    lab: str
    exercise: str
    status: str
    reason: str
    file: str


def grade_hand_in(hand_in: HandIn, file: str, seconds: float) -> list[Grade]:
    """`seconds` is the limit for each cell and for each check."""
    ids = [id for lab in hand_in.labs for id in ids_in(lab)]
    if hand_in.problem:
        outcomes = dict.fromkeys(ids or [""], (ERROR, f"The file was not run: {hand_in.problem}."))
    else:
        outcomes = _Run(hand_in.cells, ids, seconds).outcomes()
    return [
        Grade(hand_in.learner, catalogue()[id].lab if id else "", id, *outcome, file)
        for id, outcome in outcomes.items()
    ]


class _Run:
    def __init__(self, cells: list[str], ids: list[str], seconds: float) -> None:
        self.cells, self.ids, self.seconds = dict(enumerate(cells, 1)), ids, seconds
        self.done: dict[str, tuple[str, str]] = {}
        self.troubles: dict[int, str] = {}
        self.fatal: set[int] = set()

    def outcomes(self) -> dict[str, tuple[str, str]]:
        """Start again, without the culprit, whenever a kernel is lost."""
        deadline = time.monotonic() + 300 + LIMITS_PER_NOTEBOOK * self.seconds
        while len(self.done) < len(self.ids) and time.monotonic() < deadline:
            with fresh_kernel() as kernel:
                kernel.run(f"{_INSIDE}.begin()", 300)
                if self._run_cells(kernel, deadline):
                    self._judge(kernel)
        late = ERROR, "The notebook as a whole ran out of time."
        return {id: self.done.get(id, late) for id in self.ids}

    def _run_cells(self, kernel: Kernel, deadline: float) -> bool:
        numbers = [number for number in self.cells if number not in self.fatal]
        for second_try in (False, True):
            for number in numbers:
                if time.monotonic() > deadline:
                    return False
                try:
                    kernel.run(self.cells[number], self.seconds)
                    self.troubles.pop(number, None)
                except CellError as error:
                    self.troubles[number] = f"it raised {error}"
                except Lost as error:
                    self.troubles[number] = str(error)
                    self.fatal.add(number)
                    return False
            if not second_try:  # A cell may have been moved above the one that it needs.
                numbers = [n for n in numbers if "NameError" in self.troubles.get(n, "")]
        return True

    def _judge(self, kernel: Kernel) -> None:
        for id in [id for id in self.ids if id not in self.done]:
            try:
                expression = f"{_INSIDE}.verdict({id!r}, globals())"
                verdict = json.loads(kernel.run("", self.seconds, expression))
                self.done[id] = (verdict[0], verdict[1]) if verdict else self._why_undefined(id)
            except CellError as error:
                self.done[id] = ERROR, f"Its check raised {error}"
            except Lost as error:
                self.done[id] = FAILED, f"When it was called, {error}."
                return

    def _why_undefined(self, id: str) -> tuple[str, str]:
        for number, trouble in self.troubles.items():
            if re.search(rf"\bdef {id}\b|^{id}\s*=", self.cells[number], re.MULTILINE):
                return ERROR, f"Code cell {number} did not define it: {trouble}"
        return NOT_ATTEMPTED, f"The notebook does not define {id}."
