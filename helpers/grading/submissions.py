"""Finding a class's submissions: which files, whose they are, and which labs they hold."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from helpers.grading.files import Parts, list_files, tidy
from helpers.grading.notebooks import Notebook, read_notebook
from helpers.grading.owners import Item, Owner, find_owners
from helpers.labbook.notebook_files import SOLUTION_MARKER

ANSWERS_PAGE_START = '<!doctype html><meta name="generator" content="batchlab grade">'


@dataclass(frozen=True)
class Submission:
    owner: Owner
    file: str  # Its path below the folder of submissions.
    notebook: Notebook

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
    files = list(list_files(root))
    for parts in given:
        if not any(file.parts[: len(parts)] == parts for file in files):
            raise ValueError(f"the owners file names {'/'.join(parts)}, which is not in {root}")
    found = []
    for file in files:
        if not _is_answers_page(root.joinpath(*file.parts)):
            notebook = read_notebook(file)
            is_work = not notebook.blank and (notebook.code or ".ipynb" in file.parts[-1].lower())
            worked_on = frozenset(notebook.labs if is_work else ())
            found.append((Item(file.parts, worked_on, file.is_folder), notebook))
    if all(item.is_folder for item, _ in found):
        raise ValueError(f"there is no notebook in {root}")

    items = list(dict.fromkeys(item for item, _ in found))
    owners, owner_notes = _owners(items, given, tidy(root.resolve().name))
    found = [(item, notebook) for item, notebook in found if item in owners]
    submissions = [
        Submission(owners[item], "/".join(item.parts), notebook)
        for item, notebook in found
        if not item.is_folder or notebook.problem
    ]
    solutions = [s for s in submissions if s.notebook.course_part == "solution"]
    submissions = _without_extra_files([s for s in submissions if not s.notebook.course_part])
    submissions += _without_work(found, owners, submissions)
    if not any(s.notebook.labs or s.owner.named for s in submissions):
        apart = ", apart from what the owners file leaves out" if "" in given.values() else ""
        raise ValueError(f"there is no learner's lab in {root}{apart}")
    if labs:
        submissions = [_only(labs, submission) for submission in submissions]

    nameless = {s.learner: s for s in submissions if not s.owner.named}
    owner_notes += [f'"{name}" names nobody. It is graded on its own.' for name in nameless]
    left_out = [f"{'/'.join(p)} is left out by the owners file." for p in given if not given[p]]
    return Class(submissions, owner_notes, left_out + _notes(submissions, solutions))


def _is_answers_page(path: Path) -> bool:
    if path.suffix != ".html" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(ANSWERS_PAGE_START)) == ANSWERS_PAGE_START.encode()


def _owners(
    items: list[Item], given: Mapping[Parts, str], root: str
) -> tuple[dict[Item, Owner], list[str]]:
    """The longest path in `given` wins. Files that it gives to nobody get no owner."""
    chosen = {}
    for item in items:
        above = (item.parts[:end] for end in range(len(item.parts), -1, -1))
        if (path := next((path for path in above if path in given), None)) is not None:
            chosen[item] = given[path]
    # Names are read with the whole class in view, so that settling one file moves no other.
    guesses = find_owners(items, root)[0]
    notes = find_owners([item for item in items if item not in chosen], root)[1]
    owners = {item: guess for item, guess in guesses.items() if item not in chosen}
    # What is left of a learner whose files were all given away is no learner.
    settled = {guesses[item].learner for item in chosen}
    settled -= {owner.learner for item, owner in owners.items() if item.labs}
    owners = {item: owner for item, owner in owners.items() if owner.learner not in settled}
    for item, name in chosen.items():
        if name:
            owners[item] = Owner(name, guesses[item].id)
    return owners, notes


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


def _without_work(
    found: list[tuple[Item, Notebook]], owners: Mapping[Item, Owner], work: list[Submission]
) -> list[Submission]:
    """Keep in the class those who have only an empty folder, or only the course's own files."""
    present = {submission.learner for submission in work}
    holds_work = {
        tuple(s.file.split("/"))[:end] for s in work for end in range(s.file.count("/") + 1)
    }
    empty = {}
    for item, notebook in sorted(found, key=lambda pair: (pair[0].is_folder, len(pair[0].parts))):
        owner = owners[item]
        if owner.named and owner.learner not in present and item.parts not in holds_work:
            own = f"it is the course's own {notebook.course_part}"
            problem = "it has no notebook" if item.is_folder else own
            empty[owner.learner] = Submission(
                owner, "/".join(item.parts), Notebook(problem=problem)
            )
            present.add(owner.learner)
    return list(empty.values())


def _only(labs: Collection[str], submission: Submission) -> Submission:
    """A file of other labs stays, with no lab, so that its learner stays in the class."""
    kept = {lab: ids for lab, ids in submission.notebook.labs.items() if lab in labs}
    if submission.notebook.labs and not kept:
        return replace(submission, notebook=Notebook())
    return replace(submission, notebook=replace(submission.notebook, labs=kept))


def _notes(submissions: list[Submission], solutions: list[Submission]) -> list[str]:
    notes = [
        f"{s.file} is the course's own solution. It is not graded."
        for s in solutions
        if "solutions" not in s.file.split("/")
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
