"""`summary()` tells the truth in a new kernel, and after an edit."""

import os
import time

import nbformat
import pytest
from nbclient import NotebookClient

from helpers.labbook.progress import describe, read_progress
from helpers.labbook.saved import SavedNotebook
from helpers.labbook.starters import REPLACED

from .notebooks import IDS, LAB, Lab


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    return Lab(tmp_path / "my lab.ipynb")


def test_the_text(lab):
    lab.solve("chunk_sizes")
    lab.add("combine_losses = lambda means, sizes: means.mean()")
    lab.run("def offset_gradient")
    assert lab.run("summary()").splitlines() == [
        f"Lab {LAB}: 1 of 3 passed",
        "  chunk_sizes           passed",
        "  combine_losses        failed",
        "  offset_gradient       not attempted",
        "Left to do: combine_losses, offset_gradient.",
    ]


@pytest.mark.parametrize("released", [False, True])
def test_a_new_kernel_tells_passed_when_saved_from_never_tried(lab, released):
    lab.solve("chunk_sizes")
    if released:
        lab.as_version_0_1()
    lab.save()
    lab.restart()
    assert lab.summary() == ["passed when saved", "not attempted", "not attempted"]
    lab.solve("offset_gradient")
    assert lab.summary() == ["passed when saved", "not attempted", "passed"]
    assert "2 of 3 passed" in lab.run("summary()")


def test_without_a_saved_file_it_does_not_claim_to_know(lab, capsys):
    lab.run("summary()")
    assert "No check has run" in capsys.readouterr().out
    lab.solve("chunk_sizes")
    assert lab.summary() == ["passed", "not run in this kernel", "not run in this kernel"]


def test_without_the_notebooks_path_it_reads_the_file_with_the_labs_name(lab, tmp_path):
    lab.solve("chunk_sizes")
    lab.save(tmp_path / f"{LAB}.ipynb")
    lab.restart()
    lab.solve("combine_losses")
    assert lab.summary() == ["passed when saved", "passed", "not attempted"]


def test_an_edited_function_is_checked_again(lab):
    lab.solve("chunk_sizes")
    for old, new, status in [("math.ceil", "round", "failed"), ("round", "math.ceil", "passed")]:
        lab.edit(old, new)
        lab.run("def chunk_sizes")
        assert lab.summary()[0] == status


@pytest.mark.parametrize(
    "edit", ["def up(x): return int(x) + 1", "class Steps:\n  def of(): return 2", "STEP = 2"]
)
def test_an_edited_helper_counts_as_an_edit(lab, edit):
    lab.add("STEP = 1\ndef up(x): return math.ceil(x)\nclass Steps:\n  def of(): return STEP")
    lab.solve("chunk_sizes")
    lab.edit("math.ceil(batch / devices)", "up(batch / devices) * Steps.of()")
    lab.run("def chunk_sizes")
    assert lab.run('check("chunk_sizes"') == "chunk_sizes: passed."
    lab.add(edit)
    lab.save()
    assert SavedNotebook(lab.path).result("chunk_sizes").status == "not checked"
    assert lab.summary()[0] == "failed"


@pytest.mark.parametrize("value", ["chunk_sizes(10, 4)", "nn.Linear(2, 2)", "3"])
def test_reusing_the_name_for_a_result_is_no_edit(lab, value):
    lab.solve("chunk_sizes")
    lab.add(f"chunk_sizes = {value}")
    assert lab.summary()[0] == "passed"
    lab.save()
    assert SavedNotebook(lab.path).result("chunk_sizes").passed


def test_an_answer_under_another_name_is_followed(lab):
    lab.add("def mine(b, d): return [len(c) for c in torch.ones(b).chunk(d)]")
    lab.run("def chunk_sizes")
    lab.add('check("chunk_sizes", mine)')
    assert lab.summary()[0] == "passed"
    lab.add("def mine(b, d): return [b]")
    assert lab.summary()[0] == "failed"


def test_an_edit_that_was_saved_and_not_run(lab):
    lab.solve("chunk_sizes")
    lab.edit("math.ceil", "round")
    lab.save()
    os.utime(lab.path, (time.time() + 5,) * 2)
    assert lab.summary()[0] == "edited, and not run since"
    lab.restart()
    assert lab.summary()[0] == "not checked"


def test_a_comment_does_not_make_starter_code_an_attempt_but_a_change_does(lab):
    lab.edit("    class Shifted", "    # Hmm.\n\n    class Shifted")
    lab.run("def offset_gradient")
    assert "not attempted.\nThis is still the starter code" in lab.run('check("offset_gradient"')
    lab.edit("+ offset\n", "+ offset[0]\n")
    lab.run("def offset_gradient")
    assert lab.summary()[2] == "failed"


@pytest.mark.slow
def test_with_real_kernels(lab, monkeypatch):
    def run(*texts):
        cells = [lab.cell(text) for text in ("from helpers import", *texts)]
        client = NotebookClient(nbformat.v4.new_notebook(cells=cells))
        for cell, executed in zip(cells, client.execute().cells, strict=True):
            cell.update(executed)
        lab.save()

    monkeypatch.setenv("JPY_SESSION_NAME", str(lab.path))
    for id in IDS[:2]:
        lab.solve(id)
    lab.edit("def chunk_sizes", "%pwd\n@torch.no_grad()\ndef chunk_sizes")
    run("def chunk_sizes", 'check("chunk_sizes"')
    run("def combine_losses", "def offset_gradient", "summary()")
    assert lab.cell("summary()").outputs[-1].data["text/plain"].splitlines()[1:4] == [
        "  chunk_sizes           passed when saved",
        "  combine_losses        passed",
        "  offset_gradient       not attempted",
    ]


@pytest.mark.parametrize("edit", ["table = [2]", "up = math.floor"])
def test_a_replaced_variable_counts_as_an_edit(lab, edit):
    lab.add("table, up = [1], math.ceil")
    lab.solve("chunk_sizes")
    lab.edit("math.ceil(batch / devices)", "up(batch / devices) * table[0]")
    lab.run("def chunk_sizes")
    assert lab.summary()[0] == "passed"
    lab.add(edit)
    assert lab.summary()[0] == "failed"


@pytest.mark.parametrize("saved", [True, False])
def test_a_check_from_another_lab_does_not_change_the_lab(lab, saved):
    lab.solve("chunk_sizes")
    lab.run("def combine_losses")
    lab.add('check("serial_fraction", lambda *_: 0)')
    if saved:
        lab.save()
    assert lab.run("summary()").startswith(f"Lab {LAB}: 1 of 3 passed")


def test_a_lab_that_was_renamed_under_its_kernel(lab, tmp_path, capsys):
    Lab(tmp_path / f"{LAB}.ipynb").save()
    for id in IDS:
        lab.solve(id)
    lab.save(tmp_path / "renamed.ipynb")
    lab.restart()
    assert lab.summary() == ["passed when saved"] * 3
    lab.save(tmp_path / "a second copy.ipynb")
    assert lab.summary() == [] and "not known which file" in capsys.readouterr().out


@pytest.mark.parametrize(
    "helper", ["def up(x): return math.ceil(x)", "from math import ceil as up"]
)
def test_a_pass_stays_while_a_cell_that_it_needs_has_not_run(lab, helper):
    lab.add(helper)
    lab.solve("chunk_sizes")
    lab.edit("math.ceil(batch / devices)", "up(batch / devices)")
    lab.run("def chunk_sizes")
    lab.run('check("chunk_sizes"')
    lab.save()
    lab.restart()
    lab.run("def chunk_sizes")
    assert lab.summary()[0] == "passed when saved"
    assert f"It uses up. Run the cell that starts with: {helper}" in lab.run("summary()")
    lab.save()
    assert SavedNotebook(lab.path).result("chunk_sizes").passed
    lab.run(helper)
    assert lab.summary()[0] == "passed" and "It uses" not in lab.run("summary()")


def test_a_name_that_no_cell_sets_is_a_failure(lab):
    lab.solve("chunk_sizes")
    lab.edit("math.ceil", "mth.ceil")
    lab.save()
    lab.restart()
    lab.run("def chunk_sizes")
    assert lab.summary()[0] == "failed"


@pytest.mark.parametrize("id", ["chunk_sizes", "offset_gradient"])  # To write, and to fix.
def test_an_answer_above_the_starter_is_said_to_be_replaced(lab, id):
    starter = lab.cell(f"def {id}(")
    [solved] = [cell.source for cell in lab.solution.cells if f"def {id}(" in cell.source]
    lab.add(solved)
    lab.notebook.cells.insert(lab.notebook.cells.index(starter), lab.notebook.cells.pop())
    assert lab.run(f'check("{id}"') == f"{id}: passed."
    lab.save()
    assert f"{id}: {REPLACED}" in lab.run("summary()")
    assert REPLACED in describe(read_progress(lab.path))
    lab._run(starter)
    assert lab.run(f'check("{id}"') == f"{id}: not attempted.\n{REPLACED}"
    lab.notebook.cells.remove(starter)
    lab.run(f"def {id}(")
    lab.save()
    assert REPLACED not in lab.run("summary()")
