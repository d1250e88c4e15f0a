"""Each lesson survives other numbers and cells run out of order, and its answers are true.

`pytest --nbval --experiments` adds this test to each lesson (see conftest.py). It goes on in the
kernel in which nbval has just run the lesson, so that the lesson need not run a second time.

To see the results for other numbers, add `-s`, and `--basetemp DIR` for the figures.
"""

import base64
from functools import partial
from itertools import chain, pairwise

import nbformat
import pytest
from nbval.plugin import IPyNbCell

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
from tests.material import code_cells


class CellFailed(Exception):
    def __init__(self, source, reply):
        super().__init__("\n".join([source, *reply["traceback"]]))
        self.name, self.message = reply["ename"], reply["evalue"]


def run_in(kernel, source):
    """Run a cell in nbval's kernel, and return its outputs. An error in the cell raises."""
    outputs = []

    def collect(message):
        if message["msg_type"] in ("stream", "display_data", "execute_result"):
            outputs.append(nbformat.v4.output_from_msg(message))

    reply = kernel.kc.execute_interactive(
        source, output_hook=collect, allow_stdin=False, stop_on_error=False, timeout=600
    )
    if reply["content"]["status"] != "ok":
        raise CellFailed(source, reply["content"])
    return outputs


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
        return text_of(run(cell.source))
    except CellFailed as error:
        assert error.name == "CellNotRun" and error.message.startswith("Run the cell"), error
        return None


def draws_the_cell_above(cell):
    return is_folded(cell) and "explorer" not in tags(cell)


def run_backwards_and_with_other_numbers(request, tmp_path):
    lesson = request.node.parent
    run = partial(run_in, lesson.kernel)
    groups, cells = cells_by_heading(lesson.path), code_cells(lesson.path)
    already_run = [item for item in request.session.items if item.parent is lesson]
    outputs = {i.cell.id: i.test_outputs for i in already_run if isinstance(i, IPyNbCell)}
    assert all(out.output_type != "error" for out in chain(*outputs.values())), "a cell has failed"
    first = {id: text_of(shown) for id, shown in outputs.items()}

    for cell in filter(draws_the_cell_above, cells):
        # After later cells, it draws its own figure or none.
        assert text_or_refusal(run, cell) in (None, first[cell.id]), cell.source
    quick = pairs([cell for cell in cells if not is_slow(cell)])
    for cell in (cell for pair in reversed(quick) for cell in pair):
        again = text_of(run(cell.source))
        if "NBVAL_IGNORE_OUTPUT" not in cell.source:
            assert again == first[cell.id], f"after later cells, this differs:\n{cell.source}"
    for number, (question, changed) in enumerate(tries(groups)):
        outputs = [out for cell in changed for out in run(cell.source)]
        assert text_of(outputs).count(NOT_FOR_YOUR_NUMBERS) <= len(pairs(changed))
        print(f"\n--- {question.source}\n{text_of(outputs)}")
        save_figures(outputs, tmp_path / f"try-{number}")
        holds = text_of(run(f"bool({question.metadata.try_it.holds})"))
        assert holds == "True\n", f"this answer is wrong:\n{question.source}"
    for row in range(max(len(other_numbers(cell)) for cell in cells)):
        changed = cells_with_other_numbers(groups, row)
        outputs = [out for cell in changed for out in run(cell.source)]
        print(f"\n--- {lesson.path.stem}, row {row}\n{text_of(outputs)}")
        save_figures(outputs, tmp_path / f"row-{row}")
    for above, cell in pairwise(cells):
        if draws_the_cell_above(cell):
            with pytest.raises(CellFailed):
                run(f"1 / 0\n{above.source}")
            assert text_or_refusal(run, cell) is None, f"after a failure:\n{cell.source}"
