"""Deciding whose each file is. Where that is not certain, the files stay apart, with a note."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from helpers.grading import names
from helpers.grading.files import Parts
from helpers.grading.names import Name

# Each path, and the labs that are worked on in it: none, for an empty folder or a blank lab.
Worked = Mapping[Parts, set[str]]


@dataclass(frozen=True)
class Owner:
    learner: str
    id: str = ""  # Canvas's number for this learner.
    named: bool = True  # False if the path has no name in it, and so stands in for one.


@dataclass(frozen=True)
class _Claim:
    """The name that a path gives, and the file or folder that carries it."""

    name: Name
    path: Parts


def find_owners(
    worked: Worked, given: Mapping[Parts, str], root: str
) -> tuple[dict[Parts, Owner], list[str]]:
    """Return each path's owner, and notes for the teacher. `root` is the top folder's name.

    `given` is the teacher's list, in which the longest path wins. Files that it gives to nobody
    get no owner.
    """
    chosen = {}
    for file in worked:
        above = (file[:end] for end in range(len(file), -1, -1))
        if (path := next((path for path in above if path in given), None)) is not None:
            chosen[file] = given[path]
    # Names are read with the whole class in view, so that settling one file moves no other.
    found, notes = _read_from_paths(worked, root)
    unsettled = {file: labs for file, labs in worked.items() if file not in chosen}
    if chosen:
        _, notes = _read_from_paths(unsettled, root)
    # What is left of a learner whose work was all given away is no learner.
    gone = {found[file].learner for file in chosen}
    gone -= {found[file].learner for file in unsettled if worked[file]}
    owners = {file: found[file] for file in unsettled if found[file].learner not in gone}
    owners |= {file: Owner(name, found[file].id) for file, name in chosen.items() if name}
    return owners, notes


def _read_from_paths(worked: Worked, root: str) -> tuple[dict[Parts, Owner], list[str]]:
    notes: list[str] = []
    claims = _platform_claims(worked, root)
    along = {file: path for file in worked if file not in claims and (path := _names_along(file))}
    claims |= _plain_claims(along, worked, "", notes)
    owners = _join_equal_names(claims, worked, notes)
    notes += _similar_names({owner.learner for file, owner in owners.items() if worked[file]})
    return {file: owners.get(file) or _nobody(file, root) for file in worked}, notes


def _platform_claims(worked: Worked, root: str) -> dict[Parts, _Claim]:
    """Find the names that a platform, such as Moodle, has put into these paths."""
    claims: dict[Parts, _Claim] = {}
    uploads: dict[str, set[str]] = defaultdict(set)
    for file in worked:
        for depth, (parent, part) in enumerate(zip((root, *file), file, strict=False)):
            if name := names.from_platform(part, parent):
                claims[file] = _Claim(name, file[: depth + 1])
                uploads[name.upload].add(part)
                break
        # nbgrader: submitted/STUDENT/ASSIGNMENT/NOTEBOOK.
        if file not in claims and file[0] == "submitted" and len(file) == 4:
            claims[file] = _Claim(Name(file[1], platform="nbgrader"), file[:2])
    # Canvas never gives two files one number, so "cs7_17_305_ana" and "..._ben" are not its names.
    shared = {number for number, files in uploads.items() if number and len(files) > 1}
    return {file: claim for file, claim in claims.items() if claim.name.upload not in shared}


def _names_along(file: Parts) -> list[_Claim]:
    """List each part of the path that could be a name, from the top down."""
    found = ((names.name_in(part), depth) for depth, part in enumerate(file))
    return [_Claim(Name(text), file[: depth + 1]) for text, depth in found if text]


def _plain_claims(
    along: dict[Parts, list[_Claim]], worked: Worked, prefix: str, notes: list[str]
) -> dict[Parts, _Claim]:
    """Take each path's first name, unless that is a folder that may hold several learners."""
    folders: dict[Parts, dict[Parts, list[_Claim]]] = defaultdict(dict)
    for file, path in along.items():
        folders[path[0].path][file] = path
    learners = {path[0].name.text.casefold() for file, path in along.items() if worked[file]}

    claims: dict[Parts, _Claim] = {}
    for folder, inside in folders.items():
        name = next(iter(inside.values()))[0].name.text
        # "ana/ana_lab01.ipynb" repeats the name above it, and so names nobody else.
        below = {
            file: [claim for claim in path[1:] if claim.name.text.casefold() != name.casefold()]
            for file, path in inside.items()
        }
        is_around_all = not prefix and learners == {name.casefold()}
        if _may_hold_several(below, worked, learners, is_around_all):
            below = {file: path for file, path in below.items() if path}
            inner_prefix = "" if is_around_all else f"{prefix}{name}/"
            claims |= _plain_claims(below, worked, inner_prefix, notes)
            notes.append(f'"{"/".join(folder)}" may hold several learners, so it is split up.')
        own = _Claim(Name(prefix + name), folder)
        claims |= {file: own for file in inside if file not in claims}
    return claims


def _may_hold_several(
    below: dict[Parts, list[_Claim]], worked: Worked, learners: set[str], is_around_all: bool
) -> bool:
    """Say whether a folder may be more than one learner's.

    `below` has the names further down the path of each file in it. `learners` are the names at the
    folder's own level, and `is_around_all` says that it holds all the work of the class.
    """
    names_by_lab: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    beside_a_lab = set()  # In "inbox/ana_lab01.ipynb", the word beside the lab is likely a name.
    for file, path in below.items():
        for lab in worked[file]:
            names_by_lab[lab].add(tuple(claim.name.text.casefold() for claim in path))
            beside_a_lab |= {
                c.name.text.casefold() for c in path if names.labs_named_in(c.path[-1])
            }
    all_names = set().union(*names_by_lab.values()) - {()}
    return (
        any(len(found) > 1 for found in names_by_lab.values())
        or len(beside_a_lab) > 1
        or any(map(learners.intersection, all_names))
        or (is_around_all and len(all_names) > 1)
    )


def _join_equal_names(
    claims: dict[Parts, _Claim], worked: Worked, notes: list[str]
) -> dict[Parts, Owner]:
    """Make one learner of each name, whatever its case, unless two people may share it."""
    by_name: dict[str, dict[Parts, _Claim]] = defaultdict(dict)
    for file, claim in claims.items():
        by_name[claim.name.text.casefold()][file] = claim

    owners: dict[Parts, Owner] = {}
    for group in by_name.values():
        is_shared = any(
            _may_be_two(group[a], group[b], bool(worked[a] & worked[b]))
            for a, b in combinations([file for file in group if worked[file]] or group, 2)
        )
        first = next(iter(group.values())).name.text
        for file, claim in group.items():
            name = claim.name
            label = f"{first} ({name.id or '/'.join(claim.path)})" if is_shared else first
            owners[file] = Owner(label, name.id if name.platform == "Canvas" else "")
        if is_shared and any(claim.name.platform != "Canvas" for claim in group.values()):
            labels = sorted({owners[file].learner for file in group})
            notes.append(f"These share a name, and are kept apart: {', '.join(labels)}.")
    return owners


def _may_be_two(a: _Claim, b: _Claim, have_the_same_lab: bool) -> bool:
    """Say whether two files that carry the same name may be from two people."""
    if a.name.platform != b.name.platform:
        return True
    if a.name.platform == "Canvas":
        return a.name.id != b.name.id
    if a.name.platform:  # Its user names are unique. Its ids change with each assignment.
        return a.name.id != b.name.id and have_the_same_lab
    return have_the_same_lab and a.path != b.path


def _similar_names(learners: set[str]) -> Iterator[str]:
    """Point out a name whose words are all in another. This never joins them."""
    words = {name: set(re.split(r"[\s_.,/-]+", name.casefold())) for name in learners}
    for a, b in combinations(sorted(learners), 2):
        if words[a] <= words[b] or words[b] <= words[a]:
            yield f'"{a}" and "{b}" may be one person. They are kept apart.'


def _nobody(file: Parts, root: str) -> Owner:
    """Make an owner for a path that has no name: one for a copy of the course, or else its own."""
    if "labs" in file[:-1]:
        above = file[: file.index("labs")]
        above = above[:-1] if above[-1:] == ("batchlab",) else above
        return Owner("/".join(above) or names.without_extension(root), named=False)
    return Owner(names.without_extension("/".join(file)), named=False)
