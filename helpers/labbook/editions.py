"""Which labs a notebook holds, and with which exercises.

Learners keep their copies, while labs gain exercises and pass some on to other labs. A notebook
is asked only for the exercises of the edition that it was handed out as. The record of each lab's
starter code lists those editions.
"""

import re
from collections.abc import Iterable

from helpers.labbook import starters
from helpers.labbook.exercises import LABS, catalogue, ids_in
from helpers.labbook.notebook_files import NotebookFile

Contents = dict[str, list[str]]  # The ids of each lab's exercises. The main lab comes first.


def checked_in(code: str) -> set[str]:
    """Return the ids of the exercises for which this code calls `check`."""
    return set(re.findall(r"""\bcheck\(\s*(?:id\s*=\s*)?["'](\w+)""", code)) & set(catalogue())


def is_lesson(notebook: NotebookFile) -> bool:
    """Return whether the notebook is a lesson."""
    # A lesson is no lab, although it may define a function with the name of an exercise.
    texts = notebook.sources("markdown")
    has_a_lessons_title = any(re.match(r"# \d\d · ", text) for text in texts)  # Not "# Lab".
    return has_a_lessons_title and not checked_in("\n".join(notebook.sources("code")))


def contents_of(notebook: NotebookFile) -> Contents:
    if is_lesson(notebook):
        return {}
    return contents_of_code("\n".join(notebook.sources("code")), notebook.copy_of, notebook.given)


def contents_of_code(code: str, copy_of: str | None = None, given: Iterable[str] = ()) -> Contents:
    """Find the labs and exercises that this code belongs to."""
    # Go by the exercises that the code checks or defines, and those that the copy was `given`.
    checked = checked_in(code) | (set(given) & set(catalogue()))
    defined = set(re.findall(r"def (\w+)", code)) & set(catalogue())
    # A learner's own `train_step` does not make this lab 03, if the checks say otherwise.
    labs = contents(checked or defined, copy_of)
    related = {id for lab in labs for edition in _editions(lab) for id in edition}
    return contents(checked | (defined & related), copy_of)


def contents(ids: Iterable[str], copy_of: str | None = None) -> Contents:
    """Find the labs, each in the right edition, that these exercises belong to."""
    # Take the edition that has most of these ids, and so on until each id has a lab.
    left = set(ids)
    found: Contents = {}

    def fit(choice: tuple[str, list[str]]) -> tuple[bool, int, bool, bool]:
        lab, edition = choice
        has = len(left.intersection(edition))
        return lab == copy_of and has > 0, has, has == len(edition), edition == ids_in(lab)

    while left:
        choices = [(lab, edition) for lab in LABS if lab not in found for edition in _editions(lab)]
        lab, edition = max(choices, key=fit)
        # Exercises of a newer edition may have been pasted into an older one.
        found[lab] = edition + [id for id in ids_in(lab) if id in left and id not in edition]
        left -= set(found[lab])
    return found


def _editions(lab: str) -> list[list[str]]:
    earlier = ([name for name in code if name in catalogue()] for code in starters.versions(lab))
    return [ids_in(lab), *earlier]
