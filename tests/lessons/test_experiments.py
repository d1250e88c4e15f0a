"""Each lesson survives other numbers and cells run out of order, and its answers are true.

To see the results for other numbers, run this with `-s`, and with `--basetemp DIR` for the figures.
"""

import base64
import copy
from contextlib import contextmanager
from itertools import pairwise

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from helpers.course.claims import NOT_FOR_YOUR_NUMBERS
from tests.lessons.rounds import (
    cells_by_heading,
    cells_with_other_numbers,
    is_folded,
    is_slow,
    other_numbers,
    pairs,
    tags,
    tries,
)
from tests.material import ELECTIVES, LESSONS, code_cells

pytestmark = pytest.mark.slow


@contextmanager
def kernel_in(folder):
    """Yield a function that runs a cell and returns its outputs. An error in the cell raises."""
    notebook = nbformat.v4.new_notebook()
    resources = {"metadata": {"path": folder}}
    client = NotebookClient(
        notebook, kernel_name="python3", timeout=600, store_widget_state=False, resources=resources
    )

    def run(cell):
        notebook.cells.append(copy.deepcopy(cell))  # A progress bar finds its cell by the index.
        return client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1).outputs

    with client.setup_kernel():
        yield run


def text_of(outputs):
    return "".join(out.get("text") or out.data.get("text/plain", "") + "\n" for out in outputs)


def save_figures(outputs, folder):
    folder.mkdir()
    for number, output in enumerate(outputs):
        if pixels := output.get("data", {}).get("image/png"):
            (folder / f"{number}.png").write_bytes(base64.b64decode(pixels))


def text_or_refusal(run, cell):
    """Return a folded cell's text, or None if it says to run the cell above."""
    try:
        return text_of(run(cell))
    except CellExecutionError as error:
        assert error.ename == "CellNotRun" and error.evalue.startswith("Run the cell"), error
        return None


@pytest.mark.parametrize("path", LESSONS + ELECTIVES, ids=lambda path: path.stem)
def test_a_lesson_runs_backwards_and_with_other_numbers(path, tmp_path):
    groups, cells = cells_by_heading(path), code_cells(path)
    quick = pairs([cell for cell in cells if not is_slow(cell)])
    with kernel_in(path.parent) as run:
        first = {cell.id: text_of(run(cell)) for pair in quick for cell in pair}
        for cell in (cell for cell in cells if is_folded(cell) and "explorer" not in tags(cell)):
            # After later cells, it draws its own figure or none. A slow one's cell was skipped.
            assert text_or_refusal(run, cell) in (None, first.get(cell.id)), cell.source
        for cell in (cell for pair in reversed(quick) for cell in pair):
            again = text_of(run(cell))
            if "NBVAL_IGNORE_OUTPUT" not in cell.source:
                assert again == first[cell.id], f"after later cells, this differs:\n{cell.source}"
        for number, (question, changed) in enumerate(tries(groups)):
            outputs = [out for cell in changed for out in run(cell)]
            assert text_of(outputs).count(NOT_FOR_YOUR_NUMBERS) <= len(pairs(changed))
            print(f"\n--- {question.source}\n{text_of(outputs)}")
            save_figures(outputs, tmp_path / f"try-{number}")
            check = nbformat.v4.new_code_cell(f"bool({question.metadata.try_it.holds})")
            assert text_of(run(check)) == "True\n", f"this answer is wrong:\n{question.source}"
        for row in range(max(len(other_numbers(cell)) for cell in cells)):
            outputs = [out for cell in cells_with_other_numbers(groups, row) for out in run(cell)]
            print(f"\n--- {path.stem}, row {row}\n{text_of(outputs)}")
            save_figures(outputs, tmp_path / f"row-{row}")
        for above, cell in pairwise(cells):
            if is_folded(cell) and "explorer" not in tags(cell):
                with pytest.raises(CellExecutionError):
                    run(nbformat.v4.new_code_cell(f"1 / 0\n{above.source}"))
                assert text_or_refusal(run, cell) is None, f"after a failure:\n{cell.source}"
