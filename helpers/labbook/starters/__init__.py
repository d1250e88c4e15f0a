"""Recognizing starter code, so that an untouched "Fix it" exercise is "not attempted".

Learners keep their copies of the labs. So each lab has a JSON file here with the digests of every
version of its starter code. `scripts/make_labs.py` adds to it, and nothing is ever removed.
"""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from helpers.labbook.definitions import Code, definitions_in, versions_of
from helpers.labbook.exercises import LABS

_FOLDER = Path(__file__).parent
REPLACED = (
    "The starter code comes after your answer, and replaces it. "
    "Move your answer into the starter's cell, or delete the starter."
)


@cache
def versions(lab: str) -> list[Code]:
    path = _FOLDER / f"{lab}.json"
    return json.loads(path.read_bytes()) if path.exists() else []


def is_starter(id: str, code: Code) -> bool:
    """Say whether `code`, the answer to exercise `id`, is as some version of any lab gave it."""
    return id in code and any(
        id in starter and all(starter.get(name, digest) == digest for name, digest in code.items())
        for lab in LABS  # An exercise may have moved.
        for starter in versions(lab)
    )


def replaces_an_answer(id: str, cells: Iterable[str]) -> bool:
    """Say whether these cells define an answer to `id`, and then the starter code again."""
    untouched = [is_starter(id, code) for code in versions_of(id, cells)]
    return any(untouched[-1:]) and not all(untouched)


def starter_code(cells: Iterable[str]) -> Code:
    return {name: definition.digest for name, definition in definitions_in(cells).items()}


def remember(lab: str, starter: Code) -> None:
    if starter not in (known := versions(lab)):
        (_FOLDER / f"{lab}.json").write_text(json.dumps([*known, starter], indent=1) + "\n")
