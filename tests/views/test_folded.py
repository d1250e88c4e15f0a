"""A folded cell runs only on the finished, current results of its own experiment."""

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from helpers.views import folded

SET_UP = "import time\nfrom helpers import views\nscale = 2"
EXPERIMENT = "k = {}\nresult = scale * 10 // k"
FIGURE = """views.require_cell_above("result", positive=["k"])
title = f"{k} gives {result} at scale {scale}"
"""


@pytest.fixture
def run(monkeypatch):
    """Run cells in a new shell. Return the last one's title, or the sentence that ended it."""
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    monkeypatch.setattr(folded, "_history", folded.CellHistory(shell))

    def run(*cells):
        error = [shell.run_cell(cell) for cell in cells][-1].error_in_exec
        assert error is None or isinstance(error, folded.CellNotRun)
        return str(error) if error else shell.user_ns["title"]

    yield run
    shell.restore_sys_module_state()
    shell.clear_instance()


@pytest.mark.parametrize(
    "between",
    [
        [],
        [FIGURE],
        ["print(k)"],
        ["other = [k for k in (7, 8)]"],
        ["1 / 0"],
        ["%time 1"],
        ["k = ("],
    ],
)
def test_it_draws_while_the_results_are_current(run, between):
    assert run(SET_UP, EXPERIMENT.format(5), *between, FIGURE) == "5 gives 4 at scale 2"


@pytest.mark.parametrize(
    "cells, words",
    [
        ([], "draws its results"),
        ([EXPERIMENT.format(-1)], "with `k` above 0"),
        ([EXPERIMENT.format(5), EXPERIMENT.format(0)], "stopped before its end"),
        (
            [EXPERIMENT.format(5), "k = 1\nif k: raise KeyboardInterrupt\nresult = 2"],
            "stopped before",
        ),
        ([EXPERIMENT.format(5), "for k in (1, 2): pass"], "another cell has set `k`"),
        ([EXPERIMENT.format(5), "scale = 3"], "another cell has set `scale`"),
        (["scale = 3\n1 / 0", EXPERIMENT.format(5)], "the one that sets `scale`"),
        (["del scale", "k = result = 1"], "the one that sets `scale`"),
    ],
)
def test_otherwise_it_says_what_to_run_and_recovers(run, cells, words):
    assert words in run(SET_UP, *cells, FIGURE)
    assert run(SET_UP, EXPERIMENT.format(4), FIGURE) == "4 gives 5 at scale 2"
