"""Where the stored notebooks are, and how to read their code."""

from pathlib import Path

from helpers.labbook.material import is_course_notebook

ROOT = Path(__file__).parents[1].resolve()
LESSONS, ELECTIVES, SOLUTIONS = (
    sorted(filter(is_course_notebook, ROOT.glob(f"{folder}/*.ipynb")))
    for folder in ("notebooks", "notebooks/electives", "labs/solutions")
)


def code_cells(path):
    import nbformat  # Not at the top: it takes a second, and many tests' ranks import this file.

    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
