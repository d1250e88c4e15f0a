"""Reading a learner's name, and a lab's, from the name of one file or folder."""

import re
from dataclasses import dataclass

from helpers.labbook.exercises import LABS

_SLUGS = "|".join(slug.replace("_", "[ _-]") for slug in ("00_start_here", *LABS))
# A lab's name or number, as a word of its own.
_LAB = rf"(?i:(?<![^\W_])((lab[ _-]?)?({_SLUGS})|(lab|week|hw)[ _-]?\d\d?)(?![^\W_]))"
# What the course, Jupyter and Colab put into a name. No other word is ever dropped, since any
# word may be all that tells two people apart.
_NOT_A_NAME = re.compile(
    rf"{_LAB}|^(Copy of )+|^Untitled\d*$|^(batchlab(-main)?|labs|notebooks)$"
    r"|\((yours|from the clone)( \d+)?\)"
)

_PLATFORMS = {
    # mod/assign/classes/downloader.php: NAME_ID_assignsubmission_file, as a folder or in front of
    # the file's name. The id is another one in each assignment.
    "Moodle": re.compile(r"(?P<name>.+?)(?:_(?P<id>\d+))?_assignsubmission_.*"),
    # ID-ID - NAME - DATE, as a folder or in front of the file's name. One of the ids is the
    # assignment's, and the date is in the teacher's language.
    "Brightspace": re.compile(r"(?P<id>\d+-\d+) ?- (?P<name>.+?) ?- .*20\d\d.*"),
    # TITLE_USER_attempt_DATE_FILE. A user's name may have an underscore too, so the title is taken
    # to end with its lab's number, or else at the first one.
    "Blackboard": re.compile(
        rf"(?:.*?{_LAB}[^_]*|[^_]+)_(?P<name>.+?)_attempt_\d{{4}}(?:-\d\d){{5}}(?:_.+|\.txt)"
    ),
    # The exchange folder, before `nbgrader collect`: STUDENT+ASSIGNMENT+TIMESTAMP[+RANDOM].
    "nbgrader": re.compile(r"(?P<name>[^+]+)\+[^+]+\+\d{4}-\d\d-\d\d.*"),
}
# lib/content_zipper.rb: NAME[_LATE]_USERID_FILEID_FILENAME. With anonymous grading there is no
# name, and the user's id is anon_XXXXX. A typed answer or a link has no file id. Two numbers such
# as 2025_1105 are a date. `\w` would miss the vowel signs of Hindi or Thai.
_CANVAS = re.compile(
    r"(?:(?P<name>[^\s.]+?)_)??(?:(?:LATE|late)_)?(?!20\d\d_[01]\d[0-3]\d_)"
    r"(?P<id>[1-9]\d*|anon_[A-Za-z0-9]+)_(?:(?P<upload>[1-9]\d{2,})_.+|(?:text|link)\.html)"
)


@dataclass(frozen=True)
class Name:
    text: str
    id: str = ""
    platform: str = ""
    upload: str = ""  # Canvas's number for the file.


def from_platform(part: str, parent: str = "") -> Name | None:
    """Read a name that a platform has made. `parent` is the name of the folder above."""
    for platform, pattern in _PLATFORMS.items():
        if match := pattern.fullmatch(part):
            return Name(match["name"], match.groupdict().get("id") or "", platform)
    # `gh classroom clone student-repos` makes ASSIGNMENT-submissions/ASSIGNMENT-USERNAME.
    assignment, found, _ = parent.rpartition("-submissions")
    if found and part.startswith(f"{assignment}-") and part != parent.removesuffix(".zip"):
        return Name(without_extension(part)[len(assignment) + 1 :], platform="GitHub Classroom")
    if (match := _CANVAS.fullmatch(part)) and "." in part:
        name = match["id"] if match["id"].startswith("anon_") else match["name"] or ""
        # Canvas writes names in lower case, so "Ana_17_305_lab01" is somebody's own choice.
        if name == match["id"] or (name == name.lower() and name_in(name)):
            return Name(name, match["id"], "Canvas", match["upload"] or "")
    return None


def without_extension(part: str) -> str:
    extension = r"\.ipynb.*|(\.tar)?\.(zip|html|pdf|rar|7z|tar|gz|tgz|py|txt|docx?|png|jpe?g)$"
    return re.sub(extension, "", part, flags=re.IGNORECASE)


def name_in(part: str) -> str:
    """Return what is left of a file's or a folder's name without the lab's. It may be nothing."""
    pieces = _NOT_A_NAME.sub("/", without_extension(part)).split("/")
    return " ".join(filter(None, (piece.strip(" _-.,") for piece in pieces)))


def labs_named_in(text: str) -> list[str]:
    numbers = [int(n) for n in re.findall(r"(?i)(?<!batch)lab[ _-]?(\d\d?)(?!\d)", text)]
    return [lab for lab in LABS if lab in text or int(lab[:2]) in numbers]
