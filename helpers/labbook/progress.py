"""A learner's progress through the whole course, from the notebooks saved in their folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from helpers.labbook.exercises import LABS, catalogue, ids_in
from helpers.labbook.material import course_root
from helpers.labbook.saved import BEST_FIRST, NOT_CHECKED, SavedNotebook
from helpers.labbook.verdicts import ERROR, NOT_ATTEMPTED, PASSED
from helpers.labbook.working_copy import FIRST_LESSON, copy_around

_NO_NOTEBOOK = "in no notebook"
_CAPSTONE = 10  # The last lab of the sequence.
_DEEPEST = 3  # Folders below the one given. It keeps `batchlab status ~` quick.
_NOT_LABS = "solutions", "site-packages", "node_modules"
_LEGEND = {
    NOT_CHECKED: "the notebook has an answer, but no saved result for it. Run its check, and save.",
    ERROR: "the check could not finish, which is not your fault. Run it again, and save.",
    _NO_NOTEBOOK: "a newer version of the lab has it. `batchlab start --update` gets that.",
}


@dataclass(frozen=True)
class Standing:
    status: str
    path: Path
    lab: str  # The one that has the exercise in that notebook.
    reason: str = ""


@dataclass
class Progress:
    """For each lab that has a notebook, each exercise's best standing among its copies."""

    folder: Path
    labs: dict[str, dict[str, Standing]] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)

    def left_in(self, lab: str) -> list[str]:
        standings = self.labs.get(lab, {})
        return [id for id in ids_in(lab) if id not in standings or standings[id].status != PASSED]

    def is_started(self, lab: str) -> bool:
        """Return whether any exercise of this lab has been attempted."""
        # An exercise that has moved here, and was done in its earlier lab, does not count.
        standings = self.labs.get(lab, {}).values()
        return any(s.status != NOT_ATTEMPTED and s.lab == lab for s in standings)


def find_learners_folder(start: Path) -> Path:
    """Find the copy of the course that `start` is in or beside, or else the clone's own copy."""
    if copy := copy_around(start):
        return copy
    # `batchlab/` comes first: in a clone it is the learner's, and `labs/` beside it the course's.
    places = [
        place for folder in (start, *start.parents) for place in (folder / "batchlab", folder)
    ]
    for place in [*places, course_root() / "batchlab"]:
        if (place / "labs").is_dir() and (place / "notebooks").is_dir():
            return place
    if any(start.glob("*.ipynb")):  # Labs that were downloaded one by one, as from Colab.
        return start
    raise ValueError(
        "there is no copy of the course here. Give its folder, as in `batchlab status DIR`, "
        "or make one with `batchlab start`."
    )


def read_progress(place: Path) -> Progress:
    """Read the notebooks under a folder, or a single notebook."""
    if not place.exists():
        raise ValueError(f"{place} does not exist")
    progress = Progress(place if place.is_dir() else place.parent)
    paths = _notebooks_under(place) if place.is_dir() else [place]
    # Among equally good copies the first wins, so those with the lab's own name go first.
    for path in sorted(paths, key=lambda path: (path.stem not in LABS, path)):
        try:
            notebook = SavedNotebook(path)
        except ValueError as error:
            progress.unreadable[path] = str(error)
            continue
        if not notebook.is_course_solution:
            _add(progress, notebook)
    if not progress.labs and not progress.unreadable:
        raise ValueError(f"there is no lab notebook in {place}. The solutions do not count.")
    return progress


def _add(progress: Progress, notebook: SavedNotebook) -> None:
    for lab, id in ((lab, id) for lab, ids in notebook.contents.items() for id in ids):
        standings = progress.labs.setdefault(catalogue()[id].lab, {})  # Also if it has moved.
        result = notebook.result(id)
        new = Standing(result.status, notebook.path, lab, result.feedback)
        standings[id] = min(standings.get(id, new), new, key=partial(_rank, id))


def _rank(id: str, standing: Standing) -> tuple[int, bool]:
    return BEST_FIRST.index(standing.status), standing.lab != catalogue()[id].lab


def _notebooks_under(top: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(top):
        too_deep = len(Path(folder).relative_to(top).parts) >= _DEEPEST
        subfolders[:] = [] if too_deep else [s for s in subfolders if _may_hold_labs(s)]
        for name in files:
            if name.lower().endswith(".ipynb") and not name.startswith("."):
                yield Path(folder, name)


def _may_hold_labs(folder: str) -> bool:
    return not folder.startswith(".") and folder not in _NOT_LABS


def describe(progress: Progress) -> str:
    lines = [f"Your labs in {progress.folder}, as they were last saved:", ""]
    for lab in LABS:
        lines += _describe_lab(progress, lab)
    lines.append("")
    statuses = {_status(progress, id) for lab in progress.labs for id in ids_in(lab)}
    lines += [f'"{status}": {text}' for status, text in _LEGEND.items() if status in statuses]
    for path, reason in progress.unreadable.items():
        lines.append(f"Could not read {_name(progress, path)}: {reason}.")
    total = len(catalogue())
    passed = total - sum(len(progress.left_in(lab)) for lab in LABS)
    return "\n".join([*lines, f"{passed} of {total} exercises passed.", _next_step(progress)])


def _status(progress: Progress, id: str) -> str:
    standing = progress.labs[catalogue()[id].lab].get(id)
    return standing.status if standing else _NO_NOTEBOOK


def _describe_lab(progress: Progress, lab: str) -> list[str]:
    title = f"Lab {lab} (elective)" if _is_elective(lab) else f"Lab {lab}"
    if lab not in progress.labs:
        return [f"{title}: no notebook"]
    count = len(ids_in(lab))
    lines = [f"{title}: {count - len(progress.left_in(lab))} of {count} passed"]
    for id in ids_in(lab):
        lines.append(f"  {id:21} {_status(progress, id)}")
        standing = progress.labs[lab].get(id)
        if standing and standing.path.stem != lab and standing.status != NOT_ATTEMPTED:
            lines[-1] += f", in {_name(progress, standing.path)}"
        if standing and standing.reason:
            lines.append(f"    {standing.reason}")
    return lines


def _next_step(progress: Progress) -> str:
    """Say which exercise to do next."""
    # Go on from the furthest lab that was started, since the short route skips some.
    furthest = max(filter(progress.is_started, LABS), default=LABS[0])
    unfinished = [lab for lab in LABS if progress.left_in(lab)]
    if not unfinished:
        return "You have finished the course. Try `batchlab rehearse` on your own training script."
    # `False` sorts first: that lab, then the sequence after it, then skipped labs, then electives.
    lab = min(unfinished, key=lambda lab: (lab != furthest, _is_elective(lab), lab < furthest, lab))
    if lab not in progress.labs:
        if broken := [path for path in progress.unreadable if path.stem == lab]:
            return (
                f"Next: repair {_name(progress, broken[0])}. "
                "JupyterLab keeps an earlier version in the folder .ipynb_checkpoints beside it."
            )
        return f"Next: lab {lab}. Run `batchlab start` to get any notebook that is missing."
    id = progress.left_in(lab)[0]
    if id not in progress.labs[lab]:
        return f"Next: the exercise {id} of lab {lab}. Run `batchlab start --update` to get it."
    notebook = _name(progress, progress.labs[lab][id].path)
    if progress.is_started(lab):
        return f"Next: the exercise {id}, in {notebook}."
    lessons = [name for name in _lesson_paths(lab) if (progress.folder / name).exists()]
    if lessons and lab == LABS[0] and not any(map(progress.is_started, LABS)):
        return f"Next: read {FIRST_LESSON} and {lessons[0]}, then do {notebook}."
    return f"Next: read {lessons[0]}, then do {notebook}." if lessons else f"Next: do {notebook}."


def _lesson_paths(lab: str) -> tuple[str, str]:
    return f"notebooks/{lab}.ipynb", f"notebooks/electives/{lab}.ipynb"


def _is_elective(lab: str) -> bool:
    return int(lab[:2]) > _CAPSTONE


def _name(progress: Progress, path: Path) -> str:
    return path.relative_to(progress.folder).as_posix()
