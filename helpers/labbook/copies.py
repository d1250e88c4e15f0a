"""Making the learners' copies of the labs from `labs/solutions/`, which is the only source.

Between `### BEGIN SOLUTION` and `### END SOLUTION`, a copy gets the lines that start with
`### WAS`, which is how a broken function is written. If there are none, it gets
`raise NotImplementedError`.
"""

import json
import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from helpers.labbook.exercises import ids_in
from helpers.labbook.notebook_files import parse_notebook

_SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n(.*?)^ *### END SOLUTION\n?", re.M | re.S)
_WAS = re.compile(r"^( *)### WAS ?(.*)$", re.M)


def learners_source(source: str) -> str:
    def replace(block: re.Match[str]) -> str:
        if was := _WAS.findall(block[2]):
            return "".join(f"{indent}{line}\n" for indent, line in was if line)
        return f"{block[1]}raise NotImplementedError  # your code here\n"

    stripped = _SOLUTION.sub(replace, source).rstrip("\n")
    if "SOLUTION" in stripped or "### WAS" in stripped:
        raise ValueError(f"the solution's markers do not pair up in this cell:\n{source}")
    return stripped


def learners_copy(solution: Path) -> NotebookNode:
    notebook = nbformat.read(solution, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(source=learners_source(cell.source), outputs=[], execution_count=None)
        else:
            cell.source = cell.source.replace("](../", "](")  # A copy is one folder higher.
    digest = parse_notebook(json.dumps(notebook)).digest
    notebook.metadata.batchlab = {
        "lab": solution.stem,
        "exercises": ids_in(solution.stem),
        "untouched": digest,
    }
    return notebook


def drifted(labs: Path) -> dict[Path, NotebookNode]:
    """Map each copy that is missing, or is not what its solution gives, to what it should be."""
    fresh = {
        labs / path.name: learners_copy(path) for path in sorted(labs.glob("solutions/*.ipynb"))
    }
    return {path: copy for path, copy in fresh.items() if _read(path) != copy}


def _read(path: Path) -> NotebookNode | None:
    try:
        return nbformat.read(path, as_version=4)
    except (OSError, ValueError):
        return None
