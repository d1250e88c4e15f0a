"""Reading a notebook file. `status`, `summary`, `start` and `grade` all see it this way."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from helpers.labbook.material import course_root

SOLUTION_MARKER = "### BEGIN SOLUTION"
# Learners keep old copies of the course. This is `_code_digest` of each released solution.
_RELEASED_SOLUTIONS = """
    019b7e90460c 1d2f47b5c009 2c78c8463284 3ce44fe9e6c4 45698893d68a 4a3c42002b3e 4cf18dbd34f9
    4fcc89203750 5fb6cfa9a71b 62298aba1da6 833a3a783481 8ed3fce532a0 909eb789d268 9e9ae76cee9b
    a47907e2e345 a5ca3145c2c6 aa6c8f9a5552 af061a5e6c85 af8440145d6a d6daf5da28d0 d7da04ac54fe
    dd7c52dd8f25 deef3f7e0d8f df7ad9f4235d ecbc21407502
"""
_INSTALL_TAG = "colab-install"
_ON_COLAB = re.compile(r"""if ["']google\.colab["'] in sys\.modules:""")


@dataclass(frozen=True)
class Cell:
    kind: str
    source: str
    count: int | None  # Its execution count.
    outputs: list[dict[str, Any]]


@dataclass(frozen=True)
class NotebookFile:
    cells: list[Cell]  # Without the cell that installs the course on Colab, which is nobody's work.
    copy_of: str | None  # The lab that a learner's copy was made from: see `copies.py`.
    given: list[str]  # The exercises that it had then. Earlier releases did not note them.
    digest_when_made: str | None

    def sources(self, kind: str) -> list[str]:
        return [cell.source for cell in self.cells if cell.kind == kind and cell.source.strip()]

    @property
    def digest(self) -> str:
        return hashlib.sha256("\0".join(cell.source for cell in self.cells).encode()).hexdigest()

    @property
    def is_blank(self) -> bool:
        """Whether this is a learner's copy in which nobody has written."""
        return self.digest == self.digest_when_made

    def is_course_solution(self, path: tuple[str, ...]) -> bool:
        """Return whether this is one of the course's own solutions."""
        # A learner's copy never counts, even if the whole solution was pasted into it.
        code = self.sources("code")
        if self.copy_of or not any(SOLUTION_MARKER in cell for cell in code):
            return False
        return path[-3:-1] == ("labs", "solutions") or _code_digest(code) in _solution_digests()


def parse_notebook(data: bytes | str) -> NotebookFile:
    """Read a notebook's JSON. Raise `ValueError`, with the reason, if it is not a notebook."""
    try:
        # Not nbformat, which is slow to import and refuses files over details such as cell ids.
        content = json.loads(data)
        cells = [_read_cell(cell) for cell in content["cells"] if not _installs_on_colab(cell)]
        ours = content.get("metadata", {}).get("batchlab") or {}
        return NotebookFile(
            cells, ours.get("lab"), list(ours.get("exercises", [])), ours.get("untouched")
        )
    except UnicodeDecodeError:
        raise ValueError("it is not in UTF-8, as Jupyter saves it. Save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is damaged: {error.msg} (line {error.lineno})") from None
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("it is damaged: it is JSON, but not a notebook") from None


def _read_cell(cell: dict[str, Any]) -> Cell:
    # JSON can hold half of a surrogate pair, which could not be written anywhere.
    source = "".join(cell["source"]).encode(errors="replace").decode().replace("\r\n", "\n")
    count = cell.get("execution_count")
    count = count if isinstance(count, int) else None
    return Cell(cell["cell_type"], source, count, cell.get("outputs") or [])


def _installs_on_colab(cell: dict[str, Any]) -> bool:
    """Return whether this is the cell that installs the course on Colab."""
    # Some editors drop a cell's tags, so the cell is also known by its text.
    if _INSTALL_TAG in ((cell.get("metadata") or {}).get("tags") or []):
        return True
    statements = re.findall(r"(?m)^(?!import sys\s*$)[^\s#].*", "".join(cell["source"]))
    return len(statements) == 1 and _ON_COLAB.match(statements[0]) is not None


def _code_digest(code: Iterable[str]) -> str:
    """Return a digest of the code cells that ignores spaces and the order of the cells."""
    cells = sorted("".join(cell.split()) for cell in code)
    return hashlib.sha256("\0".join(cells).encode()).hexdigest()[:12]


@cache
def course_notebooks(folder: str) -> list[NotebookFile]:
    paths = course_root().glob(f"{folder}/[0-9][0-9]_*.ipynb")
    notebooks = []
    for path in paths:
        with suppress(ValueError):  # In a clone, a learner or git may have damaged one.
            notebooks.append(parse_notebook(path.read_bytes()))
    return notebooks


def _solution_digests() -> set[str]:
    today = {_code_digest(file.sources("code")) for file in course_notebooks("labs/solutions")}
    return today | set(_RELEASED_SOLUTIONS.split())


def holds_work(path: Path) -> bool:
    """Say whether somebody has written in this copy of a lab since it was made."""
    try:
        return not parse_notebook(path.read_bytes()).is_blank
    except (OSError, ValueError):
        return path.exists()
