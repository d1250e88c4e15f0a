"""`summary`: how each exercise of the open lab stands, in this kernel or else in the saved file."""

import builtins
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from helpers.labbook import editions
from helpers.labbook.checking import this_kernel
from helpers.labbook.definitions import is_function, names_set_by, names_used
from helpers.labbook.exercises import catalogue, ids_in
from helpers.labbook.saved import NOT_CHECKED, SavedNotebook
from helpers.labbook.starters import REPLACED
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, PASSED, Result, show_with_record

PASSED_WHEN_SAVED = "passed when saved"
EDITED = "edited, and not run since"
NOT_RUN = "not run in this kernel"
_WHEN_SAVED = {PASSED: PASSED_WHEN_SAVED, FAILED: "failed when saved", ERROR: NOT_CHECKED}


def summary() -> None:
    """Print how each exercise of this lab stands.

    A function that has changed since its check is checked again. For an exercise whose cell has not
    run in this kernel, the result comes from the saved notebook, and says so.
    """
    variables = inspect.stack(context=0)[1].frame.f_globals
    live = {id for id in catalogue() if is_function(variables.get(id))} | set(this_kernel.attempts)
    notebook = _named_by_the_server(variables)
    saved = notebook or _with_the_cells_that_ran(variables.get("In", []), live)
    if not (contents := (saved and saved.contents) or editions.contents(live)):
        print(
            "No check has run in this kernel yet, and it is not known which file this notebook is "
            "saved in.\nRun the cells above first, or run `batchlab status` in a terminal."
        )
        return
    # Several whole labs may share a notebook. Then it is the one that was checked last.
    whole = {id: lab for lab, ids in contents.items() if live.issuperset(ids) for id in ids}
    lab = whole.get(next(reversed(this_kernel.attempts), ""), next(iter(contents)))
    ids = contents[lab]
    labels, results, notes = {}, [], {}
    for id in ids + [id for id in ids_in(lab) if id in live and id not in ids]:
        if id in live and id not in this_kernel.attempts:
            notes[id] = _cell_not_run(variables[id], variables, saved)
        if id in live and not notes.get(id):
            results.append(this_kernel.verdict(id, variables))
            labels[id] = EDITED if _edited_since(results[-1], notebook) else results[-1].status
        elif saved:
            results.append(saved.result(id))
            labels[id] = _WHEN_SAVED.get(results[-1].status, results[-1].status)
        else:
            labels[id] = NOT_RUN
    standings = results + ([saved.result(id) for id in ids] if saved else [])
    notes |= {result.id: REPLACED for result in standings if result.feedback == REPLACED}
    text = _describe(lab, labels, notes, saved)
    show_with_record(text, [result for result in results if result.code])


def _cell_not_run(
    answer: object, variables: Mapping[str, object], saved: SavedNotebook | None
) -> str:
    """Name a cell that `answer` needs, and that has not run. A check would fail for want of it."""
    for name in names_used(answer, ("LOAD_GLOBAL",)):
        if name in variables or hasattr(builtins, name):
            continue
        if saved is None:
            return f"It uses {name}, which no cell has set in this kernel."
        for cell in saved.file.sources("code"):
            if name in names_set_by(cell):
                start = cell.strip().partition("\n")[0]
                return f"It uses {name}. Run the cell that starts with: {start}"
    return ""


def _describe(
    lab: str, labels: dict[str, str], notes: dict[str, str], saved: SavedNotebook | None
) -> str:
    left = [id for id, label in labels.items() if label not in (PASSED, PASSED_WHEN_SAVED)]
    lines = [f"Lab {lab}: {len(labels) - len(left)} of {len(labels)} passed"]
    lines += [f"  {id:21} {label}" for id, label in labels.items()]
    lines += [f"{id}: {note}" for id, note in notes.items() if note]
    if saved and any(label.endswith("when saved") for label in labels.values()):
        lines.append(f'"When saved" comes from {saved.path.name}. Run its cells to check it again.')
    if ERROR in labels.values():
        lines.append('"error" is not your fault: the check could not finish. Run it again.')
    added = [id for id in ids_in(lab) if id not in labels]
    if left or not added:
        lines.append(f"Left to do: {', '.join(left)}." if left else "Nothing is left to do.")
    if added:
        lines.append(f"The latest version of this lab also has: {', '.join(added)}.")
    return "\n".join(lines)


def _edited_since(result: Result, notebook: SavedNotebook | None) -> bool:
    """Say whether the file was saved after the check, with other code than the kernel has."""
    if notebook is None or notebook.holds(result.code):
        return False
    return notebook.path.stat().st_mtime > result.time


def _named_by_the_server(variables: Mapping[str, Any]) -> SavedNotebook | None:
    """Read the notebook whose path the editor gave this kernel, if it gave one."""
    # VS Code and Jupyter Server tell the kernel its notebook's path. Colab has no such file.
    names = variables.get("__vsc_ipynb_file__"), variables.get("__session__")
    for name in filter(None, [*names, os.environ.get("JPY_SESSION_NAME")]):
        # Some versions give the path from the server's root. The kernel starts beside the file.
        if notebook := _read(Path(name)) or _read(Path(Path(name).name)):
            return notebook
    return None


def _with_the_cells_that_ran(history: list[str], live: set[str]) -> SavedNotebook | None:
    """Find this kernel's notebook in the current folder, by the cells that have run.

    This is needed because a kernel is not told when its notebook is renamed.

    A file fits if it has the exercises that ran here or, if none did, the same imports. Blank labs
    say nothing, so they are passed over. If several files fit, none is taken.
    """
    lab = next(iter(editions.contents(live)), None)
    imports = next((cell.strip() for cell in history if "from helpers import" in cell), "")
    fitting = []
    for notebook in filter(None, map(_read, Path().glob("*.ipynb"))):
        main_lab, ids = next(iter(notebook.contents.items()), ("", []))
        fits = main_lab == lab if lab else imports in map(str.strip, notebook.file.sources("code"))
        started = any(notebook.result(id).status != NOT_ATTEMPTED for id in ids)
        if fits and started and not notebook.is_course_solution:
            fitting.append(notebook)
    return fitting[0] if len(fitting) == 1 else None


def _read(path: Path) -> SavedNotebook | None:
    with suppress(ValueError):
        return SavedNotebook(path)
    return None
