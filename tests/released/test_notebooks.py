"""Learners keep their copies, so the first release's notebooks must run on today's `helpers`.

`code_cells.json` has the code of every lesson and solution of commit 3bfbdd8. Never edit it.
"""

import ast
import inspect
import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

RELEASED = json.loads(Path(__file__).with_name("code_cells.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a function that runs a notebook's cells, and returns the last one's text.

    The notebooks share one kernel, since importing PyTorch takes longer than most of them do.
    """
    notebook = nbformat.v4.new_notebook()
    resources = {"metadata": {"path": tmp_path_factory.mktemp("labs")}}
    client = NotebookClient(notebook, kernel_name="python3", timeout=600, resources=resources)

    def run(sources):
        notebook.cells = list(map(nbformat.v4.new_code_cell, ["%reset -f", *sources]))
        for index, cell in enumerate(notebook.cells):
            outputs = client.execute_cell(cell, index).outputs
        return "".join(out.get("text") or out.data.get("text/plain", "") for out in outputs)

    with client.setup_kernel():
        yield run


def check_uses_of_helpers(sources):
    """Look up each name that the cells take from `helpers`, and bind each call. Count the calls."""
    tree, names, calls = ast.parse("\n".join(sources)), {}, 0
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("helpers"):
            exec(ast.unparse(node), names)
    for node in ast.walk(tree):
        used = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        if re.fullmatch(r"\w+(\.\w+)?", used) and used.partition(".")[0] in names:
            value = eval(used, names)
            if isinstance(node, ast.Call):
                keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(value).bind_partial(*node.args, **keywords)
                calls += 1
    return calls


@pytest.mark.parametrize("name", [name for name in RELEASED if name.startswith("notebooks/")])
def test_a_released_lesson_finds_what_it_calls(name):
    assert check_uses_of_helpers(RELEASED[name])


@pytest.mark.parametrize("call", ["views.gone()", "views.bars({}, colour=1)"])
def test_a_call_that_no_longer_works_is_seen(call):
    with pytest.raises((AttributeError, TypeError)):
        check_uses_of_helpers(["from helpers import views", call])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RELEASED if name.startswith("labs/")])
def test_a_released_solution_passes(name, run):
    assert re.search(r"\b([1-9]) of \1 passed", run(RELEASED[name]))
