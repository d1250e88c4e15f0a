"""Finding a class's submissions: which files, whose they are, and which labs they hold."""

import ast
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from helpers.grading.files import File, Parts, list_files, tidy
from helpers.grading.names import labs_named_in
from helpers.grading.owners import Owner, find_owners
from helpers.labbook.editions import Contents, checked_in, contents_of, contents_of_code, is_lesson
from helpers.labbook.exercises import ids_in
from helpers.labbook.notebook_files import SOLUTION_MARKER, course_notebooks, parse_notebook

ANSWERS_PAGE_START = '<!doctype html><meta name="generator" content="batchlab grade">'


@dataclass(frozen=True)
class Notebook:
    """What one submitted file holds. Its stored outputs are never read."""

    labs: Contents = field(default_factory=dict)
    code: list[str] = field(default_factory=list)
    markdown: list[str] = field(default_factory=list)
    problem: str = ""  # Why it cannot be run.
    blank: bool = False  # Nobody has written in it.
    course_part: str = ""  # "lesson" or "solution", if it is the course's and no learner's work.

    @property
    def exercises(self) -> dict[str, str]:
        """Map each exercise to the lab that has it in this notebook."""
        return {id: lab for lab, ids in self.labs.items() for id in ids}


@dataclass(frozen=True)
class Submission:
    owner: Owner
    parts: Parts  # Its path below the folder of submissions.
    notebook: Notebook
    is_folder: bool = False

    @property
    def file(self) -> str:
        return "/".join(self.parts)

    @property
    def learner(self) -> str:
        return self.owner.learner


@dataclass(frozen=True)
class Class:
    submissions: list[Submission]
    owner_notes: list[str]  # Doubts that `--owners` settles.
    notes: list[str]


def find_class(
    root: Path, given: Mapping[Parts, str] | None = None, labs: Collection[str] = ()
) -> Class:
    """Read `root`. `given` is the teacher's list of owners. With `labs`, leave out other labs."""
    given = given or {}
    found, owner_notes = _read_with_owners(root, given)
    files = [s for s in found if not s.is_folder or s.notebook.problem]
    solutions = [s for s in files if s.notebook.course_part == "solution"]
    submissions = _without_extra_files([s for s in files if not s.notebook.course_part])
    submissions += _learners_without_work(found, submissions)
    if not any(s.notebook.labs or s.owner.named for s in submissions):
        apart = ", apart from what the owners file leaves out" if "" in given.values() else ""
        raise ValueError(f"there is no learner's lab in {root}{apart}")
    if labs:
        submissions = [_only(labs, submission) for submission in submissions]

    nameless = {s.learner: s for s in submissions if not s.owner.named}
    owner_notes += [f'"{name}" names nobody. It is graded on its own.' for name in nameless]
    left_out = [f"{'/'.join(p)} is left out by the owners file." for p in given if not given[p]]
    return Class(submissions, owner_notes, left_out + _notes(submissions, solutions))


def _read_with_owners(root: Path, given: Mapping[Parts, str]) -> tuple[list[Submission], list[str]]:
    """Return every file and folder that has an owner, and the notes about the owners."""
    found, paths = [], set()
    worked: dict[Parts, set[str]] = {}
    for file in list_files(root):
        paths |= {file.parts[:end] for end in range(len(file.parts) + 1)}
        if not _is_answers_page(root.joinpath(*file.parts)):
            notebook = _read_notebook(file)
            is_work = not notebook.blank and (notebook.code or ".ipynb" in file.parts[-1].lower())
            worked.setdefault(file.parts, set()).update(notebook.labs if is_work else ())
            found.append((file.parts, notebook, file.is_folder))
    for parts in given:
        if parts not in paths:
            raise ValueError(f"the owners file names {'/'.join(parts)}, which is not in {root}")
    if all(is_folder for _, _, is_folder in found):
        raise ValueError(f"there is no notebook in {root}")
    owners, notes = find_owners(worked, given, tidy(root.resolve().name))
    submissions = [
        Submission(owners[parts], parts, notebook, is_folder)
        for parts, notebook, is_folder in found
        if parts in owners
    ]
    return submissions, notes


def _is_answers_page(path: Path) -> bool:
    """Recognize the page that `--answers` wrote, if the teacher keeps it among the work."""
    if path.suffix != ".html" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(ANSWERS_PAGE_START)) == ANSWERS_PAGE_START.encode()


def _read_notebook(file: File) -> Notebook:
    if file.problem or file.is_folder:
        return Notebook({} if file.is_folder else _labs_in_name(file), problem=file.problem)
    try:
        notebook = parse_notebook(file.data)
    except ValueError as error:
        # What is left of a damaged file may still show its lab.
        labs = contents_of_code(file.data.decode(errors="replace").replace('\\"', '"'))
        return Notebook(labs or _labs_in_name(file), problem=str(error))
    code, markdown = notebook.sources("code"), notebook.sources("markdown")
    if notebook.is_course_solution(file.parts):
        return Notebook(course_part="solution")
    if is_lesson(notebook):
        return Notebook(course_part="lesson")
    if not (labs := contents_of(notebook)):
        return Notebook(problem="it has no exercise of any lab")
    return Notebook(labs, code, markdown, blank=notebook.is_blank)


def _labs_in_name(file: File) -> Contents:
    labs = labs_named_in(file.parts[-1]) or labs_named_in("/".join(file.parts[-2:]))
    return {lab: ids_in(lab) for lab in labs}


def _without_extra_files(submissions: list[Submission]) -> list[Submission]:
    """Drop a file that is no notebook, such as a PDF, where its notebook was submitted too."""
    readable: dict[str, set[str]] = defaultdict(set)
    for submission in submissions:
        if submission.notebook.code and not submission.notebook.blank:
            readable[submission.learner] |= set(submission.notebook.labs)
    return [
        s
        for s in submissions
        if ".ipynb" in s.file.lower()
        or not s.notebook.labs
        or not readable[s.learner].issuperset(s.notebook.labs)
    ]


def _learners_without_work(found: list[Submission], work: list[Submission]) -> list[Submission]:
    """Keep in the class those who have only an empty folder, or only the course's own files."""
    present = {s.learner for s in work}
    holds_work = {s.parts[:end] for s in work for end in range(len(s.parts))}
    empty = []
    for s in sorted(found, key=lambda s: (s.is_folder, len(s.parts))):
        if s.owner.named and s.learner not in present and s.parts not in holds_work:
            own = f"it is the course's own {s.notebook.course_part}"
            problem = "it has no notebook" if s.is_folder else own
            empty.append(replace(s, notebook=Notebook(problem=problem)))
            present.add(s.learner)
    return empty


def _only(labs: Collection[str], submission: Submission) -> Submission:
    """Leave out the other labs. A file with none left stays, and keeps its learner in the class."""
    kept = {lab: ids for lab, ids in submission.notebook.labs.items() if lab in labs}
    if submission.notebook.labs and not kept:
        return replace(submission, notebook=Notebook())
    return replace(submission, notebook=replace(submission.notebook, labs=kept))


def _notes(submissions: list[Submission], solutions: list[Submission]) -> list[str]:
    """List what the teacher should look at before trusting the grades."""
    notes = [
        f"{s.file} is the course's own solution. It is not graded."
        for s in solutions
        if "solutions" not in s.parts
    ]
    versions: dict[tuple[str, str], dict[tuple[str, ...], str]] = defaultdict(dict)
    for s in submissions:
        if s.notebook.problem:
            notes.append(f"{s.file} cannot be graded: {s.notebook.problem}.")
        elif not s.notebook.blank:
            for lab in s.notebook.labs:
                versions[s.learner, lab][tuple(s.notebook.code)] = s.file
        if any(SOLUTION_MARKER in cell for cell in s.notebook.code):
            notes.append(
                f'{s.file} has "{SOLUTION_MARKER}", as the course\'s solutions do. '
                "It is graded, so read it."
            )
    for (learner, lab), files in versions.items():
        if len(files) > 1:
            notes.append(
                f'"{learner}" has lab {lab[:2]} more than once, and the best result of each '
                f"exercise counts: {', '.join(files.values())}"
            )
    return notes


@cache
def blank_cells(kind: str) -> frozenset[str]:
    """Return the "code" or "markdown" cells of the labs, as they are handed out."""
    return frozenset(cell for lab in course_notebooks("labs") for cell in lab.sources(kind))


def only_shows(cell: str) -> bool:
    """Say whether this is an unchanged cell of a lab that sets no variable and checks nothing."""
    if cell not in blank_cells("code") or checked_in(cell):
        return False
    try:
        return all(isinstance(node, ast.Expr) for node in ast.parse(cell).body)
    except SyntaxError:  # It has one of IPython's magics.
        return False
