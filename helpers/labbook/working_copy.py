"""A learner's own copy of the course: making it, and updating it without losing work.

`.batchlab-versions.json` in the copy has the SHA-256 of each file as the course supplied it. If the
course's file differs from that, there is a newer version. If the learner's differs, it is theirs.
"""

import hashlib
import json
from itertools import count
from pathlib import Path

from helpers.labbook.material import course_files, course_root
from helpers.labbook.notebook_files import holds_work

FIRST_LESSON = "notebooks/00_start_here.ipynb"
RECORD = ".batchlab-versions.json"
# The first release wrote no record, so a copy that has none starts from that release's.
_FIRST_RELEASE = Path(__file__).with_name("first_release.json")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_whole(path: Path, content: bytes) -> None:
    """Write a file completely or not at all."""
    # Write under another name first, so that an interrupt never leaves half a file.
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.part")
    unfinished.write_bytes(content)
    unfinished.replace(path)


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def free_name(path: Path, label: str) -> Path:
    """Return `name (label).ipynb`, or `name (label 2).ipynb` if that is taken, and so on."""
    labels = (label if number == 1 else f"{label} {number}" for number in count(1))
    names = (path.with_stem(f"{path.stem} ({numbered})") for numbered in labels)
    return next(name for name in names if not _is_taken(name))


def copy_around(place: Path) -> Path | None:
    """Return the learner's copy that `place` is in. A clone, which has the package, is none."""
    for folder in (place, *place.parents):
        is_course = (folder / RECORD).exists() or (folder / FIRST_LESSON).exists()
        if is_course:
            return None if (folder / "helpers" / "labbook").is_dir() else folder
    return None


class WorkingCopy:
    """A learner's folder of the course, with the record of which version each file came from."""

    def __init__(self, folder: Path, *, solutions: bool = True, root: Path | None = None) -> None:
        self.folder, self.root = folder, root or course_root()
        self.is_new = not folder.exists() or not any(folder.iterdir())
        self.originals: dict[str, bytes] = {}  # Of files that somebody has edited in `root`.
        record = folder / RECORD
        try:
            saved = json.loads((record if record.exists() else _FIRST_RELEASE).read_bytes())
            self.versions: dict[str, str] = dict(saved["versions"])
            self.carried_over: list[str] = list(saved["carried_over"])
            self.solutions = solutions and bool(saved["solutions"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{record} is damaged. Delete it: it holds no work.") from None

    def save_record(self) -> None:
        record = {
            "solutions": self.solutions,
            "versions": self.versions,
            "carried_over": self.carried_over,
        }
        write_whole(self.folder / RECORD, json.dumps(record, indent=1).encode())

    def files(self) -> list[str]:
        files = course_files(self.root)
        return [
            file.as_posix() for file in files if self.solutions or "solutions" not in file.parts
        ]

    def supplied(self, file: str) -> bytes:
        """Return the course's version of a file."""
        return self.originals.get(file) or (self.root / file).read_bytes()

    def add_missing(self) -> tuple[int, int]:
        """Copy the files that are missing. Return how many were copied, and how many were there."""
        files, copied = self.files(), 0
        for file in files:
            content, target = self.supplied(file), self.folder / file
            if not _is_taken(target):
                write_whole(target, content)
                copied += 1
            if target.is_file() and target.read_bytes() == content:
                self.versions[file] = digest(content)
        self.save_record()
        return copied, len(files) - copied

    def outdated(self) -> list[str]:
        """List the files of which the course has a newer version."""
        return [
            file for file in self.files() if self.versions.get(file) != digest(self.supplied(file))
        ]

    def is_changed(self, file: str) -> bool:
        """Say whether replacing this file could lose something of the learner's."""
        path = self.folder / file
        if not path.is_file() or path.is_symlink():
            return _is_taken(path)
        if digest(path.read_bytes()) != self.versions.get(file):
            return True
        # A lab may have had answers in it already when it was copied, from a clone with no git.
        return path.match("labs/*.ipynb") and holds_work(path)

    def update(self) -> dict[str, Path | None]:
        """Take each newer version. Map it to where the learner's file went, if they had one."""
        updated: dict[str, Path | None] = {}
        for file in self.outdated():
            content, target = self.supplied(file), self.folder / file
            updated[file] = None
            if self.is_changed(file):
                updated[file] = target.rename(free_name(target, "yours"))
            write_whole(target, content)
            self.versions[file] = digest(content)
            self.save_record()
        return updated
