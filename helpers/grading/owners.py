"""Deciding whose each file is. Where that is not certain, the files stay apart, with a note."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from helpers.grading import names
from helpers.grading.files import Parts
from helpers.grading.names import Name


@dataclass(frozen=True)
class Item:
    """A path, and the labs that are worked on in it: none, for an empty folder or a blank lab."""

    parts: Parts
    labs: frozenset[str]
    is_folder: bool = False


@dataclass(frozen=True)
class Owner:
    learner: str
    id: str = ""  # Canvas's number for this learner.
    named: bool = True


@dataclass(frozen=True)
class _Claim:
    """The name that a path gives, and the file or folder that carries it."""

    name: Name
    path: Parts


def find_owners(items: Sequence[Item], root: str) -> tuple[dict[Item, Owner], list[str]]:
    """Return each item's owner, and notes for the teacher. `root` is the top folder's name."""
    notes: list[str] = []
    claims = _platform_claims(items, root)
    paths = {item: path for item in items if item not in claims and (path := _names_along(item))}
    claims |= _plain_claims(paths, "", notes)
    owners = _join_equal_names(claims, notes)
    notes += _similar_names({owner.learner for item, owner in owners.items() if item.labs})
    return {item: owners.get(item) or _nobody(item, root) for item in items}, notes


def _platform_claims(items: Sequence[Item], root: str) -> dict[Item, _Claim]:
    claims: dict[Item, _Claim] = {}
    uploads: dict[str, set[str]] = defaultdict(set)
    for item in items:
        for depth, (parent, part) in enumerate(zip((root, *item.parts), item.parts, strict=False)):
            if name := names.from_platform(part, parent):
                claims[item] = _Claim(name, item.parts[: depth + 1])
                uploads[name.upload].add(part)
                break
        # nbgrader: submitted/STUDENT/ASSIGNMENT/NOTEBOOK.
        if item not in claims and item.parts[0] == "submitted" and len(item.parts) == 4:
            claims[item] = _Claim(Name(item.parts[1], platform="nbgrader"), item.parts[:2])
    # Canvas never gives two files one number, so "cs7_17_305_ana" and "..._ben" are not its names.
    shared = {number for number, files in uploads.items() if number and len(files) > 1}
    return {item: claim for item, claim in claims.items() if claim.name.upload not in shared}


def _names_along(item: Item) -> list[_Claim]:
    """List each part of the path that could be a name, from the top down."""
    found = ((names.name_in(part), depth) for depth, part in enumerate(item.parts))
    return [_Claim(Name(text), item.parts[: depth + 1]) for text, depth in found if text]


def _plain_claims(
    paths: dict[Item, list[_Claim]], prefix: str, notes: list[str]
) -> dict[Item, _Claim]:
    """Take each path's first name, unless that is a folder that may hold several learners."""
    folders: dict[Parts, dict[Item, list[_Claim]]] = defaultdict(dict)
    for item, path in paths.items():
        folders[path[0].path][item] = path
    learners = {path[0].name.text.casefold() for item, path in paths.items() if item.labs}

    claims: dict[Item, _Claim] = {}
    for folder, inside in folders.items():
        name = next(iter(inside.values()))[0].name.text
        # "ana/ana_lab01.ipynb" repeats the name above it, and so names nobody else.
        below = {
            item: [claim for claim in path[1:] if claim.name.text.casefold() != name.casefold()]
            for item, path in inside.items()
        }
        is_around_all = not prefix and learners == {name.casefold()}
        if _may_hold_several(below, learners, is_around_all):
            below = {item: path for item, path in below.items() if path}
            claims |= _plain_claims(below, "" if is_around_all else f"{prefix}{name}/", notes)
            notes.append(f'"{"/".join(folder)}" may hold several learners, so it is split up.')
        own = _Claim(Name(prefix + name), folder)
        claims |= {item: own for item in inside if item not in claims}
    return claims


def _may_hold_several(
    below: dict[Item, list[_Claim]], learners: set[str], is_around_all: bool
) -> bool:
    """`below` has the names further down the path of each file in one folder."""
    worked = {item: path for item, path in below.items() if item.labs}
    named = {item: [claim.name.text.casefold() for claim in path] for item, path in worked.items()}
    # In "inbox/ana_lab01.ipynb", the word beside the lab's number is likely to be a name.
    beside_a_lab = {
        claim.name.text.casefold()
        for path in worked.values()
        for claim in path
        if names.labs_named_in(claim.path[-1])
    }
    return (
        any(a.labs & b.labs and named[a] != named[b] for a, b in combinations(worked, 2))
        or len(beside_a_lab) > 1
        or any(learners.intersection(path) for path in named.values())
        or (is_around_all and len({tuple(path) for path in named.values() if path}) > 1)
    )


def _join_equal_names(claims: dict[Item, _Claim], notes: list[str]) -> dict[Item, Owner]:
    """Make one learner of each name, whatever its case, unless two people may share it."""
    by_name: dict[str, dict[Item, _Claim]] = defaultdict(dict)
    for item, claim in claims.items():
        by_name[claim.name.text.casefold()][item] = claim

    owners: dict[Item, Owner] = {}
    for group in by_name.values():
        worked = [item for item in group if item.labs]
        is_shared = any(
            _may_be_two(group[a], group[b], bool(a.labs & b.labs))
            for a, b in combinations(worked or group, 2)
        )
        first = next(iter(group.values())).name.text
        for item, claim in group.items():
            name = claim.name
            label = f"{first} ({name.id or '/'.join(claim.path)})" if is_shared else first
            owners[item] = Owner(label, name.id if name.platform == "Canvas" else "")
        if is_shared and any(claim.name.platform != "Canvas" for claim in group.values()):
            labels = sorted({owners[item].learner for item in group})
            notes.append(f"These share a name, and are kept apart: {', '.join(labels)}.")
    return owners


def _may_be_two(a: _Claim, b: _Claim, have_the_same_lab: bool) -> bool:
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


def _nobody(item: Item, root: str) -> Owner:
    """A copy of the course is one person's. Any other file with no name stands alone."""
    if "labs" in item.parts[:-1]:
        above = item.parts[: item.parts.index("labs")]
        above = above[:-1] if above[-1:] == ("batchlab",) else above
        return Owner("/".join(above) or names.without_extension(root), named=False)
    return Owner(names.without_extension("/".join(item.parts)), named=False)
