"""Answers to try the checks on. Each lab has a module `lab_<slug>.py`, with three dicts by id.

- `RIGHT`: a list of right answers that differ from the solution.
- `WRONG`: a list of (wrong answer, words that its feedback must have).
- `BROKEN`: for a "Fix it" exercise, words in the feedback for its starter code.

An answer is code that runs after the solution's imports, or a list of (old, new) pairs of text to
replace in the solution's cell.
"""

import linecache
import re
from importlib import import_module
from itertools import count

from helpers.labbook.exercises import LABS, catalogue
from tests import material

SOLUTIONS = material.ROOT / "labs" / "solutions"
_MODULES = [import_module(f"{__name__}.lab_{lab}") for lab in LABS]
RIGHT = {id: answers for module in _MODULES for id, answers in module.RIGHT.items()}
WRONG = {id: answers for module in _MODULES for id, answers in module.WRONG.items()}
BROKEN = {id: words for module in _MODULES for id, words in module.BROKEN.items()}
_cell_numbers = count()


def code_cells(lab):
    return [cell.source for cell in material.code_cells(SOLUTIONS / f"{lab}.ipynb")]


def run_cell(source, namespace):
    """Run `source` as IPython would, which keeps it in linecache."""
    name = f"<ipython-input-{next(_cell_numbers)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)


def answer(id, change):
    """Return the solution's function after `change`, which may also be a function of the source."""
    imports, *cells = code_cells(catalogue()[id].lab)
    [source] = [cell for cell in cells if re.search(rf"(def|class) {id}\(", cell)]
    earlier = [cell for cell in cells[: cells.index(source)] if "BEGIN SOLUTION" in cell]
    earlier = [cell for cell in earlier if "launch(" not in cell]  # Not a training run.
    if callable(change):
        source = change(source)
    elif isinstance(change, str):
        source = change
    else:
        for old, new in change:
            assert old in source
            source = source.replace(old, new)
    namespace = {"__name__": "__main__"}
    for cell in imports, *earlier, source:
        run_cell(cell, namespace)
    return namespace[id]
