"""The site's extensions on small inputs, with no build."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import nbformat
import pytest

from helpers import views
from tests.material import ROOT

sys.path.append(str(ROOT / "docs" / "_site"))
from copies import Repository, download  # noqa: E402
from excerpts import code_lines, sentences  # noqa: E402
from explorers import Job  # noqa: E402
from front_page import front_page  # noqa: E402
from needed import needed_code  # noqa: E402
from notebook_pages import buttons  # noqa: E402

TRAINING = "score = 1 / 0"  # It stands for a cell that must not run.


@pytest.mark.parametrize(
    "cells",
    [
        ["x = 1", TRAINING, "y = x + 1", "result = y"],
        ["x = 1 / 0", "x = 2", "result = x"],
        ["x = 1", "def f(): return x", "x = 2", "result = f()"],
        ["x = 1", "def f(): return x", "y = f()", "x = 5", "result = y + 1"],
        ["x = []", "for i in range(2): x.append(i)", "print(x, score)", "result = len(x)"],
        ["x = {}", "x['a'] = 1", "x['a'] += 1", "result = x['a']"],
        ["x = 2", "if False: x = 3", "result = x"],
        ["import math", f"{TRAINING}\nmath.sqrt(score)", "result = math.ceil(1.5)"],
        ["n = 1 / 0", "for n in (1, 2): result = n"],
        ["n = 2", "for n in range(n + 1): result = n"],
        ["class A: size = 2", "class B(A): pass", TRAINING, "result = B.size"],
    ],
)
def test_only_what_the_explorer_needs_is_run(cells):
    exec(needed_code(cells[:-1], cells[-1]), names := {})
    assert names["result"] == 2


@pytest.mark.parametrize("cell", ["from math import *", "def f():\n    global x\n    x = 2"])
def test_names_that_cannot_be_followed_stop_the_build(cell):
    with pytest.raises(ValueError, match="cannot tell"):
        needed_code([cell], "x")


EXPLORER = """
from helpers import views

def draw(size=2, unit="m"):
    return views.bars({"size": size}, f"{size} {unit}", "length")

views.explore(draw, size=[1, 2, 3], unit=["m", "km"])
"""


@pytest.fixture
def job(tmp_path):
    return Job(EXPLORER, views.bars({"size": 2}, "2 m", "length").alt, True, "1", tmp_path / "a")


def test_a_full_build_draws_every_state_and_any_change_draws_them_again(job):
    assert not job.is_done()
    job.run()
    assert job.is_done() and len(list(job.folder.glob("*.webp"))) == 6
    for change in {"code": f"{EXPLORER}\npass"}, {"tools": "2"}, {"every": False}:
        assert not replace(job, **change).is_done()


def test_a_figure_that_differs_from_the_lessons_stops_the_build(job):
    with pytest.raises(ValueError, match="but the lesson stores"):
        replace(job, stored_alt="3 m").run()
    assert not job.is_done()


def test_an_answer_that_no_reader_can_reach_stops_the_build(job):
    with pytest.raises(ValueError, match="size=7"):
        replace(job, code=f"{EXPLORER}\ndraw(7)").run()


def test_with_no_address_nothing_leads_to_colab():
    assert "Colab" not in buttons("labs/01_a", None) and "Download" in buttons("labs/01_a", None)
    page = front_page((ROOT / "README.md").read_text("utf-8"), "EXPLORER", str, None)
    top = page.split("```")[0]
    assert "Colab" not in top and "EXPLORER" in top and "git clone" not in page


def test_with_no_address_a_download_keeps_no_dead_link_and_says_what_it_needs():
    app = SimpleNamespace(srcdir=ROOT, config=SimpleNamespace(repository=""))
    install, title, *_ = download(app, "labs/01_dataparallel_chunking").cells
    assert "Do lesson 01 first" in title.source and "](" not in title.source
    missing = patch("importlib.metadata.distributions", return_value=[])
    with missing, pytest.raises(RuntimeError, match="not installed"):
        exec(install.source)


def cell(source, **metadata):
    return nbformat.v4.new_code_cell(source, metadata=metadata)


ROUND = """size = 2

def step(x):
    x = x + 1
    if x > size:
        print(x)
    else:
        dist.all_reduce(
            x
        )
"""


def test_a_mark_picks_its_whole_statement_and_what_is_around_it():
    assert code_lines(cell(ROUND, slide=["all_reduce"])) == [2, 4, 6, 7, 8, 9]
    assert code_lines(cell(ROUND, slide=["x + 1"], tags=["experiment"])) == [0, 2, 3]
    assert code_lines(cell(ROUND, slide=[], tags=["experiment"])) == []
    with pytest.raises(ValueError, match="all_gather"):
        code_lines(cell(ROUND, slide=["all_gather"]))


def test_a_long_cell_with_no_marks_shows_what_the_course_teaches():
    assert code_lines(cell(ROUND + "y = 1\n" * 20)) == [2, 4, 6, 7, 8, 9]


def test_sentences_do_not_end_inside_code_brackets_or_bold_text():
    parts = [
        "**One. Two.**",
        "Use `a. B`, as Wu et al. do.",
        "(Three. Four.)",
        "Is 1.5 more?",
        "No.",
    ]
    assert sentences(" ".join(parts)) == parts


def test_the_address_of_the_site():
    assert Repository("Ana/course").site == "https://ana.github.io/course"
    assert Repository("Ana/ana.github.io").site == "https://ana.github.io"
